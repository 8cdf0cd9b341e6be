"""The settings of a training run. docs/training.md explains each key."""

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from flaxmodels.configs.tpu import TpuConfig
from flaxmodels.errors import UserError

# A preset's value for a key that only the user can know.
REQUIRED = "???"

# The step counts in 32-bit integers.
_MOST_COUNT = 2**31 - 1
_MOST_ROWS = 1 << 20


def _require(holds: bool, key: str, what: str, value: object) -> None:
    if not holds:
        raise UserError(f"{key} must be {what}, not {value}.")


def _require_counts(
    section: Any, prefix: str, least: int, *names: str, most: float = math.inf
) -> None:
    for name in names:
        if (value := getattr(section, name)) is not None:
            _require(value >= least, prefix + name, f"at least {least}", value)
            _require(value <= most, prefix + name, f"at most {most:,}", value)


def _require_positive(section: Any, prefix: str, *names: str) -> None:
    for name in names:
        if (value := getattr(section, name)) is not None:
            _require(0 < value < 1e38, prefix + name, "above 0, and finite in float32", value)


def _only(*objectives: str, default: Any) -> Any:
    """A setting of some objectives, which the others refuse."""
    return field(default=default, metadata={"objectives": objectives})


@dataclass(frozen=True)
class ObjectiveConfig:
    """`name` is one of `flaxmodels.train.objectives.OBJECTIVES`.

    `row_shares[i]` rows are masked at `mask_ratios[i]`. The lowest ratio's head is exported.
    """

    name: str = "mlm"
    mask_ratios: tuple[float, ...] = _only("mlm", default=(0.05, 0.5))
    row_shares: tuple[int, ...] = _only("mlm", default=(4, 1))
    labels: tuple[str, ...] = _only("classify", "ner", default=())
    stride: int | None = _only("ner", "qa", default=None)
    temperature: float = _only("embed", default=0.05)
    pooling: Literal["cls", "mean", "last"] | None = _only("embed", default=None)
    query_prompt: str | None = _only("embed", default=None)
    document_prompt: str | None = _only("embed", default=None)
    negatives: int | None = _only("embed", default=None)
    in_batch_negatives: bool = _only("embed", default=True)
    sources: dict[str, dict[str, Any]] | None = _only("embed", default=None)  # noqa: RUF009
    chat: bool = _only("sft", "dpo", default=True)
    beta: float = _only("dpo", default=0.1)
    teacher: str | None = _only("mlm", "clm", default=None)
    teacher_share: float = _only("mlm", "clm", default=1.0)
    teacher_temperature: float = _only("mlm", "clm", default=1.0)

    def __post_init__(self) -> None:
        for key in dataclasses.fields(self):
            users = key.metadata.get("objectives", [self.name])
            if self.name not in users and getattr(self, key.name) != key.default:
                raise UserError(
                    f"objective.{key.name} is a setting of {' and '.join(users)}, not {self.name}."
                )
        share, temperature = self.teacher_share, self.teacher_temperature
        _require(0 < share <= 1, "objective.teacher_share", "within (0, 1]", share)
        _require(
            0 < temperature <= 100, "objective.teacher_temperature", "in (0, 100]", temperature
        )
        if not self.teacher and (share, temperature) != (1, 1):
            raise UserError("objective.teacher_share and teacher_temperature need a teacher.")
        _require_positive(self, "objective.", "temperature", "beta")
        _require_counts(self, "objective.", 0, "negatives", "stride")
        labels = list(self.labels)
        _require(len(set(labels)) == len(labels), "objective.labels", "all different", labels)
        ratios, shares = list(self.mask_ratios), list(self.row_shares)
        rising = ratios == sorted({round(ratio, 6) for ratio in ratios if 0 < ratio <= 1})
        _require(bool(ratios) and rising, "objective.mask_ratios", "rising, within (0, 1]", ratios)
        if len(ratios) > 1:
            fit = len(shares) == len(ratios) and all(1 <= share <= 1000 for share in shares)
            _require(fit, "objective.row_shares", "a count of 1 to 1000 for each ratio", shares)


@dataclass(frozen=True)
class DataConfig:
    """A source is a file, folder or glob; a list is one source; a mapping weighs several."""

    train: str | list[str] | dict[str, float] = REQUIRED
    eval: str | list[str] | None = None
    holdout: float = 0.0
    length: int = 2048
    text_field: str = "text"
    columns: dict[str, str] = field(default_factory=dict)
    shuffle: bool = True

    def __post_init__(self) -> None:
        _require(bool(self.train), "data.train", "a file, folder or glob", repr(self.train))
        _require_counts(self, "data.", 2, "length", most=_MOST_COUNT)
        usable = self.holdout == 0 or 1e-12 <= self.holdout <= 0.5
        _require(usable, "data.holdout", "0, or from 1e-12 to 0.5", self.holdout)
        for source, weight in self.train.items() if isinstance(self.train, dict) else ():
            _require(1e-38 < weight < 1e38, f"The weight of {source}", "above 0 and finite", weight)

    @property
    def train_sources(self) -> list[tuple[list[str], float]]:
        """Each source's patterns, with its weight."""
        if isinstance(self.train, dict):
            return [([pattern], weight) for pattern, weight in sorted(self.train.items())]
        return [(_listed(self.train), 1.0)]

    @property
    def eval_patterns(self) -> list[str]:
        return _listed(self.eval or [])


def _listed(patterns: str | list[str]) -> list[str]:
    return [patterns] if isinstance(patterns, str) else patterns


@dataclass(frozen=True)
class OptimizerConfig:
    name: Literal["adamw", "muon"] = "adamw"
    learning_rate: float = 3e-4
    schedule: Literal["wsd", "cosine", "linear"] = "wsd"
    warmup_steps: int = 0
    warmup_share: float = 0.0
    decay_share: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.95
    epsilon: float = 1e-8
    weight_decay: float = 0.1
    clip_norm: float | None = 1.0

    def __post_init__(self) -> None:
        _require_counts(self, "optimizer.", 0, "warmup_steps", "weight_decay", most=_MOST_COUNT)
        _require_counts(self, "optimizer.", 0, "decay_share", most=1)
        _require_positive(self, "optimizer.", "learning_rate", "epsilon", "clip_norm")
        for name in ("beta1", "beta2", "warmup_share"):
            value = getattr(self, name)
            _require(0 <= value < 1, f"optimizer.{name}", "at least 0 and below 1", value)
        if self.warmup_steps and self.warmup_share:
            raise UserError("Set optimizer.warmup_steps or optimizer.warmup_share, not both.")


@dataclass(frozen=True)
class LoraConfig:
    """A `rank` turns LoRA on. `alpha` defaults to twice that, and `targets` to all projections."""

    rank: int | None = None
    alpha: float | None = None
    targets: tuple[str, ...] | None = None
    export: Literal["merged", "adapter"] = "merged"

    def __post_init__(self) -> None:
        _require_counts(self, "lora.", 1, "rank", most=4096)
        _require_positive(self, "lora.", "alpha")
        _require(self.targets != (), "lora.targets", "one projection or more", [])
        if self.rank is None and (self.alpha or self.targets or self.export != "merged"):
            raise UserError("The lora keys need lora.rank.")


@dataclass(frozen=True)
class MeshConfig:
    """The size of each axis; -1 has it chosen."""

    replica: int = -1
    fsdp: int = -1
    tensor: int = -1


@dataclass(frozen=True)
class ClusterConfig:
    """How hosts find each other, where JAX cannot learn it from the scheduler."""

    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None

    def __post_init__(self) -> None:
        address = self.coordinator
        found = re.fullmatch(r".+:([0-9]{1,5})", address or "")
        has_port = address is None or bool(found and 0 < int(found[1]) < 1 << 16)
        _require(has_port, "cluster.coordinator", "HOST:PORT", address)
        _require_counts(self, "cluster.", 1, "processes")
        known = 0 <= (self.process_id or 0) < (self.processes or math.inf)
        _require(known, "cluster.process_id", "from 0 to cluster.processes - 1", self.process_id)


@dataclass(frozen=True)
class CheckpointConfig:
    every: int = 1000
    keep: int = 3
    keep_every: int | None = None

    def __post_init__(self) -> None:
        _require_counts(self, "checkpoint.", 1, "every", "keep", "keep_every")


@dataclass(frozen=True)
class EvalConfig:
    """`best` is the measure that picks the exported step: "auto", "last", or its name."""

    every: int | Literal["epoch"] = 1000
    batches: int | None = 8
    best: str = "auto"

    def __post_init__(self) -> None:
        _require_counts(self, "eval.", 1, "batches", *["every"] * (self.every != "epoch"))


@dataclass(frozen=True)
class LogConfig:
    every: int = 10
    wandb: str | None = None
    profile: tuple[int, int] | None = None
    peak_flops: float | None = None

    def __post_init__(self) -> None:
        _require_counts(self, "log.", 1, "every")
        _require_positive(self, "log.", "peak_flops")
        first, last = self.profile or (1, 1)
        _require(1 <= first <= last, "log.profile", "[first step, last step]", [first, last])


@dataclass(frozen=True)
class RunConfig:
    """`model` holds fields of a config.json: all of them, or changes to `init`'s or `branch`'s."""

    out: str = REQUIRED
    init: str | None = None
    branch: str | None = None
    model: dict[str, Any] = field(default_factory=dict)
    tokenizer: str | None = None
    steps: int | None = None
    epochs: float | None = None
    stop_at: int | None = None
    batch_size: int = 32
    accumulation: int = 1
    seed: int = 0
    dtype: Literal["float32", "bfloat16"] = "bfloat16"
    remat: Literal["auto", "none", "save_matmuls", "save_attention", "full"] = "auto"
    unroll: bool | Literal["auto"] = "auto"
    attention: str = "auto"
    distributed: bool = False
    objective: ObjectiveConfig = ObjectiveConfig()
    data: DataConfig = field(default_factory=DataConfig)
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoraConfig = LoraConfig()
    mesh: MeshConfig = MeshConfig()
    tpu: TpuConfig = field(default_factory=TpuConfig)
    cluster: ClusterConfig = ClusterConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    log: LogConfig = LogConfig()

    def __post_init__(self) -> None:
        _require_counts(self, "", 1, "steps", most=_MOST_COUNT)
        _require_counts(self, "", 1, "stop_at")
        _require_counts(self, "", 1, "batch_size", "accumulation", most=_MOST_ROWS)
        _require_counts(self, "", 0, "seed", most=2**32 - 1)
        _require_positive(self, "", "epochs")
        if (self.steps is None) == (self.epochs is None):
            raise UserError("Set one of steps and epochs.")
        if self.init and self.branch:
            raise UserError("Set init, for weights alone, or branch, for a whole run, not both.")
        if self.lora.rank and not (self.init or self.branch):
            raise UserError("LoRA needs init, the model to adapt.")
        if self.batch_size % self.accumulation:
            raise UserError(
                f"accumulation={self.accumulation} must divide batch_size={self.batch_size}."
            )
        if self.cluster != ClusterConfig() and not self.distributed:
            raise UserError("The cluster keys need distributed=true.")

    def total_steps(self, rows_per_epoch: int) -> int:
        steps = self.steps or math.ceil((self.epochs or 0) * rows_per_epoch / self.batch_size)
        _require(steps <= _MOST_COUNT, "epochs", f"within {_MOST_COUNT:,} steps", self.epochs)
        return steps

    def last_step(self, steps: int) -> int:
        """Where a run ends whose schedule has `steps`."""
        return min(steps, self.stop_at or steps)

    def flat(self) -> dict[str, Any]:
        """Every setting by its dotted key."""
        return flatten(dataclasses.asdict(self))


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key. A mixture's keys are paths, so it stays one value."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in ("data.train", "objective.sources"):
            flat |= flatten(value, f"{key}.")
        else:
            flat[key] = value
    return flat

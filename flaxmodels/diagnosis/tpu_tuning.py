"""Times splash attention under each choice of the `tpu` run keys, on one of this host's chips."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxmodels.attention import Window, backends
from flaxmodels.attention.api import checked_spec
from flaxmodels.configs.tpu import BLOCK_SIZES, TpuConfig
from flaxmodels.diagnosis.measurement import Measurement, forward_and_backward, measure
from flaxmodels.errors import UserError
from flaxmodels.ops import compiler, tpu
from flaxmodels.ops.device import target_device
from flaxmodels.ops.tpu.tiling import Tiling, choose_tiling

# The reference holds all scores at once. Beyond this length, `xla` in float32 stands in for it.
_LONGEST_REFERENCE = 2048


@dataclasses.dataclass(frozen=True)
class TuningShape:
    """The attention to tune for. The defaults are those of UltraBERT-150M's pretraining.

    Attributes:
        length: the tokens in a row.
        document_length: the mean length of the documents packed into a row, which is log-normal.
        band: how far a token of a band layer sees to each side.
        head_dim: the size of a head.
        heads: the number of heads.
        tokens: the least number of tokens in a batch, which keeps the chip busy.
    """

    length: int = 2048
    document_length: int = 1000
    band: int = 128
    head_dim: int = 128
    heads: int = 6
    tokens: int = 16_384

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if value < 1:
                raise UserError(f"{name} must be at least 1, not {value}.")


@dataclasses.dataclass(frozen=True)
class Trial:
    """One choice of run keys, measured on the "band" or the "global" layers."""

    layers: str
    keys: dict[str, int | bool]
    is_default: bool
    measurement: Measurement

    @property
    def is_fault(self) -> bool:
        """Returns whether the trial gave wrong results, or is the default and did not run."""
        ran = self.measurement.milliseconds is not None
        return self.measurement.status == "failed" and (ran or self.is_default)


def tune_tpu(shape: TuningShape | None = None) -> Iterator[Trial]:
    """Yields a trial for each distinct tiling of the band and of the global layers.

    A tiling that does not compile, as when its blocks exceed VMEM, is a failed trial.
    """
    shape = shape or TuningShape()
    rng = np.random.default_rng(0)
    rows = -(-shape.tokens // shape.length)
    size = rows, shape.length, shape.heads, shape.head_dim
    operands = [jnp.asarray(rng.standard_normal(size, np.float32), jnp.bfloat16) for _ in range(4)]
    ids = jnp.asarray([_packed_row(rng, shape) for _ in range(rows)])
    call = operands[0], operands[1], checked_spec(*operands[:2], segment_ids=ids)
    if backends.choose("tpu", *call) != "tpu":
        raise UserError(f"Splash attention cannot be tuned: {tpu.unsupported(*call)}.")

    # A band that spans the row is global attention, and takes the global keys.
    if shape.band < shape.length - 1:
        yield from _trials("band", (shape.band, shape.band), operands, ids)
    yield from _trials("global", None, operands, ids)


def winning_keys(trials: Iterable[Trial]) -> dict[str, int | bool]:
    """Returns the run keys of the fastest correct trial of each kind of layer."""
    passed = [trial for trial in trials if trial.measurement.status == "ok"]
    slowest_first = sorted(passed, key=lambda trial: -(trial.measurement.milliseconds or 0))
    winners = {trial.layers: trial.keys for trial in slowest_first}
    return {name: value for layers in sorted(winners) for name, value in winners[layers].items()}


def _trials(
    layers: str, window: Window | None, operands: list[jax.Array], ids: jax.Array
) -> Iterator[Trial]:
    spec = checked_spec(*operands[:2], window=window, segment_ids=ids)

    def tiling_under(config: TpuConfig) -> Tiling:
        with tpu.configured(config):
            return choose_tiling(operands[0], operands[1], spec)

    reference = "reference" if ids.shape[1] <= _LONGEST_REFERENCE else "xla"
    wide = (x.astype(jnp.float32) for x in operands)
    expected = jax.device_get(forward_and_backward(reference, window)(*wide, ids))
    # A training step's options set how much VMEM a kernel may use.
    options = compiler.options("training", target_device())
    program = forward_and_backward("tpu", window, compiler_options=options)

    default, tried = tiling_under(TpuConfig()), set()
    for settings in _candidates(layers):
        config = TpuConfig(**settings)
        if (tiling := tiling_under(config)) in tried:
            continue
        tried.add(tiling)
        with tpu.configured(config):
            measurement = measure(program, [*operands, ids], expected)
        keys = {f"tpu.{name}": value for name, value in settings.items()}
        yield Trial(layers, keys, tiling == default, measurement)


def _candidates(layers: str) -> list[dict[str, Any]]:
    if layers == "band":
        return [{"band_block": size} for size in BLOCK_SIZES]
    return [
        {"global_block": size, "fused_backward": fused}
        for size in BLOCK_SIZES
        for fused in (False, True)
    ]


def _packed_row(rng: np.random.Generator, shape: TuningShape) -> np.ndarray:
    # With a deviation of 1, the mean is e^0.5 times the median.
    lengths = rng.lognormal(np.log(shape.document_length) - 0.5, 1.0, shape.length)
    return 1 + np.searchsorted(np.ceil(lengths).cumsum(), np.arange(shape.length), "right")

"""LoRA adapters as PEFT stores them: their two files, and the weights that they stand for."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from flaxmodels.configs.errors import UserError
from flaxmodels.configs.fields import Positive, Size, checked
from flaxmodels.convert.folders import ADAPTER_CONFIG, Folder, json_bytes
from flaxmodels.convert.names import NameTable
from flaxmodels.convert.tensors import Tensor, read_safetensors

WEIGHTS = "adapter_model.safetensors"
# The adapted model's config. Under its usual name, transformers would look for whole weights.
MODEL_CONFIG = "model_config.json"
TASK_TYPES = {
    "none": "FEATURE_EXTRACTION",
    "causal-lm": "CAUSAL_LM",
    "sequence-classification": "SEQ_CLS",
    "token-classification": "TOKEN_CLS",
    "question-answering": "QUESTION_ANS",
}

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
# With any of these, the update is not scale × B A on the base's own weights.
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "alpha_pattern",
    "arrow_config",
    "fan_in_fan_out",
    "layer_replication",
    "rank_pattern",
    "use_dora",
    "use_qalora",
)


def adapter_files(
    tensors: Iterable[tuple[str, np.ndarray]], settings: Mapping[str, Any]
) -> dict[str, bytes]:
    """For tensors named as the modules of transformers' model are, and `LoraConfig`'s keys."""
    stored = {_PREFIX + name: np.ascontiguousarray(tensor) for name, tensor in tensors}
    return {
        WEIGHTS: safetensors.numpy.save(stored, metadata={"format": "pt"}),
        ADAPTER_CONFIG: json_bytes({"peft_type": "LORA", "inference_mode": True, **settings}),
    }


class Adapter:
    """An adapter's `settings`, and its tensors by their names in the table's spelling."""

    def __init__(self, folder: Folder, table: NameTable) -> None:
        self._label, self.settings = folder.label, folder.read_json(ADAPTER_CONFIG)
        self._scale = self._read_scale()
        self.whole: dict[str, Tensor] = {}
        self._factors: dict[str, dict[str, Tensor]] = {}
        for stored, tensor in read_safetensors(folder, WEIGHTS).items():
            name = table.canonical(stored.removeprefix(_PREFIX).replace(".base_layer.", "."))
            if match := _FACTOR.fullmatch(name):
                self._factors.setdefault(f"{match[1]}.weight", {})[match[2]] = tensor
            else:
                self.whole[name] = tensor

    def merged(self, base: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The base's tensors with the adapter's laid over them. Each is merged when it is read."""
        tensors = {**base, **self.whole}
        for name, factors in self._factors.items():
            outputs, inputs = (*tensors[name].shape, 0)[:2] if name in tensors else (0, 0)
            expected = {"A": (self.settings["r"], inputs), "B": (outputs, self.settings["r"])}
            if {key: factor.shape for key, factor in factors.items()} != expected:
                raise UserError(f"The adapter {self._label} does not fit its base at {name}.")
            rows = _MergedRows(tensors[name], factors["A"], factors["B"], self._scale)
            tensors[name] = tensors[name]._replace(rows=rows)
        return tensors

    def _read_scale(self) -> float:
        settings = self.settings
        refused = [key for key in _UNSUPPORTED if settings.get(key)]
        refused += ["peft_type"] * (settings.get("peft_type") != "LORA")
        # The other ways to start, such as PiSSA, change the base.
        if settings.get("init_lora_weights", True) not in (True, False, "gaussian", "orthogonal"):
            refused.append("init_lora_weights")
        for key in refused:
            raise UserError(
                f"{self._label} has {key}={settings.get(key)}, and only plain LoRA is supported. "
                "Merge it with PEFT first."
            )
        rank = checked("r", settings.get("r"), Size)
        alpha = checked("lora_alpha", settings.get("lora_alpha"), Positive)
        return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


@dataclasses.dataclass(frozen=True)
class _MergedRows:
    base: Tensor
    down: Tensor
    up: Tensor
    scale: float

    def __getitem__(self, rows: slice) -> np.ndarray:
        base, up = (each.read(rows.start, rows.stop) for each in (self.base, self.up))
        down = self.down.read(0, self.down.shape[0])
        update = self.scale * up.astype(np.float32) @ down.astype(np.float32)
        # In float32, which the reader rounds once, to the dtype that it is asked for.
        return base.astype(np.float32) + update

"""LoRA adapters as PEFT stores them: their two files, and the weights that they stand for."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from flaxmodels.configs.fields import Positive, Width, checked
from flaxmodels.convert.copying import Tensor
from flaxmodels.convert.names import NameTable
from flaxmodels.convert.stored import faults_of
from flaxmodels.convert.tensors import read_safetensors
from flaxmodels.errors import UserError
from flaxmodels.io.folders import Folder
from flaxmodels.io.layout import ADAPTER_CONFIG
from flaxmodels.io.writing import json_bytes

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
    """Returns PEFT's files for `tensors` under transformers' names, and LoRA's `settings`."""
    stored = {_PREFIX + name: np.ascontiguousarray(tensor) for name, tensor in tensors}
    return {
        WEIGHTS: safetensors.numpy.save(stored, metadata={"format": "pt"}),
        ADAPTER_CONFIG: json_bytes({"peft_type": "LORA", "inference_mode": True, **settings}),
    }


class Adapter:
    """An adapter's `settings`, and its tensors by their names in the table's spelling."""

    def __init__(self, folder: Folder, table: NameTable) -> None:
        self._label, self.settings = folder.label, folder.read_json(ADAPTER_CONFIG)
        self._check_is_plain()
        self._rank = checked("the adapter's r", self.settings.get("r"), Width)
        alpha = checked("the adapter's lora_alpha", self.settings.get("lora_alpha"), Positive)
        self._scale = alpha / self._rank ** (0.5 if self.settings.get("use_rslora") else 1)
        self.whole: dict[str, Tensor] = {}
        self._factors: dict[str, dict[str, Tensor]] = {}
        for stored, tensor in read_safetensors(folder, WEIGHTS).items():
            name = table.canonical(stored.removeprefix(_PREFIX).replace(".base_layer.", "."))
            if table.is_skipped(name):
                continue
            if match := _FACTOR.fullmatch(name):
                self._factors.setdefault(f"{match[1]}.weight", {})[match[2]] = tensor
            else:
                self.whole[name] = tensor

    def merged(self, base: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Lays the adapter's tensors over those of `base`. Each is merged when it is read."""
        tensors = {**base, **self.whole}
        for name, factors in self._factors.items():
            outputs, inputs = (*tensors[name].shape, 0, 0)[:2] if name in tensors else (0, 0)
            for key, shape in {"A": (self._rank, inputs), "B": (outputs, self._rank)}.items():
                for fault in faults_of(f"lora_{key} of {name}", shape, factors.get(key)):
                    raise UserError(
                        f"The adapter {self._label} does not fit its base: {fault}. Give the "
                        "model that it was trained on as its base."
                    )
            tensors[name] = _Merged(tensors[name], factors["A"], factors["B"], self._scale)
        return tensors

    def _check_is_plain(self) -> None:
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


class _Merged(Tensor):
    def __init__(self, base: Tensor, down: Tensor, up: Tensor, scale: float) -> None:
        super().__init__(base.name, base.shape, base.dtype)
        self._base, self._down, self._up, self._scale = base, down, up, scale

    def read(self, start: int, stop: int) -> np.ndarray:
        """In float32, which the reader rounds once, to the dtype that it is asked for."""
        base, up = (each.read(start, stop).astype(np.float32) for each in (self._base, self._up))
        down = self._down.read(0, self._down.shape[0]).astype(np.float32)
        return base + self._scale * up @ down

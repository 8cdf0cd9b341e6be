"""OpenVINO as a contestant, on the encoder that it has converted from transformers."""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.files import written_once
from benchmarks.harness.rows import Call
from benchmarks.inputs import models

_PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}


def encoder(ids: np.ndarray, dtype: str) -> Call:
    """Returns a call of the encoder, which stays in float32 on a CPU without bfloat16.

    The input's shape is left dynamic, since fixing it gains nothing.
    """
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": _PRECISIONS[dtype]}
    # By default it would leave the second thread of each core idle.
    settings |= {"ENABLE_HYPER_THREADING": "YES", "INFERENCE_NUM_THREADS": str(os.cpu_count())}
    model = _openvino().Core().compile_model(_converted() / "model.xml", "CPU", settings)
    request = model.create_infer_request()
    return lambda: request.infer([ids], share_outputs=True)[0]


def _openvino() -> Any:
    # Unable to import its telemetry, OpenVINO takes a stub that sends nothing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


@written_once
def _converted(folder: Path) -> None:
    import torch
    from transformers import AutoModel

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModel.from_pretrained(models.ultrabert())

        def forward(self, ids: Any) -> Any:
            return self.model(ids).last_hidden_state

    # Longer than the window, or the trace would leave the band's mask out.
    example, openvino = torch.ones(2, 140, dtype=torch.int32), _openvino()
    with torch.no_grad():
        traced = torch.jit.trace(Encoder().eval(), example, check_trace=False)
    model = openvino.convert_model(traced, example_input=example)
    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)

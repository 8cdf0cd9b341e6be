"""UltraBERT-150M's training step, lowered for 256 TPU chips that are not there.

Lowering checks shapes, shardings and Pallas's rules for TPUs. It stops short of the TPU compiler.
"""

import collections
import re

import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from flaxmodels.configs.run_files import load_run_config
from flaxmodels.sharding import MESH_AXES
from flaxmodels.train.step import TrainStep


@pytest.mark.parametrize(
    ("preset", "length", "mesh_shape"),
    [("ultrabert-150m", 2048, (16, 16, 1)), ("ultrabert-150m-32k", 32_768, (16, 8, 2))],
)
def test_the_step_calls_splash_forward_and_backward(preset, length, mesh_shape):
    config = load_run_config(preset, ["remat=save_attention"])
    assert config.data.length == length
    chip = AbstractDevice("TPU v5", 2, "tpu")
    mesh = AbstractMesh(mesh_shape, MESH_AXES, (AxisType.Auto,) * 3, abstract_device=chip)
    program = TrainStep(config, mesh).lower("tpu").as_text()

    assert "mhlo.num_partitions = 256" in program
    calls = [line for line in program.splitlines() if "@tpu_custom_call" in line]
    kernels = collections.Counter(re.search(r"splash_mha_(fwd|dq|dkv)", call)[1] for call in calls)
    # The band and the global layers each have their own kernels.
    assert min(kernels[name] for name in ("fwd", "dq", "dkv")) >= 2
    # The policy keeps attention's output, so that the forward kernels do not run again.
    assert kernels["fwd"] == kernels["dq"]
    assert not re.search(rf"tensor<(\d+x){{2,}}{length}x{length}x(f32|bf16|i1)>", program)

import dataclasses

import jax
import pytest

from flaxmodels.axes import WEIGHT_AXES, Axes
from flaxmodels.errors import UserError
from flaxmodels.sharding import make_mesh, mesh_shape, param_shardings


@pytest.mark.parametrize(
    ("devices", "slices", "asked", "shape"),
    [
        (1, 1, {}, (1, 1, 1)),
        (6, 1, {}, (3, 2, 1)),
        (256, 1, {}, (16, 16, 1)),
        (256, 1, {"tensor": 2}, (16, 8, 2)),
        (16, 4, {}, (4, 4, 1)),
        (8, 1, {"replica": 2}, (2, 4, 1)),
        (8, 1, {"fsdp": 2}, (4, 2, 1)),
        (8, 1, {"replica": 1, "fsdp": 2}, (1, 2, 4)),
    ],
)
def test_open_axes_are_chosen(devices, slices, asked, shape):
    assert mesh_shape(devices, slices, "tpu", **asked) == shape


@pytest.mark.parametrize(
    "asked",
    [{"fsdp": 3}, {"fsdp": 16}, {"tensor": 16}, {"tensor": 0}, {"replica": -2}, {"fsdp": 8}],
)
def test_a_mesh_that_does_not_fit_two_slices_of_four_is_refused(asked):
    with pytest.raises(UserError, match=r"mesh|slices"):
        mesh_shape(8, 2, "tpu", **asked)


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    slice_index: int
    process_index: int = 0
    platform: str = "gpu"
    device_kind: str = "card"


def test_only_the_replica_axis_crosses_slices():
    mesh = make_mesh(fsdp=2, tensor=2, devices=[Device(n, n % 2) for n in range(16)])
    slices = [{device.slice_index for device in replica.flat} for replica in mesh.devices]
    assert slices == [{0}, {0}, {1}, {1}]


def spec_of(module, name, *shape):
    tree = {"layers": {module: {name: jax.ShapeDtypeStruct(shape, "float32")}}}
    (sharding,) = jax.tree.leaves(param_shardings(tree, make_mesh(fsdp=4, tensor=2)))
    return tuple(sharding.spec) + (None,) * (len(shape) - len(sharding.spec))


@pytest.mark.parametrize(
    ("weight", "spec"),
    [
        (("k_proj", "kernel", 3, 8, 2, 4), (None, "fsdp", "tensor", None)),
        (("o_proj", "kernel", 3, 2, 4, 8), (None, "tensor", None, "fsdp")),
        (("decoder", "embedding", 6, 8), ("tensor", "fsdp")),
        (("dense", "kernel", 8, 8), ("fsdp", None)),
        (("mlp_norm", "scale", 4096, 4096), (None, None)),
        (("router", "kernel", 3, 8, 4), (None, None, None)),
    ],
)
def test_a_weight_is_split_by_its_axes(weight, spec):
    assert spec_of(*weight) == spec


def test_a_large_weight_needs_an_entry(monkeypatch):
    with pytest.raises(UserError, match=r"layers/mixer/kernel .* flaxmodels\.axes\.WEIGHT_AXES"):
        spec_of("mixer", "kernel", 4, 1024, 1024)
    monkeypatch.setitem(WEIGHT_AXES, "mixer", Axes(("embed",), ("mlp",)))
    assert spec_of("mixer", "kernel", 4, 1024, 1024) == (None, "fsdp", "tensor")


def test_a_weight_with_a_name_of_its_own_goes_by_that_name(monkeypatch):
    with pytest.raises(UserError, match="Add 'w_up' to"):
        spec_of("up_proj", "w_up", 2, 8, 1024, 1024)
    monkeypatch.setitem(WEIGHT_AXES, "w_up", Axes(("embed",), ("mlp",)))
    assert spec_of("moe", "w_up", 2, 8, 1024, 1024) == (None, None, "fsdp", "tensor")

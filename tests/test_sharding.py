import dataclasses

import pytest

from flaxmodels.errors import UserError
from flaxmodels.sharding import make_mesh, mesh_shape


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

"""Two processes save and load each format, on a mesh that spans both."""

import socket
import subprocess
import sys

import pytest

from tests.support.checkpoints import tiny_loaded

PROGRAM = """
import sys
import jax
import numpy as np

address, index = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(
    address, 2, int(index), cluster_detection_method="deactivate", coordinator_bind_address=address
)

import flaxmodels as fm
from flaxmodels.loading.loaded_model import to_host
from flaxmodels.sharding import make_mesh

for format, quantize in [("transformers", None), ("orbax", None), ("orbax", "int8")]:
    whole = fm.load("source", quantize=quantize)
    spread = fm.load("source", quantize=quantize, mesh=make_mesh())
    spread.save("out", format=format, overwrite=True)
    found = fm.load("out", mesh=make_mesh())
    assert not any(leaf.is_fully_addressable for leaf in jax.tree.leaves(found.params))
    jax.tree.map(np.testing.assert_array_equal, jax.tree.map(to_host, found.params), whole.params)
"""


@pytest.mark.slow
def test_every_format_is_saved_and_loaded_across_hosts(tmp_path):
    tiny_loaded().save(tmp_path / "source")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    hosts = [
        subprocess.Popen([sys.executable, "-c", PROGRAM, address, index], cwd=tmp_path)
        for index in "01"
    ]
    try:
        assert [host.wait(600) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()

"""What the tests of several back ends share."""

import contextlib
from unittest import mock

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractDevice

# Each token's largest error, relative to the largest value in the reference.
TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2, "float16": 3e-3}


@contextlib.contextmanager
def accelerator_tiling():
    """Within this, the xla back end cuts up its work as it does on an accelerator."""
    card = AbstractDevice("NVIDIA A100", 108, "gpu")
    with mock.patch("flaxmodels.attention.tiling.target_device", return_value=card):
        yield


def output_and_gradients(attend, query, key, value, d_output):
    output, pull_back = jax.vjp(attend, query, key, value)
    return output, *pull_back(d_output)


def assert_matches(found, expected, dtype):
    """Holds an output, and any gradients after it, to the reference's."""
    assert len(found) == len(expected)
    for name, actual, wanted in zip(("output", "dq", "dk", "dv"), found, expected, strict=False):
        assert actual.dtype == dtype
        # A query with one key has no gradient at all, so the inputs' scale of 1 is the least.
        limit = TOLERANCES[dtype] * max(1.0, float(np.abs(wanted).max()))
        np.testing.assert_allclose(actual.astype(np.float32), wanted, 0, limit, False, name)


def equations(jaxpr, primitive):
    """Returns every use of a primitive in a jaxpr, at any depth."""
    found = [each for each in jaxpr.eqns if each.primitive.name == primitive]
    inner = (x for each in jaxpr.eqns for x in jaxprs_in_params(each.params))
    return found + [each for x in inner for each in equations(x, primitive)]

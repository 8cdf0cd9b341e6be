"""The hardware's limits, in whichever framework does better: arithmetic, and reading memory."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.harness.rows import Call, Contestant, Row, peer
from benchmarks.harness.setting import by_device, device, usual_dtype


def rows() -> Iterator[Row]:
    size, columns = by_device(2048, 8192), 2**16
    for name, shape, work, unit in [
        ("matmul", (size, size, size), 2 * size**3, "FLOP"),
        ("read", (1, 2 * size, columns), 2 * size * columns * by_device(4, 2), "bytes"),
    ]:
        in_jax = Contestant("jax", "jax", partial(_in_jax, *shape))
        others = [peer("torch", _in_torch, *shape)]
        others += [peer("numpy", _in_numpy, *shape)] if device() == "cpu" else []
        yield Row(name, [in_jax, *others], work, unit)


def _in_numpy(height: int, depth: int, width: int) -> Call:
    left, right = (np.ones((size, depth), np.float32) for size in (height, width))
    return partial(np.matmul, left, right.T, out=np.empty((height, width), np.float32))


def _in_jax(height: int, depth: int, width: int) -> Call:
    import jax
    import jax.numpy as jnp

    left, right = (jnp.ones((size, depth), usual_dtype()) for size in (height, width))
    return partial(jax.jit(jnp.inner), left, right)


def _in_torch(height: int, depth: int, width: int) -> Call:
    import torch

    kind = {"dtype": getattr(torch, usual_dtype()), "device": device()}
    return partial(torch.inner, *(torch.ones(size, depth, **kind) for size in (height, width)))

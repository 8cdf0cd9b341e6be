"""One attention call with UltraBERT's 6 heads of 128, beside flex attention, SDPA and cuDNN."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness.rows import Call, Contestant, Row, ours, peer, portable
from benchmarks.harness.setting import device, is_rehearsal, scaled, target

_TOKENS, _HEADS, _HEAD_DIM, _RADIUS = 65_536, 6, 128, 128
_TARGETS = {"band": {"flex": 2}, "global": {"cudnn": 1}}


@dataclasses.dataclass(frozen=True)
class _Job:
    mask: str  # "band", "global", or "packed": global within texts of mixed length.
    length: int
    backward: bool

    @property
    def shape(self) -> tuple[int, int]:
        return _TOKENS // self.length, scaled(self.length)

    def operands(self) -> Iterator[np.ndarray]:
        """Yields query, key, value and the output's gradient: [batch, time, heads, head_dim]."""
        rng = np.random.default_rng(0)
        shape = *self.shape, _HEADS, _HEAD_DIM
        return (rng.standard_normal(shape, np.float32) for _ in range(4))

    def segment_ids(self) -> np.ndarray:
        lengths = np.random.default_rng(0).lognormal(5.5, 1, _TOKENS // 64).astype(int)
        ids = np.repeat(np.arange(1, len(lengths) + 1, dtype=np.int32), lengths)
        return ids[: scaled(_TOKENS)].reshape(self.shape)


def rows() -> Iterator[Row]:
    if target() == "cpu":
        return
    jobs = [_Job("band", length, True) for length in (2048, 8192, 32_768)]
    jobs += [_Job("band", 8192, False), _Job("global", 8192, False), _Job("global", 8192, True)]
    for job in [*jobs, _Job("packed", 8192, True)]:
        contestants = [ours(_in_jax, job, "auto"), *portable(_in_jax, job)]
        # A CPU has neither flex attention's backward pass nor cuDNN, so a rehearsal has stand-ins.
        flex = _sdpa if is_rehearsal() and job.backward else _flex
        contestants.append(peer("flex-compiled", _in_torch, job, flex))
        if job.length == 8192 and job.mask != "packed" and target() == "cuda":
            cudnn = "xla" if is_rehearsal() else "cudnn"
            contestants += [
                Contestant("cudnn", "jax", functools.partial(_in_jax, job, cudnn)),
                peer("sdpa", _in_torch, job, _sdpa),
            ]
        passes = "forward-backward" if job.backward else "forward"
        name, targets = f"{job.mask}-{job.length}-{passes}", _TARGETS.get(job.mask, {})
        yield Row(name, contestants, scaled(_TOKENS), tolerance=1e-2, targets=targets)


def _in_jax(job: _Job, backend: str) -> Call:
    import jax
    import jax.numpy as jnp

    from flaxmodels.attention import attention

    window = (_RADIUS, _RADIUS) if job.mask == "band" else None

    @jax.jit
    def run(segment_ids: Any, *operands: jax.Array) -> Any:
        attend = functools.partial(
            attention, window=window, segment_ids=segment_ids, backend=backend
        )
        if not job.backward:
            return attend(*operands[:3])
        output, pull_back = jax.vjp(attend, *operands[:3])
        return output, *pull_back(operands[3])

    segment_ids = jnp.asarray(job.segment_ids()) if job.mask == "packed" else None
    operands = [jnp.asarray(x).astype(jnp.bfloat16) for x in job.operands()]
    return lambda: run(segment_ids, *operands)


def _in_torch(job: _Job, kernel: Callable[..., Callable[..., Any]]) -> Call:
    import torch

    *inputs, d_output = (
        torch.from_numpy(x).to(device()).bfloat16().transpose(1, 2).requires_grad_(job.backward)
        for x in job.operands()
    )
    ids = torch.from_numpy(job.segment_ids()).to(device())
    rules = {
        "band": lambda row, head, i, j: (i - j).abs() <= _RADIUS,
        "packed": lambda row, head, i, j: ids[row, i] == ids[row, j],
    }
    # Masks are built once, outside the timed call, although ours is worked out within it.
    attend = kernel(rules.get(job.mask), len(ids) if job.mask == "packed" else 1, job.shape[1])

    def run() -> list[Any]:
        output = attend(*inputs)
        gradients = torch.autograd.grad(output, inputs, d_output) if job.backward else ()
        return [x.transpose(1, 2) for x in (output, *gradients)]

    return run


def _flex(rule: Any, batch: int, length: int) -> Callable[..., Any]:
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = rule and torch.compile(create_block_mask)(rule, batch, None, length, length, device())
    compiled = torch.compile(flex_attention, mode="max-autotune-no-cudagraphs")
    return functools.partial(compiled, block_mask=mask)


def _sdpa(rule: Any, batch: int, length: int) -> Callable[..., Any]:
    import torch
    from torch.nn.attention.flex_attention import create_mask

    mask = rule and create_mask(rule, batch, 1, length, length, device())
    return functools.partial(torch.nn.functional.scaled_dot_product_attention, attn_mask=mask)

"""Keeps the devices busy: a batch is under way while the one before it is awaited."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax

from flaxmodels.loading import LoadedModel
from flaxmodels.pipelines.packing import Batch

Tag = TypeVar("Tag")

# A CPU runs each thread's programs in turn, and their many small steps leave cores idle. So two
# threads run a batch each, unless the batches are large enough for their memory to matter.
_CPU_THREADS, _MOST_TOKENS_ON_A_THREAD = 2, 4096


def overlapped(
    model: LoadedModel,
    launch: Callable[[Batch], Callable[[], Iterable[Any]]],
    batches: Iterable[tuple[Batch, Tag]],
) -> Iterator[tuple[Batch, Tag, Iterable[Any]]]:
    """Each batch and its tag, in order, with the results of `launch(batch)()` under the mesh."""

    def start(batch: Batch) -> Callable[[], Iterable[Any]]:
        with model.under_mesh():
            return launch(batch)

    def run(batch: Batch) -> list[Any]:
        return list(start(batch)())

    # Programs that span devices must reach them all in one order, so they stay on this thread.
    arrays = (x for x in jax.tree.leaves(model.params) if isinstance(x, jax.Array))
    alone = (model.mesh is None or model.mesh.size == 1) and all(
        len(x.devices()) == 1 for x in arrays
    )
    has_threads = alone and jax.default_backend() == "cpu"
    running: collections.deque[tuple[Batch, Tag, Callable[[], Iterable[Any]]]] = collections.deque()
    threads = ThreadPoolExecutor(_CPU_THREADS, "batch")
    try:
        for batch, tag in batches:
            on_thread = has_threads and batch.input_ids.size <= _MOST_TOKENS_ON_A_THREAD
            wait = threads.submit(run, batch).result if on_thread else start(batch)
            running.append((batch, tag, wait))
            while len(running) > (_CPU_THREADS if on_thread else 1):
                first, its_tag, wait = running.popleft()
                yield first, its_tag, wait()
        for batch, tag, wait in running:
            yield batch, tag, wait()
    finally:
        threads.shutdown(cancel_futures=True)

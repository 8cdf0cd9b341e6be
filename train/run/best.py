"""Which step of a run is its best.

Each checkpoint records its own held-out measures, and the best one is never deleted. So a resumed
run finds its best step among those on disk, and no other file can disagree with them.
"""

import dataclasses
import math
from collections.abc import Iterable

from flaxmodels.errors import UserError
from flaxmodels.train.run.checkpoints import CheckpointMetadata

_LOWER_IS_BETTER = ("loss", "mse", "mae", "error", "entropy", "divergence")


@dataclasses.dataclass
class Best:
    """Holds the `metadata` of the step that is best by the logs' `measure`, and then by loss."""

    measure: str
    metadata: CheckpointMetadata | None = None

    def consider(self, candidates: Iterable[CheckpointMetadata]) -> bool:
        """Keeps the best of `candidates` if it is the best so far, and returns whether it is."""
        before = self.metadata
        for metadata in candidates:
            if self._merit(metadata) > self._merit(self.metadata):
                self.metadata = metadata
        return self.metadata is not before

    def unknown(self, measures: Iterable[str]) -> UserError:
        """Returns the error for a `measure` that is none of the run's `measures`."""
        names = ", ".join(name.removeprefix("eval_") for name in measures if "eval_" in name)
        return UserError(
            f"eval.best is auto, last or one of {names}, not {self.measure.removeprefix('eval_')}. "
            "The run is saved: correct it to resume."
        )

    def _merit(self, metadata: CheckpointMetadata | None) -> tuple[float, float]:
        if metadata is None or self.measure not in metadata.held_out:
            return -math.inf, -math.inf
        falls = any(word in _LOWER_IS_BETTER for word in self.measure.split("_"))
        value, loss = metadata.held_out[self.measure], metadata.held_out.get("eval_loss", math.inf)
        return -value if falls else value, -loss

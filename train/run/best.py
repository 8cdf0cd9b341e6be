"""Which step of a run is its best.

Each checkpoint records its own held-out measures, and the best one is never deleted. So a resumed
run finds its best step among those on disk, and no other file can disagree with them.
"""

import dataclasses
import math
from collections.abc import Iterable

from flaxmodels.errors import UserError
from flaxmodels.train.run.checkpoints import Record

_LOWER_IS_BETTER = ("loss", "mse", "mae", "error", "entropy", "divergence")


@dataclasses.dataclass
class Best:
    """Holds the `record` that is best by `measure`, its name in the logs, and then by its loss."""

    measure: str
    record: Record | None = None

    def consider(self, records: Iterable[Record]) -> bool:
        """Whether one of the records is the new best."""
        before = self.record
        for record in records:
            if self._merit(record) > self._merit(self.record):
                self.record = record
        return self.record is not before

    def unknown(self, measures: Iterable[str]) -> UserError:
        names = ", ".join(name.removeprefix("eval_") for name in measures if "eval_" in name)
        return UserError(
            f"eval.best is auto, last or one of {names}, not {self.measure.removeprefix('eval_')}. "
            "The run is saved: correct it to resume."
        )

    def _merit(self, record: Record | None) -> tuple[float, float]:
        if record is None or self.measure not in record.held_out:
            return -math.inf, -math.inf
        falls = any(word in _LOWER_IS_BETTER for word in self.measure.split("_"))
        value, loss = record.held_out[self.measure], record.held_out.get("eval_loss", math.inf)
        return -value if falls else value, -loss

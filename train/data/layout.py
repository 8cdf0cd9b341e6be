"""Which rows of a batch go to which device, and how their arrays become one global batch."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from flaxmodels.errors import UserError
from flaxmodels.sharding import RULES, batch_shards

Arrays = dict[str, np.ndarray]
# Arrays on the host or on the devices, or their shapes.
Batch = dict[str, Any]


class BatchLayout:
    """A batch is cut into micro-batches, and each of those into one group of rows for each shard.

    Every array of a batch is [micro-batch, all groups' first axes joined, ...].
    """

    def __init__(self, batch_size: int, accumulation: int, mesh: Mesh | AbstractMesh) -> None:
        self.batch_size, self.accumulation = batch_size, accumulation
        self.shards = batch_shards(mesh)
        self.rows, rest = divmod(batch_size, accumulation * self.shards)
        if rest:
            raise UserError(
                f"batch_size={batch_size} must be a multiple of accumulation × mesh.replica × "
                f"mesh.fsdp = {accumulation} × {mesh.shape['replica']} × {mesh.shape['fsdp']}."
            )
        self.sharding = NamedSharding(mesh, PartitionSpec(None, RULES["batch"]))

    def local_shards(self) -> list[int]:
        """Returns the shards that this host's devices hold."""
        places = self.sharding.addressable_devices_indices_map((1, self.shards)).values()
        return sorted({place[1].start or 0 for place in places})  # type: ignore[index]

    def local_rows(self) -> list[int]:
        """Returns this host's rows of a batch, group by group."""
        return [
            (micro * self.shards + shard) * self.rows + row
            for shard in self.local_shards()
            for micro in range(self.accumulation)
            for row in range(self.rows)
        ]

    def abstract(self, group: Arrays) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the shapes of a batch whose groups are like `group`."""
        return {
            name: jax.ShapeDtypeStruct(
                (self.accumulation, self.shards * len(x), *x.shape[1:]),
                x.dtype,
                sharding=self.sharding,
            )
            for name, x in group.items()
        }

    def assemble(
        self, examples: Sequence[Any], collate: Callable[[Sequence[Any]], Arrays]
    ) -> dict[str, jax.Array]:
        """Returns the global batch of the `examples` of `local_rows`. `collate` makes a group."""
        groups = [
            collate(examples[at : at + self.rows]) for at in range(0, len(examples), self.rows)
        ]
        micro = self.accumulation
        by_shard = {
            shard: groups[number * micro : (number + 1) * micro]
            for number, shard in enumerate(self.local_shards())
        }

        def array(name: str, shape: tuple[int, ...]) -> jax.Array:
            def part(place: Any) -> np.ndarray:
                shard = (place[1].start or 0) * self.shards // shape[1]
                return np.stack([group[name] for group in by_shard[shard]])

            return jax.make_array_from_callback(shape, self.sharding, part)

        return {name: array(name, x.shape) for name, x in self.abstract(groups[0]).items()}

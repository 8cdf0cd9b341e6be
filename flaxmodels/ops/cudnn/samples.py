"""Small calls that together reach every path of the cuDNN back end, for checking a card."""

from typing import Any, NamedTuple

import numpy as np

from flaxmodels.ops.cudnn import LONGEST_DENSE_MASK


class Sample(NamedTuple):
    """The shapes of the queries and of the keys, and the other arguments of `attention`."""

    query: tuple[int, int, int, int]
    key: tuple[int, int, int, int]
    options: dict[str, Any]


def _sample(
    length: int, *rows: list[int], window: Any = None, key_heads: int = 2, head_dim: int = 128
) -> Sample:
    """Each of `rows` lists the lengths of its documents, and is padded after them."""
    options = {"window": window}
    if rows:
        ids = [np.repeat(np.arange(len(row)) + 1, row) for row in rows]
        options["segment_ids"] = np.stack([np.pad(x, (0, length - len(x))) for x in ids])
    return Sample((2, length, 2, head_dim), (2, length, key_heads, head_dim), options)


_LONG = LONGEST_DENSE_MASK + 128

# Run each with gradients and also without, since the kernels differ, and only a call without
# gradients is packed. Leave out the samples that `unsupported` refuses on the card.
SAMPLES = {
    "global": _sample(256, head_dim=64),
    "band": _sample(500, window=(128, 128)),
    "causal_window_of_wide_heads": _sample(384, window=(99, 0), key_heads=1, head_dim=256),
    "packed": _sample(250, [100, 150], [7]),
    "packed_band": _sample(512, [129, 300, 60], [3], window=(128, 128)),
    "packed_band_of_wide_heads": _sample(384, [200, 184], [77], window=(64, 64), head_dim=256),
    "packed_causal": _sample(256, [100, 156], [200], window=(None, 0), key_heads=1),
    "long_packed_band": _sample(_LONG, [900, 1200], [77], window=(128, 128)),
    "long_padded": _sample(_LONG, [_LONG], [333], head_dim=64),
    "long_packed_causal_window": _sample(_LONG, [5, 900, 1200], [77], window=(700, 0)),
}

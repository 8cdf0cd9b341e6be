"""Which tokens see which, from a checkpoint's config and tokenizer alone."""

import dataclasses
import functools
import logging
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxmodels.convert.folders import HUB_OPTIONS, open_folder
from flaxmodels.errors import UserError, check_choice
from flaxmodels.loading.adapter import with_base
from flaxmodels.loading.inputs import max_length
from flaxmodels.ops.mask import Tokens, Window, visible
from flaxmodels.tokenizer import Tokenizer
from flaxmodels.tokenizer.inputs import check_text

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Mask:
    """What the `layers` of one type let each of `tokens` see."""

    layer_type: str
    layers: tuple[int, ...]
    window: Window
    tokens: tuple[str, ...]

    def array(self) -> np.ndarray:
        """Booleans [query, key]."""
        return self.shares(len(self.tokens)) > 0

    def tokens_per_cell(self, most_cells: int) -> int:
        return -(-len(self.tokens) // most_cells)

    def shares(self, most_cells: int) -> np.ndarray:
        """The mask in at most so many cells a side: the share of each cell's pairs that see."""
        return np.asarray(_shares(len(self.tokens), self.tokens_per_cell(most_cells), self.window))


def attention_masks(
    model: str | os.PathLike[str],
    text: str,
    *,
    base: str | os.PathLike[str] | None = None,
    **hub_options: Any,
) -> list[Mask]:
    """The mask of each type of layer, for a text. Keywords are `load`'s; no weights are loaded."""
    for name in hub_options:
        check_choice("An option of attention_masks", name, ("base", *HUB_OPTIONS))
    check_text(text, "The text")
    folder = with_base(open_folder(model, **hub_options), base, hub_options)
    config = folder.read_config()
    if folder.has("tokenizer.json"):
        tokenizer = Tokenizer.from_folder(folder)
        tokens = tokenizer.batch_decode([[each] for each in tokenizer.encode(text)])
    else:
        logger.warning(f"{folder.label} has no tokenizer.json, so each word stands for a token.")
        tokens = text.split()
    if not 0 < len(tokens) <= max_length(config):
        raise UserError(
            f"The text has {len(tokens):,} tokens; the model takes 1 to {max_length(config):,}."
        )
    types = config.layer_types
    return [
        Mask(
            layer_type,
            tuple(index for index, each in enumerate(types) if each == layer_type),
            config.window(layer_type),
            tuple(tokens),
        )
        for layer_type in sorted(set(types), reverse=True)
    ]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _shares(length: int, per_cell: int, window: Window) -> jax.Array:
    positions = jnp.arange(length + -length % per_cell).reshape(-1, per_cell)
    real = positions < length
    cells = Tokens(real.astype(jnp.int32), positions)

    def row(queries: Tokens) -> jax.Array:
        return visible(queries, cells, window).sum(axis=(1, 2))

    sizes = real.sum(axis=1)
    return jax.lax.map(row, cells) / jnp.outer(sizes, sizes)

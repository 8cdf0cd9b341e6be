"""Draws which tokens see which, from a checkpoint's config and tokenizer alone.

In a drawing a row is a token, and its marks are the tokens that it sees.
"""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from rich.cells import set_cell_size

from flaxmodels.errors import UserError, check_choice
from flaxmodels.io.folders import open_folder
from flaxmodels.io.hub import HUB_OPTIONS
from flaxmodels.io.paths import Location
from flaxmodels.loading.adapter import with_base
from flaxmodels.models.host_inputs import max_length
from flaxmodels.ops.mask import Tokens, Window, visible
from flaxmodels.tokenizer import Tokenizer
from flaxmodels.tokenizer.inputs import check_text

logger = logging.getLogger(__name__)

_LABEL_CHARACTERS = 12
_SHADES = np.array(list("·░▒▓█"))

_SIDE, _LINE, _MARGIN = 768, 16, 112  # pixels
_HIDDEN, _SEEN = np.array([236, 239, 244]), np.array([30, 80, 160])


@dataclasses.dataclass(frozen=True)
class Mask:
    """What the `layers` of one type let each of `tokens` see."""

    layer_type: str
    layers: tuple[int, ...]
    window: Window
    tokens: tuple[str, ...]

    def array(self) -> np.ndarray:
        """Returns the mask as booleans [query, key]."""
        return self.shares(len(self.tokens)) > 0

    def tokens_per_cell(self, most_cells: int) -> int:
        """Returns the tokens in a cell of a drawing with at most `most_cells` a side."""
        return -(-len(self.tokens) // most_cells)

    def shares(self, most_cells: int) -> np.ndarray:
        """Returns the fraction of visible pairs in each cell, for at most `most_cells` a side."""
        return np.asarray(_shares(len(self.tokens), self.tokens_per_cell(most_cells), self.window))


def attention_masks(
    model: Location, text: str, *, base: Location | None = None, **hub_options: Any
) -> list[Mask]:
    """Returns each layer type's mask over `text`. Keywords are `load`'s; no weights are read."""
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
    masks = []
    for kind in sorted(set(config.layer_types), reverse=True):
        layers = tuple(index for index, each in enumerate(config.layer_types) if each == kind)
        masks.append(Mask(kind, layers, config.window(kind), tuple(tokens)))
    return masks


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _shares(length: int, per_cell: int, window: Window) -> jax.Array:
    positions = jnp.arange(length + -length % per_cell).reshape(-1, per_cell)
    real = positions < length
    cells = Tokens(real.astype(jnp.int32), positions)

    def row(queries: Tokens) -> jax.Array:
        return visible(queries, cells, window).sum(axis=(1, 2))

    sizes = real.sum(axis=1)
    return jax.lax.map(row, cells) / jnp.outer(sizes, sizes)


def as_text(masks: Sequence[Mask], width: int = 80) -> str:
    """Draws `masks` as squares under each other, each at most `width` characters wide."""
    # Two characters make a square cell.
    most_cells = max((width - _LABEL_CHARACTERS - 1) // 2, 8)
    drawings = []
    for mask in masks:
        shares = mask.shares(most_cells)
        shades = _SHADES[np.where(shares == 1, 4, np.ceil(3 * shares)).astype(int)]
        rows = [
            f"{set_cell_size(label, _LABEL_CHARACTERS)} {''.join(np.repeat(row, 2))}"
            for label, row in zip(_labels(mask, most_cells), shades, strict=True)
        ]
        drawings.append("\n".join([*_title(mask, most_cells), *rows]))
    return "\n\n".join(drawings)


def as_image(masks: Sequence[Mask]) -> Image.Image:
    """Draws `masks` as squares side by side."""
    size = len(masks) * (_MARGIN + _SIDE) + _LINE, _SIDE + 4 * _LINE
    image = Image.new("RGB", size, "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(_LINE - 3)
    for index, mask in enumerate(masks):
        left, top = index * (_MARGIN + _SIDE) + _MARGIN, 3 * _LINE
        shares = mask.shares(_SIDE)[..., None]
        square = Image.fromarray(np.uint8(_HIDDEN + shares * (_SEEN - _HIDDEN)))
        image.paste(square.resize((_SIDE, _SIDE), Image.Resampling.NEAREST), (left, top))
        pen.text((left, _LINE // 2), "\n".join(_title(mask, _SIDE)), "black", font)
        labels, height = _labels(mask, _SIDE), _SIDE / len(shares)
        for row in range(0, len(labels), int(np.ceil(_LINE / height))):
            middle = left - 6, top + (row + 0.5) * height
            pen.text(middle, labels[row][:_LABEL_CHARACTERS], "black", font, anchor="rm")
    return image


def _title(mask: Mask, most_cells: int) -> list[str]:
    before, after = ({None: "all", 0: "none"}.get(reach, reach) for reach in mask.window)
    per_cell = mask.tokens_per_cell(most_cells)
    scale = f"; a cell is {per_cell:,} tokens" if per_cell > 1 else ""
    kind = "Global" if mask.window[0] is None else "Local"
    return [
        f"{kind} layers {', '.join(map(str, mask.layers))}",
        f"A token sees itself, {before} before it and {after} after it{scale}.",
    ]


def _labels(mask: Mask, most_cells: int) -> list[str]:
    """Each row's token, with control characters spelled out, or its first token's place."""
    if (per_cell := mask.tokens_per_cell(most_cells)) > 1:
        return [f"{place:,}" for place in range(0, len(mask.tokens), per_cell)]
    return [repr(token)[1:-1] for token in mask.tokens]

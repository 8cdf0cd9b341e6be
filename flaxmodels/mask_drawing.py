"""Masks as text and as an image. A row is a token, and its marks are the tokens that it sees."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from rich.cells import set_cell_size

from flaxmodels.masks import Mask

_LABEL_CHARACTERS = 12
_SHADES = np.array(list("·░▒▓█"))

_SIDE, _LINE, _MARGIN = 768, 16, 112  # pixels
_HIDDEN, _SEEN = np.array([236, 239, 244]), np.array([30, 80, 160])


def as_text(masks: Sequence[Mask], width: int = 80) -> str:
    """One square under another, each at most `width` characters wide."""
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
    """The squares side by side."""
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

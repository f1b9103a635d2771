"""What a card shows of a tensor: its numbers if they are few, and else a thumbnail."""

import base64
import io
import math
from collections.abc import Callable

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from nbtensor.axes import Meaning
from nbtensor.common import layouts
from nbtensor.common.elements import (
    largest,
    matrix_shape,
    ordered,
    pooled,
    readable,
    thumbnail,
    whole_thumbnail,
    why_unreadable,
)
from nbtensor.common.stats import Kept, Sketch, count_nonfinite, extremes
from nbtensor.recording import Value
from nbtensor.recording.graph import is_uninitialised, uninitialised_text
from nbtensor.recording.lookup import why_missing
from nbtensor.view.numbers import encode_all
from nbtensor.view.schema import Preview

MAX_NUMBERS = 36
#: A thumbnail has a byte per cell: 0 to 252 run from -limit to +limit, and these mark the rest.
ZERO, INFINITE, NAN = 126, 254, 255

#: A card has up to so many channels to a side, so many cells to a side of all of them, and so many pixels.
_TILES_ACROSS, _PLANE_CELLS, _PIXELS = 3, 30, 64
#: A larger image is sent as JPEG, which takes a tenth of the bytes.
_MAX_LOSSLESS = 32 * 32

#: Previews by the `id` of their tensor, which is held too, so that no other gets that `id`; and by how
#: they are drawn.
PreviewCache = dict[tuple[object, ...], tuple[Kept, Preview]]


def preview(
    kept: Kept, missing: str = "not kept", meaning: Meaning | None = None, is_data: bool = False
) -> Preview:
    """A thumbnail is of the whole tensor, unless its `part` says otherwise."""
    if kept is None:
        return {"missing": missing}
    if isinstance(kept, Sketch):
        return heat(kept.thumbnail) | _first_matrix(kept.shape, squeezed=True) | nonfinite_counts(kept)
    if reason := why_unreadable(kept):
        return {"missing": reason}
    tensor = readable(kept)
    if tensor.numel() == 1 or (tensor.numel() <= MAX_NUMBERS and tensor.dim() <= 2):
        found = listed(tensor)
    elif tensor.is_sparse:
        found = heat(thumbnail(tensor).cells) | _first_matrix(tensor.shape, squeezed=False)
    elif meaning and meaning.plane and meaning.shape == tensor.shape:
        found = _planes(tensor, meaning, is_data)
    else:
        cells = _numbers(whole_thumbnail(tensor))
        if np.isfinite(cells).all():  # then so is every element, which saves reading them again
            return heat(cells)
        found = heat(cells)
    return found | nonfinite_counts(tensor)


def _first_matrix(shape: tuple[int, ...], squeezed: bool) -> Preview:
    drawn = [axis for axis, size in enumerate(shape) if size > 1 or not squeezed][-2:]
    return _part([":" if axis in drawn else "0" for axis in range(len(shape))], shape)


def _part(index: list[str], shape: tuple[int, ...]) -> Preview:
    """The slice as Python writes it, unless it is the whole tensor."""
    cut = [axis for axis, size in enumerate(shape) if size > 1 and index[axis] != ":"]
    return {"part": f"[{', '.join(index[: cut[-1] + 1])}]"} if cut else {}


def _planes(tensor: Tensor, meaning: Meaning, is_data: bool) -> Preview:
    """An image, or a grid of the first channels with a blank line between them."""
    layout, every = meaning.layout, layouts.arranged(tensor, meaning.layout)
    tiles = every[: _TILES_ACROSS**2]
    across = math.ceil(math.sqrt(len(tiles)))
    block = [math.ceil(side / (_PLANE_CELLS // across)) for side in tiles.shape[-2:]]
    small = _numbers(pooled(largest(tiles, [1]), (block[0], block[1]))[:, 0])
    index = [str(use) if isinstance(use, int) else ":" for use in layout]
    if len(tiles) < len(every):
        index[layout.index("tiles")] = f":{len(tiles)}"
    found = heat(layouts.as_grid(small, across, 0.0)) | _part(index, meaning.shape)
    if "tiles" in layout and not small.any(axis=(1, 2)).all():
        axis, (height, width) = layout.index("tiles"), small.shape[1:]
        dead = layouts.dead_positions(tensor.narrow(axis, 0, len(tiles)), axis)
        found["dead"] = [
            [at // across * (height + 1), at % across * (width + 1), height, width] for at in dead
        ]
    if is_data and (meaning.is_image or "colour" in layout):
        low, high = extremes(tiles) or (0, 0)
        if math.isfinite(high - low):
            images = layouts.pixels(tiles, *layouts.pixel_range(low, high), _PIXELS // across)
            found["image"] = as_image_file(layouts.as_grid(images, across, 255))
    return found


def listed(matrix: Tensor, digits: int | None = None) -> Preview:
    rows, columns = matrix_shape(matrix.shape)
    return {"rows": rows, "columns": columns, "numbers": encode_all(matrix, digits)}


def heat(matrix: Tensor | NDArray[np.float64]) -> Preview:
    """A small matrix, as a byte per cell."""
    cells = _numbers(matrix)
    (rows, columns), limit = cells.shape, layouts.trimmed_limit(cells)
    return {"rows": rows, "columns": columns, "cells": as_cells(cells, limit), "limit": float(f"{limit:.2g}")}


def as_cells(elements: Tensor | NDArray[np.float64], limit: float) -> str:
    """A byte for each element, in base64. One beyond the limit gets the limit's."""
    cells = _numbers(elements)
    levels = np.rint(cells.clip(-limit, limit) / (limit or 1) * ZERO) + ZERO
    if not np.isfinite(cells).all():
        levels[np.isinf(cells)], levels[np.isnan(cells)] = INFINITE, NAN
    return base64.b64encode(levels.astype(np.uint8).tobytes()).decode()


def as_image_file(pixels: NDArray[np.uint8]) -> str:
    """RGB bytes as a PNG or JPEG file, in base64."""
    kind = "png" if math.prod(pixels.shape[:2]) <= _MAX_LOSSLESS else "jpeg"
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, quality=80, optimize=True)
    return base64.b64encode(file.getvalue()).decode()


def _numbers(elements: Tensor | NDArray[np.float64]) -> NDArray[np.float64]:
    return ordered(elements.cpu()).double().numpy() if isinstance(elements, Tensor) else elements


def nonfinite_counts(kept: Kept) -> Preview:
    """Counted over the whole tensor, so that a NaN outside the thumbnail still marks its card."""
    nan, inf = count_nonfinite(kept)
    return (Preview(nan=nan) if nan else Preview()) | (Preview(inf=inf) if inf else Preview())


class PreviewTable:
    """One scene's previews. Equal ones, such as a gradient and its only contribution, share a row."""

    def __init__(self, cache: PreviewCache, traced: bool, meaning_of: Callable[[Value], Meaning]) -> None:
        self._cache, self._traced, self.meaning_of = cache, traced, meaning_of
        self.rows: list[Preview] = []
        self._by_content: dict[bytes, int] = {}

    def add_data(self, value: Value) -> int:
        """The row for a value's own numbers."""
        if is_uninitialised(value):
            return self._row({"missing": uninitialised_text(value)})
        return self.add(value.kept, value, is_data=True)

    def add(self, kept: Kept, value: Value, is_data: bool = False) -> int:
        """The row for a tensor of the recording, such as a derivative of this value."""
        if kept is None:
            return self.add_temporary(None, value)
        meaning = self.meaning_of(value)
        key = (id(kept), meaning.layout, meaning.is_image, is_data) if meaning.plane else (id(kept),)
        if key not in self._cache:
            self._cache[key] = kept, preview(kept, meaning=meaning, is_data=is_data)
        return self._row(self._cache[key][1])

    def add_temporary(self, kept: Kept, value: Value) -> int:
        """Like `add`, for a tensor that is not to be kept alive, such as a running sum."""
        return self._row(preview(kept, why_missing(value, self._traced), self.meaning_of(value)))

    def _row(self, row: Preview) -> int:
        index = self._by_content.setdefault(msgspec.json.encode(row), len(self.rows))
        if index == len(self.rows):
            self.rows.append(row)
        return index

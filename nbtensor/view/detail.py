"""What the inspector shows of a tensor. `Detail` in extension/src/viewer/model/host.ts has the fields."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nbtensor.axes import Meaning
from nbtensor.common import layouts
from nbtensor.common.elements import grid, largest, ordered, pooled, readable, unexpanded, why_unreadable
from nbtensor.common.stats import Kept, Sketch, histogram, stats
from nbtensor.view.numbers import encode, encode_all
from nbtensor.view.preview import as_cells, as_image_file
from nbtensor.view.schema import Json

MAX_CELLS = (64, 96)
BINS = 31
MAX_TILES = 64
#: For all tiles together, with a kernel and in a saved copy.
_MAX_TILED_CELLS, _MAX_SAVED_TILED_CELLS = 52_000, 13_000
_MAX_PIXELS, _MAX_BARS, _MAX_TOKENS, _MAX_RANKED, _MAX_HEADS = 256, 64, 1024, 8, 32

#: By tensor, what is the same for each slice of it.
_known = WeakIdKeyDictionary()


def detail(
    kept: Kept,
    meaning: Meaning | None = None,
    layout: Sequence[object] | None = None,
    *,
    around: Sequence[int] | None = None,
    first_tile: int = 0,
    derivative_of: Kept = None,
    digits: int | None = None,
) -> Json:
    """The tensor in this layout, or in its own: all of it, or the exact elements `around` one.

    A derivative of an image is drawn over that image. `digits` makes the answer small, for a saved copy.
    """
    if kept is None:
        return {"missing": "not kept"}
    if isinstance(kept, Sketch):
        return {"sketch": True, "statistics": _measure(kept)}
    if reason := why_unreadable(kept):
        return {"missing": reason}
    if meaning is None or meaning.shape != kept.shape:
        meaning = Meaning.unknown(kept.shape)
    picture = _Picture(kept, meaning, layout, digits)
    answer: Json = {"shape": list(kept.shape), "axes": list(meaning.names), "layout": list(picture.layout)}
    if picture.tensor.is_sparse:
        return answer | picture.whole | picture.sparse_cells(around)
    return answer | picture.whole | picture.cells(around, first_tile, derivative_of) | picture.by_axis()


class _Picture:
    def __init__(
        self, kept: Tensor, meaning: Meaning, layout: Sequence[object] | None, digits: int | None
    ) -> None:
        self.tensor, self._meaning, self._digits = readable(kept), meaning, digits
        usual = layouts.matrix_layout(kept.dim()) if self.tensor.is_sparse else meaning.layout
        self.layout = usual if layout is None else layouts.checked(layout, kept.shape)
        self._known: dict[object, Json] = _known.setdefault(kept, {})

    @cached_property
    def whole(self) -> Json:
        if "whole" not in self._known:
            self._known["whole"] = {"statistics": _measure(self.tensor), "largest": _largest_at(self.tensor)}
        return self._known["whole"]

    def sparse_cells(self, around: Sequence[int] | None) -> Json:
        index = [use for use in self.layout if isinstance(use, int)]
        if self.layout[len(index) :] != layouts.matrix_layout(self.tensor.dim())[-2:]:
            raise ValueError("a large sparse tensor can only be sliced along its leading axes")
        rows, columns = _windows((1, *self.tensor.shape)[-2:], around)
        found = grid(self.tensor, index, rows, columns, MAX_CELLS)
        return {"sparse": True, **self._described(found.cells, rows, columns, found.block)}

    def cells(self, around: Sequence[int] | None, first_tile: int, derivative_of: Kept) -> Json:
        layout, every = self.layout, layouts.arranged(self.tensor, self.layout)
        if not 0 <= first_tile < len(every):
            raise IndexError(f"tile {first_tile} is outside an axis of size {len(every)}")
        tiles = range(first_tile, min(first_tile + MAX_TILES, len(every)))
        rows, columns = _windows(every.shape[-2:], around)
        window = tuple(slice(span.start, span.stop) for span in (tiles, range(3), rows, columns))
        most = MAX_CELLS
        if "tiles" in layout:
            room = (_MAX_SAVED_TILED_CELLS if self._digits else _MAX_TILED_CELLS) // min(
                len(every), MAX_TILES
            )
            height = min(len(rows), math.isqrt(room), most[0])
            most = height, min(room // height, most[1])
        block = math.ceil(len(rows) / most[0]), math.ceil(len(columns) / most[1])
        if self._is_plane:  # blocks stay square, as pixels are
            block = min(max(block), len(rows)), min(max(block), len(columns))
        shown = every[window]
        cells = pooled(largest(shown, [1]) if shown.size(1) > 1 else shown, block)
        answer = self._described(cells, rows, columns, block)
        if "tiles" in layout:
            answer["tiles"] = {"first": tiles.start, "count": len(tiles), **self._dead(tiles)}
        if "colour" in layout or self._is_grey_image:
            answer |= self._pixels(shown, window, derivative_of)
        spans = {"tiles": tiles, "rows": rows if block[0] == 1 else None}
        answer["labels"] = self._labels(spans | {"columns": columns if block[1] == 1 else None})
        if (part := layouts.sliced(self.tensor, layout)).numel() < self.tensor.numel():
            answer["slice"] = _measure(part)
        if every.numel() == every.size(-1):
            answer |= self._ranked(every.flatten(), by_magnitude=derivative_of is not None)
        return answer

    def by_axis(self) -> Json:
        """A bar for each position of each axis; and the text, or each head, if there are such."""
        answer: Json = {"bars": [self._bars(axis) for axis in range(self.tensor.dim())]}
        meaning, layout, heads = self._meaning, self.layout, self._meaning.axes("head")
        if (axis := meaning.text_axis()) is not None and meaning.shape[axis] <= _MAX_TOKENS:
            answer |= self._text(axis)
        is_one_head = len(heads) == 1 and isinstance(layout[heads[0]], int) and "tiles" not in layout
        if meaning.is_attention and is_one_head and 1 < meaning.shape[heads[0]] <= _MAX_HEADS:
            each = layouts.arranged(self.tensor, (*layout[: heads[0]], "tiles", *layout[heads[0] + 1 :]))
            block = math.ceil(each.size(-2) / 16), math.ceil(each.size(-1) / 16)
            small = pooled(largest(each, [1]), block)
            cells = as_cells(small, self._scale(block)["limit"])
            answer["heads"] = {"axis": heads[0], "columns": small.size(-1), "cells": cells}
        return answer

    @property
    def _is_plane(self) -> bool:
        plane = self._meaning.plane
        return plane is not None and {self.layout[axis] for axis in plane} == {"rows", "columns"}

    @property
    def _is_grey_image(self) -> bool:
        """Such an image has no axis to put in the place of colour."""
        meaning, is_reduced = self._meaning, set(self.layout).intersection(layouts.REDUCTIONS)
        return meaning.is_image and "channel" not in meaning.kinds and self._is_plane and not is_reduced

    def _described(self, cells: Tensor, rows: range, columns: range, block: tuple[int, int]) -> Json:
        scale = self._scale(block)
        answer: Json = {"origin": [rows.start, columns.start], "block": list(block), **scale}
        answer["rows"], answer["columns"] = cells.shape[-2:]
        if "tiles" in self.layout and (block != (1, 1) or cells.numel() > math.prod(MAX_CELLS)):
            return answer | {"cells": as_cells(cells, scale["limit"])}
        return answer | {"numbers": encode_all(cells, self._digits)}

    def _scale(self, block: tuple[int, int] = (1, 1)) -> Json:
        """It is of the whole tensor, so that a colour means the same in every slice."""
        tensor, layout = self.tensor, self.layout
        key = block, *(use if isinstance(use, str) and use != "tiles" else None for use in layout)
        if key not in self._known:
            numbers = tensor if tensor.is_sparse else layouts.with_reductions(tensor, layout)
            finite = (self.whole["statistics"] if numbers is tensor else _measure(numbers)).get("finite")
            cells = tensor if tensor.is_sparse else layouts.every_cell(numbers, layout, block)
            ends = [finite["min"], finite["max"]] if finite else [0, 0]
            self._known[key] = {"limit": layouts.colour_limit(cells), "range": ends}
        return self._known[key]

    def _dead(self, tiles: range) -> Json:
        axis = self.layout.index("tiles")
        dead = layouts.dead_positions(self.tensor, axis)
        return {"dead": [position for position in dead if position in tiles], "allDead": len(dead)}

    def _pixels(self, shown: Tensor, window: tuple[slice, ...], derivative_of: Kept) -> Json:
        is_overlay = self._meaning.is_image and derivative_of is not None
        if is_overlay:
            if not isinstance(derivative_of, Tensor) or derivative_of.shape != self.tensor.shape:
                return {}
            under = _Picture(derivative_of, self._meaning, self.layout, self._digits)
            if under.tensor.is_sparse:
                return {}
            shown = layouts.arranged(under.tensor, self.layout)[window]
        scale = (under if is_overlay else self)._scale()
        low, high = scale["range"]
        is_signed = not self._meaning.is_image and low < 0
        black, white = (-scale["limit"], scale["limit"]) if is_signed else layouts.pixel_range(low, high)
        images = layouts.pixels(shown, black, white, _MAX_PIXELS // math.isqrt(len(shown)))
        files = list(map(as_image_file, images))
        return {"image": {"files": files, "black": black, "white": white, "isUnder": is_overlay}}

    def _labels(self, spans: dict[str, range | None]) -> list[Sequence[str] | None]:
        """By axis, those of the positions that are drawn."""
        found: list[Sequence[str] | None] = []
        for axis, use in enumerate(self.layout):
            span = range(use, use + 1) if isinstance(use, int) else spans.get(use)
            labels = self._meaning.labels_along(axis, self.layout)
            found.append(list(labels[span.start : span.stop]) if labels and span else None)
        return found

    def _bars(self, axis: int) -> Json | None:
        size = self.tensor.size(axis)
        if size == 1:
            return None
        step = math.ceil(size / _MAX_BARS)
        norms = layouts.along(self.tensor, self.layout, axis, "norm")
        bars = pooled(ordered(norms)[None], (1, step)).cpu().double().abs()
        return {"step": step, "cells": as_cells(bars, float(bars.nan_to_num(0, 0, 0).max()))}

    def _text(self, axis: int) -> Json:
        meaning, layout = self._meaning, self._meaning.layout_of_text(self.layout)
        how = next((str(use) for use in layout if use in layouts.REDUCTIONS), "norm")
        numbers = layouts.along(self.tensor, layout, axis, how)
        index = [None if other == axis or isinstance(use, str) else use for other, use in enumerate(layout)]
        is_reduced = any(meaning.shape[n] > 1 for n, at in enumerate(index) if at is None and n != axis)
        text = {"axis": axis, "index": index, "how": how if is_reduced else None}
        tokens = list(meaning.labels_along(axis, layout) or ())
        return {"text": text | {"tokens": tokens, "numbers": encode_all(numbers, self._digits)}}

    def _ranked(self, numbers: Tensor, by_magnitude: bool) -> Json:
        """The greatest elements of a labelled vector that is no text, such as the likeliest classes."""
        axis = self.layout.index("columns") if "columns" in self.layout else None
        if axis is None or axis == self._meaning.text_axis():
            return {}
        if not (labels := self._meaning.labels_along(axis, self.layout)):
            return {}
        sizes = ordered(numbers.cpu()).double()
        order = (sizes.abs() if by_magnitude else sizes).argsort(descending=True, stable=True)[:_MAX_RANKED]
        order = order[sizes[order] != 0] if by_magnitude else order
        found = zip(order.tolist(), encode_all(numbers.cpu()[order], self._digits), strict=True)
        return {"ranked": [[position, labels[position], number] for position, number in found]}


def _windows(sizes: Sequence[int], around: Sequence[int] | None) -> list[range]:
    spans = []
    for axis, (size, most) in enumerate(zip(sizes, MAX_CELLS, strict=True)):
        start = min(max(around[axis] - most // 2, 0), max(size - most, 0)) if around else 0
        spans.append(range(start, min(start + most, size) if around else size))
    return spans


def _largest_at(tensor: Tensor) -> list[int]:
    """The index of the first NaN, or else of the element of greatest magnitude."""
    if tensor.is_sparse:
        if not tensor.values().numel():
            return [0] * tensor.dim()
        entry, *rest = _largest_at(tensor.values())
        return [*tensor.indices()[:, entry].tolist(), *rest]
    elements = ordered(unexpanded(tensor))
    high, low = float(elements.max()), float(elements.min())
    place = torch.argmin(elements) if abs(low) > abs(high) else torch.argmax(elements)
    return [int(at) for at in np.unravel_index(int(place), elements.shape)]


def _measure(kept: Tensor | Sketch) -> Json:
    found, count = stats(kept), kept.shape.numel()
    assert found is not None
    counts: Json = {"count": count, "nan": found.nan, "inf": found.inf, "zeros": found.zeros}
    if count == found.nan + found.inf:
        return counts
    finite = {name: encode(number) for name, number in found._asdict().items() if name not in counts}
    bins = {"bins": histogram(kept, found, BINS)} if isinstance(kept, Tensor) else {}
    return {**counts, "finite": finite | bins}

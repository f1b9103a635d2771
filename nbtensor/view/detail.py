"""What the inspector shows of a tensor: one matrix of it, a histogram and statistics."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from nbtensor.common.elements import (
    grid,
    matrix_shape,
    ordered,
    readable,
    stored,
    why_unreadable,
    widest_float,
)
from nbtensor.common.stats import Kept, Sketch
from nbtensor.view.elements import Json, encode

MAX_CELLS = (64, 96)
BINS = 31
#: Statistics are taken a piece at a time, so that a large tensor is never copied whole in float64.
_PIECE = 1 << 22


def detail(tensor: Kept, index: Sequence[int] = (), around: Sequence[int] | None = None) -> Json:
    """The matrix at `index` along the leading axes: all of it, or the exact elements `around` one."""
    if tensor is None:
        return {"missing": "not kept"}
    if isinstance(tensor, Sketch):
        return _of_sketch(tensor)
    if reason := why_unreadable(tensor):
        return {"missing": reason}
    tensor = readable(tensor)
    leading = tensor.shape[:-2]
    index = list(index) or [0] * len(leading)
    if len(index) != len(leading) or not all(0 <= i < size for i, size in zip(index, leading, strict=True)):
        raise IndexError(f"index {index} is outside the leading axes {list(leading)}")
    rows, columns = (
        _window(size, most, around and around[axis])
        for axis, (size, most) in enumerate(zip(matrix_shape(tensor.shape), MAX_CELLS, strict=True))
    )
    matrix = grid(tensor, index, rows, columns, MAX_CELLS)
    return {
        "shape": list(tensor.shape),
        "index": index,
        "origin": [rows.start, columns.start],
        "block": list(matrix.block),
        "rows": matrix.cells.shape[0],
        "columns": matrix.cells.shape[1],
        "numbers": [encode(number) for number in matrix.cells.flatten().tolist()],
        "statistics": statistics(tensor),
    }


def _of_sketch(sketch: Sketch) -> Json:
    figures, count = sketch.stats._asdict(), sketch.shape.numel()
    counts = {name: figures.pop(name) for name in ("nan", "inf", "zeros")}
    finite = {"finite": {name: encode(number) for name, number in figures.items()}}
    return {
        "sketch": True,
        "statistics": {"count": count, **counts, **(finite if count > counts["nan"] + counts["inf"] else {})},
    }


def _window(size: int, most: int, centre: object) -> range:
    if not isinstance(centre, int) or size <= most:
        return range(size)
    start = min(max(centre - most // 2, 0), size - most)
    return range(start, start + most)


def statistics(tensor: Tensor) -> Json:
    """Of a whole readable tensor. All but the counts are of its finite elements, or their magnitudes."""
    elements = ordered(stored(tensor))
    unstored = tensor.numel() - elements.numel()
    nan, inf = int(elements.isnan().sum()), int(elements.isinf().sum())
    zeros = tensor.numel() - int(elements.count_nonzero())
    counts = {"count": tensor.numel(), "nan": nan, "inf": inf, "zeros": zeros}
    finite = tensor.numel() - nan - inf
    if not finite:
        return counts

    extremes = [float(extreme) for piece in _finite_pieces(elements) for extreme in piece.aminmax()]
    extremes += [0.0] * bool(unstored)
    low, high = min(extremes), max(extremes)
    # In units of the largest magnitude, squares neither overflow nor vanish.
    unit = max(-low, high) or 1.0
    mean = sum(float((piece / unit).sum()) for piece in _finite_pieces(elements)) / finite
    spread = unstored * mean**2
    bins = [0] * BINS
    width = high / unit - low / unit
    for piece in _finite_pieces(elements):
        spread += float((piece / unit - mean).square().sum())
        place = (piece / unit - low / unit) / width if width else torch.full_like(piece, 0.5)
        found = (place * BINS).long().clamp(0, BINS - 1).bincount(minlength=BINS).tolist()
        bins = [before + more for before, more in zip(bins, found, strict=True)]
    if unstored:
        bins[min(int((-low / unit / width if width else 0.5) * BINS), BINS - 1)] += unstored
    summary = {
        "min": low,
        "max": high,
        "mean": mean * unit,
        "std": math.sqrt(spread / (finite - 1)) * unit if finite > 1 else math.nan,
        "norm": math.sqrt(spread + finite * mean**2) * unit,
    }
    return {**counts, "finite": {**{name: encode(number) for name, number in summary.items()}, "bins": bins}}


def _finite_pieces(elements: Tensor) -> Iterator[Tensor]:
    for piece in elements.flatten().split(_PIECE):
        finite = piece[piece.isfinite()]
        if finite.numel():
            yield finite.to(widest_float(finite))

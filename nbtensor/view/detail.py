"""What the inspector shows of a tensor: one matrix of it, a histogram and statistics."""

from collections.abc import Sequence

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nbtensor.common.elements import grid, matrix_shape, readable, why_unreadable
from nbtensor.common.stats import Kept, Sketch, histogram, stats
from nbtensor.view.numbers import encode, encode_all
from nbtensor.view.schema import Json

MAX_CELLS = (64, 96)
BINS = 31

#: By tensor. Each slice of a tensor comes with the statistics of the whole.
_statistics = WeakIdKeyDictionary()


def detail(
    kept: Kept, index: Sequence[int] = (), around: Sequence[int] | None = None, digits: int | None = None
) -> Json:
    """The matrix at `index` along the leading axes: all of it, or the exact elements `around` one."""
    if kept is None:
        return {"missing": "not kept"}
    if isinstance(kept, Sketch):
        return {"sketch": True, "statistics": _measure(kept)}
    if reason := why_unreadable(kept):
        return {"missing": reason}
    tensor = readable(kept)
    leading = tensor.shape[:-2]
    index = list(index) or [0] * len(leading)
    if len(index) != len(leading) or not all(0 <= i < size for i, size in zip(index, leading, strict=True)):
        raise IndexError(f"index {index} is outside the leading axes {list(leading)}")
    rows, columns = (
        _window(size, most, around and around[axis])
        for axis, (size, most) in enumerate(zip(matrix_shape(tensor.shape), MAX_CELLS, strict=True))
    )
    matrix = grid(tensor, index, rows, columns, MAX_CELLS)
    if kept not in _statistics:
        _statistics[kept] = _measure(tensor)
    return {
        "shape": list(tensor.shape),
        "index": index,
        "origin": [rows.start, columns.start],
        "block": list(matrix.block),
        "rows": matrix.cells.shape[0],
        "columns": matrix.cells.shape[1],
        "numbers": encode_all(matrix.cells, digits),
        "statistics": _statistics[kept],
    }


def _window(size: int, most: int, centre: object) -> range:
    if not isinstance(centre, int) or size <= most:
        return range(size)
    start = min(max(centre - most // 2, 0), size - most)
    return range(start, start + most)


def _measure(kept: Tensor | Sketch) -> Json:
    found, count = stats(kept), kept.shape.numel()
    assert found is not None
    counts: Json = {"count": count, "nan": found.nan, "inf": found.inf, "zeros": found.zeros}
    if count == found.nan + found.inf:
        return counts
    finite = {name: encode(number) for name, number in found._asdict().items() if name not in counts}
    bins = {"bins": histogram(kept, found, BINS)} if isinstance(kept, Tensor) else {}
    return {**counts, "finite": finite | bins}

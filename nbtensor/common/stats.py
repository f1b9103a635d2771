"""Statistics of a tensor of any dtype and layout, and the sketch that replaces one that is too large to keep.

Each function takes a tensor, a sketch or None, and gives None where there are no numbers to measure.
Complex elements count by their magnitudes.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from nbtensor.common.elements import (
    is_inexact,
    ordered,
    readable,
    stored,
    thumbnail,
    unexpanded,
    where_float64_is,
    why_unreadable,
    widest_float,
)

#: How many elements are converted to float64 at once, so that a large tensor is never copied whole.
#: On a CPU they fit in its cache. Another device is faster with fewer, larger pieces.
_CPU_PIECE, _DEVICE_PIECE = 1 << 17, 1 << 23
#: A norm too large for a float is given as this, so that infinity always means an infinite element.
_MAX_NORM = 1e308


class Stats(NamedTuple):
    """Counts over the whole tensor, then statistics of its finite elements."""

    nan: int
    inf: int
    zeros: int
    min: float
    max: float
    mean: float
    std: float
    norm: float


@dataclass(frozen=True, eq=False, slots=True)
class Sketch:
    """What a tape keeps of a tensor past `max_bytes`. It stays on that tensor's device until it is read."""

    shape: torch.Size
    dtype: torch.dtype
    #: One number for each field of `Stats`.
    numbers: Tensor
    #: The tensor's first matrix. A cell is the element of greatest magnitude in its `block`.
    thumbnail: Tensor
    block: tuple[int, int]

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls.started(tensor).finished()

    @classmethod
    def started(cls, tensor: Tensor) -> Self:
        """This waits for no device, and never copies a strided tensor whole. Read only its `finished`."""
        plain = readable(tensor)
        first = thumbnail(plain)
        return cls(tensor.shape, tensor.dtype, _measure(plain), ordered(first.cells).clone(), first.block)

    def finished(self) -> Self:
        """For a device with no float64, this waits, and does the last of the arithmetic on the CPU."""
        if self.numbers.dtype != torch.int64:
            return self
        counts, bits = self.numbers.cpu().split([3, 5])
        return replace(self, numbers=_from_sums(counts, bits.int().view(torch.float32), self.shape.numel()))

    @property
    def stats(self) -> Stats:
        return _as_stats(self.numbers)


#: A tensor, or its sketch, or None where there were no numbers to keep.
Kept = Tensor | Sketch | None


def stats(kept: Kept) -> Stats | None:
    """All the statistics. `norm`, `extremes` and `count_nonfinite` are several times faster."""
    if isinstance(kept, Sketch):
        return kept.stats
    if kept is None or why_unreadable(kept):
        return None
    return _as_stats(_measure(where_float64_is(readable(kept))))


def norm(kept: Kept) -> float | None:
    """The Euclidean norm. It is NaN or infinite only if an element is, and 0 only if all are."""
    if isinstance(kept, Sketch):
        found = kept.stats
        return math.nan if found.nan else math.inf if found.inf else min(found.norm, _MAX_NORM)
    if kept is None or why_unreadable(kept) not in (None, "empty"):
        return None
    elements, repeats, _ = _distinct(readable(kept))
    # Piece by piece, since torch's float32 norm of ten million elements can be off by 1%.
    norms = [_norm(ordered(piece)) for piece in in_pieces(elements)]
    if not all(map(math.isfinite, norms)):
        return sum(norms)
    return min(math.hypot(*norms) * math.sqrt(repeats), _MAX_NORM)


def extremes(kept: Kept) -> tuple[float, float] | None:
    """The least and the greatest element: both NaN if any is. A sketch knows only its finite ones."""
    if isinstance(kept, Sketch):
        return kept.stats.min, kept.stats.max
    if kept is None or why_unreadable(kept):
        return None
    elements, _, unstored = _distinct(readable(kept))
    low, high = map(float, ordered(elements).aminmax()) if elements.numel() else (0.0, 0.0)
    return (min(low, 0.0), max(high, 0.0)) if unstored else (low, high)


def count_nonfinite(kept: Kept) -> tuple[int, int]:
    """How many elements are known to be NaN, and how many to be infinite."""
    if isinstance(kept, Sketch):
        return kept.stats.nan, kept.stats.inf
    if kept is None or not is_inexact(kept.dtype) or why_unreadable(kept):
        return 0, 0
    elements, repeats, _ = _distinct(readable(kept))
    elements = ordered(elements)
    if math.isfinite(elements.sum()):
        return 0, 0
    return int(elements.isnan().sum()) * repeats, int(elements.isinf().sum()) * repeats


def histogram(tensor: Tensor, found: Stats, bins: int) -> list[int]:
    """How many finite elements lie in each of so many equal bins, from `found.min` to `found.max`."""
    elements, repeats, unstored = _distinct(where_float64_is(readable(tensor)))
    unit = max(-found.min, found.max) or 1.0  # so that the width cannot overflow
    low, width = found.min / unit, found.max / unit - found.min / unit

    def count(piece: Tensor) -> Tensor:
        piece = piece[piece.isfinite()] if found.nan or found.inf else piece.flatten()
        piece = piece.to(torch.float64, copy=True).div_(unit).sub_(low)
        places = piece.div_(width).mul_(bins) if width else piece.fill_(bins / 2)
        return places.long().clamp_(0, bins - 1).bincount(minlength=bins)

    counts = unstored * count(torch.zeros(1, device=elements.device))
    for piece in in_pieces(elements):
        counts += repeats * count(ordered(piece))
    return counts.tolist()


def _distinct(tensor: Tensor) -> tuple[Tensor, int, int]:
    """The elements in a readable tensor's memory, how often it repeats each, and how many zeros it omits."""
    values = stored(tensor)
    elements = unexpanded(values)
    return elements, values.numel() // max(elements.numel(), 1), tensor.numel() - values.numel()


def in_pieces(elements: Tensor) -> tuple[Tensor, ...]:
    count = math.ceil(elements.numel() / (_CPU_PIECE if elements.is_cpu else _DEVICE_PIECE))
    if count <= 1:
        return (elements,) * count
    # Split the first axis that is long enough, since pieces that are contiguous are faster to read.
    return elements.chunk(count, max(range(elements.dim()), key=lambda axis: min(elements.size(axis), count)))


def _norm(piece: Tensor) -> float:
    found = float(torch.linalg.vector_norm(piece if piece.dtype == torch.float64 else piece.float()))
    if 1e-15 < found < math.inf:
        return found
    # The squares may have overflowed or rounded to zero, so divide by the largest element first.
    piece = piece.cpu().double()
    largest = float(piece.abs().max())
    if not 0 < largest < math.inf:
        return largest
    return min(largest * float(torch.linalg.vector_norm(piece / largest)), _MAX_NORM)


def _measure(tensor: Tensor) -> Tensor:
    """The fields of `Stats` for a readable tensor, computed on its device.

    If that has no float64, the result is in int64, for `Sketch.finished`: three counts, then the bits of five
    float32 numbers. Float32 would round a count above 16 million, and a norm may be too large for it.
    """
    elements, repeats, unstored = _distinct(tensor)
    if unstored:  # one zero brings the omitted ones into the range
        elements = torch.cat([elements.flatten(), elements.new_zeros(1)])
    pieces = in_pieces(elements)
    ranges, counts = map(
        torch.stack, zip(*(_range_and_counts(ordered(piece)) for piece in pieces), strict=True)
    )
    low, high = ranges[:, 0].min(), ranges[:, 1].max()

    # Elements are summed as `(element - shift) / unit`, which lies between -1 and 1. So squares neither
    # overflow nor round to zero, and a small spread around a large mean is not lost.
    shift = torch.zeros_like(low).clamp(low, high)
    unit = torch.maximum(high - shift, shift - low)
    unit = unit.where(unit > 0, 1)
    total, squares = torch.stack([_sums(ordered(piece), shift, unit) for piece in pieces]).sum(0) * repeats
    counts, sums = counts.sum(0) * repeats, torch.stack([low, high, unit, total, squares])
    if sums.dtype == torch.float64:
        return _from_sums(counts, sums, tensor.numel())
    return torch.cat([counts, sums.view(torch.int32).long()])


def _from_sums(counts: Tensor, sums: Tensor, numel: int) -> Tensor:
    (nan, inf, nonzero), (low, high, unit, total, squares) = counts.double(), sums.double()
    finite = numel - nan - inf
    mean = torch.zeros_like(low).clamp(low, high) + total / finite * unit
    deviations = (squares - total * total / finite).clamp(min=0)
    std = (deviations / (finite - 1)).sqrt() * unit
    size = torch.hypot(deviations.sqrt() * unit, mean * finite.sqrt()).where(finite > 0, 0)
    return torch.stack([nan, inf, numel - nonzero, low, high, mean, std, size])


def _range_and_counts(piece: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest finite element, and how many are NaN, infinite and not zero."""
    low, high = piece.aminmax()
    nan = inf = torch.zeros_like(low, dtype=torch.int64)
    # Only on a CPU can Python look at the range without waiting for the device.
    if piece.is_floating_point() and not (piece.is_cpu and math.isfinite(low) and math.isfinite(high)):
        nan, inf = piece.isnan().sum(), piece.isinf().sum()
        low = piece.nan_to_num(math.inf, math.inf, math.inf).min()
        high = piece.nan_to_num(-math.inf, -math.inf, -math.inf).max()
    return torch.stack([low, high]).to(widest_float(piece)), torch.stack([nan, inf, piece.count_nonzero()])


def _sums(piece: Tensor, shift: Tensor, unit: Tensor) -> Tensor:
    scaled = piece.to(shift.dtype, copy=True).sub_(shift).div_(unit).nan_to_num_(0, 0, 0)
    return torch.stack([scaled.sum(), scaled.square_().sum()])


def _as_stats(numbers: Tensor) -> Stats:
    nan, inf, zeros, *rest = numbers.tolist()
    return Stats(int(nan), int(inf), int(zeros), *rest)

"""What is kept of a tensor that a tape has no room for."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from nbtensor.common.elements import ordered, readable, stored, thumbnail, widest_float

#: How many elements are measured at once: few enough for a CPU's cache, and many for another device.
_PIECE = {True: 1 << 17, False: 1 << 23}


class Figures(NamedTuple):
    """Counts over the whole tensor, then statistics of its finite elements, or of their magnitudes."""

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
    """Its tensors stay on the original's device until they are looked at."""

    shape: torch.Size
    dtype: torch.dtype
    #: One number for each field of `Figures`.
    numbers: Tensor
    #: The tensor's first matrix. A cell is the element of greatest magnitude in its `block`.
    thumbnail: Tensor
    block: tuple[int, int]

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        """This waits for no device, and never copies a strided tensor whole."""
        plain = readable(tensor)
        first = thumbnail(plain)
        numbers = _measure(stored(plain), plain.numel())
        return cls(tensor.shape, tensor.dtype, numbers, ordered(first.cells).clone(), first.block)

    @property
    def figures(self) -> Figures:
        nan, inf, zeros, *statistics = self.numbers.tolist()
        return Figures(int(nan), int(inf), int(zeros), *statistics)


def _measure(elements: Tensor, count: int) -> Tensor:
    """`Figures` for `count` elements, of which those not given are zero."""
    if elements.numel() < count:
        elements = torch.cat([elements.flatten(), elements.new_zeros(1)])
    longest = max(range(elements.dim()), key=elements.size)
    pieces = elements.chunk(math.ceil(elements.numel() / _PIECE[elements.is_cpu]), longest)
    rows = torch.stack([_sums(ordered(piece).to(widest_float(piece))) for piece in pieces])
    nan, inf, nonzero, total, squares = rows[:, 2:].sum(0)
    finite = count - nan - inf
    mean = total / finite
    std = ((squares - total * mean).clamp(min=0) / (finite - 1)).sqrt()
    low, high = rows[:, 0].min(), rows[:, 1].max()
    return torch.stack([nan, inf, count - nonzero, low, high, mean, std, squares.sqrt()])


def _sums(piece: Tensor) -> Tensor:
    nonzero, total = piece.count_nonzero(), piece.sum()
    if piece.is_cpu and total.isfinite():
        low, high = piece.aminmax()
        nan = inf = torch.zeros_like(total)
    else:
        nan, inf = piece.isnan().sum(), piece.isinf().sum()
        low = piece.nan_to_num(math.inf, math.inf, math.inf).min()
        high = piece.nan_to_num(-math.inf, -math.inf, -math.inf).max()
        piece = piece.nan_to_num(0, 0, 0)
        total = piece.sum()
    return torch.stack([low, high, nan, inf, nonzero, total, torch.linalg.vector_norm(piece).square()])


#: A tensor, or its sketch, or None where there were no numbers to keep.
Kept = Tensor | Sketch | None

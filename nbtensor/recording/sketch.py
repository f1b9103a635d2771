"""What is kept of a tensor that a tape has no room for."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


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

    @property
    def figures(self) -> Figures:
        nan, inf, zeros, *statistics = self.numbers.tolist()
        return Figures(int(nan), int(inf), int(zeros), *statistics)


#: A tensor, or its sketch, or None where there were no numbers to keep.
Kept = Tensor | Sketch | None

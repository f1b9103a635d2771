"""Numbers as a scene holds them."""

import math
from typing import Any

import torch
from torch import Tensor

Json = dict[str, Any]


def encode(number: complex) -> Any:
    """A number for JSON. NaN, infinities and long integers go as text, which nothing will round."""
    if isinstance(number, complex):
        return [encode(number.real), encode(number.imag)]
    if isinstance(number, int):
        return number if abs(number) < 10**6 else str(number)
    if math.isnan(number):
        return "NaN"
    return number if math.isfinite(number) else "inf" if number > 0 else "-inf"


def add(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    """A running sum of contributions, which is unknown once one of them was not kept."""
    if total is None or part is None or total.shape != part.shape:
        return None
    # torch adds a sparse tensor to a dense one, but not the other way round.
    return total + part if total.layout == torch.strided else part + total

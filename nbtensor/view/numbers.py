"""Numbers as JSON holds them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

#: Rounding to more digits than this is not exact in float64.
_MAX_DIGITS = 14


def encode(number: complex) -> Any:
    """A number for JSON. NaN, infinities and long integers go as text, which nothing will round."""
    if isinstance(number, complex):
        return [encode(number.real), encode(number.imag)]
    if isinstance(number, int):
        return number if abs(number) < 10**6 else str(number)
    if math.isnan(number):
        return "NaN"
    return number if math.isfinite(number) else "inf" if number > 0 else "-inf"


def encode_all(tensor: Tensor, digits: int | None = None) -> list[Any]:
    """Each element, in order. With `digits`, floats lose the digits that the viewer would not show."""
    if not tensor.is_floating_point():
        return [encode(number) for number in tensor.flatten().tolist()]
    numbers = tensor.flatten().cpu().double().numpy()
    if digits is not None and digits <= _MAX_DIGITS:
        # The viewer shows all of a large number. It rounds a tie upward, so one more digit stays if it is
        # exact.
        stays = (np.abs(numbers) >= 10**digits) | (_rounded(numbers, digits + 1) == numbers)
        numbers = np.where(stays, numbers, _rounded(numbers, digits))
    listed: list[Any] = numbers.tolist()
    for at in np.flatnonzero(~np.isfinite(numbers)):
        listed[at] = encode(listed[at])
    return listed


def _rounded(numbers: NDArray[np.float64], digits: int) -> NDArray[np.float64]:
    with np.errstate(all="ignore"):
        scale = 10.0 ** (digits - 1 - np.floor(np.log10(np.abs(numbers))))
        rounded = np.rint(numbers * scale) / scale
    return np.where(np.isfinite(rounded), rounded, numbers)

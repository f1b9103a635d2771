"""Numbers as a scene holds them."""

import math
from typing import Any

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

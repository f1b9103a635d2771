"""What diagnoses ask of a tensor's numbers. Each function also takes a sketch, or None for no numbers."""

import math

import torch
from torch import Tensor

from nbtensor.common.elements import ordered, readable, stored
from nbtensor.common.stats import Kept, Sketch, count_nonfinite, extremes
from nbtensor.recording import Value


def as_floats(tensor: Tensor) -> Tensor:
    """The stored elements in float32 or float64, which every kernel takes. Complex ones become magnitudes."""
    elements = ordered(stored(readable(tensor)))
    return elements.to(torch.promote_types(elements.dtype, torch.float32))


def real_elements(kept: Kept) -> Tensor | None:
    """`as_floats`, or None where that would lose an element's position or sign."""
    if isinstance(kept, Tensor) and kept.layout is torch.strided and not kept.is_complex():
        return as_floats(kept)
    return None


def real_range(kept: Kept) -> tuple[float, float] | None:
    """The least and the greatest element, unless they are complex."""
    return extremes(kept if isinstance(kept, Sketch) and not kept.dtype.is_complex else real_elements(kept))


def is_nonfinite(kept: Kept) -> bool:
    """Whether it is known to hold a NaN or an infinity."""
    return any(count_nonfinite(kept))


def has_nan(kept: Kept) -> bool:
    return count_nonfinite(kept)[0] > 0


def worst_nonfinite(kept: Kept) -> tuple[str, int]:
    """The first of "NaN", "∞" and "-∞" that it holds, and in how many elements."""
    nan, inf = count_nonfinite(kept)
    if kept is None or nan or not inf:
        return "not finite" if kept is None else "NaN" if nan else "finite", nan
    if isinstance(kept, Sketch):  # it counts infinities without their sign, which its thumbnail may show
        shown = kept.thumbnail
        return "∞" if shown.isposinf().any() else "-∞" if shown.isneginf().any() else "±∞", inf
    positive = int(as_floats(kept).isposinf().sum())
    return ("∞", positive) if positive else ("-∞", inf)


def is_mask(kept: Kept) -> bool:
    """Whether it is known to hold only 0 and 1."""
    if isinstance(kept, Sketch):
        ones = kept.shape.numel() - kept.stats.zeros
        return real_range(kept) == (0, 1) and math.isclose(kept.stats.norm**2, ones, rel_tol=1e-4)
    elements = real_elements(kept)
    return elements is not None and bool(((elements == 0) | (elements == 1)).all())


def gradient(value: Value, pass_index: int) -> Kept:
    found = value.gradients.get(pass_index)
    return found.kept if found else None

"""Figures about recorded tensors, whatever their layout and dtype, and whether or not they were kept."""

import math

import torch
from torch import Tensor

from nbtensor.common.stats import Kept, Sketch
from nbtensor.recording import Value

_USUAL = (torch.float32, torch.float64)


def plain(tensor: Kept) -> Tensor | None:
    """The stored numbers as real floats that any kernel takes: a complex number gives its magnitude."""
    if isinstance(tensor, Sketch):
        return None
    if tensor is None or (tensor.dtype in _USUAL and tensor.layout is torch.strided):
        return tensor
    if tensor.layout is not torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_complex():
        return tensor.to(torch.promote_types(tensor.dtype, torch.complex64)).abs()
    return tensor if tensor.dtype in _USUAL else tensor.float()


def dense(tensor: Kept) -> Tensor | None:
    """As `plain`, but only where each element keeps its place and its sign."""
    usable = isinstance(tensor, Tensor) and tensor.layout is torch.strided and not tensor.is_complex()
    return plain(tensor) if usable else None


def size(tensor: Kept) -> float | None:
    """The Euclidean norm, which is finite if the elements are, and 0 only if they all are."""
    if isinstance(tensor, Sketch):
        return _sketched_size(tensor)
    tensor = plain(tensor)
    if tensor is None:
        return None
    norm = float(torch.linalg.vector_norm(tensor))
    if 1e-15 < norm < math.inf or not tensor.numel():
        return norm
    largest = float(tensor.abs().max())  # the squares overflowed or underflowed
    if not 0 < largest < math.inf:
        return largest
    return min(largest * float(torch.linalg.vector_norm(tensor.cpu().double() / largest)), 1e308)


def _sketched_size(sketch: Sketch) -> float:
    figures = sketch.stats
    if figures.nan or figures.inf:
        return math.nan if figures.nan else math.inf
    return figures.norm if 0 < figures.norm < math.inf else max(abs(figures.min), abs(figures.max))


def is_nonfinite(tensor: Kept) -> bool:
    """Whether it is known to hold a NaN or an infinity."""
    return is_inexact(tensor) and not math.isfinite(size(tensor) or 0)


def has_nan(tensor: Kept) -> bool:
    return is_inexact(tensor) and math.isnan(size(tensor) or 0)


def spoilage(tensor: Kept) -> tuple[str, int]:
    """What a spoiled tensor holds, in a word, and in how many elements."""
    if isinstance(tensor, Sketch):
        nan, inf, *_ = tensor.stats
        # The figures count infinities without their sign, which the thumbnail may show.
        word = (
            "∞" if spoilage(tensor.thumbnail)[0] == "∞" else "-∞" if tensor.thumbnail.isinf().any() else "±∞"
        )
        return ("NaN", nan) if nan else (word, inf) if inf else ("finite", 0)
    tensor = plain(tensor)
    if tensor is None:
        return "not finite", 0
    for word, marks in ("NaN", tensor.isnan()), ("∞", tensor.isposinf()), ("-∞", tensor.isneginf()):
        if count := int(marks.sum()):
            return word, count
    return "finite", 0


def span(tensor: Kept) -> tuple[float, float] | None:
    """The least and the greatest element."""
    if isinstance(tensor, Sketch):
        return None if tensor.dtype.is_complex else (tensor.stats.min, tensor.stats.max)
    tensor = dense(tensor)
    return (float(tensor.min()), float(tensor.max())) if tensor is not None and tensor.numel() else None


def is_mask(tensor: Kept) -> bool:
    """Whether it is known to hold only 0 and 1."""
    if isinstance(tensor, Sketch):
        ones = tensor.shape.numel() - tensor.stats.zeros
        return span(tensor) == (0, 1) and math.isclose(tensor.stats.norm**2, ones, rel_tol=1e-4)
    tensor = dense(tensor)
    return tensor is not None and bool(((tensor == 0) | (tensor == 1)).all())


def is_inexact(item: Kept | Value) -> bool:
    return item is not None and (item.dtype.is_floating_point or item.dtype.is_complex)


def gradient(value: Value, pass_index: int) -> Kept:
    found = value.gradients.get(pass_index)
    return found.kept if found else None

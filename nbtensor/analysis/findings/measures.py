"""Figures about recorded tensors, whatever their layout and dtype, and whether or not they were kept."""

import math

import torch
from torch import Tensor

from nbtensor.recording import Value

_USUAL = (torch.float32, torch.float64)


def plain(tensor: Tensor | None) -> Tensor | None:
    """The stored numbers as real floats that any kernel takes: a complex number gives its magnitude."""
    if tensor is None or (tensor.dtype in _USUAL and tensor.layout is torch.strided):
        return tensor
    if tensor.layout is not torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_complex():
        return tensor.to(torch.promote_types(tensor.dtype, torch.complex64)).abs()
    return tensor if tensor.dtype in _USUAL else tensor.float()


def dense(tensor: Tensor | None) -> Tensor | None:
    """As `plain`, but only where each element keeps its place and its sign."""
    usable = tensor is not None and tensor.layout is torch.strided and not tensor.is_complex()
    return plain(tensor) if usable else None


def size(tensor: Tensor | None) -> float | None:
    """The Euclidean norm, which is finite if the elements are, and 0 only if they all are."""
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


def is_spoiled(tensor: Tensor | None) -> bool:
    """Whether it is known to hold a NaN or an infinity."""
    return is_smooth(tensor) and not math.isfinite(size(tensor) or 0)


def has_nan(tensor: Tensor | None) -> bool:
    return is_smooth(tensor) and math.isnan(size(tensor) or 0)


def spoilage(tensor: Tensor | None) -> tuple[str, int]:
    """What a spoiled tensor holds, in a word, and in how many elements."""
    tensor = plain(tensor)
    if tensor is None:
        return "not finite", 0
    for word, marks in ("NaN", tensor.isnan()), ("∞", tensor.isposinf()), ("-∞", tensor.isneginf()):
        if count := int(marks.sum()):
            return word, count
    return "finite", 0


def span(tensor: Tensor | None) -> tuple[float, float] | None:
    """The least and the greatest element."""
    tensor = dense(tensor)
    return (float(tensor.min()), float(tensor.max())) if tensor is not None and tensor.numel() else None


def is_smooth(item: Tensor | Value | None) -> bool:
    return item is not None and (item.dtype.is_floating_point or item.dtype.is_complex)


def gradient(value: Value, pass_index: int) -> Tensor | None:
    found = value.gradients.get(pass_index)
    return found.total if found else None

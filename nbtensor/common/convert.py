"""A seed or a new value, from whatever holds the user's numbers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack


def to_tensor(label: str, given: Any) -> Tensor:
    if isinstance(given, Tensor):
        return given
    try:
        if hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray | np.generic):
            return from_dlpack(given).clone()
        # NumPy keeps Python's floats whole, and copies away the strides that torch cannot take.
        array = np.array(given, order="C")
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{label} must be a tensor, a number, a NumPy array or a DLPack producer, "
            f"not {type(given).__name__}."
        ) from error


def as_tensor(label: str, given: Any, like: Tensor) -> Tensor:
    """`given` with the shape, dtype and device of `like`. A single number fills that shape."""
    tensor = to_tensor(label, given)
    if tensor.is_complex() and not like.is_complex():
        raise TypeError(f"{label} is complex, but a real one of dtype {like.dtype} was expected.")
    if tensor.dim() and tensor.shape != like.shape:
        raise ValueError(f"{label} has shape {tuple(tensor.shape)}, but {tuple(like.shape)} was expected.")
    tensor = tensor.to(like.device, like.dtype)
    return tensor if tensor.shape == like.shape else tensor.expand(like.shape).clone()

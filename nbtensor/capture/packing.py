"""Small tensors as bytes. Making and freeing a tensor costs more, and most copies are never read."""

from ctypes import string_at

import torch
from torch import Tensor

from nbtensor.recording import Kept

_DTYPES = {torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.bool}


class Packed:
    __slots__ = ("_content", "dtype", "shape")

    def __init__(self, content: bytes, shape: torch.Size, dtype: torch.dtype) -> None:
        self._content: bytes | Tensor = content
        self.shape = shape
        self.dtype = dtype

    def unpack(self) -> Tensor:
        """The same tensor each time. Call it unobserved."""
        if isinstance(self._content, bytes):
            with torch.inference_mode(False):
                flat = torch.frombuffer(bytearray(self._content), dtype=self.dtype)
                self._content = flat.view(self.shape).clone()
        return self._content


Copy = Kept | Packed


def pack(tensor: Tensor, most_bytes: int, shapes: dict[torch.Size, torch.Size]) -> Packed | None:
    """None unless the tensor's memory is small, on the host, and holds just its elements in order.

    `shapes` gathers one object for each shape, so that the garbage collector has fewer to go through.
    """
    try:
        nbytes, dtype = tensor.nbytes, tensor.dtype
        if 0 < nbytes <= most_bytes and dtype in _DTYPES and tensor.is_cpu and tensor.is_contiguous():
            address, shape = tensor.data_ptr(), tensor.shape
            if address and not tensor.is_neg():
                return Packed(string_at(address, nbytes), shapes.setdefault(shape, shape), dtype)
    except RuntimeError:  # it is sparse, nested or batched
        pass
    return None


def unpacked(copy: Copy) -> Kept:
    return copy.unpack() if isinstance(copy, Packed) else copy

"""Small tensors as bytes. Making and freeing a tensor costs more, and most copies are never read.

A tensor that lasts also pins the gaps that large temporaries leave in the heap, which then grows without end.
"""

from ctypes import string_at
from dataclasses import dataclass

import torch
from torch import Tensor

from nbtensor.recording import Kept, Sketch

_DTYPES = {torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool}


class Packed:
    __slots__ = ("content", "dtype", "shape")

    def __init__(self, content: bytes, shape: torch.Size, dtype: torch.dtype) -> None:
        self.content: bytes | Tensor = content
        self.shape = shape
        self.dtype = dtype

    def unpack(self) -> Tensor:
        """The same tensor each time. Call it unobserved."""
        if isinstance(self.content, bytes):
            with torch.inference_mode(False):
                flat = torch.frombuffer(bytearray(self.content), dtype=self.dtype)
                self.content = flat.view(self.shape).clone()
        return self.content


@dataclass(eq=False, slots=True)
class PackedSketch:
    shape: torch.Size
    dtype: torch.dtype
    numbers: Packed
    thumbnail: Packed
    block: tuple[int, int]

    def unpack(self) -> Sketch:
        return Sketch(self.shape, self.dtype, self.numbers.unpack(), self.thumbnail.unpack(), self.block)


Copy = Kept | Packed | PackedSketch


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
    return copy.unpack() if isinstance(copy, Packed | PackedSketch) else copy

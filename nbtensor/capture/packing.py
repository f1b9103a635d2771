"""Small tensors as bytes. Making and freeing a tensor costs more, and most copies are never read.

A tensor that lasts also pins the gaps that large temporaries leave in the heap, which then grows without end.
"""

import ctypes
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nbtensor.recording import Kept, Sketch

#: Kept whatever the budget: `max_ops` bounds these, and a graph without its scalars says nothing.
SMALL_BYTES = 4096
_DTYPES = {torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool}
#: The process's memory from address 1 on. Slicing it takes a quarter of the time that `string_at` does.
_MEMORY: Any = ctypes.cast(1, ctypes.POINTER(ctypes.c_char))


@dataclass(eq=False, slots=True)
class Form:
    """The shape and dtype of a contiguous tensor. A tape has one object for each."""

    shape: torch.Size
    dtype: torch.dtype
    #: 0 unless such tensors are packed.
    nbytes: int


class Forms(dict[tuple[torch.Size, torch.dtype], Form]):
    def __missing__(self, key: tuple[torch.Size, torch.dtype]) -> Form:
        shape, dtype = key
        nbytes = shape.numel() * dtype.itemsize
        form = self[key] = Form(shape, dtype, nbytes if nbytes <= SMALL_BYTES and dtype in _DTYPES else 0)
        return form


@dataclass(eq=False, slots=True)
class Packed:
    content: bytes | Tensor
    form: Form

    def unpack(self) -> Tensor:
        """The same tensor each time. Call it unobserved."""
        if isinstance(self.content, bytes):
            with torch.inference_mode(False):
                flat = torch.frombuffer(bytearray(self.content), dtype=self.form.dtype)
                self.content = flat.view(self.form.shape).clone()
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


def pack(tensor: Tensor, forms: Forms) -> Packed | None:
    """None unless the tensor's memory is small, on the host, and holds just its elements in order."""
    try:
        if tensor.is_cpu and (form := forms[tensor.shape, tensor.dtype]).nbytes and tensor.is_contiguous():
            start = tensor.data_ptr() - 1
            if start > 0 and not tensor.is_neg():
                return Packed(_MEMORY[start : start + form.nbytes], form)
    except (RuntimeError, TypeError):  # it is sparse, nested, batched or of symbolic size
        pass
    return None


def unpacked(copy: Copy) -> Kept:
    return copy.unpack() if isinstance(copy, Packed | PackedSketch) else copy

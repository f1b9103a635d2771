"""Tensors as bytes. Making and freeing a tensor costs more, and most copies are never read.

A small tensor that lasts also pins the gaps that large temporaries leave in the heap, which then grows
without end.
"""

import ctypes
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from nbtensor.recording import Kept, Sketch

#: Kept whatever the budget: `max_ops` bounds these, and a graph without its scalars says nothing.
SMALL_BYTES = 4096
#: Past this, torch's own copy is as quick, and needs no second one to be read.
_MOST_BYTES = 1 << 21
_MOST_FORMS = 1 << 14
_DTYPES = {torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool}
#: The process's memory from address 1 on. Slicing it takes a quarter of the time that `string_at` does.
MEMORY: Any = ctypes.cast(1, ctypes.POINTER(ctypes.c_char))

Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]


class Form(Struct, eq=False, gc=False):
    """How a tensor lies in the host's memory. Tensors that lie alike share one object."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    #: The bytes from its first element to its last.
    span: int
    #: Whether those are few enough to pack, and hold nothing but its elements.
    packs: bool
    #: Whether it packs, and is kept whatever the budget.
    small: bool
    #: Its shape, stride and dtype.
    layout: Layout


class _Forms(dict[Layout, Form]):
    def __missing__(self, key: Layout) -> Form:
        shape, stride, dtype = key
        reach, dense = 1, True
        for step, size in sorted(zip(stride, shape, strict=True)):
            if step and size > 1:
                dense &= step == reach
                reach += step * (size - 1)
        span = reach * dtype.itemsize if shape.numel() else 0
        if len(self) >= _MOST_FORMS:
            self.clear()
        packs = dense and 0 < span <= _MOST_BYTES and dtype in _DTYPES
        form = self[key] = Form(*key, span, packs, packs and span <= SMALL_BYTES, key)
        return form


forms = _Forms()


def form_of(tensor: Tensor) -> Form | None:
    """None unless the tensor has memory on the host that holds its numbers as they are."""
    try:
        if tensor.is_cpu and not tensor.is_neg() and tensor.data_ptr():
            return forms[tensor.shape, tensor.stride(), tensor.dtype]
    except (RuntimeError, TypeError):  # it is sparse, nested, batched or of symbolic size
        pass
    return None


class Packed(Struct, eq=False, gc=False):
    content: bytes | Tensor
    form: Form

    def unpack(self) -> Tensor:
        """The same tensor each time. Call it unobserved."""
        content, form = self.content, self.form
        if isinstance(content, bytes):
            with torch.inference_mode(False):
                tensor = torch.empty_strided(form.shape, form.stride, dtype=form.dtype, device="cpu")
            ctypes.memmove(tensor.data_ptr(), content, form.span)
            self.content = content = tensor
        return content


class PackedView(Struct, eq=False, gc=False):
    base: Packed
    #: In bytes.
    offset: int
    form: Form

    def unpack(self) -> Tensor:
        form = self.form
        return self.base.unpack().as_strided(form.shape, form.stride, self.offset // form.dtype.itemsize)


class PackedSketch(Struct, eq=False, gc=False):
    shape: torch.Size
    dtype: torch.dtype
    numbers: Packed
    thumbnail: Packed
    block: tuple[int, int]

    def unpack(self) -> Sketch:
        return Sketch(self.shape, self.dtype, self.numbers.unpack(), self.thumbnail.unpack(), self.block)


Copy = Kept | Packed | PackedView | PackedSketch


def pack(tensor: Tensor, form: Form) -> Packed:
    """`form` must be the tensor's own, and one that packs."""
    start = tensor.data_ptr() - 1
    return Packed(MEMORY[start : start + form.span], form)


def packed_view(tensor: Tensor, form: Form, source: Tensor, copy: Packed | PackedView) -> PackedView | None:
    """None unless `tensor` lies within what was packed for `source`."""
    base, offset = (copy, 0) if isinstance(copy, Packed) else (copy.base, copy.offset)
    offset += tensor.data_ptr() - source.data_ptr()
    within = 0 <= offset <= base.form.span - form.span and not offset % form.dtype.itemsize
    alike = within and form.dtype is base.form.dtype and form_of(source) is copy.form
    return PackedView(base, offset, form) if alike else None


def unpacked(copy: Copy) -> Kept:
    return copy.unpack() if isinstance(copy, (Packed, PackedView, PackedSketch)) else copy

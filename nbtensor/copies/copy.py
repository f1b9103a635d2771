"""What the log holds of a tensor: a small copy, a large one, or nothing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import torch
from msgspec import Struct
from torch import Tensor

from nbtensor.common.elements import why_unreadable
from nbtensor.common.stats import Kept, Sketch
from nbtensor.common.torch_state import autocast_off, storage_of, unobserved
from nbtensor.copies.bits import checksum, equal_bits, is_freed
from nbtensor.copies.small import SmallCopy, as_array, is_plain_cpu, small_copy


class Holder(Protocol):
    """A value, gradient or contribution of a recording."""

    kept: Kept


class LargeCopy(Struct, eq=False):
    """Any copy but a small one on the CPU. It is a sketch past `max_bytes`, or once it has been evicted."""

    kept: Kept
    #: What it takes of the budget.
    nbytes: int = 0
    #: For a sketch, the checksum of its tensor. On an accelerator it is not read until it is needed.
    checksum: Tensor | int | None = None
    #: The copy that it is a view of.
    base: LargeCopy | None = None
    holders: list[Holder] = []

    def read(self) -> Kept:
        kept: Any = self.kept
        if type(kept) is Sketch:
            parts: Any = kept.numbers, kept.thumbnail
            if SmallCopy in map(type, parts):
                numbers, thumbnail = (part.read() if type(part) is SmallCopy else part for part in parts)
                kept = replace(kept, numbers=numbers, thumbnail=thumbnail)
            with unobserved():
                self.kept = kept.finished()
        return self.kept

    def set(self, kept: Kept) -> None:
        """Replace what is kept, here and in the recording."""
        old, self.kept = self.kept, kept
        for holder in self.holders:
            if holder.kept is old:
                with unobserved(), torch.inference_mode(False):
                    holder.kept = self.read()

    def set_sketch(self, tensor: Tensor) -> None:
        """Keep only a sketch of this tensor. Its two small parts are arrays until it is read."""
        with unobserved(), autocast_off():
            if why_unreadable(tensor):
                self.set(None)
                return
            if _is_comparable(tensor):
                self.checksum = int(checksum(tensor)) if tensor.is_cpu else checksum(tensor)
            sketch = Sketch.started(tensor)
            parts: Any = [small_copy(part) or part for part in (sketch.numbers, sketch.thumbnail)]
            self.set(replace(sketch, numbers=parts[0], thumbnail=parts[1]))


Copy = SmallCopy | LargeCopy | None
#: Picks a few elements out of a tensor, as indexing does.
Pick = Callable[[Tensor], Tensor]


def as_kept(copy: Copy) -> Kept:
    """Call it outside inference mode, or the tensor cannot be used in a backward pass."""
    return None if copy is None else copy.read()


def give(copy: Copy, holder: Holder) -> None:
    """Set `holder.kept`, now and again if the copy is evicted."""
    holder.kept = None if copy is None else copy.read()
    if type(copy) is LargeCopy:
        copy.holders.append(holder)


def is_current(copy: Copy, tensor: Tensor, pick: Pick | None = None) -> bool | None:
    """Whether `tensor` still has the copy's numbers, or None if that cannot be told. It waits for a GPU.

    With `pick`, only the elements that this picks out of a large tensor are compared. Call it with torch
    functions off.
    """
    if copy is None or (storage_of(tensor) and is_freed(tensor)):
        return None
    if type(copy) is SmallCopy and not copy.expanded and tensor.dtype is copy.dtype and is_plain_cpu(tensor):
        array = as_array(tensor)
        return array.shape == copy.array.shape and array.tobytes() == copy.array.tobytes()
    if not _is_comparable(tensor):
        return None
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        if isinstance(copy, SmallCopy):
            return equal_bits(tensor, copy.to_tensor())
        if (kept := copy.kept) is None:
            return None
        if (tensor.size(), tensor.dtype) != (kept.shape, kept.dtype):
            return False
        if isinstance(kept, Tensor):
            return equal_bits(pick(tensor.data), pick(kept)) if pick else equal_bits(tensor, kept)
        if pick or copy.checksum is None:
            return None
        # An equal checksum proves nothing: elements may have changed places.
        return None if int(copy.checksum) == int(checksum(tensor)) else False


def _is_comparable(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)

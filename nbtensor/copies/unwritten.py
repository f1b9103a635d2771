"""Which bytes of `torch.empty` tensors nothing has written yet. They hold whatever the process freed last."""

from dataclasses import dataclass, replace
from weakref import ref

import torch
from torch import Tensor, UntypedStorage

from nbtensor.common.elements import as_real
from nbtensor.common.torch_state import storage_of
from nbtensor.copies.bits import bits, checksum, is_freed, is_wrapper
from nbtensor.copies.small import INTEGERS


@dataclass(slots=True)
class _Memory:
    storage: ref[UntypedStorage]
    #: A byte for each of the storage's, which is not 0 if that is unwritten. None if they all are.
    mask: Tensor | None
    #: The storage's checksum after the last write that the tape saw.
    checksum: int = 0


class Unwritten(dict[int, _Memory]):
    """The storages that have unwritten bytes, by `storage_of`. Call its methods under `unobserved`."""

    def mask_of(self, tensor: Tensor) -> Tensor | None:
        """True for each unwritten element. None if there is none."""
        if (memory := self._find(tensor)) is None or not _has_plain_memory(tensor):
            return None
        if memory.mask is None:
            return torch.ones((), dtype=torch.bool, device=tensor.device).expand(tensor.size())
        mask = _mask_view(memory, tensor) != 0
        mask = mask.any(-1) if tensor.is_complex() else mask
        return mask if mask.any() else None

    def mark(self, tensor: Tensor, unwritten: Tensor | bool) -> None:
        """Say which of the tensor's elements are unwritten, now that a call has made or changed it."""
        memory = self._find(tensor)
        if not _has_plain_memory(tensor) or (memory is None and unwritten is False):
            return
        storage = tensor.untyped_storage()
        if isinstance(unwritten, bool) and covers_storage(tensor):
            memory = _Memory(ref(storage), None) if unwritten else None
        else:
            memory = memory or _Memory(ref(storage), _bytes(storage.nbytes(), 0, tensor.device))
            view = _mask_view(memory, tensor)
            if isinstance(unwritten, bool):
                view.fill_(-unwritten)
            else:
                view.copy_(unwritten.unsqueeze(-1) if tensor.is_complex() else unwritten).neg_()
            assert memory.mask is not None
            memory = memory if memory.mask.any() else None
        if memory is None:
            self.pop(storage_of(tensor), None)
        else:
            memory.checksum = _checksum(storage)
            self[storage_of(tensor)] = memory

    def mark_growth(self, tensor: Tensor, old_nbytes: int) -> None:
        """The tensor's storage may have grown from this size, as by `resize_`."""
        if _has_plain_memory(tensor) and (storage := tensor.untyped_storage()).nbytes() > old_nbytes:
            self.mark(_as_bytes(storage)[old_nbytes:], True)

    def verify(self, tensor: Tensor) -> None:
        """Count the tensor's storage as written if code that the tape could not see has written to it."""
        memory = self._find(tensor)
        if memory is not None and memory.checksum != _checksum(tensor.untyped_storage()):
            del self[storage_of(tensor)]

    def fill_with_zeros(self, tensor: Tensor) -> None:
        """Write zeros to the unwritten bytes of the tensor's storage."""
        if (memory := self._find(tensor)) is not None:
            whole = _as_bytes(tensor.untyped_storage())
            whole.zero_() if memory.mask is None else whole.masked_fill_(_mask_view(memory, whole) != 0, 0)
            del self[storage_of(tensor)]

    def copy_from(self, other: "Unwritten") -> None:
        """For a recorder that starts in the middle of a program, and so did not see the memory being made."""
        with torch.inference_mode(False):
            for key, memory in other.items():
                self[key] = replace(memory, mask=None if memory.mask is None else memory.mask.clone())

    def drop_freed(self) -> None:
        for key in [key for key, memory in self.items() if memory.storage() is None]:
            del self[key]

    def _find(self, tensor: Tensor) -> _Memory | None:
        memory = self.get(key := storage_of(tensor))
        if memory is not None and memory.storage() is None:  # another storage has its address now
            del self[key]
            return None
        return memory


def filled(tensor: Tensor, mask: Tensor, number: float) -> Tensor:
    """A copy of the tensor, with this number in place of the masked elements."""
    copy = tensor.data.clone()
    filling = bits(torch.tensor(number).to(tensor.dtype)).to(tensor.device)
    integers = bits(copy)
    integers.copy_(torch.where(mask.unsqueeze(-1) if tensor.is_complex() else mask, filling, integers))
    return copy


def differing(tensor: Tensor, other: Tensor) -> Tensor:
    """True for each element that is not the same in both."""
    found = bits(tensor) != bits(other)
    return found.any(-1) if tensor.is_complex() else found


def covers_storage(tensor: Tensor) -> bool:
    return 0 not in tensor.stride() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _has_plain_memory(tensor: Tensor) -> bool:
    if not storage_of(tensor) or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return False
    return tensor.numel() > 0 and not is_wrapper(tensor) and not is_freed(tensor)


def _mask_view(memory: _Memory, tensor: Tensor) -> Tensor:
    """The part of the mask that lies under the tensor. A complex one gains an axis for its two parts."""
    nbytes, old = tensor.untyped_storage().nbytes(), memory.mask
    if old is None or len(old) < nbytes:
        memory.mask = _bytes(nbytes, -1, tensor.device)
        if old is not None:
            memory.mask[: len(old)] = old
    assert memory.mask is not None
    real = as_real(tensor.data.conj() if tensor.is_conj() else tensor.data)
    whole = memory.mask[: nbytes - nbytes % real.itemsize].view(INTEGERS[real.itemsize])
    return whole.as_strided(real.shape, real.stride(), real.storage_offset())


def _bytes(count: int, byte: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # or it could not be changed after that mode has ended
        return torch.full((count,), byte, dtype=torch.int8, device=device)


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.int8, device=storage.device).set_(storage)


def _checksum(storage: UntypedStorage) -> int:
    whole = _as_bytes(storage)
    end = len(whole) - len(whole) % 4
    return int(checksum(whole[:end].view(torch.int32))) + int(checksum(whole[end:]))

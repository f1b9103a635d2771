"""Copies of tensors that nothing else can see or change, within a budget of bytes."""

import torch
from torch import Tensor
from torch._C import DispatchKey, _dispatch_keys, _len_torch_dispatch_stack
from torch._C._functorch import is_legacy_batchedtensor

from nbtensor.capture.small_copies import (
    INTEGERS,
    SMALL_BYTES,
    Copy,
    SmallCopy,
    as_kept,
    small_copy,
    with_small_copies,
)
from nbtensor.common.elements import as_real, unexpanded, why_unreadable
from nbtensor.common.stats import Sketch
from nbtensor.common.torch_state import storage_of, unobserved

#: Up to so many bytes of the budget are left to small tensors, so that they seldom take a tape past it.
_MAX_RESERVED = 1 << 24
_PLAIN = Tensor, torch.nn.Parameter

#: A tensor that another may be a view of, and the tape's copy of it.
ViewBase = tuple[Tensor, Copy]


class Copier:
    """Copies on the tensor's own device. Call it with torch functions off."""

    def __init__(self, max_bytes: int) -> None:
        self._bytes_left = max_bytes - min(max_bytes // 64, _MAX_RESERVED)
        #: Whether any tensor was too large for what was left of the budget.
        self.refused = False

    def keep(self, tensor: Tensor, base: ViewBase | None = None) -> Copy:
        """A copy or, past the budget, a sketch. None for a tensor with no plain numbers of its own.

        A view of `base` becomes the same view of its copy. Otherwise views would use up the budget.
        """
        if type(tensor) not in _PLAIN and _dispatch_keys(tensor).has(DispatchKey.Python):
            return None
        if _len_torch_dispatch_stack():  # a dispatch mode would see the copying
            with unobserved():
                return self._keep(tensor)
        if base is not None and (view := _as_view(tensor, *base)) is not None:
            return view
        return self._keep(tensor)

    def clone(self, tensor: Tensor) -> Tensor | None:
        """As `keep`, for a caller that needs a tensor now. None in place of a sketch."""
        with unobserved(), torch.inference_mode(False):
            kept = as_kept(self.keep(tensor))
        return kept if isinstance(kept, Tensor) else None

    def _keep(self, tensor: Tensor) -> Copy:
        if (small := small_copy(tensor)) is not None:
            self._bytes_left -= small.array.nbytes
            return small
        if tensor.is_meta or tensor.is_nested or is_legacy_batchedtensor(tensor):
            return None
        tensor = tensor.data.to_dense() if tensor.is_mkldnn else tensor.data
        if tensor.layout is not torch.strided:
            values = tensor._values() if tensor.is_sparse else tensor.values()
            return tensor.clone() if self._afford(values.nbytes + 8 * values.numel()) else _sketch(tensor)
        # An expanded tensor may stand for far more memory than it has.
        core = unexpanded(tensor)
        if not self._afford(core.nbytes):
            return _sketch(tensor)
        return core.clone() if core is tensor else core.clone().expand(tensor.shape)

    def _afford(self, nbytes: int) -> bool:
        if nbytes > SMALL_BYTES and nbytes > self._bytes_left:
            self.refused = True
            return False
        self._bytes_left -= nbytes
        return True


def _sketch(tensor: Tensor) -> Sketch | None:
    with unobserved(), torch._C._DisableAutocast():
        return None if why_unreadable(tensor) else with_small_copies(Sketch.of(tensor))


def _as_view(tensor: Tensor, base: Tensor, copy: Copy) -> Tensor | None:
    """If `tensor` shows elements of `base`, the same view of `base`'s copy."""
    if type(copy) is not Tensor or copy.dtype is not tensor.dtype:
        return None
    if not storage_of(tensor) == storage_of(base) != 0 or tensor.is_complex() or tensor.is_quantized:
        return None
    if copy.shape != base.size() or copy.stride() != base.stride() or tensor.is_neg() or base.is_neg():
        return None
    offset = copy.storage_offset() + tensor.storage_offset() - base.storage_offset()
    return copy.as_strided(tensor.size(), tensor.stride(), offset)


def is_freed(tensor: Tensor) -> bool:
    """Whether its storage was resized to 0, as sharded training does. Reading it would crash the process.

    The tensor must have a storage: see `storage_of`.
    """
    is_empty = type(tensor) in _PLAIN and not tensor.untyped_storage().nbytes()
    return is_empty and tensor.numel() > 0 and not tensor._is_zerotensor()


def shape_of(tensor: Tensor) -> torch.Size:
    """A nested tensor has no one shape, so its length is given."""
    return torch.Size([tensor.size(0)]) if tensor.is_nested else tensor.shape


def same_bits(tensor: Tensor, copy: Copy) -> bool | None:
    """Whether `tensor` still equals `copy`. None where that is unknown, or asking would wait for a GPU."""
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_quantized:
        return None
    with unobserved():
        copy = copy.to_tensor() if isinstance(copy, SmallCopy) else copy
        if not isinstance(copy, Tensor) or (storage_of(tensor) and is_freed(tensor)):
            return None
        alike = (tensor.shape, tensor.dtype, tensor.device) == (copy.shape, copy.dtype, copy.device)
        return alike and torch.equal(_bits(tensor), _bits(copy))


def _bits(tensor: Tensor) -> Tensor:
    """As integers, NaN equals itself."""
    tensor = as_real(tensor.detach().resolve_neg())
    return tensor.view(INTEGERS[tensor.element_size()])

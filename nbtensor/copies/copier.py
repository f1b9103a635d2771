"""Makes copies of tensors that nothing else can see or change, within a budget of bytes."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch._C._functorch import is_legacy_batchedtensor

from nbtensor.common.elements import unexpanded
from nbtensor.common.stats import Kept
from nbtensor.common.torch_state import storage_of, unobserved
from nbtensor.copies.bits import is_freed, is_wrapper
from nbtensor.copies.budget import Budget
from nbtensor.copies.copy import Copy, LargeCopy, as_kept
from nbtensor.copies.small import SMALL_BYTES, small_copy

#: A tensor that another may be a view of, and the tape's copy of it.
ViewBase = tuple[Tensor, Copy]


class Copier:
    """Copies on the tensor's own device. Call it with torch functions off."""

    def __init__(self, max_bytes: int) -> None:
        self.budget = Budget(max_bytes)
        #: Called in place of `clone_into` for a large tensor that fits, with its size in bytes. The recorders
        #: of a live session share their clones through it.
        self.share: Callable[[Copier, LargeCopy, Tensor, int], bool] | None = None

    def keep(self, tensor: Tensor, base: ViewBase | None = None) -> Copy:
        """A copy or, past the budget, a sketch. None for a tensor with no plain numbers of its own.

        A view of `base` becomes the same view of its copy. Otherwise views would use up the budget.
        """
        if is_wrapper(tensor) or (storage_of(tensor) and is_freed(tensor)):
            return None
        if _len_torch_dispatch_stack():  # a dispatch mode would see the copying
            with unobserved():
                return self._keep(tensor)
        if base is None or type(copy := base[1]) is not LargeCopy:
            return self._keep(tensor)
        if (view := _as_view(tensor, base[0], copy.kept)) is None:
            return self._keep(tensor)
        self.budget.add_view(made := LargeCopy(view), copy)
        return made

    def claim(self, leaf: Hashable, run: object, grad: Tensor, copy: LargeCopy) -> None:
        """Keep all of a leaf's gradient in this pass, even if `keep` had room only for a sketch of it."""
        with unobserved():
            self.budget.renew_claim(leaf, run)
            if not isinstance(copy.kept, Tensor):
                self.budget.make_room(_size(_core(grad)), run)
                self._fill(copy, grad)
            self.budget.claim(leaf, run, copy)

    def clone(self, tensor: Tensor) -> Tensor | None:
        """As `keep`, for a caller that needs a tensor now. None in place of a sketch."""
        with unobserved(), torch.inference_mode(False):
            kept = as_kept(self.keep(tensor))
        return kept if isinstance(kept, Tensor) else None

    def _keep(self, tensor: Tensor) -> Copy:
        if (small := small_copy(tensor)) is not None:
            self.budget.bytes_left -= small.array.nbytes
            return small
        if tensor.is_meta or tensor.is_nested or is_legacy_batchedtensor(tensor):
            return None
        if not self._fill(copy := LargeCopy(None), tensor):
            copy.set_sketch(tensor.data)
        return copy

    def _fill(self, copy: LargeCopy, tensor: Tensor) -> bool:
        if self.share and SMALL_BYTES < (nbytes := _size(_core(tensor))) <= self.budget.bytes_left:
            return self.share(self, copy, tensor, nbytes)
        return self.clone_into(copy, tensor)

    def clone_into(self, copy: LargeCopy, tensor: Tensor) -> bool:
        """False if there is no room."""
        core = _core(tensor)
        if not self.budget.afford(copy, _size(core)):
            return False
        copy.set(core.clone() if core.size() == tensor.size() else core.clone().expand(tensor.shape))
        return True


def _core(tensor: Tensor) -> Tensor:
    """What must be cloned. An expanded tensor may stand for far more memory than it has."""
    tensor = tensor.data.to_dense() if tensor.is_mkldnn else tensor.data
    return unexpanded(tensor) if tensor.layout is torch.strided else tensor


def _size(core: Tensor) -> int:
    if core.layout is torch.strided:
        return core.nbytes
    values = core._values() if core.is_sparse else core.values()
    return values.nbytes + 8 * values.numel()


def _as_view(tensor: Tensor, base: Tensor, kept: Kept) -> Tensor | None:
    """If `tensor` shows elements of `base`, the same view of `base`'s copy."""
    if type(kept) is not Tensor or kept.dtype is not tensor.dtype:
        return None
    if not storage_of(tensor) == storage_of(base) != 0 or tensor.is_complex() or tensor.is_quantized:
        return None
    if kept.shape != base.size() or kept.stride() != base.stride() or tensor.is_neg() or base.is_neg():
        return None
    offset = kept.storage_offset() + tensor.storage_offset() - base.storage_offset()
    return kept.as_strided(tensor.size(), tensor.stride(), offset)


def shape_of(tensor: Tensor) -> torch.Size:
    """A nested tensor has no one shape, so its length is given. A lazy parameter refuses `shape`."""
    return torch.Size([tensor.size(0)]) if tensor.is_nested else tensor.size()

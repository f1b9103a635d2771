"""Copies of tensors that nothing else can see or change, within a budget of bytes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch._C import DispatchKey, _dispatch_keys, _len_torch_dispatch_stack
from torch._C._functorch import is_legacy_batchedtensor

from nbtensor.capture.small_copies import SMALL_BYTES, Copy, from_bytes, to_bytes
from nbtensor.common.elements import why_unreadable
from nbtensor.recording import Sketch

#: So much of a budget, at most, is left to small tensors, so that they seldom take a tape past it.
_MAX_RESERVED = 1 << 24
storage_address: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
PLAIN = Tensor, torch.nn.Parameter
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

#: A tensor whose elements another may show, and the copy of them.
ViewBase = tuple[Tensor, Copy]


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide our own work from tapes, from other modes, and from selective checkpointing, which saves it."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        yield


class Copier:
    """Copies on the tensor's own device. Call it with torch functions disabled."""

    def __init__(self, max_bytes: int) -> None:
        self.bytes_left = max_bytes
        self.refused = False
        self.reserve = min(max_bytes // 64, _MAX_RESERVED)

    def copy(self, tensor: Tensor) -> Tensor | None:
        """None where the tensor has no plain numbers of its own, or they are past the budget."""
        with unobserved():
            kept = from_bytes(self.keep(tensor))
        return kept if isinstance(kept, Tensor) else None

    def keep(self, tensor: Tensor, source: ViewBase | None = None) -> Copy:
        """A copy or, past the budget, a sketch. It takes no memory where it can be a view of `source`'s."""
        if type(tensor) not in PLAIN and _dispatch_keys(tensor).has(DispatchKey.Python):
            return None
        if source is not None and (view := _as_view(tensor, *source)) is not None:
            return view
        if _len_torch_dispatch_stack():
            with unobserved():
                return self._keep(tensor)
        return self._keep(tensor)

    def _keep(self, tensor: Tensor) -> Copy:
        if tensor.is_meta or tensor.is_nested or is_legacy_batchedtensor(tensor):
            return None
        tensor = tensor.detach()
        copy = self._copy(tensor.to_dense() if tensor.is_mkldnn else tensor)
        return to_bytes(copy if copy is not None or why_unreadable(tensor) else self._sketch(tensor))

    def _copy(self, tensor: Tensor) -> Tensor | None:
        if tensor.layout is not torch.strided:
            values = tensor._values() if tensor.is_sparse else tensor.values()
            return tensor.clone() if self._afford(values.nbytes + 8 * values.numel()) else None
        if tensor.is_contiguous() or 0 not in tensor.stride():
            return tensor.clone() if self._afford(tensor.nbytes) else None
        # An expanded tensor may stand for far more memory than it has.
        core = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
        return core.clone().expand(tensor.shape) if self._afford(core.nbytes) else None

    def _afford(self, nbytes: int) -> bool:
        if nbytes > self.bytes_left - self.reserve and nbytes > SMALL_BYTES:
            self.refused = True
            return False
        self.bytes_left -= nbytes
        return True

    def _sketch(self, tensor: Tensor) -> Sketch:
        with unobserved(), torch._C._DisableAutocast():
            return Sketch.of(tensor)


def _as_view(tensor: Tensor, source: Tensor, copy: Copy) -> Tensor | None:
    """If `tensor` shows elements of `source`, the same view of `source`'s copy."""
    if type(copy) is not Tensor or copy.dtype is not tensor.dtype or _len_torch_dispatch_stack():
        return None
    if not storage_of(tensor) == storage_of(source) != 0 or tensor.is_complex() or tensor.is_quantized:
        return None
    if copy.shape != source.size() or copy.stride() != source.stride() or tensor.is_neg() or source.is_neg():
        return None
    offset = copy.storage_offset() + tensor.storage_offset() - source.storage_offset()
    return copy.as_strided(tensor.size(), tensor.stride(), offset)


def storage_of(tensor: Tensor) -> int:
    """Equal for live tensors that share memory; 0 for one with no single block of it."""
    try:
        return storage_address(tensor)
    except RuntimeError:
        return 0


def is_freed(tensor: Tensor) -> bool:
    """As sharded training leaves a parameter between its uses. Reading it would crash the process."""
    plain = type(tensor) in PLAIN and storage_of(tensor) and not tensor._is_zerotensor()
    return bool(plain and not tensor.untyped_storage().nbytes() and tensor.numel())


def is_parameter(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and isinstance(tensor, torch.nn.Parameter)


def version_of(tensor: Tensor) -> int | None:
    """Torch's count of writes; None for an inference tensor, which has none."""
    try:
        return tensor._version
    except RuntimeError:
        return None


def shape_of(tensor: Tensor) -> torch.Size:
    """A nested tensor has no one shape, so its length stands in."""
    return torch.Size([tensor.size(0)]) if tensor.is_nested else tensor.shape


def same_bits(tensor: Tensor, copy: Copy) -> bool | None:
    """Whether `tensor` still holds `copy`; None where that is unknown, or asking would stall a device."""
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_quantized:
        return None
    with unobserved():
        if isinstance(copy, Sketch) or is_freed(tensor) or (copy := from_bytes(copy)) is None:
            return None
        alike = (tensor.shape, tensor.dtype, tensor.device) == (copy.shape, copy.dtype, copy.device)
        return alike and torch.equal(_bits(tensor), _bits(copy))


def _bits(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_INTEGERS[tensor.element_size()])

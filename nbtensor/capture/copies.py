"""Copies of tensors that nothing else can see or change, within a budget of bytes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor
from torch._C import DispatchKey, _dispatch_keys, _len_torch_dispatch_stack
from torch._C._functorch import is_legacy_batchedtensor

from nbtensor.capture.packing import (
    MEMORY,
    SMALL_BYTES,
    Copy,
    Form,
    Packed,
    PackedSketch,
    PackedView,
    form_of,
    pack,
    packed_view,
    unpacked,
)
from nbtensor.recording import Sketch
from nbtensor.recording.elements import why_unreadable

#: So much of a budget, at most, is left to small tensors, so that they seldom take a tape past it.
_MOST_RESERVED = 1 << 24
storage_address: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
PLAIN = Tensor, torch.nn.Parameter
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

#: A tensor whose elements another may show, and the copy of them.
Source = tuple[Tensor, Copy]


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
        self.reserve = min(max_bytes // 64, _MOST_RESERVED)
        _keep_heap_warm()

    def copy(self, tensor: Tensor) -> Tensor | None:
        """None where the tensor has no plain numbers of its own, or they are past the budget."""
        kept = self.keep(tensor)
        if isinstance(kept, Packed):
            with unobserved():
                return kept.unpack()
        return kept if isinstance(kept, Tensor) else None

    def keep(self, tensor: Tensor, source: Source | None = None) -> Copy:
        """A copy or, past the budget, a sketch. It takes no memory where it can be a view of `source`'s."""
        if type(tensor) not in PLAIN and _dispatch_keys(tensor).has(DispatchKey.Python):
            return None
        form = form_of(tensor)
        if form is not None and form.small:
            self.bytes_left -= form.span
            return pack(tensor, form)
        return self.keep_large(tensor, form, source)

    def keep_large(self, tensor: Tensor, form: Form | None, source: Source | None) -> Copy:
        """The rest of `keep`, for a plain tensor whose form is known not to be small."""
        if source is not None and (view := _as_view(tensor, form, *source)) is not None:
            return view
        if form is not None and (packed := self.pack(tensor, form)) is not None:
            return packed
        if _len_torch_dispatch_stack():
            with unobserved():
                return self._keep(tensor)
        return self._keep(tensor)

    def pack(self, tensor: Tensor, form: Form) -> Packed | None:
        """None past the budget, or if the form does not pack."""
        if not form.small and (not form.packs or form.span > self.bytes_left - self.reserve):
            return None
        self.bytes_left -= form.span
        start = tensor.data_ptr() - 1
        return Packed(MEMORY[start : start + form.span], form)

    def _keep(self, tensor: Tensor) -> Copy:
        if tensor.is_meta or tensor.is_nested or is_legacy_batchedtensor(tensor):
            return None
        tensor = tensor.detach()
        copy = self._copy(tensor.to_dense() if tensor.is_mkldnn else tensor)
        return copy if copy is not None or why_unreadable(tensor) else self._sketch(tensor)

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

    def _sketch(self, tensor: Tensor) -> Sketch | PackedSketch:
        with unobserved(), torch._C._DisableAutocast():
            whole = Sketch.of(tensor)
            parts = whole.numbers, whole.thumbnail.contiguous()
        numbers, thumbnail = map(_packed, parts)
        if numbers is None or thumbnail is None:
            return whole
        return PackedSketch(whole.shape, whole.dtype, numbers, thumbnail, whole.block)


@cache
def _keep_heap_warm() -> None:
    """Have one tape's memory serve the next, since mapping a page takes longer than filling it.

    Glibc keeps free memory up to twice the largest block, below 32 MiB, that the process has ever freed.
    This one is never touched, so it costs nothing.
    """
    bytes(31 << 20)


def _packed(tensor: Tensor) -> Packed | None:
    form = form_of(tensor)
    return pack(tensor, form) if form is not None and form.packs else None


def _as_view(tensor: Tensor, form: Form | None, source: Tensor, copy: Copy) -> Tensor | PackedView | None:
    """If `tensor` shows elements of `source`, the same view of `source`'s copy."""
    if type(copy) is Packed or type(copy) is PackedView:
        return packed_view(tensor, form, source, copy) if form else None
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
    if isinstance(copy, PackedSketch) or is_freed(tensor):
        return None
    if isinstance(copy, Packed) and type(content := copy.content) is bytes and form_of(tensor) is copy.form:
        return pack(tensor, copy.form).content == content
    with unobserved():
        if not isinstance(kept := unpacked(copy), Tensor):
            return None
        alike = (tensor.shape, tensor.dtype, tensor.device) == (kept.shape, kept.dtype, kept.device)
        return alike and torch.equal(_bits(tensor), _bits(kept))


def _bits(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_INTEGERS[tensor.element_size()])

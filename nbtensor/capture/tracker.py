"""Which state each live tensor is in, and whether it has changed since the tape copied it."""

from collections.abc import Callable
from typing import Literal
from weakref import ref

import torch
from msgspec import Struct
from torch import Tensor
from torch.nn import Parameter

from nbtensor.capture.log import OpCall, State
from nbtensor.common.torch_state import storage_of, torch_function_off, unobserved, version_of
from nbtensor.copies.copier import Copier, ViewBase, shape_of
from nbtensor.copies.copy import Pick, is_current
from nbtensor.copies.small import SmallCopy
from nbtensor.copies.unwritten import Unwritten, filled


class Tracked(Struct, eq=False):
    """A live tensor that the tape has met."""

    #: A weak reference to it, a function that keeps it alive or, between blocks, its `_Layout`.
    tensor: Callable[[], Tensor | None]
    state: State
    version: int | None
    #: The tracker's clock when `state` was last known to be current.
    verified: int


class _Layout(Struct):
    """Tells a tensor from others with no weak reference to it, which would make `swap_tensors` refuse it."""

    storage: ref[torch.UntypedStorage]
    view: tuple[object, ...]

    def __call__(self) -> None:
        """It cannot give the tensor."""


class Tracker:
    """Torch's version counter misses writes through `.data` and NumPy, and those of fused kernels.

    So a CPU tensor is compared with its copy at each use. On a GPU that would wait for the device, so the
    tracker also notes each write that the recorder sees, by the storage that it went to, and each time that
    code ran unseen. A clock advances at each such event, and a tensor is compared at its first use after one.
    """

    def __init__(self, copier: Copier) -> None:
        self._copier = copier
        self.unwritten = Unwritten()
        self._by_id: dict[int, Tracked] = {}
        #: Those that the present block has used. Its end visits no others, however many blocks came before.
        self._in_block: dict[int, Tracked] = {}
        self._clock = 0
        #: When code that the recorder could not see last ran.
        self._unseen_at = 0
        #: By storage, when it was last written to, and by which call. It is True for autograd's engine.
        self._writes: dict[int, tuple[int, OpCall | Literal[True]]] = {}
        # Keyed by weak reference, since the address of a freed storage is used again.
        self._storage_numbers: dict[ref[torch.UntypedStorage], int] = {}

    def find(self, tensor: Tensor) -> Tracked | None:
        tracked = self._by_id.get(id(tensor))
        if tracked is None or tracked.tensor() is tensor:
            return tracked
        return tracked if type(tracked.tensor) is _Layout and tracked.tensor == _layout_of(tensor) else None

    def known_state(self, tensor: Tensor) -> State | None:
        """The state in which the tape last saw the tensor, with no check that it is still current."""
        tracked = self.find(tensor)
        return tracked.state if tracked else None

    def live(self) -> list[tuple[Tensor, Tracked]]:
        """The tracked tensors that are still alive, in the order the tape met them.

        Between blocks, that leaves out those which autograd has no part in.
        """
        return self._alive(self._by_id)

    def used_in_block(self) -> list[tuple[Tensor, Tracked]]:
        return self._alive(self._in_block)

    def tensor_in(self, state: State) -> Tensor | None:
        return next((tensor for tensor, tracked in self.live() if tracked.state is state), None)

    def add(self, tensor: Tensor, tracked: Tracked | None, base: ViewBase | None = None) -> State:
        """Copy the tensor as it is now, as its new state. `tracked` is what `find` gave for it."""
        state = State(None, tensor.requires_grad, storage_of(tensor), tracked.state if tracked else None)
        self._copy(tensor, state, base)
        if tracked is None:
            held = _strong_ref(tensor) if is_parameter(tensor) else ref(tensor)
            tracked = Tracked(held, state, version_of(tensor), self._clock)
            self._by_id[id(tensor)] = self._in_block[id(tensor)] = tracked
        else:
            tracked.state, tracked.version, tracked.verified = state, version_of(tensor), self._clock
        return state

    def recopy(self, tensor: Tensor, state: State) -> None:
        """Copy the tensor again into its present state, after a live session has edited it."""
        state.storage = storage_of(tensor)
        self._copy(tensor, state, None)
        self._by_id[id(tensor)].verified = self._clock

    def storage_number(self, tensor: Tensor) -> int:
        """Like `storage_of`, but never given to another storage, even after this one is freed."""
        return self._storage_numbers.setdefault(ref(tensor.untyped_storage()), len(self._storage_numbers) + 1)

    def hold(self, tensor: Tensor) -> None:
        """Drop the weak reference, with which `torch.utils.swap_tensors` would refuse the tensor."""
        if (tracked := self.find(tensor)) is not None:
            tracked.tensor = _strong_ref(tensor)

    def release_held(self) -> None:
        """Stop keeping alive the tensors that are not a module's own."""
        for tensor, tracked in self.live():
            if tracked.state.kind is None and not is_parameter(tensor):
                tracked.tensor = ref(tensor)

    def end_block(self) -> None:
        """Drop the weak references. A result of autograd keeps its own, since a later pass may hook it."""
        for tensor, tracked in self.used_in_block():
            if type(tracked.tensor) is ref and _is_leaf(tensor):
                layout = None if tensor.requires_grad else _layout_of(tensor)
                tracked.tensor = layout or _strong_ref(tensor)
        self._in_block.clear()

    def substitute(self, old: Tensor, new: Tensor) -> None:
        """Have `new` take over the state of `old`."""
        tracked = self._by_id[id(new)] = self._in_block[id(new)] = self._by_id.pop(id(old))
        self._in_block.pop(id(old), None)
        tracked.tensor, tracked.version = ref(new), version_of(new)

    def change(self, tensor: Tensor, tracked: Tracked, pick: Pick | None = None) -> OpCall | bool:
        """False if the tensor is as it was copied. Else the call that changed it, or True if none did."""
        state, version, storage = tracked.state, version_of(tensor), storage_of(tensor)
        moved = version != tracked.version or storage != state.storage or _gained_node(tensor, state)
        writer, is_suspect = None, tensor.is_cpu
        if tracked.verified != self._clock:
            self._in_block[id(tensor)] = tracked
            if type(tracked.tensor) is _Layout:
                tracked.tensor = ref(tensor)
            if storage in self._writes and self._writes[storage][0] > tracked.verified:
                writer = self._writes[storage][1]
            is_suspect = is_suspect or tracked.verified < self._unseen_at
        if moved or writer:
            # A write gives the base and its views new autograd nodes, even where their numbers stay.
            has_new_node = moved and tensor.requires_grad and not state.is_leaf
            if has_new_node or state.uninitialised or not (is_suspect and is_current(state.copy, tensor)):
                return writer or True
        elif state.uninitialised:
            if storage not in self.unwritten:
                return True
        elif is_suspect and is_current(state.copy, tensor, pick) is False:
            return True
        state.storage, tracked.version, tracked.verified = storage, version, self._clock
        return False

    def note_accumulation(self, grad: Tensor | None) -> None:
        """The engine is about to add to this `.grad`. An alias from `.data` would keep its version."""
        if grad is not None:
            self.note_write(grad, True)

    def note_write(self, tensor: Tensor, call: OpCall | Literal[True]) -> None:
        self._clock += 1
        if storage := storage_of(tensor):
            self._writes[storage] = self._clock, call

    def mark_all_unverified(self) -> None:
        """Call this after code that the recorder could not see, which may have written to any tensor."""
        self._clock += 1
        self._unseen_at = self._clock

    def _copy(self, tensor: Tensor, state: State, base: ViewBase | None) -> None:
        state.uninitialised = 0
        if state.storage in self.unwritten:
            with unobserved():
                if (mask := self.unwritten.mask_of(tensor)) is not None:
                    state.uninitialised = int(mask.count_nonzero())
                    is_partly_written = state.uninitialised < tensor.numel()
                    state.copy = self._copier.keep(filled(tensor, mask, 0)) if is_partly_written else None
        if not state.uninitialised:
            state.copy = self._copier.keep(tensor, base)
        if type(state.copy) is not SmallCopy:
            state.form = shape_of(tensor), tensor.dtype, tensor.device

    def _alive(self, entries: dict[int, Tracked]) -> list[tuple[Tensor, Tracked]]:
        found = []
        for key, tracked in entries.copy().items():
            if (tensor := tracked.tensor()) is not None:
                found.append((tensor, tracked))
            elif isinstance(tracked.tensor, _Layout) and tracked.tensor.storage() is not None:
                continue
            elif self._by_id.get(key) is tracked:
                del self._by_id[key]
        return found


def is_parameter(tensor: Tensor) -> bool:
    # `Parameter` has an `isinstance` check written in Python, which a plain tensor can skip.
    return type(tensor) is not Tensor and isinstance(tensor, Parameter)


def _is_leaf(tensor: Tensor) -> bool:
    """Torch raises for a view that was made under `no_grad`, once its base has been written to."""
    try:
        return tensor.is_leaf
    except RuntimeError:
        return False


def _strong_ref(tensor: Tensor) -> Callable[[], Tensor]:
    return lambda: tensor


def _layout_of(tensor: Tensor) -> _Layout | None:
    with torch_function_off():
        if not storage_of(tensor) or tensor.is_nested:
            return None
        view = tensor._cdata, tensor.storage_offset(), tensor.size(), tensor.stride(), tensor.dtype
        return _Layout(ref(tensor.untyped_storage()), view)


def _gained_node(tensor: Tensor, state: State) -> bool:
    """True for the result of an `autograd.Function` where the recorder saw only the ops inside it."""
    return not state.requires_grad and tensor.requires_grad and not tensor.is_leaf

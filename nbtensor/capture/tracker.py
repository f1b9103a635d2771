"""Which state each live tensor is in, and whether it has changed since the tape copied it."""

from collections.abc import Callable
from itertools import repeat
from weakref import ref

import torch
from msgspec import Struct
from torch import Tensor

from nbtensor.capture.copier import (
    Copier,
    ViewBase,
    is_freed,
    is_parameter,
    same_bits,
    shape_of,
    storage_of,
    version_of,
)
from nbtensor.capture.log import OpCall, State
from nbtensor.capture.small_copies import TensorBytes

_ALWAYS_CHECK = -1


class Tracked(Struct, eq=False):
    tensor: Callable[[], Tensor | None]
    state: State
    version: int | None
    #: The tracker's clock when `state` was last known to be current.
    checked: int


class Tracker:
    """Torch's version counter misses writes through `.data` and NumPy, and those of fused kernels.

    So the tracker also notes each write that the recorder sees, by the memory that it went to, and
    compares numbers where the program may have written out of sight.
    """

    def __init__(self, copier: Copier) -> None:
        self._copier = copier
        self.by_id: dict[int, Tracked] = {}
        self.clock = 0
        self._blind_until = 0
        self._writes: dict[int, tuple[int, OpCall]] = {}
        #: Storages that code outside torch may write to.
        self.shared: set[int] = set()

    def find(self, tensor: Tensor) -> Tracked | None:
        tracked = self.by_id.get(id(tensor))
        return tracked if tracked is not None and tracked.tensor() is tensor else None

    def live(self) -> list[tuple[Tensor, Tracked]]:
        found = []
        for key, tracked in self.by_id.copy().items():
            if (tensor := tracked.tensor()) is not None:
                found.append((tensor, tracked))
            elif self.by_id.get(key) is tracked:
                del self.by_id[key]
        return found

    def add(self, tensor: Tensor, tracked: Tracked | None, source: ViewBase | None = None) -> State:
        """Copy the tensor as it is now. `tracked` is what `find` gave for it."""
        copy, storage = None if is_freed(tensor) else self._copier.keep(tensor, source), storage_of(tensor)
        state = State(copy, None, tensor.requires_grad, storage, tracked.state if tracked else None)
        if not isinstance(copy, Tensor | TensorBytes):
            state.form = shape_of(tensor), tensor.dtype, tensor.device
        checked = _ALWAYS_CHECK if storage in self.shared else self.clock
        if tracked is None:
            held = strong(tensor) if is_parameter(tensor) else ref(tensor)
            self.by_id[id(tensor)] = Tracked(held, state, version_of(tensor), checked)
        else:
            tracked.state, tracked.version, tracked.checked = state, version_of(tensor), checked
        return state

    def hold(self, tensor: Tensor) -> None:
        """Modules may swap their tensors' contents, which torch refuses for one with a weak reference."""
        if (tracked := self.find(tensor)) is not None:
            tracked.tensor = strong(tensor)

    def let_go(self) -> None:
        """Stop keeping alive the tensors that are no module's own."""
        for tensor, tracked in self.live():
            if tracked.state.kind is None and not isinstance(tensor, torch.nn.Parameter):
                tracked.tensor = ref(tensor)

    def tensor_in(self, state: State) -> Tensor | None:
        return next((tensor for tensor, tracked in self.live() if tracked.state is state), None)

    def recopy(self, tensor: Tensor, state: State) -> None:
        """A live session has given this state other numbers."""
        state.form = shape_of(tensor), tensor.dtype, tensor.device
        state.copy, state.storage = self._copier.copy(tensor), storage_of(tensor)
        tracked = self.by_id[id(tensor)]
        tracked.checked = self.clock

    def substitute(self, old: Tensor, new: Tensor) -> None:
        tracked = self.by_id[id(new)] = self.by_id.pop(id(old))
        tracked.tensor, tracked.version = ref(new), version_of(new)

    def change(self, tensor: Tensor, tracked: Tracked) -> OpCall | bool:
        """False if the tensor is as it was copied; else the call that changed it, or True if none did."""
        state, version, storage = tracked.state, version_of(tensor), storage_of(tensor)
        moved = version != tracked.version or storage != state.storage
        moved = moved or _gained_node(tensor, state)
        if not moved and tracked.checked == self.clock:
            return False
        when, writer = self._writes.get(storage, (_ALWAYS_CHECK, None))
        shared = storage in self.shared
        if when <= tracked.checked:
            writer = None
        if moved or writer or shared or tracked.checked < self._blind_until:
            same = same_bits(tensor, state.copy)
            # A write gives the base and its views new autograd nodes, even where their numbers stay.
            rewired = moved and tensor.requires_grad and not state.is_leaf
            if same is False or rewired or (same is None and (moved or writer)):
                return writer or True
        state.storage, tracked.version = storage, version
        tracked.checked = _ALWAYS_CHECK if shared else self.clock
        return False

    def is_behind(self, tensor: Tensor, tracked: Tracked) -> bool:
        """Whether the block has given this tensor new numbers, memory or a node since it was checked."""
        state = tracked.state
        if state.storage in self._writes and self._writes[state.storage][0] > tracked.checked:
            return True
        if state.storage in self.shared and same_bits(tensor, state.copy) is False:
            return True
        return storage_of(tensor) != state.storage or (
            not state.requires_grad and _gained_node(tensor, state)
        )

    def note_write(self, tensor: Tensor, call: OpCall) -> None:
        self.clock += 1
        storage = storage_of(tensor)
        if storage and storage not in self.shared:
            self._writes[storage] = self.clock, call

    def mark_all_unverified(self) -> None:
        """Code that the recorder could not see has run, and may have written to anything."""
        self.clock += 1
        self._blind_until = self.clock

    def note_shared(self, tensor: Tensor) -> None:
        """Code outside torch may write to this tensor's memory at any time."""
        self.clock += 1
        self.shared.add(storage_of(tensor))
        self._writes.pop(storage_of(tensor), None)

    def note_if_shared(self, tensor: Tensor) -> None:
        # Torch cannot resize memory that it shares with NumPy, whichever of them made it.
        if tensor.is_cpu and storage_of(tensor) and not tensor.untyped_storage().resizable():
            self.note_shared(tensor)


class Storages:
    """Numbers each block of memory, since the address of one that has been freed is used again."""

    def __init__(self) -> None:
        # A reference to a storage that has gone is equal to no other.
        self._numbers: dict[ref[torch.UntypedStorage], int] = {}

    def number(self, storage: torch.UntypedStorage) -> int:
        return self._numbers.setdefault(ref(storage), len(self._numbers) + 1)


def strong(tensor: Tensor) -> Callable[[], Tensor]:
    """It is called as a weak reference is, and keeps the tensor alive."""
    return repeat(tensor).__next__


def _gained_node(tensor: Tensor, state: State) -> bool:
    """As the result of an `autograd.Function` does, where the recorder saw only the ops inside it."""
    return tensor.requires_grad and not state.requires_grad and not tensor.is_leaf

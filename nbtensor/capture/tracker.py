"""Which state each live tensor is in, and whether it has changed since the tape copied it."""

from collections.abc import Callable
from weakref import ref

import torch
from msgspec import Struct
from torch import Tensor
from torch.nn import Parameter

from nbtensor.capture.copier import Copier, ViewBase, is_freed, same_bits, shape_of
from nbtensor.capture.log import OpCall, State
from nbtensor.common.stats import Sketch
from nbtensor.common.torch_state import storage_of, version_of

#: A time before every other on the tracker's clock, so that the tensor is compared at each use.
_NEVER = -1


class Tracked(Struct, eq=False):
    """A live tensor that the tape has met."""

    #: A weak reference to it, or a function that keeps it alive.
    tensor: Callable[[], Tensor | None]
    state: State
    version: int | None
    #: The tracker's clock when `state` was last known to be current.
    verified: int


class Tracker:
    """Torch's version counter misses writes through `.data` and NumPy, and those of fused kernels.

    So the tracker also notes each write that the recorder sees, by the storage that it went to. Where the
    program may have written unseen, it compares the tensor with its copy. A clock advances at each such
    event, so that a tensor which was verified since the last one needs no more work.
    """

    def __init__(self, copier: Copier) -> None:
        self._copier = copier
        self._by_id: dict[int, Tracked] = {}
        self._clock = 0
        #: When code that the recorder could not see last ran.
        self._unseen_at = 0
        #: By storage, when it was last written to, and by which call.
        self._writes: dict[int, tuple[int, OpCall]] = {}
        #: Storages that code outside torch may write to at any time.
        self._shared: set[int] = set()
        # Keyed by weak reference, since the address of a freed storage is used again.
        self._storage_numbers: dict[ref[torch.UntypedStorage], int] = {}

    def find(self, tensor: Tensor) -> Tracked | None:
        tracked = self._by_id.get(id(tensor))
        return tracked if tracked is not None and tracked.tensor() is tensor else None

    def known_state(self, tensor: Tensor) -> State | None:
        """The state in which the tape last saw the tensor, with no check that it is still current."""
        tracked = self.find(tensor)
        return tracked.state if tracked else None

    def live(self) -> list[tuple[Tensor, Tracked]]:
        """The tracked tensors that are still alive, in the order the tape met them."""
        found = []
        for key, tracked in self._by_id.copy().items():
            if (tensor := tracked.tensor()) is not None:
                found.append((tensor, tracked))
            elif self._by_id.get(key) is tracked:
                del self._by_id[key]
        return found

    def tensor_in(self, state: State) -> Tensor | None:
        return next((tensor for tensor, tracked in self.live() if tracked.state is state), None)

    def add(self, tensor: Tensor, tracked: Tracked | None, base: ViewBase | None = None) -> State:
        """Copy the tensor as it is now, as its new state. `tracked` is what `find` gave for it."""
        storage = storage_of(tensor)
        copy = None if storage and is_freed(tensor) else self._copier.keep(tensor, base)
        state = State(copy, tensor.requires_grad, storage, tracked.state if tracked else None)
        if copy is None or type(copy) is Sketch:
            state.form = shape_of(tensor), tensor.dtype, tensor.device
        verified = _NEVER if storage in self._shared else self._clock
        if tracked is None:
            held = _strong_ref(tensor) if is_parameter(tensor) else ref(tensor)
            self._by_id[id(tensor)] = Tracked(held, state, version_of(tensor), verified)
        else:
            tracked.state, tracked.version, tracked.verified = state, version_of(tensor), verified
        return state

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

    def recopy(self, tensor: Tensor, state: State) -> None:
        """Copy the tensor again into its present state, after a live session has edited it."""
        state.form = shape_of(tensor), tensor.dtype, tensor.device
        state.copy, state.storage = self._copier.keep(tensor), storage_of(tensor)
        self._by_id[id(tensor)].verified = self._clock

    def substitute(self, old: Tensor, new: Tensor) -> None:
        """Have `new` take over the state of `old`."""
        tracked = self._by_id[id(new)] = self._by_id.pop(id(old))
        tracked.tensor, tracked.version = ref(new), version_of(new)

    def change(self, tensor: Tensor, tracked: Tracked) -> OpCall | bool:
        """False if the tensor is as it was copied. Else the call that changed it, or True if none did."""
        state, version, storage = tracked.state, version_of(tensor), storage_of(tensor)
        moved = version != tracked.version or storage != state.storage or _gained_node(tensor, state)
        if not moved and tracked.verified == self._clock:
            return False
        when, writer = self._writes.get(storage, (_NEVER, None))
        shared = storage in self._shared
        if when <= tracked.verified:
            writer = None
        if moved or writer or shared or tracked.verified < self._unseen_at:
            same = same_bits(tensor, state.copy)
            # A write gives the base and its views new autograd nodes, even where their numbers stay.
            has_new_node = moved and tensor.requires_grad and not state.is_leaf
            if same is False or has_new_node or (same is None and (moved or writer)):
                return writer or True
        state.storage, tracked.version = storage, version
        tracked.verified = _NEVER if shared else self._clock
        return False

    def is_outdated(self, tensor: Tensor, tracked: Tracked) -> bool:
        """Whether the block has given this tensor new numbers, a new storage or a node since it was verified.

        Unlike `change`, this compares numbers only where NumPy shares them, so it is cheap for every tensor.
        """
        state = tracked.state
        if state.storage in self._writes and self._writes[state.storage][0] > tracked.verified:
            return True
        if state.storage in self._shared and same_bits(tensor, state.copy) is False:
            return True
        return storage_of(tensor) != state.storage or _gained_node(tensor, state)

    def note_write(self, tensor: Tensor, call: OpCall) -> None:
        self._clock += 1
        storage = storage_of(tensor)
        if storage and storage not in self._shared:
            self._writes[storage] = self._clock, call

    def mark_all_unverified(self) -> None:
        """Call this after code that the recorder could not see, which may have written to any tensor."""
        self._clock += 1
        self._unseen_at = self._clock

    def note_shared(self, tensor: Tensor) -> None:
        """From now on, code outside torch may write to this tensor's memory."""
        self._clock += 1
        self._shared.add(storage_of(tensor))
        self._writes.pop(storage_of(tensor), None)

    def note_if_shared(self, tensor: Tensor) -> None:
        # Torch cannot resize memory that it shares with NumPy, whichever of them made it.
        if tensor.is_cpu and storage_of(tensor) and not tensor.untyped_storage().resizable():
            self.note_shared(tensor)


def is_parameter(tensor: Tensor) -> bool:
    # `Parameter` has an `isinstance` check written in Python, which a plain tensor can skip.
    return type(tensor) is not Tensor and isinstance(tensor, Parameter)


def _strong_ref(tensor: Tensor) -> Callable[[], Tensor]:
    return lambda: tensor


def _gained_node(tensor: Tensor, state: State) -> bool:
    """True for the result of an `autograd.Function` where the recorder saw only the ops inside it."""
    return not state.requires_grad and tensor.requires_grad and not tensor.is_leaf

"""Logs one call: its inputs before it runs, and its results and autograd nodes after."""

import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch

from nbtensor.capture.engine import waiting_stack
from nbtensor.capture.functions import Function, written_tensors
from nbtensor.capture.gradient_hooks import GradientHooks, grad_fn_of
from nbtensor.capture.log import AliasChanged, Log, Node, OpCall, Origin, PrintedEntry, Returned, Scope, State
from nbtensor.capture.node_ages import NodeAges
from nbtensor.capture.node_map import NodeMap, Result
from nbtensor.capture.saved import note_saved
from nbtensor.capture.tracker import Tracked, Tracker
from nbtensor.capture.training import Optimizers
from nbtensor.capture.uninitialised import SOURCES, UninitialisedMemory
from nbtensor.capture.users_hooks import has_users_hook
from nbtensor.common.devices import autocast_dtype, computing_device, default_device
from nbtensor.common.nests import leaves, map_leaves
from nbtensor.common.torch_state import generators_in, random_state, storage_of, unobserved, version_of
from nbtensor.copies.copier import Copier
from nbtensor.copies.copy import LargeCopy, Pick
from nbtensor.names.frames import Stack, user_stack
from nbtensor.names.modules import Paths
from nbtensor.names.off_tape import hooks_on
from nbtensor.names.operands import Operands
from nbtensor.names.syntax import Places

_UNSEEN = Function("unseen", "", "opaque")


class CallLog:
    """Call its methods with torch functions off."""

    def __init__(self, log: Log, places: Places, copier: Copier) -> None:
        nodes: list[Node] = []
        self.log, self.places, self.copier = log, places, copier
        self.tracker = Tracker(copier)
        self.uninitialised = UninitialisedMemory(self.tracker.unwritten)
        self.ages = NodeAges()
        self.hooks = GradientHooks(log, nodes, self.ages, self.tracker, copier)
        self.node_map = NodeMap(nodes, self.ages, self.hooks)
        self.paths = Paths()
        self.optimizers = Optimizers(self.tracker, self.paths)
        #: The frame that holds the tape's `with` block, while that runs.
        self.block: FrameType | None = None
        self.scope: Scope | None = None
        #: The scope around the optimiser step now running, by the `id` of its profiler record.
        self.optimizer_steps: dict[int, Scope | None] = {}
        self.op_count = 0
        #: Called with each result that autograd can differentiate.
        self.on_result: Callable[[State, Tensor], None] | None = None
        #: By the `id` of a tensor that was read from `.grad`, the tensor whose `.grad` it is.
        self.grad_owners: dict[int, Tracked] = {}
        #: By `id`, gradients that autograd has returned to the program and that no op has used yet.
        self._returned_gradients: dict[int, tuple[weakref.ref[Tensor], Origin]] = {}
        self._failed: tuple[OpCall, object] | None = None
        #: Views whose new node torch has yet to make, and the call that wrote to their memory.
        self._stale_views: dict[State, OpCall] = {}

    def begin(self, function: Function, args: Any, kwargs: dict[str, Any]) -> tuple[OpCall, list[Tensor]]:
        """An entry for a call that is about to run, and the tensor behind each of its inputs."""
        tensors: list[Tensor] = []
        inputs: list[State] = []
        operands = Operands(self.block, self.places)
        source, pick = (None, None) if function.picks is None else _pick_of(function, args, kwargs)

        def take(tensor: Tensor) -> State:
            inputs.append(state := self.state_of(tensor, operands, pick if tensor is source else None))
            tensors.append(tensor)
            return state

        given = tuple([map_leaves(arg, Tensor, take) for arg in (args[::-1] if function.reflected else args)])
        named = map_leaves(kwargs, Tensor, take) if kwargs else {}
        # A write to a view changes its base too, so that is an input.
        for target in written_tensors(function, args, kwargs):
            if (base := target._base) is not None and not any(tensor is base for tensor in tensors):
                in_graph = not function.silent and any(tensor.requires_grad for tensor in tensors)
                if in_graph or not self._is_unnamed_flat_base(base, target):
                    take(base)
        call = OpCall(function, given, named, inputs, self.stack(3), self.scope, torch.is_grad_enabled(), [])
        # Torch's quick test for any autocast leaves out MPS.
        if torch._C._is_any_autocast_enabled() or (tensors and not tensors[0].is_cpu):
            call.autocast = autocast_dtype(computing_device(tensor.device for tensor in tensors).type)
        if function.random:
            call.random_state = _random_state(function, tensors, args, kwargs)
        if self.tracker.unwritten or function.name in SOURCES:
            self.uninitialised.before_call(function, args, kwargs, tensors)
        return call, tensors

    def end(
        self, call: OpCall, tensors: list[Tensor], args: Any, kwargs: dict[str, Any], result: Any
    ) -> None:
        """Copy the results of a call that has returned. It is an op if it made or changed a tensor."""
        tracker = self.tracker
        written = self._note_writes(call, tensors, args, kwargs)
        if tracker.unwritten or call.function.name in SOURCES:
            self.uninitialised.after_call(call, args, kwargs, result)
        made: list[Tensor] = []
        base = (tensors[0], call.inputs[0].copy) if call.function.views and tensors else None

        def give(tensor: Tensor) -> State:
            tracked = tracker.find(tensor)
            if tracked is not None and written.pop(id(tensor), None) is None:  # it is returned unchanged
                tracked.state.requires_grad |= tensor.requires_grad
                return tracked.state
            made.append(tensor)
            call.outputs.append(state := tracker.add(tensor, tracked, base))
            return state

        call.result = map_leaves(result, Tensor, give)
        while written:
            give(next(iter(written.values())))
        if made:
            if self.uninitialised.unread:
                self.uninitialised.drop_overwritten(call, args, kwargs)
            self.add_op(call, tensors, made)
        elif leaves(call.result, State):
            self.log.append(Returned(call.result, call.stack))

    def add_op(self, call: OpCall, tensors: list[Tensor], made: list[Tensor]) -> None:
        """Find and hook the call's autograd nodes, and log it. `made` are the tensors behind its outputs."""
        results: list[Result] = []
        for tensor, state in zip(made, call.outputs, strict=True):
            if not state.requires_grad:
                continue
            # A write under `no_grad` leaves the node as it was, and asking a view for it would make a new
            # one.
            grad_fn = grad_fn_of(tensor) if call.grad_enabled or state.previous is None else None
            if grad_fn is not None:
                results.append((state, grad_fn, tensor.output_nr))
                if self.on_result is not None:
                    self.on_result(state, tensor)
            elif _is_graph_view(tensor):
                if state.previous is not None:
                    self._stale_views[state] = call
            else:
                state.edge = state.previous.edge if state.previous else None
                state.is_leaf = state.edge is None
        self._log_op(call, results, tensors, made)

    def _log_op(self, call: OpCall, results: list[Result], tensors: list[Tensor], made: list[Tensor]) -> None:
        try:
            if results and self._stale_views:
                self._claim_stale_views(call, tensors, made)
            if results:
                note_saved(call, self.node_map.claim(call, results, self._leaf_state), tensors, made)
        finally:  # even after an interrupt, since a node may refer to the call
            self.op_count += 1
            self.log.append(call)

    def state_of(self, tensor: Tensor, operands: Operands | None = None, pick: Pick | None = None) -> State:
        """The tensor's present state. The tensor is copied if it is new to the tape, or has changed."""
        if self.tracker.unwritten:
            with unobserved():
                self.tracker.unwritten.verify(tensor)
        tracked = self.tracker.find(tensor)
        change: OpCall | bool = True
        if tracked is not None:
            if (change := self.tracker.change(tensor, tracked, pick)) is False:
                return tracked.state
        elif _functorch.is_functorch_wrapped_tensor(tensor):
            return self.state_of(_functorch.get_unwrapped(tensor))
        path = self.paths.of_tensor(tensor)
        state = self.tracker.add(tensor, tracked)
        state.origin = self._origin_of(tensor)
        if tracked is None and state.origin is None and type(state.copy) is LargeCopy:
            self.copier.budget.evict_last(state.copy)
        self.forget_returned_gradient(tensor)
        if tracked is None and state.storage and not tensor.is_nested:
            number = self.tracker.storage_number(tensor)
            state.memory = number, int(tensor.storage_offset()), tensor.stride(), tensor._is_view()
            if operands is not None and state.origin is None and tensor.is_leaf:
                self.uninitialised.unread.setdefault(state.storage, []).append(state)
        state.is_leaf = state.requires_grad and tensor.is_leaf and not _is_graph_view(tensor)
        state.hooked, state.hooks = has_users_hook(tensor), hooks_on(tensor)
        if path or state.is_leaf:
            self.tracker.hold(tensor)
        if isinstance(change, OpCall):
            self.log.append(AliasChanged(state, change))
            if state.requires_grad and _is_graph_view(tensor):
                self._stale_views[state] = change
                return state
        elif tracked is None:
            state.hint, state.kind = path or (self._hint(tensor, operands), None)
        if state.requires_grad and not state.is_leaf:
            self._add_outside_node(tensor, state)
        return state

    def state_if_known(self, tensor: Tensor) -> State | None:
        """As `state_of`, but None unless the tensor is on the tape or is a gradient that came from it."""
        known = self.tracker.known_state(tensor)
        belongs = known is not None or self._origin_of(tensor) is not None
        return self.state_of(tensor) if belongs and self.block else known

    def refresh(self, tensor: Tensor) -> State | None:
        """As `tracker.known_state`, but in the block it counts writes that no op has used yet."""
        tracked = self.tracker.find(tensor)
        if tracked is not None and self.block is not None and tracked.state is not self.state_of(tensor):
            self.log.append(AliasChanged(tracked.state, None))
        return tracked.state if tracked else None

    def stack(self, skip: int = 1) -> Stack:
        """Where the user's code is. The first `skip` callers are known to be ours, and are passed over."""
        stack = user_stack(self.block, skip + 1)
        if threading.get_ident() != self.ages.thread:
            stack += waiting_stack(self.block)
        for code, _, _ in stack:
            self.places.remember(code)
        return stack

    def log_returned(self, result: Any, stack: Stack, scope: Scope | None = None) -> None:
        """Log that the user's code gets these tensors, so that they are named after its variables."""
        self.log.append(Returned(map_leaves(result, Tensor, self.tracker.known_state), stack, scope))

    def log_printed(self, form: str, tensor: Tensor) -> None:
        if stack := self.stack():
            state = self.tracker.known_state(tensor)
            self.log.append(PrintedEntry(form, stack[0], state or storage_of(tensor)))

    def remember_returned_gradient(self, gradient: Tensor, origin: Origin) -> None:
        """If an op goes on to use this tensor, a replay must take it from its own backward pass."""
        self._returned_gradients[id(gradient)] = weakref.ref(gradient), origin

    def forget_returned_gradient(self, gradient: Tensor) -> None:
        self._returned_gradients.pop(id(gradient), None)

    def note_failure(self, call: OpCall, error: BaseException) -> None:
        """The call is logged only if this exception ends the block, since libraries probe by trying."""
        call.error = f"{type(error).__name__}: {error}"
        self._failed = call, _identity_of(error)

    def end_block(self, error: BaseException | None) -> None:
        """Log the call that raised `error`, if one did, and bring every live tensor up to date."""
        if self._failed and error and self._failed[1] in (_identity_of(error), _identity_of(error.__cause__)):
            self.log.append(self._failed[0])
        self._failed = None
        if error is not None:
            self.hooks.end_interrupted(error)
        for tensor, _ in self.tracker.used_in_block():
            self.refresh(tensor)
        self.tracker.end_block()
        self.uninitialised.unread.clear()
        self._returned_gradients.clear()

    def _origin_of(self, tensor: Tensor) -> Origin | None:
        found = self._returned_gradients.get(id(tensor))
        return found[1] if found and found[0]() is tensor else None

    def _is_unnamed_flat_base(self, base: Tensor, view: Tensor) -> bool:
        """A loaded model's buffer may be a view of all of a flat tensor that the program has no name for."""
        is_whole = base.numel() == view.numel() and not base.requires_grad
        return is_whole and self.paths.of_tensor(view) is not None and not self.tracker.find(base)

    def _note_writes(self, call: OpCall, tensors: list[Tensor], args: Any, kwargs: Any) -> dict[int, Tensor]:
        """The tracked tensors that a call has written to, and their bases, by `id`."""
        function = call.function
        targets = written_tensors(function, args, kwargs)
        written = {}
        for tensor in targets or tensors:
            tracked = self.tracker.find(tensor)
            if tracked is None:
                continue
            if version_of(tensor) != tracked.version or (
                targets and (function.silent or tracked.version is None)
            ):
                written[id(tensor)] = tensor
                self.tracker.note_write(tensor, call)
                if function.may_write_later and kwargs.get("async_op", function.name == "irecv"):
                    self.tracker.mark_all_unverified()
                base = tensor._base
                if base is not None and (state := self.tracker.known_state(base)) is not None:
                    written[id(base)] = base
                    if state not in call.inputs:
                        call.inputs.append(state)
                        tensors.append(base)
        return written

    def _leaf_state(self, call: OpCall, tensor: Tensor) -> State:
        tracked = self.tracker.find(tensor)
        if tracked is None or tracked.state not in call.inputs:
            self.state_of(tensor)
            tracked = self.tracker.find(tensor)
        assert tracked is not None
        state = tracked.state
        # An embedding with `max_norm` writes to its weight. The gradient belongs to the state that it read.
        if state.previous is not None and state in call.outputs:
            state = state.previous
        state.requires_grad = state.is_leaf = True
        self.hooks.add_graph_input(tracked)
        return state

    def _claim_stale_views(self, call: OpCall, tensors: list[Tensor], made: list[Tensor]) -> None:
        # After a write to its base, torch makes a view's new node when the view is next differentiated.
        # Asking for the node any sooner would change the order of the backward pass, and so the rounding of
        # sums.
        for tensor, state in zip(tensors, call.inputs, strict=False):
            writer = self._stale_views.pop(state, None)
            if writer and not any(tensor is other for other in made) and (grad_fn := grad_fn_of(tensor)):
                self.node_map.claim_view(writer, (state, grad_fn, tensor.output_nr), self._leaf_state)

    def _add_outside_node(self, tensor: Tensor, state: State) -> None:
        """Connect a tensor that requires grad, is no leaf, and was made by no recorded call."""
        grad_fn = grad_fn_of(tensor)
        if grad_fn is None:
            state.is_leaf = not _is_graph_view(tensor)
        elif self.node_map.is_unseen(grad_fn):
            custom = getattr(grad_fn, "_forward_cls", None)
            function = Function(custom.__name__, "", "custom") if custom else _UNSEEN
            call = OpCall(function, (), {}, [], self.stack(), self.scope, True, [state])
            self._log_op(call, [(state, grad_fn, tensor.output_nr)], [], [])
        else:
            self.node_map.add_existing(state, grad_fn, tensor.output_nr)
            if self.node_map.is_outside(grad_fn) and (tracked := self.tracker.find(tensor)):
                self.hooks.add_graph_input(tracked)

    def _hint(self, tensor: Tensor, operands: Operands | None) -> str | State:
        owner = self.grad_owners.pop(id(tensor), None)
        if owner is not None and (held := owner.tensor()) is not None and held.grad is tensor:
            return owner.state
        return (operands or Operands(self.block, self.places)).name(tensor)


def _pick_of(function: Function, args: Any, kwargs: dict[str, Any]) -> tuple[object, Pick | None]:
    """The tensor that a call indexes, and how. Taking a batch must not cost a look at the whole dataset."""
    at, call = function.picks, function.call
    assert at is not None and call is not None
    if len(args) <= at or kwargs.get("max_norm") is not None or "out" in kwargs:
        return None, None

    def pick(tensor: Tensor) -> Tensor:
        try:
            return call(*args[:at], tensor, *args[at + 1 :], **kwargs)  # type: ignore[no-any-return]
        except Exception:  # the call itself will raise this too
            return tensor

    return args[at], pick


def _identity_of(error: BaseException | None) -> object:
    """An exception takes no weak reference, and holding it would keep its frames' tensors alive."""
    return id(error), type(error), str(error)


def _is_graph_view(tensor: Tensor) -> bool:
    """Whether its gradient goes on to a base. That of `x.view(-1).requires_grad_()` does not."""
    return tensor._base is not None and tensor._base.requires_grad


def _random_state(function: Function, tensors: list[Tensor], args: Any, kwargs: dict[str, Any]) -> Tensor:
    """The state of each generator that the call may draw from. The user's own code may draw from any."""
    generators = generators_in((args, kwargs))
    if function.kind != "torch":
        return random_state(generators)
    if (asked := kwargs.get("device")) is None:
        asked = "cpu" if tensors else default_device()
    is_on_cpu = str(asked).startswith("cpu") and all(tensor.is_cpu for tensor in tensors)
    return random_state(generators, defaults="none" if generators else "cpu" if is_on_cpu else "all")

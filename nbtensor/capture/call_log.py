"""Enters one call in the log: its inputs before it runs, and its results and nodes after."""

import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, cast

import torch
from torch import Tensor
from torch._C import _functorch

from nbtensor.capture.copier import Copier, version_of
from nbtensor.capture.functions import Function
from nbtensor.capture.gradient_hooks import GradientHooks, grad_fn_of, has_users_hook
from nbtensor.capture.log import AliasChanged, Log, Node, OpCall, Origin, Returned, Scope, State
from nbtensor.capture.names.frames import Stack, user_stack
from nbtensor.capture.names.modules import Paths
from nbtensor.capture.names.operands import Operands
from nbtensor.capture.names.syntax import Places
from nbtensor.capture.node_map import NodeMap
from nbtensor.capture.tracker import Storages, Tracked, Tracker
from nbtensor.common.nests import leaves, swap

_UNSEEN = Function("unseen", "", "opaque")


class CallLog:
    """Every method expects torch functions to be disabled."""

    def __init__(self, log: Log, places: Places, copier: Copier) -> None:
        self.nodes: list[Node] = []
        self.log, self.places, self.copier = log, places, copier
        self.tracker = Tracker(copier)
        self.listener = GradientHooks(log, self.nodes, self.tracker, copier)
        self.wiring = NodeMap(self.nodes, self.listener.listen)
        self.paths = Paths()
        #: The user's code that the tape has met, by identity.
        self._codes: dict[int, CodeType] = {}
        self.block: FrameType | None = None
        self.scope: Scope | None = None
        #: The scope around the optimiser step now running, by the identity of torch's bracket for it.
        self.optimizer_steps: dict[int, Scope | None] = {}
        self.op_count = 0
        #: Told of each tensor that an op makes and that autograd can differentiate.
        self.on_result: Callable[[State, Tensor], None] | None = None
        #: The tensor whose `.grad` was last read to give the tensor with this id.
        self.grad_owners: dict[int, Tracked] = {}
        #: Gradients that autograd has given to the program, by id, until the tape takes them up.
        self.handed: dict[int, tuple[weakref.ref[Tensor], Origin]] = {}
        self._storages = Storages()
        self._failed: tuple[OpCall, object] | None = None
        #: Views whose new node torch has yet to make, and the call that wrote to their memory.
        self._stale_views: dict[State, OpCall] = {}

    def open(self, function: Function, args: Any, kwargs: dict[str, Any]) -> tuple[OpCall, list[Tensor]]:
        """A call that is about to run, and the tensor behind each of its inputs."""
        tensors: list[Tensor] = []
        inputs: list[State] = []
        operands = Operands(self.block, self.places)

        def take(tensor: Tensor) -> State:
            state = self.state_of(tensor, operands)
            tensors.append(tensor)
            inputs.append(state)
            return state

        given = tuple([swap(arg, Tensor, take) for arg in (args[::-1] if function.reflected else args)])
        named = swap(kwargs, Tensor, take) if kwargs else {}
        if function.targets or kwargs:
            for target in _targets(function, args, kwargs):
                if (base := target._base) is None or any(tensor is base for tensor in tensors):
                    continue
                in_graph = not function.silent and any(tensor.requires_grad for tensor in tensors)
                if in_graph or not self._is_mere_memory(base, target):
                    take(base)
        stack = self.stack()
        call = OpCall(function, given, named, inputs, stack, self.scope, torch.is_grad_enabled(), [])
        if torch._C._is_any_autocast_enabled():
            device = tensors[0].device.type if tensors else "cpu"
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                call.autocast = torch.get_autocast_dtype(device)
        if function.random:
            call.random_state = _generator_state(tensors, kwargs)
        return call, tensors

    def close(
        self, call: OpCall, tensors: list[Tensor], args: Any, kwargs: dict[str, Any], result: Any
    ) -> None:
        """Log a call that has returned, if it made or changed a tensor."""
        tracker = self.tracker
        written = self._written(call, tensors, args, kwargs)
        made: list[Tensor] = []
        source = (tensors[0], call.inputs[0].copy) if call.function.views and tensors else None

        def give(tensor: Tensor) -> State:
            tracked = tracker.find(tensor)
            if tracked is None or written.pop(id(tensor), None) is not None:
                if not tensors:
                    tracker.note_if_shared(tensor)
                made.append(tensor)
                call.outputs.append(tracker.add(tensor, tracked, source))
                return call.outputs[-1]
            tracked.state.requires_grad |= tensor.requires_grad
            return tracked.state

        call.result = swap(result, Tensor, give)
        for tensor in list(written.values()):
            give(tensor)
        if made:
            self.enter(call, tensors, made)
        elif leaves(call.result, State):
            self.log.append(Returned(call.result, call.stack))

    def enter(self, call: OpCall, tensors: list[Tensor], made: list[Tensor]) -> None:
        """Log a call whose outputs are the present states of `made`."""
        results = []
        for tensor, state in zip(made, call.outputs, strict=True):
            if state.requires_grad:
                # Without grad mode the node is as it was, and asking a view for it would make a new one.
                grad_fn = grad_fn_of(tensor) if call.grad_enabled or state.previous is None else None
                if grad_fn is not None:
                    results.append((state, grad_fn, tensor.output_nr))
                    if self.on_result is not None:
                        self.on_result(state, tensor)
                elif state.previous is not None and _is_graph_view(tensor):
                    self._stale_views[state] = call
                elif state.previous is not None:
                    state.edge = state.previous.edge
                state.is_leaf = grad_fn is None and state.edge is None and not _is_graph_view(tensor)
        if results:
            if self._stale_views:
                self._wire_stale_views(call, tensors, made)
            behind = dict((*zip(call.inputs, tensors, strict=False), *zip(call.outputs, made, strict=True)))
            self.wiring.claim(call, results, self._leaf_finder(call), behind)
        self.op_count += 1
        self.log.append(call)

    def state_of(self, tensor: Tensor, operands: Operands | None = None) -> State:
        """The tensor's present state, which is entered first if the tape does not have it."""
        tracked = self.tracker.find(tensor)
        change: OpCall | bool = True
        if tracked is not None:
            if (change := self.tracker.change(tensor, tracked)) is False:
                return tracked.state
        elif _functorch.is_functorch_wrapped_tensor(tensor):
            return self.state_of(_functorch.get_unwrapped(tensor))
        else:
            self.tracker.note_if_shared(tensor)
        path = self.paths.of_tensor(tensor)
        state = self.tracker.add(tensor, tracked)
        if self.handed and (handed := self.handed.pop(id(tensor), None)) and handed[0]() is tensor:
            state.origin = handed[1]
        if tracked is None and state.storage and not tensor.is_nested:
            number = self._storages.number(tensor.untyped_storage())
            state.memory = number, int(tensor.storage_offset()), tensor.stride(), tensor._is_view()
        state.is_leaf = state.requires_grad and tensor.is_leaf and not _is_graph_view(tensor)
        state.hooked = has_users_hook(tensor)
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
            self._wire_from_outside(tensor, state)
        return state

    def stack(self) -> Stack:
        stack = user_stack(self.block)
        self._codes.update((id(code), code) for code, _, _ in stack)
        return stack

    def note_handed(self, gradient: Tensor, origin: Origin) -> None:
        self.handed[id(gradient)] = weakref.ref(gradient), origin

    def known_state(self, tensor: Tensor) -> State | None:
        tracked = self.tracker.find(tensor)
        return tracked.state if tracked else None

    def known_states(self, nest: Any) -> Any:
        """`nest` with a state, or None, in place of each tensor."""
        return swap(nest, Tensor, self.known_state)

    def present_state(self, tensor: Tensor) -> State | None:
        """As `state_of`, but only for a tensor that is on the tape or is a gradient from it."""
        known, handed = self.known_state(tensor), self.handed.get(id(tensor))
        belongs = known is not None or (handed is not None and handed[0]() is tensor)
        return self.state_of(tensor) if belongs and self.block else known

    def refresh(self, tensor: Tensor) -> State | None:
        """The tensor's newest state, counting writes that recorded calls made to memory that it shares."""
        tracked = self.tracker.find(tensor)
        if tracked is not None and self.block is not None and self.tracker.is_behind(tensor, tracked):
            self.log.append(AliasChanged(self.state_of(tensor), None))
        return tracked.state if tracked else None

    def note_failure(self, call: OpCall, error: BaseException) -> None:
        """The call is logged only if this exception ends the block: libraries probe by trying."""
        call.error = f"{type(error).__name__}: {error}"
        self._failed = call, _mark(error)

    def note_refusal(self, function: Function, args: Any, kwargs: Any, error: BaseException) -> None:
        """As `note_failure`, for a call that was never opened. It disables torch functions by itself."""
        with torch._C.DisableTorchFunction():
            self.note_failure(self.open(function, args, kwargs)[0], error)

    def conclude(self, error: BaseException | None) -> None:
        """Bring every live tensor up to date, as the block ends."""
        if self._failed and error is not None and self._failed[1] in (_mark(error), _mark(error.__cause__)):
            self.log.append(self._failed[0])
        self._failed = None
        for tensor, tracked in self.tracker.live():
            if self.tracker.is_behind(tensor, tracked):
                self.log.append(AliasChanged(self.state_of(tensor), None))
            if tracked.state.is_leaf and tensor.is_leaf and id(tensor.grad) in self.tracker.by_id:
                self.tracker.hold(cast(Tensor, tensor.grad))
        self.handed.clear()
        for code in self._codes.values():
            self.places.remember(code)

    def _is_mere_memory(self, base: Tensor, view: Tensor) -> bool:
        """A loaded model's buffers may each be all of a flat tensor that the program has no name for."""
        is_whole = base.numel() == view.numel() and not base.requires_grad
        return is_whole and self.paths.of_tensor(view) is not None and not self.tracker.find(base)

    def _written(self, call: OpCall, tensors: list[Tensor], args: Any, kwargs: Any) -> dict[int, Tensor]:
        function = call.function
        targets = _targets(function, args, kwargs) if function.targets or kwargs else ()
        written = {}
        for tensor in targets or tensors:
            tracked = self.tracker.find(tensor)
            if tracked is None:
                continue
            uncounted = function.silent or tracked.version is None
            if version_of(tensor) != tracked.version or (targets and uncounted):
                written[id(tensor)] = tensor
                self.tracker.note_write(tensor, call)
                if function.lingers and kwargs.get("async_op", function.name == "irecv"):
                    self.tracker.note_shared(tensor)
                base = tensor._base
                if base is not None and (known := self.tracker.find(base)) is not None:
                    written[id(base)] = base
                    if known.state not in call.inputs:
                        call.inputs.append(known.state)
                        tensors.append(base)
        return written

    def _leaf_finder(self, call: OpCall) -> Callable[[Tensor], State]:
        def leaf(tensor: Tensor) -> State:
            tracked = self.tracker.find(tensor)
            if tracked is None or tracked.state not in call.inputs:
                self.state_of(tensor)
                tracked = self.tracker.find(tensor)
            assert tracked is not None
            state = tracked.state
            if state in call.outputs and state.previous is not None:  # as an embedding's `max_norm` does
                state = state.previous
            state.requires_grad = state.is_leaf = True
            self.listener.borders[tracked] = None
            return state

        return leaf

    def _wire_stale_views(self, call: OpCall, tensors: list[Tensor], made: list[Tensor]) -> None:
        # Torch makes such a view's node when it is next differentiated. Asking for it any sooner would
        # change the order of the backward pass, and with it the rounding of sums.
        for tensor, state in zip(tensors, call.inputs, strict=False):
            writer = self._stale_views.pop(state, None)
            if writer and not any(tensor is other for other in made) and (grad_fn := grad_fn_of(tensor)):
                self.wiring.claim_view(writer, (state, grad_fn, tensor.output_nr), self._leaf_finder(writer))

    def _wire_from_outside(self, tensor: Tensor, state: State) -> None:
        grad_fn = grad_fn_of(tensor)
        if grad_fn is None:
            state.is_leaf = not _is_graph_view(tensor)
        elif self.wiring.is_unseen(grad_fn):
            custom = getattr(grad_fn, "_forward_cls", None)
            function = Function(custom.__name__, "", "custom") if custom else _UNSEEN
            call = OpCall(function, (), {}, [], self.stack(), self.scope, True, [state])
            self.wiring.claim(call, [(state, grad_fn, tensor.output_nr)], self._leaf_finder(call), {})
            self.op_count += 1
            self.log.append(call)
        else:
            self.wiring.border(state, grad_fn, tensor.output_nr)
            if self.wiring.is_border(grad_fn) and (tracked := self.tracker.find(tensor)):
                self.listener.borders[tracked] = None

    def _hint(self, tensor: Tensor, operands: Operands | None) -> str | State:
        owner = self.grad_owners.pop(id(tensor), None)
        if owner is not None and (held := owner.tensor()) is not None and held.grad is tensor:
            return owner.state
        return (operands or Operands(self.block, self.places)).name(tensor)


def _mark(error: BaseException | None) -> object:
    """Stands for an exception, which takes no weak reference and would keep its frames' tensors alive."""
    return id(error), type(error), str(error)


def _is_graph_view(tensor: Tensor) -> bool:
    """Whether its gradient goes on to a base, as that of `x.view(-1).requires_grad_()` does not."""
    return tensor._base is not None and tensor._base.requires_grad


def _targets(function: Function, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call says it writes to."""
    if function.targets is not None:
        return leaves(function.targets(args, kwargs), Tensor)
    return leaves(args[:1] if kwargs.get("inplace") is True else kwargs.get("out"), Tensor)


def _generator_state(tensors: list[Tensor], kwargs: dict[str, Any]) -> Tensor | None:
    generator = kwargs.get("generator")
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    device = tensors[0].device if tensors else kwargs.get("device")
    if isinstance(device, str | torch.device) and str(device).startswith("cuda"):
        return torch.cuda.get_rng_state(device) if torch.cuda.is_initialized() else None
    return torch.get_rng_state()

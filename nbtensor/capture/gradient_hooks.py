"""Listens to autograd's engine, and logs each gradient that it computes on the tape's nodes."""

from __future__ import annotations

import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from msgspec import Struct
from torch import Tensor
from torch._C import DisableTorchFunction, _current_graph_task_id, _functorch

from nbtensor.capture import engine
from nbtensor.capture.copier import Copier, ViewBase, version_of
from nbtensor.capture.log import Ended, EnginePass, Entered, LeafGradient, Log, Node, NodeGradients, State
from nbtensor.capture.names.frames import user_stack
from nbtensor.capture.small_copies import Copy
from nbtensor.capture.tracker import Tracked, Tracker

if TYPE_CHECKING:
    from nbtensor.stepping.stepper import Stepper

Grads = Sequence[Tensor | None]


class ActivePass(Struct, eq=False):
    """A run of the engine, while it lasts."""

    run: EnginePass
    #: The tensors whose gradients were asked for, where the recorder saw the call.
    asked: list[Tensor] | None = None
    #: With `create_graph`, the engine's own tensors, from which the recorder makes ops afterwards.
    trail: list[tuple[Node | State, Grads, Grads]] | None = None
    thread: int | None = None
    #: For a muted run, and a batched one, whose gradients are tensors that mean nothing outside it.
    ignored: bool = False
    copies: dict[int, tuple[weakref.ref[Tensor], int | None, Copy]] = {}
    taps: list[dict[Any, Any]] = []


class Handles(list[Any]):
    """Their hooks go when the list does."""

    def __del__(self) -> None:
        for handle in self:
            handle.remove()


class GradientHooks:
    """Nodes refer to the listener weakly, and a leaf has a hook of ours only while a run lasts."""

    def __init__(self, log: Log, nodes: list[Node], tracker: Tracker, copier: Copier) -> None:
        self.log, self.nodes, self._tracker, self.copier = log, nodes, tracker, copier
        self._self = weakref.ref(self)
        self.tasks: dict[int, ActivePass] = {}
        self._before, self.after = _hooks(self._self)
        self.hooked = Handles()
        #: Tensors at which the tape's graph ends.
        self.borders: dict[Tracked, None] = {}
        #: The run that the recorder has started, until it reaches a node of ours.
        self.expected: ActivePass | None = None
        #: The run in which a reentrant checkpoint last ran its function again.
        self._recomputing: ActivePass | None = None
        self.director: Stepper | None = None

    def listen(self, grad_fn: Any, node: Node) -> None:
        node.is_heard = True
        if self.director is not None:
            self.hooked.append(self.director.listen(grad_fn, node))
        if isinstance(grad_fn, torch._C._FunctionBase):
            # A backward written in Python may change the gradient that it is given.
            node.exposed = True
            self.hooked.append(grad_fn.register_prehook(partial(self._before, node.number)))
        self.hooked.append(grad_fn.register_hook(partial(self.after, node.number)))

    def expect(self, listening: ActivePass, roots: list[Tensor]) -> None:
        self.expected = listening
        self._tap(listening, filter(None, (self._tracker.find(root) for root in roots if root.is_leaf)))

    def current(self) -> ActivePass | None:
        return self.tasks.get(_current_graph_task_id()) or self.expected

    def note_recompute(self, leaves: Iterable[Tracked]) -> None:
        """A checkpoint has just made new nodes, and will run them as a part of the current run."""
        self._recomputing = listening = self.tasks.get(_current_graph_task_id())
        if listening is not None:
            self._tap(listening, leaves)

    def end(self, listening: ActivePass) -> None:
        if self.expected is listening:
            self.expected = None
        for hooks in listening.taps:
            hooks.pop(listening, None)
        listening.taps.clear()
        listening.copies.clear()
        self.tasks = {task: other for task, other in self.tasks.items() if other is not listening}
        self._tracker.mark_all_unverified()
        if self.director is not None:
            self.director.after_run(listening.run)

    def given(self, number: int, grads: Any) -> None:
        node = self.nodes[number]
        listening = self.listening(number, grads)
        if listening is not None:
            totals = [... if grads[i] is None else self.copier.keep(grads[i]) for i in node.results]
            self.log.append(Entered(listening.run, node, totals))

    def sent(self, number: int, grads: Any, given: Any) -> None:
        listening = self.tasks.get(_current_graph_task_id())
        if listening is None or listening.ignored or given[0] is None:
            listening = self.listening(number, given)
            if listening is None:
                return
        node = self.nodes[number]
        fired: list[Any] = []
        above: Any = None
        total: Copy = None
        for output in node.results:
            if (grad := given[output]) is None or (node.exposed and _is_in_python()):
                fired.append(...)
            else:
                above, total = grad, self.copier.keep(grad) if node.exposed else self._keep(listening, grad)
                fired.append(total)
        for slot, _, _ in node.uses:
            if (grad := grads[slot]) is None or not (listening.run.whole or _is_wanted(slot)):
                fired.append(...)
            else:
                fired.append(total if grad is above else self._keep(listening, grad, (above, total)))
        self.log.append(
            NodeGradients(listening.run, node, fired[: len(node.results)], fired[len(node.results) :])
        )
        if listening.trail is not None:
            listening.trail.append((self.nodes[number], given, grads))

    def arrived(self, listening: ActivePass, tracked: Tracked, hooks: Any, grad: Tensor | None) -> None:
        owner = self.tasks.get(_current_graph_task_id())
        # A backward that a node starts, as a reentrant checkpoint does, adds to this run's gradients.
        nested = owner is None and listening.thread == threading.get_ident() and _is_accumulating()
        if grad is not None and (listening is owner or listening is self.expected or nested):
            with DisableTorchFunction():
                exposed = len(hooks) > 1 and has_users_hook(tracked.tensor())
                total = self.copier.keep(grad) if exposed else self._keep(listening, grad)
                self.log.append(LeafGradient(listening.run, tracked.state, total))
            if listening.trail is not None:
                listening.trail.append((tracked.state, (grad,), ()))

    def _keep(self, listening: ActivePass, grad: Tensor, above: ViewBase | None = None) -> Copy:
        """`grad` may be a view of the gradient from `above`."""
        # The engine's own tensor is never held: that would stop `.grad` from taking it over, and the
        # user's hooks may write to it. Most are handed on unchanged, so one copy serves several times.
        known, version = listening.copies.get(id(grad)), version_of(grad)
        if known is not None and known[0]() is grad and known[1] == version:
            return known[2]
        copy = self.copier.keep(grad, above)
        listening.copies[id(grad)] = weakref.ref(grad), version, copy
        return copy

    def listening(self, number: int, grads: Grads) -> ActivePass | None:
        for grad in grads:
            if grad is not None:
                listening = self.tasks.get(_current_graph_task_id()) or self._begin(number, grad)
                return None if listening.ignored else listening
        return None

    def _begin(self, number: int, grad: Tensor) -> ActivePass:
        task = _current_graph_task_id()
        if self._recomputing in self.tasks.values() and _is_recomputed(self.nodes[number]):
            assert self._recomputing is not None
            listening = self.tasks[task] = self._recomputing
            return listening
        listening, self.expected = self.expected or ActivePass(EnginePass(user_stack(None)[:1])), None
        self.tasks[task] = listening
        listening.thread = threading.get_ident()
        listening.run.whole = torch.autograd._is_checkpoint_valid()
        listening.ignored = (
            engine.local.muted
            or _functorch.is_legacy_batchedtensor(grad)
            or (_functorch.is_functorch_wrapped_tensor(grad))
        )
        if not listening.ignored:
            self._tap(listening, self._tapped(listening))
        torch.autograd.Variable._execution_engine.queue_callback(_Ending(self._self, listening))
        return listening

    def _tapped(self, listening: ActivePass) -> list[Tracked]:
        """The tensors whose gradients may show on no node of ours."""
        self.borders = {tracked: None for tracked in self.borders if tracked.tensor() is not None}
        if listening.asked is not None:
            return [*self.borders, *filter(None, map(self._tracker.find, listening.asked))]
        if listening.run.whole:
            return list(self.borders)
        return [*self.borders, *(tracked for _, tracked in self._tracker.live() if tracked.state.edge)]

    def _tap(self, listening: ActivePass, tapped: Iterable[Tracked]) -> None:
        with DisableTorchFunction():
            for tracked in tapped:
                if (tensor := tracked.tensor()) is not None:
                    listening.taps.append(hooks := hooks_of(tensor))
                    hooks[listening] = _Tap(self._self, listening, tracked, hooks)

    def _finish(self, listening: ActivePass, error: str | None) -> None:
        self.end(listening)
        if listening.asked is None and not listening.ignored:  # else the recorder logs how it ended
            self.log.append(Ended(listening.run, error))


def hooks_of(tensor: Tensor) -> dict[Any, Any]:
    """The table that `register_hook` adds to. That would refuse a leaf whose flag `watch` has restored."""
    hooks: Any = tensor._backward_hooks
    if hooks is None:
        grad_fn = grad_fn_of(tensor)
        hooks = tensor._backward_hooks = OrderedDict()
        if grad_fn is not None:
            grad_fn._register_hook_dict(tensor)
    return hooks  # type: ignore[no-any-return]


def has_users_hook(tensor: Tensor | None) -> bool:
    if hooks := getattr(tensor, "_backward_hooks", None):
        for hook in hooks.values():
            if not hasattr(hook, "is_ours"):
                return True
    return False


def grad_fn_of(tensor: Tensor) -> Any:
    """None also for a view that torch will no longer differentiate, since its base was written to."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


class _Tap(Struct, eq=False):
    listener: Callable[[], GradientHooks | None]
    listening: ActivePass
    tracked: Tracked
    hooks: Any
    __torch_unserializable__ = is_ours = True

    def __call__(self, grad: Tensor | None) -> None:
        if (listener := self.listener()) is not None:
            listener.arrived(self.listening, self.tracked, self.hooks, grad)


@dataclass(slots=True)
class _Ending:
    """The engine calls this after a run, and drops it uncalled after one that raised."""

    listener: Callable[[], GradientHooks | None]
    listening: ActivePass | None

    def __call__(self, error: str | None = None) -> None:
        listening, self.listening = self.listening, None
        if listening is not None and (listener := self.listener()) is not None:
            listener._finish(listening, error)

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self("The backward pass raised an exception.")


def _hooks(listener: Callable[[], GradientHooks | None]) -> tuple[Callable[..., None], Callable[..., None]]:

    def before(number: int, grads: Grads) -> None:
        if (alive := listener()) is not None:
            with DisableTorchFunction():
                alive.given(number, grads)

    def after(number: int, grads: Grads, given: Grads) -> None:
        if (alive := listener()) is not None:
            with DisableTorchFunction():
                alive.sent(number, grads, given)
                if alive.director is not None:
                    alive.director.after_node(number)

    return before, after


def _is_recomputed(node: Node) -> bool:
    scope = node.call.scope if node.call else None
    while scope is not None and scope.kind != "recompute":
        scope = scope.parent
    return scope is not None


def _is_in_python() -> bool:
    return isinstance(torch._C._current_autograd_node(), torch._C._FunctionBase)


def _is_wanted(slot: int) -> bool:
    """Some nodes return gradients that `autograd.grad` did not ask for, and the engine drops."""
    try:
        below: Any = torch._C._current_autograd_node().next_functions[slot][0]
        return torch._C._will_engine_execute_node(below)
    except RuntimeError:  # how torch answers for a leaf that `autograd.grad` did ask for
        return True


def _is_accumulating() -> bool:
    try:
        return torch._C._will_engine_execute_node(torch._C._current_autograd_node())
    except RuntimeError:
        return False

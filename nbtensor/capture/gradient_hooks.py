"""Hooks on autograd's nodes and leaves, which copy each gradient into the log as the engine computes it."""

import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor
from torch._C import _current_graph_task_id, _FunctionBase, _functorch

from nbtensor.capture.engine import this_thread, waiting_stack
from nbtensor.capture.log import (
    EnginePass,
    LeafGradient,
    Log,
    Node,
    NodeGradients,
    NodeStarted,
    PassEnded,
    State,
)
from nbtensor.capture.node_ages import NodeAges
from nbtensor.capture.step_listener import StepListener
from nbtensor.capture.tracker import Tracked, Tracker, is_parameter
from nbtensor.capture.users_hooks import (
    OwnHooks,
    anybody_has_hooked,
    has_users_hook,
    hooks_of_node,
    note_users_hooks,
)
from nbtensor.common.torch_state import torch_function_off, unobserved, version_of
from nbtensor.copies.copier import Copier, ViewBase
from nbtensor.copies.copy import Copy, LargeCopy, is_current
from nbtensor.names.frames import user_stack
from nbtensor.names.off_tape import hooks_on

Grads = Sequence[Tensor | None]

_saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks


class ActivePass(Struct, eq=False):
    """What the hooks need while a pass runs."""

    run: EnginePass
    #: The `inputs` of the call that started it. None if the recorder did not see that call.
    asked: list[Tensor] | None = None
    #: With `create_graph`, each node or leaf that ran, with the engine's own tensors into and out of it.
    history: list[tuple[Node | State, Grads, Grads]] | None = None
    in_block: bool = False
    thread: int | None = None
    #: True for a muted pass, and for a batched one, whose gradients mean nothing outside it.
    ignored: bool = False
    #: Whether code of the user's may have run in it, and so written to any tensor.
    runs_users_code: bool = False
    #: By the `id` of a gradient: that gradient, its version, and its copy.
    copies: dict[int, tuple[weakref.ref[Tensor], int | None, Copy]] = {}
    #: The hook tables of the tensors that have a `_LeafHook` for this pass.
    hooked: dict[Tracked, dict[Any, Any]] = {}


class GradientHooks:
    """Hooks refer to this object weakly, so that a live graph does not keep a dropped tape alive.

    A leaf has a hook only while a pass runs, so that nothing stays on the user's parameters.
    """

    def __init__(self, log: Log, nodes: list[Node], ages: NodeAges, tracker: Tracker, copier: Copier) -> None:
        self._log, self._nodes, self._tracker, self._copier = log, nodes, tracker, copier
        self._self = weakref.ref(self)
        self._ages, self._own_hooks = ages, OwnHooks()
        #: Whether the graph has hooks that are older than the tape: on saved tensors, or on a leaf's node.
        self._has_older_hooks = False
        #: By the id of the engine's graph task.
        self._active: dict[int, ActivePass] = {}
        #: The pass that the recorder has just started, until it reaches a hooked node.
        self._expected: ActivePass | None = None
        #: The passes that the recorder has started, until their ends are logged.
        self._started: set[ActivePass] = set()
        #: The pass in which a reentrant checkpoint last ran its function again.
        self._recomputing: ActivePass | None = None
        #: The tensors at which the tape's graph ends: leaves, and results from before the block.
        self.graph_inputs: dict[Tracked, None] = {}
        #: Those of them that a pass may still reach.
        self._reachable: dict[Tracked, None] = {}
        self.listener: StepListener | None = None

    def add_graph_input(self, tracked: Tracked) -> None:
        self.graph_inputs[tracked] = self._reachable[tracked] = None

    def note_accumulator(self, grad_fn: Any) -> None:
        """A recorded call sends a gradient to this node, which adds it to a leaf's `.grad`."""
        self._has_older_hooks = self._has_older_hooks or bool(hooks_of_node(grad_fn))

    def add(self, grad_fn: Any, node: Node) -> None:
        node.has_hook = True
        if _saved_tensors_hooks(True) is not None:
            self._has_older_hooks = True
        if self.listener is not None:
            self._own_hooks.add(self.listener.hook_node(grad_fn, node))
        if isinstance(grad_fn, _FunctionBase):
            # A backward written in Python may write to the gradient that it is given, so copy that first.
            node.exposed = True
            self._own_hooks.add(grad_fn.register_prehook(_NodePreHook(self._self, node.number)))
        self._own_hooks.add(grad_fn.register_hook(_NodeHook(self._self, node.number)))

    def expect(self, active: ActivePass, roots: list[Tensor]) -> None:
        """The recorder is about to start this pass. One that starts at a leaf will reach no node."""
        self._expected = active
        self._started.add(active)
        self._hook_leaves(active, filter(None, (self._tracker.find(root) for root in roots if root.is_leaf)))

    def current(self) -> ActivePass | None:
        return self._active.get(_current_graph_task_id()) or self._expected

    def pass_at(self, number: int, grads: Grads) -> ActivePass | None:
        """The pass that is bringing these gradients to a node. None if there are none, or it is ignored."""
        for grad in grads:
            if grad is not None:
                active = self._active.get(_current_graph_task_id()) or self._begin(number, grad)
                return None if active.ignored else active
        return None

    def note_recompute(self) -> None:
        """A checkpoint has just made new nodes, and will run them as a part of the current pass."""
        self._recomputing = active = self._active.get(_current_graph_task_id())
        if active is not None:
            self._hook_leaves(active, self._reachable)

    def end(self, active: ActivePass) -> None:
        if self._expected is active:
            self._expected = None
        if self._may_have_written(active):
            self._tracker.mark_all_unverified()
        for hooks in active.hooked.values():
            hooks.pop(active, None)
        active.hooked.clear()
        active.copies.clear()
        self._active = {task: other for task, other in self._active.items() if other is not active}
        if self.listener is not None:
            self.listener.after_pass(active.run)

    def _may_have_written(self, active: ActivePass) -> bool:
        """Whether anything but torch's own nodes may have run. To check for writes waits for a device."""
        has_hooks = self._has_older_hooks or self._own_hooks.others_were_added()
        if has_hooks or active.runs_users_code or active.ignored:
            return True
        with torch_function_off():
            # Nothing is known of the graph below a tensor that is no leaf.
            return any(
                not tensor.is_leaf or has_users_hook(tensor) or tensor._post_accumulate_grad_hooks
                for tracked in active.hooked
                if tracked in self.graph_inputs and (tensor := tracked.tensor()) is not None
            )

    def log_end(self, active: ActivePass, ended: PassEnded) -> None:
        """End a pass that the recorder started."""
        self.end(active)
        self._log.append(ended)
        self._started.discard(active)

    def end_interrupted(self, error: BaseException) -> None:
        for active in list(self._started):
            self.log_end(active, PassEnded(active.run, f"{type(error).__name__}: {error}"))

    def before_python_node(self, number: int, given: Grads) -> None:
        if (active := self.pass_at(number, given)) is not None:
            # A pass that this node starts runs on its thread, which is not that of another device's nodes.
            active.thread, active.runs_users_code = threading.get_ident(), True
            node = self._nodes[number]
            totals = [... if (grad := given[i]) is None else self._copier.keep(grad) for i in node.results]
            self._log.append(NodeStarted(active.run, node, tuple(totals)))

    def on_node(self, number: int, sent: Grads, given: Grads) -> None:
        """Log the total gradients that a node was given, and the contributions that it sent on."""
        if (active := self.pass_at(number, given)) is None:
            return
        if torch.is_grad_enabled():
            self._ages.note_gradients((*given, *sent))
        if self._own_hooks.others_were_added():
            note_users_hooks(active.run, None)
        node = self._nodes[number]
        totals: list[Any] = []
        above: ViewBase | None = None
        for output in node.results:
            if (grad := given[output]) is None or (node.exposed and _is_python_node()):
                totals.append(...)
            else:
                above = grad, self._keep(active, grad)
                totals.append(above[1])
        if node.exposed or (node.call is not None and node.call.function.kind in ("custom", "opaque")):
            active.copies.clear()  # its backward may have written to any gradient
            above, active.runs_users_code = None, True
        parts: list[Any] = []
        for slot, _, _ in node.uses:
            if (grad := sent[slot]) is None or not (active.run.whole or _is_wanted(slot)):
                parts.append(...)
            else:
                parts.append(above[1] if above and grad is above[0] else self._keep(active, grad, above))
        self._log.append(NodeGradients(active.run, node, tuple(totals), tuple(parts)))
        if active.history is not None:
            active.history.append((node, given, sent))

    def on_leaf(self, active: ActivePass, tracked: Tracked, grad: Tensor) -> None:
        """Log a leaf's total gradient, unless it comes from some other pass through the same leaf."""
        running = self._active.get(_current_graph_task_id())
        # A backward that a node starts, as a reentrant checkpoint does, adds to this pass's gradients.
        is_nested = running is None and active.thread == threading.get_ident() and _is_accumulating()
        if active is running or active is self._expected or is_nested:
            if has_users_hook(leaf := tracked.tensor()):
                active.copies.clear()
            if anybody_has_hooked():  # the node that adds to `.grad` may be older than the tape
                note_users_hooks(active.run, leaf)
            if torch.is_grad_enabled():
                self._ages.note_gradients([grad])
            elif leaf is not None and not leaf.is_cpu and leaf.is_leaf and _is_accumulating():
                self._tracker.note_accumulation(leaf.grad)
            total = self._keep(active, grad)
            if type(total) is LargeCopy:
                self._copier.claim(tracked, active.run, grad, total)
            run = active.run
            run.accumulates = run.request.accumulates if run.request else _is_accumulating()
            adds_to_earlier = run.accumulates and _holds_gradient(tracked.tensor())
            self._log.append(LeafGradient(active.run, tracked.state, total, adds_to_earlier))
            if active.history is not None:
                active.history.append((tracked.state, (grad,), ()))

    def on_pass_end(self, active: ActivePass, error: str | None) -> None:
        self.end(active)
        if active.asked is None and not active.ignored:  # else `record_backward` logs how it ended
            self._log.append(PassEnded(active.run, error))

    def _keep(self, active: ActivePass, grad: Tensor, above: ViewBase | None = None) -> Copy:
        """Copy a gradient once in a pass. Most are seen twice: as a contribution, and then as a total.

        The engine's own tensor is not held, since `.grad` could then not take it over. A hook can write to
        it without raising its version, so once anybody else has registered one, the numbers are compared.
        """
        known, version = active.copies.get(id(grad)), version_of(grad)
        if known is not None and known[0]() is grad and known[1] == version:
            has_hooks = self._own_hooks.others_were_added()
            if not has_hooks or is_current(known[2], grad) is not False:
                return known[2]
        copy = self._copier.keep(grad, above)
        active.copies[id(grad)] = weakref.ref(grad), version, copy
        return copy

    def _begin(self, number: int, grad: Tensor) -> ActivePass:
        """A pass has reached its first hooked node."""
        task, outer = _current_graph_task_id(), self._recomputing
        if outer is not None and outer in self._active.values() and is_recomputed(self._nodes[number]):
            self._active[task] = outer
            return outer
        active = self._expected or ActivePass(EnginePass((user_stack(None) or waiting_stack(None))[:1]))
        self._expected = None
        self._active[task] = active
        active.thread = threading.get_ident()
        active.run.whole = torch.autograd._is_checkpoint_valid()
        is_batched = _functorch.is_legacy_batchedtensor(grad) or _functorch.is_functorch_wrapped_tensor(grad)
        active.ignored = this_thread.muted or is_batched
        if not active.ignored:
            self._hook_leaves(active, self._leaves_of(active))
        torch.autograd.Variable._execution_engine.queue_callback(_PassCallback(self._self, active))
        return active

    def _leaves_of(self, active: ActivePass) -> list[Tracked]:
        """The tensors that need a hook of their own during this pass.

        Node hooks miss the total gradient of leaves, of tensors made before the block, and of the `inputs` of
        `autograd.grad`, where the engine stops. If those `inputs` are unknown, any tensor may be one.
        """
        with torch_function_off():
            self._reachable = dict.fromkeys(filter(_may_be_reached, self._reachable))
            if not active.in_block and self._own_hooks.others_were_added():  # perhaps since the block ended
                for tensor, tracked in self._tracker.live():
                    active.run.hooks |= dict.fromkeys(hooks_on(tensor) if tracked.state.edge else ())
        if active.asked is not None:
            return [*self._reachable, *filter(None, map(self._tracker.find, active.asked))]
        if active.run.whole:
            return list(self._reachable)
        return [*self._reachable, *(tracked for _, tracked in self._tracker.live() if tracked.state.edge)]

    def _hook_leaves(self, active: ActivePass, leaves: Iterable[Tracked]) -> None:
        with torch_function_off():
            for tracked in leaves:
                if tracked not in active.hooked and (tensor := tracked.tensor()) is not None:
                    hooks = active.hooked[tracked] = hooks_of(tensor)
                    hooks[active] = _LeafHook(self._self, active, tracked)


def hooks_of(tensor: Tensor) -> dict[Any, Any]:
    """The table that `register_hook` adds to. That method would refuse a tensor that is no longer watched."""
    hooks: Any = tensor._backward_hooks
    if hooks is None:
        grad_fn = grad_fn_of(tensor)
        hooks = tensor._backward_hooks = OrderedDict()
        if grad_fn is not None:
            grad_fn._register_hook_dict(tensor)
    return hooks  # type: ignore[no-any-return]


def _holds_gradient(tensor: Tensor | None) -> bool:
    """Whether a leaf's `.grad` is set, and not zeroed. Off the CPU, looking would wait for the device."""
    if tensor is None or not tensor.is_leaf or (grad := tensor.grad) is None:
        return False
    if type(grad) is not Tensor or not grad.is_cpu or grad.layout != torch.strided:
        return True
    with unobserved():
        return bool(grad.numel()) and bool(grad[(0,) * grad.dim()] or grad.count_nonzero())


def grad_fn_of(tensor: Tensor) -> Any:
    """None also for a view that torch will no longer differentiate, since its base was written to."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


# A tape has a hook for each node. These are in no cycle, so the garbage collector need not visit them.
class _NodeHook(Struct, eq=False, gc=False):
    owner: weakref.ref[GradientHooks]
    number: int

    def __call__(self, sent: Grads, given: Grads) -> None:
        if (hooks := self.owner()) is not None:
            with torch_function_off():
                hooks.on_node(self.number, sent, given)
                if hooks.listener is not None:
                    hooks.listener.after_node(self.number)


class _NodePreHook(Struct, eq=False, gc=False):
    owner: weakref.ref[GradientHooks]
    number: int

    def __call__(self, given: Grads) -> None:
        if (hooks := self.owner()) is not None:
            with torch_function_off():
                hooks.before_python_node(self.number, given)


class _LeafHook(Struct, eq=False):
    owner: weakref.ref[GradientHooks]
    active: ActivePass
    tracked: Tracked

    # The first keeps `torch.save` from warning that the hook is lost.
    __torch_unserializable__ = is_ours = True

    def __call__(self, grad: Tensor | None) -> None:
        if grad is not None and (hooks := self.owner()) is not None:
            with torch_function_off():
                hooks.on_leaf(self.active, self.tracked, grad)


@dataclass(slots=True)
class _PassCallback:
    """The engine calls this after a pass. After one that raised, it drops this uncalled, hence `__del__`."""

    owner: weakref.ref[GradientHooks]
    active: ActivePass | None

    def __call__(self, error: str | None = None) -> None:
        active, self.active = self.active, None
        if active is not None and (hooks := self.owner()) is not None:
            hooks.on_pass_end(active, error)

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self("The backward pass raised an exception.")


def _may_be_reached(tracked: Tracked) -> bool:
    """False for a leaf that no graph holds any more. A loop may make a new one at each step."""
    tensor: Any = tracked.tensor()
    return tensor is not None and (is_parameter(tensor) or not tensor.is_leaf or tensor._use_count() > 1)


def is_recomputed(node: Node) -> bool:
    scope = node.call.scope if node.call else None
    while scope is not None and scope.kind != "recompute":
        scope = scope.parent
    return scope is not None


def _is_python_node() -> bool:
    return isinstance(torch._C._current_autograd_node(), _FunctionBase)


def _is_wanted(slot: int) -> bool:
    """Some nodes return gradients that `autograd.grad` did not ask for, and the engine drops them."""
    try:
        below: Any = torch._C._current_autograd_node().next_functions[slot][0]
        return torch._C._will_engine_execute_node(below)
    except RuntimeError:  # how torch answers for a leaf that `autograd.grad` did ask for
        return True


def _is_accumulating() -> bool:
    """Whether the running pass adds to `.grad`, as `backward` does and `autograd.grad` does not."""
    try:
        return torch._C._will_engine_execute_node(torch._C._current_autograd_node())
    except RuntimeError:
        return False

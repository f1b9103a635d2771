"""Finds each place where numbers leave autograd's graph and still go into a loss, deliberately or not."""

from collections import defaultdict
from dataclasses import dataclass, replace
from enum import IntEnum

from nbtensor.common.elements import is_inexact
from nbtensor.findings.context import BackwardCall, Context, is_trainable
from nbtensor.findings.escapes import EscapeMatcher
from nbtensor.findings.finding import file_and_line
from nbtensor.recording import Event, Op, Recording, Value
from nbtensor.recording.op_facts import base_name, differentiable, enclosing, is_linear, is_loss, operands

#: Ops that copy numbers out of the graph, each with its key in `cuts._WAYS`.
_COPIES = {
    **dict.fromkeys(("tensor", "as_tensor", "new_tensor", "asarray", "deepcopy"), "tensor"),
    "detach": "detach",
    "data": "data",
    "set_data": "data",
    "Parameter": "Parameter",
}
_SUMS = ("add", "sub", "stack")


class Role(IntEnum):
    """What detached numbers do in a loss. The later the role, the less it looks intended."""

    #: They are compared with a prediction.
    TARGET = 0
    #: They weigh or pick among the last results.
    WEIGHT = 1
    #: They decide what a model does next.
    CHOICE = 2
    #: They are a scalar that is added to the loss, where they change no gradient.
    TERM = 3
    #: They go into a layer that is being trained, or into the prediction.
    FEED = 4
    #: The loss has no graph at all.
    WHOLE = 5


@dataclass(frozen=True, slots=True)
class Reentry:
    """Where detached numbers come back into the graph."""

    role: Role
    #: The op of the graph that takes the numbers, and the value in which it does.
    op: Op | None
    value: Value | None
    #: Whether they do nothing else in the loss.
    only: bool = True
    #: The call by which they left torch, and whether they are known to have come back.
    escape: Event | None = None
    certain: bool = True


@dataclass(frozen=True, slots=True)
class Cut:
    """`given` is in the graph, and `op` (or else the escape) made something of it that is not."""

    given: Value
    op: Op | None
    reentry: Reentry
    #: How many steps had been taken once it had happened.
    position: int

    @property
    def way(self) -> str:
        """How the numbers left. `x.detach().numpy()` is one way, on one line."""
        op, escape = self.op, self.reentry.escape
        is_copy = op is not None and base_name(op) in _COPIES
        if escape and (op is None or (is_copy and file_and_line(op.source) == file_and_line(escape.source))):
            return "item" if escape.detail == "bool" else escape.detail
        if op is None or is_copy:
            return _COPIES[base_name(op)] if op else "other"
        if not op.grad_enabled:
            return "no_grad"
        if op.function.endswith(".CheckpointFunction"):
            return "checkpoint"
        return "other" if all(is_inexact(value.dtype) for value in op.outputs) else "discrete"


class CutSearch:
    """One walk back from the roots of a backward call. The cuts that it meets are in `found`."""

    def __init__(self, context: Context, call: BackwardCall, in_graph: set[Value]) -> None:
        self.found: list[Cut] = []
        #: The values that autograd connects to the roots.
        self.attached = {root for root in call.roots if root.requires_grad}
        #: For each value met, the next one towards the loss.
        self.onward: dict[Value, Value] = {}
        self._context, self._in_graph = context, in_graph
        #: The attached values that are only added up into the loss, and those that a trained layer takes.
        self._terms, self._layer_inputs = set(call.roots), set[Value]()
        #: The values that go into the loss but get no gradient from it.
        self._detached = {
            root: Reentry(Role.WHOLE, None, root)
            for root in call.roots
            if root.op is not None and not root.op.differentiable
        }
        escapes: dict[int, list[Event]] = defaultdict(list)
        for event in context.recording.events:
            if event.kind == "escape" and event.value is not None and event.position <= call.position:
                escapes[event.position].append(event)
        self._matcher = EscapeMatcher[Reentry]([event for same in escapes.values() for event in same])
        first_escape = min(escapes, default=call.position)
        #: The op on the way to the loss that was met last, and so ran next.
        self._next_op: Op | None = None
        for position in reversed(range(call.position)):
            for event in reversed(escapes.get(position + 1, ())):
                self._escape(event)
            if (step := context.recording.steps[position]).phase == "forward":
                self._op(step.op, after_escape=position >= first_escape)

    def constant_gradients(self) -> list[Value]:
        """Results of `autograd.grad` with no graph, that are all there is to the loss or to a term of it."""
        return [
            value
            for value, reentry in self._detached.items()
            if isinstance(value.origin, tuple) and not value.requires_grad
            if reentry.role is Role.WHOLE or (reentry.role is Role.TERM and reentry.only)
        ]

    def _op(self, op: Op, after_escape: bool) -> None:
        result = next((value for value in op.outputs if value in self.attached), None)
        if result is not None and op.differentiable:
            reentry = self._attached_op(op, result)
        elif detached := [value for value in op.outputs if value in self._detached]:
            result = max(detached, key=lambda value: self._detached[value].role)
            reentry = self._detached_op(op, result)
        else:
            return
        self._next_op = op
        if after_escape:
            self._matcher.note_op(op, reentry)
            for value in operands(op):
                if value.op is None and value.kind in ("input", "leaf") and value in self._detached:
                    self._matcher.note_value(value, self._detached[value])

    def _attached_op(self, op: Op, result: Value) -> Reentry:
        attached = differentiable(op)
        feeds_layer = result in self._layer_inputs or _is_trained_layer(op, attached)
        self.attached.update(attached)
        if feeds_layer:
            self._layer_inputs.update(attached)
        if result in self._terms and is_linear(op):
            self._terms.update(attached)
        role = self._role(op, result, feeds_layer)
        for value in operands(op):
            self.onward.setdefault(value, result)
            if value not in attached:
                self._reach(value, op, result, Reentry(role, op, value))
            elif (value.kind == "leaf" and value.requires_grad) or (value.op and not value.op.differentiable):
                # A new leaf may hold another tensor's numbers, as `x.detach().requires_grad_()` does.
                self._mark_detached(value, Reentry(Role.FEED, op, value))
        return Reentry(role, op, None)

    def _role(self, op: Op, result: Value, feeds_layer: bool) -> Role:
        is_scalar_sum = base_name(op) in _SUMS and (result.shape.numel() == 1 or op.name == "stack")
        if is_scalar_sum and result in self._terms:
            return Role.TERM
        if feeds_layer:
            return Role.FEED
        if is_loss(op) or base_name(op) == "sub":
            return Role.TARGET
        return Role.WEIGHT

    def _detached_op(self, op: Op, result: Value) -> Reentry:
        reentry = self._detached[result]
        for at, value in enumerate(operands(op)):
            self.onward.setdefault(value, result)
            is_target = at > 0 and is_loss(op) and reentry.role is Role.WHOLE
            self._reach(value, op, result, replace(reentry, role=Role.TARGET) if is_target else reentry)
        return reentry

    def _reach(self, value: Value, op: Op, result: Value, reentry: Reentry) -> None:
        """Note an input that gets no gradient from `op`. If it is in the graph itself, the op is a cut."""
        if value not in self._in_graph:
            self._mark_detached(value, reentry)
            return
        if not (op.differentiable and result in self._in_graph) and _detaches(op, result):
            self.found.append(Cut(value, op, reentry, self._context.index.position(op)))
        # Keep going: if a loop detaches its state at every turn, the first turn has the cut that matters.
        if reentry.role is Role.FEED and value.op and value.op.differentiable:
            self._mark_detached(value, reentry)

    def _mark_detached(self, value: Value, reentry: Reentry) -> None:
        """Of several ways in which a value comes back, keep the most certain, then the least deliberate."""
        if (known := self._detached.get(value)) is not None:
            only = known.only and reentry.only and known.role is reentry.role
            best = max(known, reentry, key=lambda item: (item.certain, item.role))
            reentry = best if best.only == only else replace(best, only=only)
        self._detached[value] = reentry

    def _escape(self, event: Event) -> None:
        value = event.value
        assert value is not None
        match = self._matcher.match(event) if event.detail != "bool" else None
        if match is not None and (match[1] or not self._decides_branch(value)):
            reentry = replace(match[0], escape=event, certain=match[1] and match[0].certain)
        elif self._decides_branch(value):
            reentry = Reentry(Role.CHOICE, self._next_op, None, escape=event, certain=False)
        else:
            return
        if reentry.op is not None:
            self.onward.setdefault(value, reentry.value or reentry.op.outputs[0])
        if value in self._in_graph:
            self.found.append(Cut(value, None, reentry, event.position))
        else:
            self._mark_detached(value, reentry)

    def _decides_branch(self, value: Value) -> bool:
        """Whether a model read this integer or truth value, and in the same call went on towards the loss."""
        if value.op is None or self._next_op is None or is_inexact(value.dtype):
            return False
        outermost = enclosing(value.op)[-1:]
        return bool(outermost) and outermost == enclosing(self._next_op)[-1:]


def may_have_cuts(recording: Recording) -> bool:
    """Whether any numbers left the graph at all. On most tapes none did, and there is nothing to search."""
    detaching = (op for op in recording.ops for result in op.outputs if _detaches(op, result))
    return (
        any(event.kind == "escape" for event in recording.events)
        or any(isinstance(value.origin, tuple) for value in recording.values)
        or any(value.requires_grad for op in detaching for value in op.inputs)
    )


def _is_trained_layer(op: Op, attached: list[Value]) -> bool:
    if base_name(op) in ("linear", "matmul") and any(map(is_trainable, attached)):
        return True
    return not is_loss(op) and any(value.kind == "parameter" for value in attached)


def _detaches(op: Op, result: Value) -> bool:
    """False for an ordinary op, which passed no gradient only because its input had been frozen by then."""
    is_ordinary = op.kind == "torch" and op.grad_enabled and base_name(op) not in _COPIES
    return not (is_ordinary and is_inexact(result.dtype))

"""Finds where numbers leave autograd's graph and still go into a loss, and what part they play there."""

from collections import defaultdict
from dataclasses import dataclass, replace
from enum import IntEnum

from nbtensor.findings import measures
from nbtensor.findings.escapes import Returns
from nbtensor.findings.survey import Attempt, Survey
from nbtensor.findings.vocabulary import is_variable, line_of
from nbtensor.recording import Event, Op, Value
from nbtensor.recording.op_facts import (
    base_name,
    differentiable,
    enclosing,
    is_linear,
    is_loss,
    named,
    operands,
)

#: Ops that copy numbers out of the graph, by the name of the way they do.
_COPIES = {
    **dict.fromkeys(named("tensor as_tensor new_tensor asarray deepcopy"), "tensor"),
    "detach": "detach",
    "data": "data",
    "set_data": "data",
    "Parameter": "Parameter",
}
_SUMS = named("add sub stack")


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
class Rejoining:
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
class Detour:
    """`given` is in the graph, and `op` (or else the escape) made something of it that is not."""

    given: Value
    op: Op | None
    rejoining: Rejoining
    #: How many steps had been taken once it had happened.
    position: int

    @property
    def way(self) -> str:
        """How the numbers left. `x.detach().numpy()` is one way, on one line."""
        op, escape = self.op, self.rejoining.escape
        if op is None or base_name(op) in _COPIES:
            if escape is not None and (op is None or line_of(op.source) == line_of(escape.source)):
                return "item" if escape.detail == "bool" else escape.detail
            return _COPIES[base_name(op)] if op else "other"
        if not op.grad_enabled:
            return "no_grad"
        return "other" if all(map(measures.is_inexact, op.outputs)) else "discrete"


class Detours:
    """One sweep back from the roots of a request for gradients."""

    def __init__(self, survey: Survey, attempt: Attempt, in_graph: set[Value]) -> None:
        self.found: list[Detour] = []
        #: The values that autograd connects to the roots.
        self.attached = {root for root in attempt.roots if root.requires_grad}
        #: For each value met, the next one towards the loss.
        self.onward: dict[Value, Value] = {}
        self._survey, self._in_graph = survey, in_graph
        self._terms, self._deep = set(attempt.roots), set[Value]()
        self._loose = {
            root: Rejoining(Role.WHOLE, None, root)
            for root in attempt.roots
            if root.op is not None and not root.op.differentiable
        }
        escapes: dict[int, list[Event]] = defaultdict(list)
        for event in survey.recording.events:
            if event.kind == "escape" and event.value is not None and event.position <= attempt.position:
                escapes[event.position].append(event)
        self._returns = (
            Returns[Rejoining]([e for same in escapes.values() for e in same]) if escapes else None
        )
        self._first_escape = min(escapes, default=0)
        self._following: Op | None = None
        for position in reversed(range(attempt.position)):
            for event in reversed(escapes.get(position + 1, ())):
                self._escape(event)
            if (step := survey.recording.steps[position]).phase == "forward":
                self._op(step.op, self._returns if position >= self._first_escape else None)

    def constant_gradients(self) -> list[Value]:
        """Results of `autograd.grad` with no graph, that are all there is to the loss or to a term of it."""
        return [
            value
            for value, rejoining in self._loose.items()
            if isinstance(value.origin, tuple) and not value.requires_grad
            if rejoining.role is Role.WHOLE or (rejoining.role is Role.TERM and rejoining.only)
        ]

    def _op(self, op: Op, returns: Returns[Rejoining] | None) -> None:
        result = next((value for value in op.outputs if value in self.attached), None)
        if result is not None and op.differentiable:
            rejoining = self._attached_op(op, result)
        elif loose := [value for value in op.outputs if value in self._loose]:
            result = max(loose, key=lambda value: self._loose[value].role)
            rejoining = self._loose_op(op, result)
        else:
            return
        self._following = op
        if returns is not None:
            returns.note_op(op, rejoining)
            for value in operands(op):
                if value.op is None and value.kind in ("input", "leaf") and value in self._loose:
                    returns.note_value(value, self._loose[value])

    def _attached_op(self, op: Op, result: Value) -> Rejoining:
        live = differentiable(op)
        deep = result in self._deep or (not is_loss(op) and any(value.kind == "parameter" for value in live))
        deep = deep or (base_name(op) in ("linear", "matmul") and any(map(is_variable, live)))
        self.attached.update(live)
        if deep:
            self._deep.update(live)
        if result in self._terms and is_linear(op):
            self._terms.update(live)
        role = self._role(op, result, deep)
        for value in operands(op):
            self.onward.setdefault(value, result)
            if value not in live:
                self._reach(value, op, result, Rejoining(role, op, value))
            elif (is_variable(value) and value.kind != "parameter") or (
                value.op and not value.op.differentiable
            ):
                self._loosen(value, Rejoining(Role.FEED, op, value))  # a new leaf, made of old numbers
        return Rejoining(role, op, None)

    def _role(self, op: Op, result: Value, deep: bool) -> Role:
        if (
            result in self._terms
            and base_name(op) in _SUMS
            and (result.shape.numel() == 1 or op.name == "stack")
        ):
            return Role.TERM
        if deep:
            return Role.FEED
        if is_loss(op) or base_name(op) == "sub":
            return Role.TARGET
        return Role.WEIGHT

    def _loose_op(self, op: Op, result: Value) -> Rejoining:
        rejoining = self._loose[result]
        for at, value in enumerate(operands(op)):
            self.onward.setdefault(value, result)
            aside = at > 0 and is_loss(op) and rejoining.role is Role.WHOLE
            self._reach(value, op, result, replace(rejoining, role=Role.TARGET) if aside else rejoining)
        return rejoining

    def _reach(self, value: Value, op: Op, result: Value, rejoining: Rejoining) -> None:
        if value not in self._in_graph:
            self._loosen(value, rejoining)
            return
        if not (op.differentiable and result in self._in_graph) and _severs(op, result):
            self.found.append(Detour(value, op, rejoining, self._survey.position(op) + 1))
        # A state that is detached at every turn is cut off from its start by the first of them.
        if rejoining.role is Role.FEED and value.op and value.op.differentiable:
            self._loosen(value, rejoining)

    def _loosen(self, value: Value, rejoining: Rejoining) -> None:
        if (known := self._loose.get(value)) is not None:
            only = known.only and rejoining.only and known.role is rejoining.role
            best = max(known, rejoining, key=lambda item: (item.certain, item.role))
            rejoining = best if best.only == only else replace(best, only=only)
        self._loose[value] = rejoining

    def _escape(self, event: Event) -> None:
        value = event.value
        assert value is not None and self._returns is not None
        match = self._returns.match(event) if event.detail != "bool" else None
        if match is not None and (match[1] or not self._steers(value)):
            rejoining = replace(match[0], escape=event, certain=match[1] and match[0].certain)
        elif self._steers(value):
            rejoining = Rejoining(Role.CHOICE, self._following, None, escape=event, certain=False)
        else:
            return
        if rejoining.op is not None:
            self.onward.setdefault(value, rejoining.value or rejoining.op.outputs[0])
        if value in self._in_graph:
            self.found.append(Detour(value, None, rejoining, event.position))
        else:
            self._loosen(value, rejoining)

    def _steers(self, value: Value) -> bool:
        """Whether one call of a model read a decision, and then went on towards the loss."""
        if value.op is None or self._following is None or measures.is_inexact(value):
            return False
        outermost = enclosing(value.op)[-1:]
        return bool(outermost) and outermost == enclosing(self._following)[-1:]


def _severs(op: Op, result: Value) -> bool:
    """Otherwise the op merely met a tensor that had been frozen by then."""
    return (
        not op.grad_enabled
        or base_name(op) in _COPIES
        or not measures.is_inexact(result)
        or op.kind != "torch"
    )

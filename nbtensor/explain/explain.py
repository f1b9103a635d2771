"""Explains one op's backward step with the chain rule."""

from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import product

import torch
from torch import Tensor

import nbtensor.explain.rules  # noqa: F401 (importing the rules registers them)
from nbtensor.common.words import counted
from nbtensor.explain.agreement import agrees, op_precision
from nbtensor.explain.closed_form import closed_form_term
from nbtensor.explain.edits import remarks_on_edits
from nbtensor.explain.evaluation import (
    Application,
    Declined,
    Outcome,
    Upstream,
    all_applications,
    evaluate,
    plain_arithmetic,
)
from nbtensor.explain.explanation import Explanation, Term
from nbtensor.explain.general import general_term
from nbtensor.explain.names import Names
from nbtensor.explain.registry import rules_for
from nbtensor.explain.rule_jacobians import with_jacobian, with_jacobian_by_base
from nbtensor.explain.sums import sum_of_uses
from nbtensor.explain.views import ViewWrite, rewritten_base
from nbtensor.recording import Contribution, Op, Value
from nbtensor.recording.index import index_of
from nbtensor.recording.lookup import has_only_shapes, why_missing

DISAGREES = "its rule gives another result than torch did"


def explain(
    op: Op,
    pass_index: int = -1,
    jacobians: Callable[[Op], Mapping[int, Tensor]] | None = None,
    *,
    most: int | None = None,
    all_sums: bool = True,
) -> Explanation:
    """Say what `op` passed back to each of its arguments in one backward pass, and why.

    A negative `pass_index` counts back through the passes that reached the op. `jacobians`, such as
    `replay.jacobian.local_jacobians`, is called only if no rule covers some argument. Only the first `most`
    terms are worked out. Without `all_sums`, it leaves out the sums to which later steps still add.
    """
    if not isinstance(op, Op):
        raise TypeError(f"op must be one of tape.ops, not {type(op).__name__}; a value's op is value.op")
    index = _choose_pass(op, pass_index)
    received = [] if index is None else _contributions(op, index)
    if index is None or not received:
        which = "No backward pass has gone" if pass_index < 0 else f"Pass {index} did not go"
        if index is not None and (op.inputs or op.outputs)[0].recording.passes[index].failed is op:
            which = f"Pass {index} failed on its way"
        return Explanation(op, index, [], [], f"{which} through {op.name}, so it passed nothing back.")
    names = Names(op, index)
    step = _Step(names)
    with plain_arithmetic(op):
        terms = [_term(value, part, step, {}) for value, part in received[:most]]
    found = jacobians(op) if jacobians and not all(term.closed_form for term in terms) else {}
    with plain_arithmetic(op):
        if found:
            terms = [_term(value, part, step, found) for value, part in received[:most]]
        sums = [
            sum_of_uses(value, names)
            for value in dict.fromkeys(term.input for term in terms)
            if len(parts := value.gradients[index].contributions) > 1 and (all_sums or parts[-1].op is op)
        ]
    notes = list(remarks_on_edits(names))
    if received[len(terms) :]:
        notes.append(f"These are the first {len(terms)} of {len(received):,} terms.")
    return Explanation(op, index, terms, sums, " ".join(notes))


def _choose_pass(op: Op, pass_index: int) -> int | None:
    """The index of the pass that `pass_index` means, or None if no pass went through the op."""
    if not isinstance(pass_index, int) or isinstance(pass_index, bool):
        raise TypeError(f"pass_index must be an integer, not {pass_index!r}")
    if not op.inputs and not op.outputs:
        return None
    recording = (op.inputs or op.outputs)[0].recording
    recording.update()
    if pass_index >= len(recording.passes):
        raise IndexError(f"pass_index is {pass_index}, but the tape has {_passes(len(recording.passes))}")
    if pass_index >= 0:
        return pass_index
    candidates = sorted({index for output in op.outputs for index in output.gradients})
    reached = [index for index in candidates if _contributions(op, index)]
    if -pass_index > max(1, len(reached)):
        raise IndexError(f"pass_index is {pass_index}, but {_passes(len(reached))} went through {op.name}")
    return reached[pass_index] if reached else None


def _passes(count: int) -> str:
    return counted(count, "backward pass", "backward passes")


def _contributions(op: Op, pass_index: int) -> list[tuple[Value, Contribution]]:
    """What `op` sent to its inputs, in the order of its arguments."""
    sent = index_of((op.inputs or op.outputs)[0].recording).sent(op, pass_index)
    return sorted((pair for pair in sent if pair[1].positions), key=lambda pair: pair[1].positions)


class _Step:
    """What all the terms of one step share. It is worked out once, since `cat` may have thousands."""

    def __init__(self, names: Names) -> None:
        self.names, self.op = names, names.op
        self.base, self.precision = rewritten_base(self.op), op_precision(self.op)

    @cached_property
    def applications(self) -> dict[int, list[Application]]:
        return all_applications(self.op)


def _term(value: Value, part: Contribution, step: _Step, jacobians: Mapping[int, Tensor]) -> Term:
    op, base, names = step.op, step.base, step.names
    # An in-place op also lists the other views of its target as outputs. Leave those out: their gradients
    # are already part of the target's.
    results = [base] if base else [v for v in op.outputs if v is op.outputs[0] or v.previous is None]
    gradients = {v: v.gradients[names.pass_index].total for v in results if names.pass_index in v.gradients}
    try:
        if not gradients or any(total is None for total in gradients.values()):
            is_shape = why_missing(value, value.recording.cached(has_only_shapes)) == "no data"
            raise Declined(f"the gradient from above {'has no data' if is_shape else 'was not kept'}")
        if base and (above := gradients[base]) is not None:
            return _through_view(value, part, ViewWrite.of(op, base, above), step)
        outcomes, grad = _by_rule(step, part.positions, [gradients.get(v) for v in op.outputs], part.data)
        term = closed_form_term(outcomes, part.positions, grad, names)
        return with_jacobian(term, outcomes, gradients, names)
    except Declined as declined:
        known = [jacobians[at] for at in part.positions if at in jacobians]
        jacobian = torch.stack(known).sum(0) if known else None
        return general_term(value, part, gradients, jacobian, str(declined), names)


def _through_view(value: Value, part: Contribution, write: ViewWrite, step: _Step) -> Term:
    op, names = step.op, step.names
    upstream = [write.upstream, *(None for _ in op.outputs[1:])]
    if value is not write.base.previous:
        outcomes, grad = _by_rule(step, part.positions, upstream, part.data)
        term = closed_form_term(outcomes, part.positions, grad, names)
        return with_jacobian_by_base(term, outcomes, write, names)
    outcomes, grad = _by_rule(step, (0,), upstream, recorded=None)
    whole = write.base_gradient(grad)
    if part.data is not None and not agrees(whole, part.data, [write.above], step.precision):
        raise Declined(DISAGREES)
    term = write.base_term(closed_form_term(outcomes, (0,), grad, names), part.positions, whole, names)
    return with_jacobian_by_base(term, outcomes, write, names)


def _by_rule(
    step: _Step, positions: tuple[int, ...], upstream: Upstream, recorded: Tensor | None
) -> tuple[list[Outcome], Tensor]:
    """Apply the first rule that takes the call and reproduces what torch computed."""
    op = step.op
    if op.overridden:
        raise Declined("its backward was replaced")
    candidates = [step.applications.get(position, []) for position in positions]
    if recorded is not None:  # `x.view_as(x)` reads only the shape of its second argument, which has no rule
        candidates = list(filter(None, candidates)) or candidates
    reasons = []
    for choice in product(*candidates):
        try:
            outcomes = [evaluate(application, upstream) for application in choice]
        except Declined as declined:
            reasons.append(str(declined))
            continue
        grad = sum((outcome.grad for outcome in outcomes[1:]), outcomes[0].grad)
        summands = [*upstream, *(outcome.worked.cancelling for outcome in outcomes)]
        if recorded is None or agrees(grad, recorded, summands, step.precision):
            return outcomes, grad
        reasons.insert(0, DISAGREES)
    reasons.append("no rule covers these arguments" if rules_for(op) else f"there is no rule for {op.name}")
    raise Declined(reasons[0])

"""A policy's loss that reaches the critic, because the advantage was not detached."""

from collections.abc import Iterator

from nbtensor.findings import words
from nbtensor.findings.context import Context
from nbtensor.findings.finding import Finding
from nbtensor.findings.updates import ahead, behind
from nbtensor.recording import Op, Value
from nbtensor.recording.op_facts import MOVES, differentiable, named

_LOGARITHMS = named("log log_softmax logsumexp cross_entropy")
_REGRESSIONS = named("mse_loss smooth_l1_loss huber_loss l1_loss pow square")
#: How many ops may lie between a logarithm and the log-probability that is made from it.
_MAX_DEPTH = 6


def stray_grad(context: Context) -> Iterator[Finding]:
    """A term is a log-probability times `returns - value`, and sends a gradient to that value.

    The value must be one that a regression trains too, and the log-probability must not be computed from it.
    """
    for run in context.finished:
        for op in context.steps(run):
            if op.name != "mul" or len(op.differentiable) != 2 or op.outputs[0] not in context.loss_terms:
                continue
            for weight, other in op.inputs, op.inputs[::-1]:
                value = _baseline(weight)
                if value is None or not _is_logarithm(other) or value in behind([other]):
                    continue
                results = ahead(context, {value}) - ahead(context, set(op.outputs))
                if any(use.name in _REGRESSIONS for result in results for use in context.readers(result)):
                    yield _explain(context, op, weight, value)


def _baseline(advantage: Value) -> Value | None:
    """The learned value, if this is a constant less that value."""
    while advantage.op is not None and advantage.op.name in MOVES:
        advantage = advantage.op.inputs[0]
    op = advantage.op
    if op is None or op.name != "sub" or len(op.inputs) != 2 or op.differentiable != {1}:
        return None
    value = op.inputs[1]
    while value.op is not None and value.op.name in MOVES:
        value = value.op.inputs[0]
    return value


def _is_logarithm(value: Value) -> bool:
    values = [value]
    for _ in range(_MAX_DEPTH):
        ops = [value.op for value in values if value.op and not value.op.module]
        if any(op.name in _LOGARITHMS for op in ops):
            return True
        values = [given for op in ops for given in differentiable(op)]
    return False


def _explain(context: Context, op: Op, advantage: Value, value: Value) -> Finding:
    message = (
        f"In {words.call(op)}, {words.name(advantage)} has its graph, so the policy's loss also trains "
        f"{words.name(value)}, and pulls it away from the returns."
    )
    fix = "Call `.detach()` on the advantage in the policy's loss, and keep its graph in the critic's."
    return context.finding("stray-grad", op, message, fix, (value, advantage, op))

"""An op that lets no gradient through to a parameter."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from nbtensor.findings import measures, words
from nbtensor.findings.finding import Finding, in_library
from nbtensor.findings.survey import Survey
from nbtensor.findings.vocabulary import is_variable
from nbtensor.recording import Op, Pass, Value
from nbtensor.recording.op_facts import argument, base_name, differentiable, named

#: A saturated op blocks when it passes on less than this share of the gradient.
SATURATED = 1e-6
#: A loss below this has converged, and has no gradient to give.
CONVERGED = 1e-4
#: A gradient below this has vanished already, and any op may round it to 0.
UNDERFLOWING = 1e-30


class Blocker(NamedTuple):
    ops: frozenset[str]
    state: str
    fix: str
    leak: float = 0.0


_DEAD = Blocker(
    named("relu threshold hardshrink softshrink"),
    "is off for every element",
    "Drop it if it ends the model, use `leaky_relu` or `softplus`, or check the bias and the learning rate.",
)
_CLAMPED = Blocker(
    named("clamp clip clamp_min clamp_max hardtanh relu6 hardsigmoid maximum minimum max min"),
    "holds every element at its limit",
    "Start inside the limits, or bound the value smoothly, as with `sigmoid` or `softplus`.",
)
_STEPPED = Blocker(
    named("round floor ceil trunc fix sign sgn floor_divide div"),
    "is a step function, whose slope is 0 everywhere",
    "Give the loss the smooth value, or pass the gradient straight through: `x + (x.round() - x).detach()`.",
)
_SATURATED = Blocker(
    named("sigmoid tanh softmax erf exp softplus elu selu celu gelu silu mish hardswish"),
    "is saturated",
    "Normalise its input, or start with smaller weights. Give a loss the logits themselves.",
    SATURATED,
)
_LONELY = Blocker(
    named("softmax log_softmax cross_entropy layer_norm normalize"),
    "normalises over a single element, and so is constant",
    "Check the axis. For one output and two classes, use `binary_cross_entropy_with_logits`.",
    SATURATED,
)
_DEADLOCKED = Blocker(
    named("linear matmul mm bmm mul conv1d conv2d conv3d einsum"),
    "multiplies two factors that are both 0, so that each blocks the other's gradient",
    "Initialise at least one of them with random numbers.",
)
_STATIONARY = Blocker(
    named("abs square pow norm linalg_norm linalg_vector_norm"),
    "is given only zeros, where its slope is 0",
    "Start away from 0, or keep the value positive with `exp` or `softplus`.",
)
_DROPPED = Blocker(named("dropout dropout1d dropout2d"), "drops every element", "`p` is the share to drop.")
_BLOCKERS = (_LONELY, _DEAD, _CLAMPED, _STEPPED, _SATURATED, _DEADLOCKED, _STATIONARY, _DROPPED)
_SUSPECTS = frozenset().union(*(blocker.ops for blocker in _BLOCKERS))


def zero_gradient(survey: Survey) -> Iterator[Finding]:
    """Every path from the loss to a parameter runs through an op that is given a gradient and passes none on.

    Some units off is normal. So is a factor that starts at 0, a loss that has converged, and a hinge
    or limit that the loss pushes against anyway. After updates, two steps running must be blocked.
    """
    # For each tensor, the passes that reached it: the state that each used, and what blocked it.
    history: dict[Value, list[tuple[Value, Pass, Op | None]]] = defaultdict(list)
    onward: dict[Pass, dict[Value, Value]] = {}
    for run in survey.finished:
        blamed, onward[run] = _blocked(survey, run)
        for end in survey.ends[run.index]:
            history[survey.tensor[end]].append((end, run, blamed.get(end)))
    victims: dict[tuple[Pass, Op], list[Value]] = defaultdict(list)
    for passes in history.values():
        recent = list(dict.fromkeys(state for state, _, _ in passes))[-2:]
        end, run, op = passes[-1]
        if op is not None and all(blocker for state, _, blocker in passes if state in recent):
            victims[run, op].append(end)
    for (run, op), ends in victims.items():
        # A few dead units are part of many a pretrained model.
        if not (op.source and in_library(op.source.file)) or len(ends) == len(survey.ends[run.index]):
            yield _explain(survey, run, op, ends, onward[run])


def _blocked(survey: Survey, run: Pass) -> tuple[dict[Value, Op], dict[Value, Value]]:
    """The op that blocks each value which no gradient reaches, and the next value towards that op."""
    blamed: dict[Value, Op] = {}
    onward: dict[Value, Value] = {}
    fed: set[Value] = set()
    for op in survey.steps(run):
        results = [value for value in op.outputs if run.index in value.gradients]
        inputs = differentiable(op)
        if results and all(value in blamed and value not in fed for value in results):
            blocker: Op | None = blamed[results[0]]
        else:
            blocker = op if results and base_name(op) in _SUSPECTS and _blocker(survey, run, op) else None
        if blocker is None:
            fed.update(inputs)
            continue
        for value in inputs:
            blamed.setdefault(value, blocker)
            onward.setdefault(value, results[0])
    return {value: op for value, op in blamed.items() if value not in fed}, onward


def _blocker(survey: Survey, run: Pass, op: Op) -> Blocker | None:
    if op.kind != "torch" or op.overridden or not op.differentiable:
        return None
    blocker = next((b for b in _BLOCKERS if base_name(op) in b.ops and _applies(b, op)), None)
    if blocker is None:
        return None
    above = measures.size(measures.gradient(op.outputs[0], run.index))
    passed = _passed(survey, run, op, blocker)
    if not above or above < UNDERFLOWING or passed is None or not passed <= blocker.leak * above:
        return None
    return None if _is_content(survey, run, op, blocker) else blocker


def _applies(blocker: Blocker, op: Op) -> bool:
    given = op.inputs[0]
    if blocker is _LONELY:
        if op.name == "layer_norm":
            return given.shape[-1:] == (1,) and len(op.args[1]) == 1
        axis = 1 if op.name == "cross_entropy" else argument(op, 1 + (op.name == "normalize"), "dim")
        return isinstance(axis, int) and len(given.shape) > max(axis, 1, -axis - 1) and given.shape[axis] == 1
    if blocker is _DEADLOCKED:
        factors = op.inputs[:2]
        both = op.differentiable >= {0, 1} and factors[0] is not factors[1]
        return both and all(measures.size(value.kept) == 0 for value in factors)
    if blocker is _STATIONARY:
        return is_variable(given) and measures.size(given.kept) == 0
    if blocker is _DROPPED:
        return bool(argument(op, 1, "p") == 1)
    return base_name(op) != "div" or op.kwargs.get("rounding_mode") is not None


def _passed(survey: Survey, run: Pass, op: Op, blocker: Blocker) -> float | None:
    """The size of the op's contributions. A layer's own bias does not count."""
    inputs = op.inputs[: {_LONELY: 1, _DEADLOCKED: 2}.get(blocker)]
    sizes = [measures.size(part.kept) for value, part in survey.sent[run.index, op] if value in inputs]
    known = [size for size in sizes if size is not None]
    return sum(known) if sizes and len(known) == len(sizes) else None


def _is_content(survey: Survey, run: Pass, op: Op, blocker: Blocker) -> bool:
    """Whether the loss has nothing to gain from what is blocked."""
    if blocker is _LONELY:  # attention over one key is rightly constant
        return any(
            base_name(use) in ("matmul", "bmm", "einsum", "dropout") for use in survey.uses[op.outputs[0]]
        )
    if blocker is _STATIONARY:  # a penalty is at its least there
        return (measures.span(measures.gradient(op.outputs[0], run.index)) or (0, 0))[0] >= 0
    if blocker not in (_DEAD, _CLAMPED, _SATURATED):
        return False
    given, result = op.inputs[min(op.differentiable)], op.outputs[0]
    before, after = measures.dense(given.kept), measures.dense(result.kept)
    above = measures.dense(measures.gradient(result, run.index))
    if given.shape.numel() != result.shape.numel():
        return True
    needless = result in survey.terms or survey.loss_size(run) < CONVERGED or _is_guard(run, op)
    if before is None or after is None or above is None:
        # Sketches show an inward push only if all elements are at one limit and are pushed both ways.
        limits, pushes = measures.span(result.kept), measures.span(measures.gradient(result, run.index))
        return needless and not (limits and pushes and limits[0] == limits[1] and pushes[0] < 0 < pushes[1])
    if blocker is _SATURATED:
        if op.name == "exp":  # a likelihood that has underflowed makes a small loss too
            return result in survey.terms and bool((above >= 0).all())
        outward = (after - 0.5 if op.name == "softmax" else before) * above <= 0
        return survey.loss_size(run) < CONVERGED or bool(outward.all())
    return needless and bool(((before.reshape(after.shape) - after) * above <= 0).all())


def _is_guard(run: Pass, op: Op) -> bool:
    """A hinge that is not at the very end still has one gradient for all its elements, from a sum or mean."""
    parts = op.outputs[0].gradients[run.index].contributions
    return all(base_name(part.op) in ("sum", "mean", "min", "minimum", "max", "maximum") for part in parts)


def _explain(survey: Survey, run: Pass, op: Op, ends: list[Value], onward: dict[Value, Value]) -> Finding:
    blocker, given = _blocker(survey, run, op), op.inputs[min(op.differentiable)]
    assert blocker is not None
    span, detail = measures.span(given.kept), ""
    if blocker is _LONELY:
        detail = f" ({words.name(given)} has shape {words.shape(given)})"
    elif span and blocker in (_DEAD, _CLAMPED, _SATURATED):
        low, high = map(words.number, span)
        detail = f" ({words.name(given)} {f'is {low}' if low == high else f'runs from {low} to {high}'})"
    largest = max(measures.size(measures.gradient(end, run.index)) or 0 for end in ends)
    size = f"at most {words.number(largest)}" if largest else "exactly 0"
    message = f"{words.call(op)} {blocker.state}{detail}, so the gradient of {words.names(ends)} is {size}."
    path: list[Op | Value] = [ends[0]]
    value = ends[0]
    while value.op is not op and value in onward:
        value = onward[value]
        path += filter(None, (value.op, value))
    step = survey.steps(run)[op] + 1
    return survey.finding("zero-gradient", op, message, blocker.fix, reversed(path), step=step)

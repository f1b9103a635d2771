"""An op that lets no gradient through to a parameter."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from nbtensor.common.file_names import in_library
from nbtensor.common.words import number_in_words
from nbtensor.findings import measures, words
from nbtensor.findings.context import Context, is_trainable
from nbtensor.findings.finding import Finding
from nbtensor.recording import Op, Pass, Value
from nbtensor.recording.op_facts import argument, base_name, differentiable, named

#: A saturated op blocks when it passes on less than this share of the gradient.
SATURATED = 1e-6
#: A loss below this has converged, and has no gradient to give.
CONVERGED = 1e-4
#: A gradient below this has vanished already, and any op may round it to 0.
UNDERFLOWING = 1e-30

#: The least and the greatest element.
Range = tuple[float, float]


class Blocker(NamedTuple):
    """One way in which ops pass no gradient on. `state` completes the sentence that starts with the op."""

    ops: frozenset[str]
    state: str
    fix: str
    #: The share of the gradient that may still get through.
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
_SINGLE_ELEMENT = Blocker(
    named("softmax log_softmax cross_entropy layer_norm normalize"),
    "normalises over a single element, and so is constant",
    "Check the axis. For one output and two classes, use `binary_cross_entropy_with_logits`.",
    SATURATED,
)
_ZERO_FACTORS = Blocker(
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
_BLOCKERS = (_SINGLE_ELEMENT, _DEAD, _CLAMPED, _STEPPED, _SATURATED, _ZERO_FACTORS, _STATIONARY, _DROPPED)
_BLOCKING_OPS = frozenset().union(*(blocker.ops for blocker in _BLOCKERS))


def zero_gradient(context: Context) -> Iterator[Finding]:
    """Every path from the loss to a parameter runs through an op that is given a gradient and passes none on.

    It is normal for some units to be off, for one factor to start at 0, for a loss to have converged, and for
    a limit to hold what the loss pushes outwards anyway. After updates, the last two steps must be blocked.
    """
    # For each tensor, the passes that reached it: the state that each used, and what blocked it.
    history: dict[Value, list[tuple[Value, Pass, Op | None]]] = defaultdict(list)
    onward: dict[Pass, dict[Value, Value]] = {}
    for run in context.finished:
        blocked_by, onward[run] = _blocked(context, run)
        # A layer whose two factors are 0 still has a gradient for its bias.
        blocked_by = {v: op for v, op in blocked_by.items() if not _is_bias_of(context, run, op, v)}
        for leaf in context.leaves[run]:
            history[context.tensor_of[leaf]].append((leaf, run, blocked_by.get(leaf)))
    affected: dict[tuple[Pass, Op], list[Value]] = defaultdict(list)
    for passes in history.values():
        recent = list(dict.fromkeys(state for state, _, _ in passes))[-2:]
        leaf, run, op = passes[-1]
        if op is not None and all(blocker for state, _, blocker in passes if state in recent):
            affected[run, op].append(leaf)
    for (run, op), leaves in affected.items():
        # Pretrained models often have dead units, so a library's op counts only if it blocks every leaf.
        if not (op.source and in_library(op.source.file)) or len(leaves) == len(context.leaves[run]):
            yield _explain(context, run, op, leaves, onward[run])


def _blocked(context: Context, run: Pass) -> tuple[dict[Value, Op], dict[Value, Value]]:
    """The op that blocks each value which no gradient reaches, and the next value towards that op."""
    blocked_by: dict[Value, Op] = {}
    onward: dict[Value, Value] = {}
    reached: set[Value] = set()  # the values that get a gradient by some path
    for op in context.steps(run):
        results = [value for value in op.outputs if run.index in value.gradients]
        inputs = differentiable(op)
        if results and all(value in blocked_by and value not in reached for value in results):
            blocker = blocked_by[results[0]]
        elif results and base_name(op) in _BLOCKING_OPS and _blocker(context, run, op):
            blocker = op
        else:
            reached.update(inputs)
            continue
        for value in inputs:
            blocked_by.setdefault(value, blocker)
            onward.setdefault(value, results[0])
    return {value: op for value, op in blocked_by.items() if value not in reached}, onward


def _is_bias_of(context: Context, run: Pass, op: Op, value: Value) -> bool:
    blocker = value in op.inputs[1:] and is_trainable(value) and _blocker(context, run, op)
    return blocker is _ZERO_FACTORS and value not in op.inputs[:2]


def _blocker(context: Context, run: Pass, op: Op) -> Blocker | None:
    if op.kind != "torch" or op.overridden or not op.differentiable:
        return None
    blocker = next((b for b in _BLOCKERS if base_name(op) in b.ops and _applies(context, b, op)), None)
    above = context.gradient_norm(op.outputs[0], run) if blocker else None
    if blocker is None or not above or above < UNDERFLOWING:
        return None
    passed = _passed(context, run, op, blocker)
    if passed is None or not passed <= blocker.leak * above:
        return None
    return None if _is_harmless(context, run, op, blocker) else blocker


def _applies(context: Context, blocker: Blocker, op: Op) -> bool:
    given = op.inputs[0]
    if blocker is _SINGLE_ELEMENT:
        if op.name == "layer_norm":
            return given.shape[-1:] == (1,) and len(op.args[1]) == 1
        axis = 1 if op.name == "cross_entropy" else argument(op, 1 + (op.name == "normalize"), "dim")
        return isinstance(axis, int) and len(given.shape) > max(axis, 1, -axis - 1) and given.shape[axis] == 1
    if blocker is _ZERO_FACTORS:
        factors = op.inputs[:2]
        both = op.differentiable >= {0, 1} and factors[0] is not factors[1]
        return both and all(context.norm(value.kept) == 0 for value in factors)
    if blocker is _STATIONARY:
        return is_trainable(given) and context.norm(given.kept) == 0
    if blocker is _DROPPED:
        return bool(argument(op, 1, "p") == 1)
    return base_name(op) != "div" or op.kwargs.get("rounding_mode") is not None


def _passed(context: Context, run: Pass, op: Op, blocker: Blocker) -> float | None:
    """The size of the op's contributions. A layer's own bias does not count."""
    inputs = op.inputs[: {_SINGLE_ELEMENT: 1, _ZERO_FACTORS: 2}.get(blocker)]
    sizes = [context.norm(part.kept) for value, part in context.index.sent(op, run.index) if value in inputs]
    known = [size for size in sizes if size is not None]
    return sum(known) if sizes and len(known) == len(sizes) else None


def _is_harmless(context: Context, run: Pass, op: Op, blocker: Blocker) -> bool:
    """Whether the loss has nothing to gain from what is blocked."""
    if blocker is _SINGLE_ELEMENT:  # attention over one key is rightly constant
        readers = context.readers(op.outputs[0])
        return any(base_name(use) in ("matmul", "bmm", "einsum", "dropout") for use in readers)
    result = op.outputs[0]
    gradient = measures.gradient(result, run.index)
    if blocker is _STATIONARY:  # 0 is the minimum of a penalty, which has a positive gradient from above
        return (measures.real_range(gradient) or (0, 0))[0] >= 0
    if blocker not in (_DEAD, _CLAMPED, _SATURATED):
        return False
    given = op.inputs[min(op.differentiable)]
    before, after, above = map(measures.real_elements, (given.kept, result.kept, gradient))
    if given.shape.numel() != result.shape.numel():
        return True
    is_satisfied = result in context.loss_terms or context.loss_norm(run) < CONVERGED or _is_hinge(run, op)
    if before is None or after is None or above is None:
        # From sketches, the loss is known to push some elements back inside only if all are at one limit
        # and the gradient has both signs.
        limits, pushes = measures.real_range(result.kept), measures.real_range(gradient)
        pushes_inward = limits and pushes and limits[0] == limits[1] and pushes[0] < 0 < pushes[1]
        if is_satisfied and not pushes_inward and not _is_pushed_outward(given, limits, pushes):
            context.cannot_check(op, f"whether {words.call(op)}, which passes no gradient on, does harm")
        return is_satisfied and not pushes_inward
    if blocker is _SATURATED:
        if op.name == "exp":  # a likelihood that has underflowed makes a small loss too
            return result in context.loss_terms and bool((above >= 0).all())
        outward = (after - 0.5 if op.name == "softmax" else before) * above <= 0
        return context.loss_norm(run) < CONVERGED or bool(outward.all())
    return is_satisfied and bool(((before.reshape(after.shape) - after) * above <= 0).all())


def _is_pushed_outward(given: Value, limits: Range | None, pushes: Range | None) -> bool:
    """Whether the ranges alone show that the loss pushes every element further beyond its limit."""
    span = measures.real_range(given.kept)
    if span is None or limits is None or pushes is None:
        return False
    return (span[1] <= limits[0] and pushes[0] >= 0) or (span[0] >= limits[1] and pushes[1] <= 0)


def _is_hinge(run: Pass, op: Op) -> bool:
    """Whether the result is only summed, averaged or compared, as a hinge loss is."""
    parts = op.outputs[0].gradients[run.index].contributions
    return all(base_name(part.op) in ("sum", "mean", "min", "minimum", "max", "maximum") for part in parts)


def _explain(context: Context, run: Pass, op: Op, leaves: list[Value], onward: dict[Value, Value]) -> Finding:
    blocker, given = _blocker(context, run, op), op.inputs[min(op.differentiable)]
    assert blocker is not None
    span, detail = measures.real_range(given.kept), ""
    if blocker is _SINGLE_ELEMENT:
        detail = f" ({words.name(given)} has shape {words.shape(given)})"
    elif span and blocker in (_DEAD, _CLAMPED, _SATURATED):
        low, high = map(number_in_words, span)
        detail = f" ({words.name(given)} {f'is {low}' if low == high else f'runs from {low} to {high}'})"
    largest = max(context.gradient_norm(leaf, run) or 0 for leaf in leaves)
    size = f"at most {number_in_words(largest)}" if largest else "exactly 0"
    message = f"{words.call(op)} {blocker.state}{detail}, so the gradient of {words.names(leaves)} is {size}."
    path: list[Op | Value] = [leaves[0]]
    value = leaves[0]
    while value.op is not op and value in onward:
        value = onward[value]
        path += filter(None, (value.op, value))
    step = context.steps(run)[op]
    return context.finding("zero-gradient", op, message, blocker.fix, reversed(path), step=step)

"""Clipping of gradients that cannot work."""

from collections import defaultdict
from collections.abc import Iterator
from numbers import Real

from nbtensor.common.words import number_in_words
from nbtensor.findings import words
from nbtensor.findings.context import Context
from nbtensor.findings.finding import Finding
from nbtensor.findings.loss_scale import loss_scale, unscales
from nbtensor.findings.updates import GradSum, Updates, source_of, updates_of
from nbtensor.recording import Op, Source, Value
from nbtensor.recording.op_facts import base_name, named, operands

_CLAMPS = named("clamp clip clamp_min clamp_max hardtanh")
_NORMS = named("norm linalg_norm linalg_vector_norm sqrt")
#: A limit of this size is there only to have the norm returned, for logging.
_NO_LIMIT = 1e6
#: How many ops may lie between a norm and the factor that is made from it.
_MAX_DEPTH = 6
_ORDER = "Clip after the last `backward()` and before `step()`."

#: The gradients that one line clipped, each with the op that did it.
Clipped = list[tuple[Op, GradSum]]


def clip(context: Context) -> Iterator[Finding]:
    """Gradients are clipped into a copy that is dropped, while still scaled, before their sum is whole, or
    when no step is to use them.

    `clip_grad_norm_` with no real limit only measures, and may be anywhere.
    """
    updates = updates_of(context)
    lines: dict[Source | None, Clipped] = defaultdict(list)
    for op, grads in updates.touched.items():
        if _limits(op):
            lines[op.source] += [(op, grad) for grad in grads if op in grad.reads]
    for clipped in filter(None, lines.values()):
        found = (
            _thrown_away(context, clipped)
            or _still_scaled(context, clipped)
            or _too_early(clipped)
            or _never_used(context, updates, clipped)
        )
        if found:
            op = clipped[0][0]
            yield context.finding("clip", op, *found, (op, *op.outputs))
    yield from _nothing_to_clip(context, updates, set(lines))


def _name(op: Op) -> str:
    return base_name(op).removeprefix("_foreach_")


def _limits(op: Op) -> bool:
    """Whether it clamps a gradient, or scales it by a factor that is made from a norm."""
    if _name(op) in _CLAMPS:
        return _has_real_limit([op])
    if _name(op) not in ("mul", "div") or len(op.inputs) < 2:
        return False
    makers: list[Op] = []
    values = [op.inputs[-1]]
    for _ in range(_MAX_DEPTH):
        found = [value.op for value in values if value.op and value.shape.numel() == 1]
        makers += found
        values = [value for maker in found if _name(maker) not in _NORMS for value in operands(maker)]
    return any(_name(maker) in _NORMS for maker in makers) and _has_real_limit(makers)


def _has_real_limit(ops: list[Op]) -> bool:
    numbers = (number for op in ops for number in (*op.args, *op.kwargs.values()) if isinstance(number, Real))
    return all(abs(float(number)) < _NO_LIMIT for number in numbers)


def _is_in_place(op: Op) -> bool:
    return any(value.previous for value in op.outputs)


def _thrown_away(context: Context, clipped: Clipped) -> tuple[str, str] | None:
    taken = {value for event in context.recording.events for value in (event.value, event.assigned)}
    for op, _ in clipped:
        is_used = any(context.index.users[value] or value in taken for value in op.outputs)
        if _is_in_place(op) or is_used:
            return None
    op, grad = clipped[0]
    if not (later := grad.updates_after(grad.reads[op])):
        return None
    message = (
        f"{words.call(op)} returns a clipped copy that nothing uses, so "
        f"{words.quote(source_of(later[0]), 'step')} takes the gradient of {_names(clipped)} as it was."
    )
    return message, "Clip in place, with `clamp_` or `nn.utils.clip_grad_value_`, or assign to `.grad`."


def _still_scaled(context: Context, clipped: Clipped) -> tuple[str, str] | None:
    op, grad = clipped[0]
    scale = loss_scale(next(iter(grad.passes)))
    if scale is None or scale == 1 or not _is_in_place(op):
        return None
    others = [(other, time) for other, time in grad.reads.items() if isinstance(other, Op)]
    times = [time for other, time in others if unscales(other, scale)]
    # A fused optimiser unscales for itself, and is then given the scale as an argument.
    is_fused = any(other.kwargs.get("grad_scale") is not None for other in context.recording.ops[op.index :])
    if not (min(times) > grad.reads[op] if times else is_fused):
        return None
    message = (
        f"{words.call(op)} clips gradients that are still scaled by {number_in_words(scale)}. "
        f"They are divided by that afterwards, so the limit is in effect that many times too small."
    )
    return message, "Call `scaler.unscale_(optimizer)` before clipping."


def _too_early(clipped: Clipped) -> tuple[str, str] | None:
    for op, grad in clipped:
        used_at = min(grad.updates.values(), default=0)
        later = [run for run, time in grad.passes.items() if grad.reads[op] < time < used_at]
        if later and _is_in_place(op):
            message = (
                f"{words.call(op)} clips a part of the sum, and {words.quote(later[0].source, 'backward')} "
                "adds more. So earlier micro-batches count for less than later ones."
            )
            return message, _ORDER
    return None


def _never_used(context: Context, updates: Updates, clipped: Clipped) -> tuple[str, str] | None:
    if any(grad.updates_after(grad.reads[op]) or not _is_in_place(op) for op, grad in clipped):
        return None
    op, grad = clipped[0]
    if grad.updates:
        step = words.quote(source_of([*grad.updates][-1]), "step")
        return f"{words.call(op)} comes after {step}, which has used the gradients unclipped.", _ORDER
    run = [*grad.passes][-1]
    is_other_clipped = any(
        isinstance(read, Op) and _limits(read)
        for other in updates.filled[run]
        if other.updates
        for read in other.reads
    )
    stepped = sorted(updates.stepped_with(run), key=lambda value: value.index)
    if not stepped or is_other_clipped or any(grad.updates for _, grad in clipped):
        return None
    message = (
        f"{words.call(op)} clips the gradient of {_names(clipped)}, which no step uses, "
        f"and leaves that of {words.names(stepped)} as it is."
    )
    return message, "Pass it the parameters of the optimiser that steps next."


def _nothing_to_clip(context: Context, updates: Updates, working: set[Source | None]) -> Iterator[Finding]:
    """Torch's clipping finds every `.grad` empty, as it does before `backward` or after `zero_grad`."""
    reads = defaultdict(list)
    for event in context.recording.events:
        if event.reader == "clip" and event.source not in working:
            reads[event.source].append(event)
    for source, events in reads.items():
        tensors = {context.tensor_of[event.value] for event in events if event.value}
        is_trained = any(grad.tensor in tensors and grad.updates for grad in updates.sums)
        if is_trained and all(event.detail == "none" for event in events):
            message = (
                f"{words.quote(source, 'clip_grad_norm_')} finds every `.grad` empty, so it clips nothing."
            )
            yield context.finding("clip", None, message, _ORDER, source=source, step=events[0].position)


def _names(clipped: Clipped) -> str:
    tensors: list[Value] = [grad.tensor for _, grad in clipped]
    return words.names(tensors)

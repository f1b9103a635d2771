"""Elements whose gradient is masked to keep them fixed, and that weight decay moves anyway."""

from collections.abc import Iterator

from torch import Tensor

from nbtensor.common.words import number_in_words
from nbtensor.findings import measures, words
from nbtensor.findings.context import Context
from nbtensor.findings.finding import Finding
from nbtensor.findings.updates import GradSum, OptimizerStep, updates_of
from nbtensor.recording import Op, Value
from nbtensor.recording.op_facts import named

_MASKINGS = named("setitem mul_ masked_fill_ index_fill_ index_put_ zero_ fill_")


def weight_decay(context: Context) -> Iterator[Finding]:
    """The program sets a part of a gradient to 0, and an optimiser with weight decay changes that part.

    A pruned weight is 0 and stays so. A program that puts the old numbers back after the step is right too.
    """
    updates = updates_of(context)
    hooked = {context.tensor_of[value] for value in context.differentiated if value.hooked}
    for grad in {grad.tensor: grad for grad in updates.sums if grad.updates}.values():
        if not grad.writes and grad.tensor not in hooked:
            continue
        step = next((update for update in grad.updates if isinstance(update, OptimizerStep)), None)
        held = step.held[grad.tensor] if step else None
        if step is None or held is None or not held.weight_decay:
            continue
        if (masked := _masked(context, grad, step)) is None:
            continue
        before, after = updates.around(step, grad.tensor)
        while after.next is not None and after not in context.differentiated:
            after = after.next
        old, new = measures.real_elements(before.kept), measures.real_elements(after.kept)
        if old is None or new is None:
            context.cannot_check(after.op, f"whether decay moves all of {words.name(before)}")
        elif count := int((masked & (old != new)).sum()):
            message = (
                f"A part of the gradient of {words.name(before)} is set to 0, but the `weight_decay` of "
                f"{number_in_words(held.weight_decay)} in {words.quote(step.event.source, 'step')} moves "
                f"that part anyway{words.elements(count, old.numel())}."
            )
            fix = "Give it a group with `weight_decay=0`, or restore the fixed part after each step."
            source, position = step.event.source, step.event.position
            yield context.finding("decay", after.op, message, fix, [before], source=source, step=position)
            return


def _masked(context: Context, grad: GradSum, step: OptimizerStep) -> Tensor | None:
    """The elements to which the loss gave a gradient, and whose gradient a write or a hook made 0."""
    updates = updates_of(context)
    writes = [op for op in grad.writes if op.name in _MASKINGS and _is_before(context, op, step)]
    before, _ = updates.around(step, grad.tensor)
    gradient = before.gradients.get([*grad.passes][-1].index)
    if gradient is None or not (writes or before.hooked):
        return None
    used = _last_state(context, grad, step) if writes else None
    parts = [measures.real_elements(part.kept) for part in gradient.contributions]
    final = measures.real_elements(used.kept if used else gradient.kept)
    if final is None or not parts or any(part is None for part in parts):
        return None
    masked = (final == 0) & (sum(part for part in parts if part is not None) != 0)
    return masked if masked.any() and final.any() else None


def _is_before(context: Context, op: Op, step: OptimizerStep) -> bool:
    return context.index.position(op) <= step.event.position


def _last_state(context: Context, grad: GradSum, step: OptimizerStep) -> Value | None:
    """The `.grad` as the step read it."""
    later = (op for op, position in context.index.steps("forward").items() if position > step.event.position)
    given = (value for op in later for value in op.inputs if value.grad_of)
    return next((value for value in given if updates_of(context).owner(value) is grad.tensor), None)

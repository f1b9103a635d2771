"""A gradient that no update ever uses."""

from collections import Counter
from collections.abc import Iterator

from nbtensor.findings import words
from nbtensor.findings.context import Context
from nbtensor.findings.finding import Finding
from nbtensor.findings.updates import GradSum, OptimizerStep, Updates, updates_of
from nbtensor.recording import Event, Op, Pass

_ORDER = "The order is `zero_grad()`, then every `backward()`, then `step()`."


def lost_grad(context: Context) -> Iterator[Finding]:
    """A pass's gradients are all cleared unused, or an optimiser steps with no gradient to use.

    A generator's pass leaves gradients in the discriminator, but its own are used. A scaler that skips a step
    has read the gradients. An optimiser with a closure gets its gradients during the step.
    """
    updates = updates_of(context)
    judged = set()
    for step in updates.steps:
        if step.is_empty and step.optimizer not in judged:
            judged.add(step.optimizer)
            if finding := _empty_step(context, updates, step):
                yield finding
                return
    lost = [run for run, grads in updates.filled.items() if grads and all(_is_lost(run, g) for g in grads)]
    repeats = Counter(run.source for run in lost)
    for run in {run.source: run for run in reversed(lost)}.values():
        grads = updates.filled[run]
        # One gradient that was measured and then cleared may have been skipped for its size.
        if repeats[run.source] == 1 and any(grad.reads for grad in grads):
            continue
        later = {other.tensor for other in updates.sums if other.updates_after(grads[0].cleared_at)}
        if held := [grad for grad in grads if grad.tensor in later]:
            yield _explain_cleared(context, run, held, "before any step has used it", _ORDER)
            return
        zeroed = [grad for grad in grads if grad.tensor in updates.zeroed]
        is_loop = repeats[run.source] > 1 or any(
            other.source == run.source and other.index > run.index for other in updates.filled
        )
        if zeroed and is_loop and not any(updates.is_updated(grad.tensor) for grad in grads):
            fix = "Call `optimizer.step()`, with its brackets, after `backward()`."
            yield _explain_cleared(context, run, zeroed, "and its optimiser never steps", fix)
            return


def _is_lost(run: Pass, grad: GradSum) -> bool:
    time = grad.passes[run]
    is_read = any(when > time and not _is_measure(read) for read, when in grad.reads.items())
    return grad.cleared_by is not None and not is_read and not grad.updates_after(time)


def _is_measure(read: Op | Event) -> bool:
    return isinstance(read, Op) and read.name.endswith("norm")


def _empty_step(context: Context, updates: Updates, step: OptimizerStep) -> Finding | None:
    """None if no gradient ever reached the optimiser's tensors, which `cut` or `unused` explains."""
    own = [other for other in updates.steps if other.optimizer == step.optimizer]
    since = max((other.time for other in own if other.time < step.time), default=0)
    sums = [grad for grad in updates.sums if grad.tensor in step.held]
    call = words.quote(step.event.source, "step")
    if cleared := [grad for grad in sums if since < grad.cleared_at < step.time and not grad.updates]:
        return _explain_cleared(context, [*cleared[-1].passes][-1], cleared, f"so {call} finds none", _ORDER)
    if not all(other.is_empty for other in own):
        return None
    held = {tensor for other in own for tensor in other.held}
    late = [grad for grad in updates.sums if grad.tensor in held and min(grad.passes.values()) > step.time]
    if late:
        backward = words.quote(next(iter(late[0].passes)).source, "backward")
        message = f"{call} comes before {backward}, so it has no gradient to use, and moves nothing."
    elif not context.backward_calls and not held.isdisjoint(
        map(context.tensor_of.get, context.differentiated)
    ):
        message = f"{call} has no gradient to use, since nothing has called `backward()`."
    else:
        return None
    source, position = step.event.source, step.event.position
    return context.finding("lost-grad", None, message, _ORDER, step.held, source=source, step=position)


def _explain_cleared(context: Context, run: Pass, grads: list[GradSum], effect: str, fix: str) -> Finding:
    by, tensors = grads[0].cleared_by, sorted((grad.tensor for grad in grads), key=lambda value: value.index)
    assert by is not None
    message = (
        f"{words.quote(by.source, 'zero_grad')} clears the gradient that "
        f"{words.quote(run.source, 'backward')} gave {words.names(tensors)}, {effect}."
    )
    position = by.position if isinstance(by, Event) else context.index.position(by)
    path = [*run.roots, *tensors]
    return context.finding("lost-grad", None, message, fix, path, source=by.source, step=position)

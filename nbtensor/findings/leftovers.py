"""A `.grad` that is never cleared between two passes which have nothing to do with each other."""

from collections.abc import Iterator
from itertools import pairwise

from nbtensor.findings import words
from nbtensor.findings.context import Context, is_trainable
from nbtensor.findings.finding import Finding
from nbtensor.findings.updates import GradSum, ahead, source_of, updates_of
from nbtensor.recording import Op, Pass, Value
from nbtensor.recording.op_facts import base_name, named

_MEASURES = named("norm linalg_norm linalg_vector_norm _foreach_norm isnan isinf isfinite clone")


def leftover_grad(context: Context) -> Iterator[Finding]:
    """An update uses a gradient that another network's loss left behind, or an input's `.grad` piles up.

    A trunk that two losses train in turn comes before the stepped parts, and a discriminator after them.
    Micro-batches add up in a parameter, which an update then uses; no update ever uses an input's `.grad`.
    """
    updates = updates_of(context)
    pairs: dict[tuple[Pass, Pass], list[GradSum]] = {}
    for grad in updates.sums:
        for turn, (earlier, later) in enumerate(pairwise(grad.passes)):
            if turn == 0 and _is_read_twice(grad, earlier, later) and grad.tensor not in updates.held:
                yield _explain_input(context, grad, earlier, later)
                return
            first = min(grad.updates.values(), default=0)
            if first > grad.passes[later] and earlier.source != later.source:
                pairs.setdefault((earlier, later), []).append(grad)
    for (earlier, later), grads in pairs.items():
        time = grads[0].passes[later]
        stepped = [
            grad.tensor
            for grad in updates.filled[earlier]
            if any(grad.passes[earlier] < when < time for when in grad.updates.values())
        ]
        reached = {grad.tensor for grad in updates.filled[earlier]}
        has_no_own = stepped and all(grad.tensor in reached for grad in updates.filled[later])
        if has_no_own and _comes_after(context, earlier, {grad.tensor for grad in grads}, set(stepped)):
            yield _explain_leftover(context, grads, stepped, earlier, later)
            return


def _comes_after(context: Context, run: Pass, tensors: set[Value], stepped: set[Value]) -> bool:
    results = ahead(context, {leaf for leaf in context.leaves[run] if context.tensor_of[leaf] in stepped})
    return any(
        not results.isdisjoint(op.inputs)
        for op in context.steps(run)
        if any(is_trainable(value) and context.tensor_of[value] in tensors for value in op.inputs)
    )


def _is_read_twice(grad: GradSum, earlier: Pass, later: Pass) -> bool:
    """Whether one line reads an input's `.grad` after each pass, as if it held that pass's gradient alone."""
    if grad.tensor.kind == "parameter" or grad.updates or earlier.source != later.source:
        return False
    start, middle = grad.passes[earlier], grad.passes[later]
    reads = {op: time for op, time in grad.reads.items() if isinstance(op, Op)}
    if any(value.previous for op in reads for value in op.outputs if value.grad_of):
        return False
    is_input = any(op.module for op in grad.tensor.recording.ops)
    lines = {op.source for op, time in reads.items() if start < time < middle and _is_use(op, is_input)}
    return any(op.source in lines for op, time in reads.items() if time > middle)


def _is_use(op: Op, of_models_input: bool) -> bool:
    """A program with no model may copy or measure a `.grad` just to show how it adds up."""
    return base_name(op) not in _MEASURES or (of_models_input and op.name == "clone")


def _explain_input(context: Context, grad: GradSum, earlier: Pass, later: Pass) -> Finding:
    read = next(op for op, time in grad.reads.items() if isinstance(op, Op) and time > grad.passes[later])
    name = words.name(grad.tensor)
    message = (
        f"{words.quote(later.source, 'backward')} adds to the `.grad` of {name}, which nothing has cleared "
        f"since the last turn, so {words.call(read)} gets the sum of both."
    )
    fix = (
        "Set its `.grad = None` in each turn, or use `torch.autograd.grad`. `zero_grad()` leaves inputs out."
    )
    return _finding(context, later, message, fix, [*earlier.roots, grad.tensor, read])


def _explain_leftover(
    context: Context, grads: list[GradSum], stepped: list[Value], earlier: Pass, later: Pass
) -> Finding:
    tensors = sorted((grad.tensor for grad in grads), key=lambda value: value.index)
    message = (
        f"{words.quote(later.source, 'backward')} adds to the `.grad` of {words.names(tensors)}, which still "
        f"holds what {words.quote(earlier.source, 'backward')} left as it trained {words.names(stepped)}. "
        f"So {words.quote(source_of(next(iter(grads[0].updates))), 'step')} follows both losses."
    )
    fix = "Call each optimiser's `zero_grad()` just before its own `backward`."
    return _finding(context, later, message, fix, [*earlier.roots, *tensors, *later.roots])


def _finding(context: Context, run: Pass, message: str, fix: str, path: list[Op | Value]) -> Finding:
    op = run.roots[0].op if run.roots else None
    return context.finding("stale-grad", op, message, fix, path, source=run.source, step=run.position + 1)

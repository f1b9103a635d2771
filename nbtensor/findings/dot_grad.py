"""Mistakes with `.grad` itself: reading one that torch never fills, and not clearing one."""

from collections.abc import Iterator
from dataclasses import dataclass

from nbtensor.common.words import number_in_words
from nbtensor.findings import measures, words
from nbtensor.findings.context import Context, is_trainable
from nbtensor.findings.finding import Finding, file_and_line
from nbtensor.findings.leftovers import leftover_grad
from nbtensor.recording import Event, Op, Pass, Value


def non_leaf(context: Context) -> Iterator[Finding]:
    """The program reads `.grad` of a computed tensor after a backward pass, and finds None.

    A leaf that has no gradient yet is normal, and so is a tensor that `retain_grad` fills later.
    """
    passes = context.recording.passes
    reads = [(e, e.value) for e in context.recording.events if e.kind == "grad-read" and e.value is not None]
    filled = {context.tensor_of[value] for event, value in reads if event.detail != "none"}
    lines = set()
    for event, value in reads:
        tensor = context.tensor_of[value]
        computed = value.requires_grad and (value.kind == "input" or (value.op and value.op.differentiable))
        if not computed or tensor in filled or not passes or event.position <= passes[0].position:
            continue
        while value.previous is not None and value.previous.op and value.previous.op.differentiable:
            value = value.previous
        line = file_and_line(value.op.source if value.op else event.source)
        if line not in lines:
            lines.add(line)
            yield _explain_read(context, event, value)


def _explain_read(context: Context, read: Event, value: Value) -> Finding:
    op, name = value.op, words.name(value)
    made = f"{name} is the result of {words.call(op)}" if op else f"{name} was computed before the block"
    size = context.norm(measures.gradient(value, max(value.gradients, default=0)))
    passed = "" if size is None else f" although a gradient of size {number_in_words(size)} passed through"
    message = (
        f"{made}, and torch fills `.grad` only for leaves, "
        f"so {words.quote(read.source, 'grad')} is None{passed}."
    )
    fix = (
        "To train it, compute it first and call `.requires_grad_()` last, and update it in place under "
        "`no_grad`. To look at its gradient, call `.retain_grad()` on it before `backward`."
    )
    source, step = (None, None) if op else (read.source, read.position)
    return context.finding("non-leaf", op, message, fix, filter(None, (op, value)), source=source, step=step)


@dataclass(slots=True)
class _GradHistory:
    """What has happened to one tensor's `.grad` since it was last empty."""

    filled_by: Pass
    was_read: bool = False
    used_by: Op | None = None
    #: The pass that added to it after the update.
    added_by: Pass | None = None


_Stale = tuple[Value, _GradHistory]


def stale_grad(context: Context) -> Iterator[Finding]:
    """A backward pass adds to a `.grad` that an update has used already.

    Adding up micro-batches has no update in between. In a GAN, the generator's loss adds to the used `.grad`
    of the discriminator, which is cleared before it is used again. So a stale sum counts only if an update
    uses it, or if every leaf of the pass has one.
    """
    grads: dict[Value, _GradHistory] = {}
    stale: list[_Stale] = []
    for entry in _timeline(context):
        if isinstance(entry, Pass):
            for tensor in {context.tensor_of[leaf] for leaf in context.leaves[entry] if is_trainable(leaf)}:
                grad = grads.setdefault(tensor, _GradHistory(entry))
                if grad.used_by is not None and grad.added_by is None:
                    grad.added_by = entry
                grad.was_read = False
        elif isinstance(entry, Event):
            if entry.value is not None and (tensor := context.tensor_of[entry.value]) in grads:
                if entry.kind == "grad-read":
                    grads[tensor].was_read = True
                elif entry.assigned is None or grads[tensor].used_by is not None:
                    del grads[tensor]
        else:
            stale += _follow_write(context, entry, grads)
    if stale := stale or ([] if context.recording.is_cut else _stale_at_end(context, grads)):
        yield _explain_stale(context, stale)
    else:
        yield from leftover_grad(context)


def _timeline(context: Context) -> list[Event | Pass | Op]:
    """Reads and clears of `.grad`, passes that add to it, and writes, in the order they happened."""
    recording = context.recording
    passes = [
        run
        for run in context.whole_passes
        if run.error is None and (not run.request or run.request.accumulates)
    ]
    if len(passes) < 2:
        return []
    writes = [op for op in recording.ops if any(value.previous for value in op.outputs)]
    entries: list[tuple[int, int, Event | Pass | Op]] = [(run.position, 1, run) for run in passes]
    entries += [(e.position, 0, e) for e in recording.events if e.kind in ("grad-read", "grad-set")]
    entries += [(context.index.position(op) - 1, 2, op) for op in writes]
    return [entry[2] for entry in sorted(entries, key=lambda entry: entry[:2])]


def _follow_write(context: Context, op: Op, grads: dict[Value, _GradHistory]) -> Iterator[_Stale]:
    """Follow a write to a `.grad` or to its owner. Yields the tensors that it updates with a stale sum."""
    for value in op.outputs:
        if value.previous is None:
            continue
        tensor = context.tensor_of[value]
        owner = _owner(context, value)
        if owner is not None and (grad := grads.get(owner)) is not None:
            # Any write to a used gradient counts as clearing it: scaling it down is momentum by hand.
            if (grad.used_by and not grad.added_by) or context.norm(value.kept) == 0 or "zero" in op.name:
                del grads[owner]
        elif (grad := grads.get(tensor)) is not None and grad.was_read and not op.differentiable:
            if grad.added_by is not None:
                yield tensor, grads.pop(tensor)
            else:
                grad.used_by = op


def _owner(context: Context, value: Value) -> Value | None:
    """The tensor whose `.grad` this is, or is an alias of, as `p.grad.data` is."""
    maker = context.tensor_of[value].op
    if value.grad_of is None and maker is not None and maker.name in ("data", "detach"):
        value = maker.inputs[0]
    return value.grad_of and context.tensor_of[value.grad_of]


def _stale_at_end(context: Context, grads: dict[Value, _GradHistory]) -> list[_Stale]:
    """The stale sums of a pass that made nothing else, for a tape that ends before the next update.

    A pass that is paused may have other leaves still to reach, as a GAN's generator is.
    """
    stale = [(tensor, grad) for tensor, grad in grads.items() if grad.added_by is not None]
    for run in dict.fromkeys(grad.added_by for _, grad in stale if grad.added_by):
        same = [(tensor, grad) for tensor, grad in stale if grad.added_by is run]
        if any(e.kind == "optimizer" and e.position > run.position for e in context.recording.events):
            continue  # the next update has come, and did not use these
        if run.planned is None and len(same) == len(
            {context.tensor_of[leaf] for leaf in context.leaves[run]}
        ):
            return same
    return []


def _explain_stale(context: Context, stale: list[_Stale]) -> Finding:
    stale = sorted(stale, key=lambda item: (item[1].added_by.index if item[1].added_by else 0, item[0].index))
    tensor, grad = stale[0]
    run, update = grad.added_by, grad.used_by
    assert run is not None and update is not None
    affected = [other for other, history in stale if history.added_by is run]
    old, new = (
        context.gradient_norm(leaf, one)
        for one in (grad.filled_by, run)
        for leaf in [next(leaf for leaf in context.leaves[one] if context.tensor_of[leaf] is tensor)]
    )
    sizes = ""
    if old is not None and new is not None:
        sizes = (
            f" For {words.name(tensor)}, a new gradient of size {number_in_words(new)} lands on an old one "
            f"of {number_in_words(old)}."
        )
    message = (
        f"{words.quote(run.source, 'backward')} adds to the `.grad` of {words.names(affected)}, which "
        f"{words.call(update)} has used already and nothing has cleared.{sizes}"
    )
    fix = "Call `optimizer.zero_grad()`, or set `.grad = None`, between each update and the next `backward`."
    op = run.roots[0].op if run.roots else None
    path: list[Op | Value] = [update, *affected, *run.roots]
    return context.finding("stale-grad", op, message, fix, path, source=run.source, step=run.position + 1)

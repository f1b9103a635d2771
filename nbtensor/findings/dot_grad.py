"""Mistakes with `.grad` itself: reading one that torch never fills, and not clearing one."""

from collections.abc import Iterator
from dataclasses import dataclass

from nbtensor.findings import measures, words
from nbtensor.findings.finding import Finding
from nbtensor.findings.survey import Survey
from nbtensor.findings.vocabulary import is_variable, line_of
from nbtensor.recording import Event, Op, Pass, Value


def non_leaf(survey: Survey) -> Iterator[Finding]:
    """The program reads `.grad` of a computed tensor after a backward pass, and finds None.

    A leaf that has no gradient yet is normal, and so is a tensor that `retain_grad` fills later.
    """
    passes = survey.recording.passes
    reads = [(e, e.value) for e in survey.recording.events if e.kind == "grad-read" and e.value is not None]
    settled = {survey.tensor[value] for event, value in reads if event.detail != "none"}
    lines = set()
    for event, value in reads:
        tensor = survey.tensor[value]
        computed = value.requires_grad and (
            value.kind == "input" or bool(value.op and value.op.differentiable)
        )
        if not computed or tensor in settled or not passes or event.position <= passes[0].position:
            continue
        while value.previous is not None and value.previous.op and value.previous.op.differentiable:
            value = value.previous
        line = line_of(value.op.source if value.op else event.source)
        if line not in lines:
            lines.add(line)
            yield _explain_read(survey, event, value)


def _explain_read(survey: Survey, read: Event, value: Value) -> Finding:
    op, name = value.op, words.name(value)
    made = f"{name} is the result of {words.call(op)}" if op else f"{name} was computed before the block"
    size = measures.size(measures.gradient(value, max(value.gradients, default=0)))
    message = (
        f"{made}, and torch fills `.grad` only for leaves, so {words.quote(read.source, 'grad')} is None"
        f"{f' although a gradient of size {words.number(size)} passed through' if size is not None else ''}."
    )
    fix = (
        "To train it, compute it first and call `.requires_grad_()` last, and update it in place under "
        "`no_grad`. To look at its gradient, call `.retain_grad()` on it before `backward`."
    )
    source, step = (None, None) if op else (read.source, read.position)
    return survey.finding("non-leaf", op, message, fix, filter(None, (op, value)), source=source, step=step)


@dataclass(slots=True)
class _Grad:
    """The story of one tensor's `.grad` since it was last empty."""

    filled_by: Pass
    was_read: bool = False
    used_by: Op | None = None
    #: The pass that added to it after the update.
    added_by: Pass | None = None


def stale_grad(survey: Survey) -> Iterator[Finding]:
    """A backward pass adds to a `.grad` that an update has used already.

    Adding up micro-batches has no update in between. A generator's loss also adds to the critic's used
    `.grad`, but that is cleared before its next update: so the sum must be used again, or else be all
    that the pass was for.
    """
    grads: dict[Value, _Grad] = {}
    stale: list[tuple[Value, _Grad]] = []
    for happening in _timeline(survey):
        if isinstance(happening, Pass):
            for tensor in {survey.tensor[end] for end in survey.ends[happening.index] if is_variable(end)}:
                grad = grads.setdefault(tensor, _Grad(happening))
                if grad.used_by is not None and grad.added_by is None:
                    grad.added_by = happening
                grad.was_read = False
        elif isinstance(happening, Event):
            if happening.value is not None and (tensor := survey.tensor[happening.value]) in grads:
                if happening.kind == "grad-read":
                    grads[tensor].was_read = True
                elif happening.assigned is None or grads[tensor].used_by is not None:
                    del grads[tensor]
        else:
            stale += _write(survey, happening, grads)
    if stale := stale or _left_over(survey, grads):
        yield _explain_stale(survey, stale)


def _timeline(survey: Survey) -> list[Event | Pass | Op]:
    """Reads and clears of `.grad`, passes that add to it, and writes, in the order they happened."""
    recording = survey.recording
    passes = [
        run for run in recording.passes if run.error is None and (not run.request or run.request.accumulates)
    ]
    if len(passes) < 2:
        return []
    entries: list[tuple[int, int, Event | Pass | Op]] = [(run.position, 1, run) for run in passes]
    entries += [(e.position, 0, e) for e in recording.events if e.kind in ("grad-read", "grad-set")]
    entries += [(survey.position(op), 2, op) for op in recording.ops if any(v.previous for v in op.outputs)]
    return [entry[2] for entry in sorted(entries, key=lambda entry: entry[:2])]


def _write(survey: Survey, op: Op, grads: dict[Value, _Grad]) -> Iterator[tuple[Value, _Grad]]:
    """Follow a write to a `.grad` or to its owner. Yields the tensors that it updates with a stale sum."""
    for value in op.outputs:
        if value.previous is None:
            continue
        tensor = survey.tensor[value]
        if (owner := _owner(survey, value)) is not None and (
            grad := grads.get(survey.tensor[owner])
        ) is not None:
            # Scaling a used gradient down is momentum by hand.
            if (grad.used_by and not grad.added_by) or measures.size(value.kept) == 0 or "zero" in op.name:
                del grads[survey.tensor[owner]]
        elif (grad := grads.get(tensor)) is not None and grad.was_read and not op.differentiable:
            if grad.added_by is not None:
                yield tensor, grads.pop(tensor)
            else:
                grad.used_by = op


def _owner(survey: Survey, value: Value) -> Value | None:
    """The tensor whose `.grad` this is, or is an alias of, as `p.grad.data` is."""
    maker = survey.tensor[value].op
    if value.grad_of is None and maker is not None and maker.name in ("data", "detach"):
        return maker.inputs[0].grad_of
    return value.grad_of


def _left_over(survey: Survey, grads: dict[Value, _Grad]) -> list[tuple[Value, _Grad]]:
    """The tape may end before the next update."""
    stale = [(tensor, grad) for tensor, grad in grads.items() if grad.added_by is not None]
    for run in dict.fromkeys(grad.added_by for _, grad in stale if grad.added_by):
        same = [(tensor, grad) for tensor, grad in stale if grad.added_by is run]
        if len(same) == len({survey.tensor[end] for end in survey.ends[run.index]}):
            return same
    return []


def _explain_stale(survey: Survey, stale: list[tuple[Value, _Grad]]) -> Finding:
    tensor, grad = min(
        stale, key=lambda item: (item[1].added_by.index if item[1].added_by else 0, item[0].index)
    )
    run, update = grad.added_by, grad.used_by
    assert run is not None and update is not None
    victims = sorted(
        (other for other, story in stale if story.added_by is run), key=lambda value: value.index
    )
    old, new = (
        measures.size(measures.gradient(end, one.index))
        for one in (grad.filled_by, run)
        for end in [next(end for end in survey.ends[one.index] if survey.tensor[end] is tensor)]
    )
    sizes = ""
    if old is not None and new is not None:
        sizes = (
            f" For {words.name(tensor)}, a new gradient of size {words.number(new)} lands on an old one "
            f"of {words.number(old)}."
        )
    message = (
        f"{words.quote(run.source, 'backward')} adds to the `.grad` of {words.names(victims)}, which "
        f"{words.call(update)} has used already and nothing has cleared.{sizes}"
    )
    fix = "Call `optimizer.zero_grad()`, or set `.grad = None`, between each update and the next `backward`."
    op = run.roots[0].op if run.roots else None
    path: list[Op | Value] = [update, *victims, *run.roots]
    return survey.finding("stale-grad", op, message, fix, path, source=run.source, step=run.position + 1)

"""Tensors that an op saved for its backward, and that were overwritten or freed before it ran."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from nbtensor.common.stats import Kept, Sketch, norm, stats
from nbtensor.common.words import number_in_words
from nbtensor.findings import measures, words
from nbtensor.findings.context import Context
from nbtensor.findings.finding import Finding
from nbtensor.recording import Op, Pass, Value
from nbtensor.recording.op_facts import enclosing

# Phrases from torch's own error messages.
_MODIFIED, _FREED = "modified by an inplace operation", "through the graph a second time"
#: For a write that torch refused: a phrase from its error, what the op did, and the fix.
_REFUSALS = {
    "a leaf Variable that requires grad": (
        "writes to {}, a leaf that requires grad, which torch allows only under `no_grad`",
        "Make an update inside `with torch.no_grad():`. Otherwise write to a `.clone()`.",
    ),
    "modified inplace": (
        "writes to, or uses after a write, {}: a view whose history torch cannot rewrite",
        "Write to a `.clone()`, or use the out-of-place form, as in `x = x + y`.",
    ),
}


class Write(NamedTuple):
    #: The position after its step.
    position: int
    op: Op
    #: The new state of the tensor that was written to.
    value: Value
    #: Whether it went through `.data`, which autograd's version counter misses.
    hidden: bool


def inplace(context: Context) -> Iterator[Finding]:
    """A write to memory that an op saved, between that op and its backward.

    Torch raises, unless the write went through `.data`. Such a write counts only if it changed the saved
    numbers and the op's backward then ran. Updates after the backward pass, and the running
    statistics of a norm, are neither.
    """
    recording = context.recording
    if recording.ops and (error := recording.ops[-1].error):
        op = recording.ops[-1]
        for phrase, (does, fix) in _REFUSALS.items():
            if phrase in error and op.inputs:
                message = f"{words.call(op)} {does.format(words.name(op.inputs[0]))}."
                yield context.finding("inplace", op, message, fix, [op])
    writes = _writes(context)
    any_hidden = any(write.hidden for same in writes.values() for write in same)
    reported = set()
    for run in recording.passes:
        failed = run.failed if _MODIFIED in (run.error or "") else None
        for op in context.steps(run) if any_hidden else filter(None, [failed]):
            found = _overwritten(context, run, op, writes, raised=op is failed)
            if found is not None and found[1].op.source not in reported:
                reported.add(found[1].op.source)
                yield _explain(context, run, op, *found)


def _writes(context: Context) -> dict[int, list[Write]]:
    """Every in-place write, in order, by the storage that it went to."""
    writes: dict[int, list[Write]] = defaultdict(list)
    via_data: set[Value] = set()  # the results of `.data`, and views of those
    for op in context.recording.ops:
        through = bool(op.inputs) and op.inputs[0] in via_data
        if op.outputs and (op.name == "data" or (through and op.outputs[0].storage == op.inputs[0].storage)):
            via_data.add(op.outputs[0])
        for value in op.outputs:
            if value.previous is not None and value.previous.storage:
                hidden = through or op.name == "set_data"
                writes[value.previous.storage].append(Write(context.index.position(op), op, value, hidden))
    return writes


def _overwritten(
    context: Context, run: Pass, op: Op, writes: dict[int, list[Write]], raised: bool
) -> tuple[Value, Write] | None:
    """A value that the op saved and the write that changed it. `raised` says that torch noticed one."""
    found = []
    for saved in op.saved:
        if saved.value is None:
            continue
        same = writes.get(saved.value.storage, [])
        start = bisect_right(same, context.index.position(op), key=lambda write: write.position)
        end = bisect_right(same, run.position, key=lambda write: write.position)
        # Look at the first few only: a loop may write to one buffer thousands of times.
        for write in same[start : min(end, start + 8)]:
            noticed = not write.hidden and write.op.name not in ("batch_norm", "instance_norm")
            if noticed if raised else _changed_gradient(context, run, op, saved.value, write):
                # Torch's error gives the tensor's shape, so prefer one of that shape.
                is_named = str(list(saved.shape)) in (run.error or "")
                found.append((not is_named, write.position, saved.value, write))
    return min(found, key=lambda item: item[:2])[2:] if found else None


def _changed_gradient(context: Context, run: Pass, op: Op, saved: Value, write: Write) -> bool:
    """Whether a write that torch missed changed numbers that the op's backward then used."""
    before = write.value.previous
    if not write.hidden or before is None or (saved.kind == "buffer" and op.name.endswith("_norm")):
        return False
    # `x.data = …` gives new memory to `x` alone. A view, such as the transposed weight that `linear` saves,
    # keeps the old numbers.
    is_view = before is not saved or (op.name == "linear" and saved is op.inputs[1])
    if write.op.name == "set_data" and is_view:
        return False
    # A convolution saves both its input and its weight, but needs each only for the other's gradient.
    is_needed = any(at < 2 and op.inputs[at] is not saved for at in op.differentiable)
    if op.name.startswith("conv") and not is_needed:
        return False
    # Where the two cover different parts of the memory, the write may have missed the saved part.
    saved_size, written_size = saved.shape.numel(), before.shape.numel()
    if saved_size < written_size or (saved_size > written_size and saved.next):
        before = saved
    if not any(context.gradient_norm(value, run) for value in op.outputs):
        return False
    old, new = before.kept, before.next.kept if before.next else None
    if old is None or new is None or not (isinstance(old, Sketch) or isinstance(new, Sketch)):
        return bool(_change(before))
    if _least_change(old, new):
        return True
    question = f"whether {words.call(write.op)} changed {words.name(saved)}, which {words.call(op)} had saved"
    context.cannot_check(write.op, question)
    return False


def _least_change(old: Kept, new: Kept) -> float:
    """The least norm of their difference that the statistics of two tensors allow, beyond rounding."""
    before, after = stats(old), stats(new)
    if old is None or before is None or after is None:
        return 0.0
    gaps = [abs(before.min - after.min), abs(before.max - after.max)]
    sums = abs(before.norm - after.norm), abs(before.mean - after.mean) * old.shape.numel() ** 0.5
    gaps += [gap for gap in sums if gap > 1e-6 * before.norm]
    return max((gap for gap in gaps if gap > 0), default=0.0)


def _change(value: Value) -> float | None:
    """The norm of the difference between this state of a tensor and the next."""
    if value.data is None or value.next is None or value.next.data is None:
        return None
    before, after = measures.as_floats(value.data), measures.as_floats(value.next.data)
    is_alike = (before.shape, before.device) == (after.shape, after.device)
    return norm((after - before).nan_to_num()) if is_alike else None


def _explain(context: Context, run: Pass, op: Op, saved: Value, write: Write) -> Finding:
    writer, backward = words.call(write.op), words.quote(run.source, "backward")
    message = f"{writer} overwrites {words.name(saved)}, which {words.call(op)} had saved for its gradient"
    if write.hidden:
        before = write.value.previous or saved
        change, size = _change(before), "size"
        if change is None:
            change, size = _least_change(before.kept, write.value.kept), "size at least"
        message += (
            f". Torch does not notice a write through `.data`, so {backward} silently used the new numbers "
            f"(a change of {size} {number_in_words(change)}), and its gradients are wrong."
        )
        fix = "Move the write after the backward pass, or compute a new tensor. Prefer `no_grad` to `.data`."
    else:
        message += f", so {backward} fails."
        fix = "Make a new tensor, as in `x = x + y` or with `inplace=False`, or write to a `.clone()`."
        by_optimiser = any(group.kind == "optimizer" for group in enclosing(write.op))
        if by_optimiser or saved.kind in ("parameter", "leaf"):
            fix = (
                "Run every backward pass that needs these weights before the update, or compute that loss "
                "again after it. Detach any state that is carried from one update to the next."
            )
    return context.finding("inplace", write.op, message, fix, (write.op, saved, op))


def double_backward(context: Context) -> Iterator[Finding]:
    """A backward pass fails at an op whose saved tensors an earlier pass has freed.

    It is known by torch's own error, so a retained graph, or one that saved nothing, gets no finding.
    """
    passes = context.recording.passes
    for run in passes:
        if _FREED not in (run.error or ""):
            continue
        op = run.failed
        earlier = (p for p in reversed(passes[: run.index]) if p.error is None and op in context.steps(p))
        first = next(earlier, None)
        freed_by = words.quote(first.source, "backward") if first else "a backward pass before the block"
        fix = "Add the losses and call `backward` once, or pass `retain_graph=True` to the first call."
        if first is not None and first.source == run.source:
            freed_by = "the same line on an earlier turn"
            fix = (
                "Something made before this turn still has its graph: `.detach()` a carried state or a "
                "running total, or compute the shared tensor inside the loop. To use one graph twice, pass "
                "`retain_graph=True`."
            )
        elif first is not None and first.request and not first.request.accumulates:
            fix = (
                "Give the first call `retain_graph=True`, or `create_graph=True` if the loss uses its result."
            )
        through = f"through {words.call(op)}" if op else "through a graph"
        message = (
            f"{words.quote(run.source, 'backward')} goes back {through}, whose saved tensors were freed "
            f"by {freed_by}."
        )
        step = context.steps(run).get(op, run.position) if op else run.position
        path = filter(None, (op, *(op.outputs if op else ()), *run.roots))
        yield context.finding("double-backward", op, message, fix, path, source=run.source, step=step)
        return

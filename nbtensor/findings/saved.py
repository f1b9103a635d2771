"""Tensors that an op saved for its backward, and that were overwritten or freed before it ran."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from nbtensor.findings import measures, words
from nbtensor.findings.finding import Finding
from nbtensor.findings.survey import Survey
from nbtensor.recording import Op, Pass, Value
from nbtensor.recording.op_facts import enclosing

# What torch's own errors say.
_MODIFIED, _FREED = "modified by an inplace operation", "through the graph a second time"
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
    position: int
    op: Op
    #: The new state of the tensor that was written to.
    value: Value
    #: Whether it went through `.data`, which torch does not count.
    hidden: bool


def inplace(survey: Survey) -> Iterator[Finding]:
    """A write to memory that an op saved, between that op and its backward.

    Torch raises, unless the write went through `.data`. Such a write counts only if it changed the saved
    numbers and the op's backward then ran. Updates after the backward pass, and the running
    statistics of a norm, are neither.
    """
    recording = survey.recording
    if recording.ops and (error := recording.ops[-1].error):
        op = recording.ops[-1]
        for sign, (does, fix) in _REFUSALS.items():
            if sign in error and op.inputs:
                yield survey.finding(
                    "inplace", op, f"{words.call(op)} {does.format(words.name(op.inputs[0]))}.", fix, [op]
                )
    writes = _writes(survey)
    any_hidden = any(write.hidden for same in writes.values() for write in same)
    reported = set()
    for run in recording.passes:
        failed = run.failed if _MODIFIED in (run.error or "") else None
        for op in survey.steps(run) if any_hidden else filter(None, [failed]):
            found = _spoiled(survey, run, op, writes, caught=op is failed)
            if found is not None and found[1].op.source not in reported:
                reported.add(found[1].op.source)
                yield _explain(survey, run, op, *found)


def _writes(survey: Survey) -> dict[int, list[Write]]:
    """By the memory that they went to, in order."""
    writes: dict[int, list[Write]] = defaultdict(list)
    bare: set[Value] = set()
    for op in survey.recording.ops:
        through = bool(op.inputs) and op.inputs[0] in bare
        if op.outputs and (op.name == "data" or (through and op.outputs[0].storage == op.inputs[0].storage)):
            bare.add(op.outputs[0])
        for value in op.outputs:
            if value.previous is not None and value.previous.storage:
                hidden = through or op.name == "set_data"
                writes[value.previous.storage].append(Write(survey.position(op), op, value, hidden))
    return writes


def _spoiled(
    survey: Survey, run: Pass, op: Op, writes: dict[int, list[Write]], caught: bool
) -> tuple[Value, Write] | None:
    found = []
    for saved in op.saved:
        if saved.value is None:
            continue
        same = writes.get(saved.value.storage, [])
        start = bisect_left(same, survey.position(op) + 1, key=lambda write: write.position)
        end = bisect_left(same, run.position, key=lambda write: write.position)
        # The first few will do: the tape may write to one buffer at every turn of a loop.
        for write in same[start : min(end, start + 8)]:
            if (
                (not write.hidden and not _is_statistic(write))
                if caught
                else _misleads(run, op, saved.value, write)
            ):
                named = str(list(saved.shape)) in (run.error or "")
                found.append((not named, write.position, saved.value, write))
    return min(found, key=lambda item: item[:2])[2:] if found else None


def _is_statistic(write: Write) -> bool:
    return write.op.name in ("batch_norm", "instance_norm")


def _misleads(run: Pass, op: Op, saved: Value, write: Write) -> bool:
    """Whether a write that torch missed changed numbers that the op's backward then used."""
    before = write.value.previous
    if not write.hidden or before is None or (saved.kind == "buffer" and op.name.endswith("_norm")):
        return False
    if write.op.name == "set_data" and (
        before is not saved or (op.name == "linear" and saved is op.inputs[1])
    ):
        return False  # new memory for one tensor leaves its views, such as a transposed weight, the old
    if op.name.startswith("conv") and not {
        at for at in op.differentiable if at < 2 and op.inputs[at] is not saved
    }:
        return False  # it saves both factors, and needs each only for the other's gradient
    if saved.shape.numel() < before.shape.numel() or (
        saved.shape.numel() > before.shape.numel() and saved.next
    ):
        before = saved  # a part of the memory, which the write may have passed by
    change = _change(before)
    return bool(change) and any(measures.size(measures.gradient(v, run.index)) for v in op.outputs)


def _change(value: Value) -> float | None:
    """How far the tensor's next state is from this one."""
    before, after = (measures.plain(state.data) if state else None for state in (value, value.next))
    if before is None or after is None or (before.shape, before.device) != (after.shape, after.device):
        return None
    return measures.size((after - before).nan_to_num())


def _explain(survey: Survey, run: Pass, op: Op, saved: Value, write: Write) -> Finding:
    writer, backward = words.call(write.op), words.quote(run.source, "backward")
    message = f"{writer} overwrites {words.name(saved)}, which {words.call(op)} had saved for its gradient"
    if write.hidden:
        change = _change(write.value.previous or saved) or 0
        message += (
            f". Torch does not notice a write through `.data`, so {backward} silently used the new numbers "
            f"(a change of size {words.number(change)}), and its gradients are wrong."
        )
        fix = "Move the write after the backward pass, or compute a new tensor. Prefer `no_grad` to `.data`."
    else:
        message += f", so {backward} fails."
        fix = "Make a new tensor, as in `x = x + y` or with `inplace=False`, or write to a `.clone()`."
        if saved.kind in ("parameter", "leaf") or any(
            group.kind == "optimizer" for group in enclosing(write.op)
        ):
            fix = (
                "Run every backward pass that needs these weights before the update, or compute that loss "
                "again after it. Detach any state that is carried from one update to the next."
            )
    return survey.finding("inplace", write.op, message, fix, (write.op, saved, op))


def double_backward(survey: Survey) -> Iterator[Finding]:
    """A backward pass fails at an op whose saved tensors an earlier pass has freed.

    Torch's own error says so, which a retained graph, or one that saved nothing, never raises.
    """
    passes = survey.recording.passes
    for run in passes:
        if _FREED not in (run.error or ""):
            continue
        op = run.failed
        first = next(
            (p for p in reversed(passes[: run.index]) if p.error is None and op in survey.steps(p)), None
        )
        freer = words.quote(first.source, "backward") if first else "a backward pass before the block"
        fix = "Add the losses and call `backward` once, or pass `retain_graph=True` to the first call."
        if first is not None and first.source == run.source:
            freer = "the same line on an earlier turn"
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
            f"by {freer}."
        )
        step = survey.steps(run)[op] + 1 if op in survey.steps(run) else run.position
        path = filter(None, (op, *(op.outputs if op else ()), *run.roots))
        yield survey.finding("double-backward", op, message, fix, path, source=run.source, step=step)
        return

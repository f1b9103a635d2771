"""Padding that the loss counts."""

from collections.abc import Iterator

from nbtensor.findings import measures, words
from nbtensor.findings.context import Context
from nbtensor.findings.finding import Finding
from nbtensor.findings.updates import behind
from nbtensor.recording import Op, Value
from nbtensor.recording.op_facts import argument


def padding_in_loss(context: Context) -> Iterator[Finding]:
    """Sequences of targets end in runs of the id that the model treats as padding, and those have a gradient.

    The first of a run may be an end-of-text token, so only the rest count. `ignore_index`, a class weight
    of 0 and a mask on the losses all leave them without a gradient.
    """
    for run in context.finished:
        for op in context.steps(run):
            if op.name in ("cross_entropy", "nll_loss") and (
                found := _scored_padding(context, op, run.index)
            ):
                pad, count = found
                message = (
                    f"{words.call(op)} counts the targets that are {pad}, which the model treats as padding"
                    f"{words.elements(count, op.inputs[1].shape.numel())}. So it learns to predict padding."
                )
                fix = f"Pass `ignore_index={pad}`, or set those targets to -100."
                yield context.finding("padding", op, message, fix, (op.inputs[1], op, *op.outputs))
                return


def _scored_padding(context: Context, loss: Op, pass_index: int) -> tuple[int, int] | None:
    """The padding's id, and how many targets that are sure to be padding have a gradient."""
    prediction, target = loss.inputs[:2]
    if target.data is None or target.dtype.is_floating_point or len(prediction.shape) < 2:
        return None
    rows = _as_sequences(target)
    if rows is None or rows.data is None:
        return None
    for pad in sorted(_padding_ids(prediction)):
        is_pad = rows.data == pad
        for axis in (1, 0):
            trailing = is_pad.flip(axis).cummin(axis).values.flip(axis)
            extra = trailing & (trailing.cumsum(axis) > 1)
            if not extra.any() or not trailing.equal(is_pad) or trailing.all(axis).any():
                continue
            gradient = measures.real_elements(measures.gradient(prediction, pass_index))
            if gradient is None:
                context.cannot_check(loss, f"whether {words.call(loss)} counts padding")
            elif count := int((gradient.any(1).flatten() & extra.flatten()).sum()):
                return pad, count
    return None


def _as_sequences(target: Value) -> Value | None:
    """The targets before they were flattened."""
    while len(target.shape) != 2:
        if target.op is None or target.op.name not in ("view", "reshape", "flatten", "to", "contiguous"):
            return None
        target = target.op.inputs[0]
    return target


def _padding_ids(prediction: Value) -> set[int]:
    """The `padding_idx` of an embedding of the predicted classes, or an id that the model masks."""
    ops = {value.op for value in behind([prediction], past_cuts=True) if value.op}
    tables = [op for op in ops if op.name == "embedding" and op.inputs[1].shape[0] == prediction.shape[1]]
    found = [argument(op, 2, "padding_idx") for op in tables]
    looked_up = {op.inputs[0].storage for op in tables}
    found += [
        argument(op, 1, "other")
        for op in ops
        if op.name in ("eq", "ne") and op.inputs[0].storage in looked_up
    ]
    return {pad for pad in found if isinstance(pad, int) and pad >= 0}

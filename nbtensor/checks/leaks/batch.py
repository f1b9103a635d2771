"""Examples that mix by mistake."""

import math
from collections.abc import Iterator
from functools import partial

from nbtensor.axes import axes_of
from nbtensor.checks.leaks.sight import Sight, Suspect, positions, training_losses
from nbtensor.findings import Finding, words
from nbtensor.findings.context import Context, is_trainable
from nbtensor.findings.updates import ahead, behind
from nbtensor.recording import Op, Value
from nbtensor.recording.op_facts import argument, is_recomputed, named

_RESHAPES = named("view reshape view_as reshape_as")
_SOFTMAXES = named("softmax log_softmax softmin")
_PRODUCTS = named("matmul mm bmm einsum")
_RECURRENT = named("lstm gru rnn_tanh rnn_relu")
_ATTENTIONS = named("softmax scaled_dot_product_attention multi_head_attention_forward")
_CHOICES = named("topk sort argsort")


def batch_suspects(context: Context) -> Iterator[Suspect]:
    """A reshape scrambles the examples, or a softmax or a sequence's layer runs along them.

    Batch norm, contrastive losses, graph nets, mixup and routing mix examples on purpose, and do it with
    other ops: statistics, products, and picking by index.
    """
    for prediction in _predictions(context):
        if not prediction.shape or prediction.shape[0] < 2:
            continue
        made_from = behind([prediction], past_cuts=True)
        ops = sorted({value.op for value in made_from if value.op}, key=lambda op: op.index)
        if not any(op.name in _RESHAPES or op.name in _SOFTMAXES or op.module for op in ops):
            continue
        roles = axes_of(context.recording).roles(prediction, 0)
        batch = next((size for name, size in roles if name == "batch"), roles[0][1])
        sequences = _along_batch(context, prediction, ops) if len(roles) == 1 else []
        # The rows may be tokens of several examples, or may only look merged because of the wrong reshape.
        for size in sorted({batch, prediction.shape[0]} - {1}):
            found = [op for op in ops if _moves_axis(op, size) or _normalises(context, op, size)]
            if found or sequences:
                judge = partial(_judge, context, prediction, size, found, sequences)
                yield Suspect(prediction, _element(prediction), judge)


def _predictions(context: Context) -> list[Value]:
    """What torch's losses are given or, for a loss written by hand, the last model's result."""
    if losses := training_losses(context):
        return [loss.inputs[0] for loss in losses]
    models = (group for group in reversed(context.recording.groups) if group.kind == "module")
    results = (value for group in models if group.parent is None for value in group.outputs[:1])
    return next(([value] for value in results if value.gradients and not is_recomputed(value.op)), [])


def _element(prediction: Value) -> tuple[int, ...]:
    """The last example's last element, which a recurrent layer reaches from all the others."""
    return tuple(size - 1 for size in prediction.shape)


def _moves_axis(op: Op, size: int) -> bool:
    """Whether a reshape has an axis of this size on both sides, but never after as many elements."""
    if op.name not in _RESHAPES:
        return False
    before, after = (
        {math.prod(value.shape[:at]) for at, found in enumerate(value.shape) if found == size}
        for value in (op.inputs[0], op.outputs[0])
    )
    return bool(before and after) and before.isdisjoint(after)


def _normalises(context: Context, op: Op, size: int) -> bool:
    """A softmax over one score for each example ranks them, and one that is sorted routes them.

    One over pairs of examples that goes into a product is a graph's attention.
    """
    if op.name not in _SOFTMAXES:
        return False
    shape, axis = op.inputs[0].shape, argument(op, 1, "dim")
    axis = int(len(shape) not in (0, 1, 3)) if axis is None else axis  # torch's choice where none is given
    if not isinstance(axis, int) or shape.numel() <= size or shape[axis] != size:
        return False
    readers = context.readers(op.outputs[0])
    if shape.count(size) > 1 and any(reader.name in _PRODUCTS for reader in readers):
        return False
    readers += [later for reader in readers for value in reader.outputs for later in context.readers(value)]
    return not any(reader.name in _CHOICES for reader in readers)


def _along_batch(context: Context, prediction: Value, ops: list[Op]) -> list[Op]:
    """The layers whose tokens or times are what the prediction has a row for, in place of their batch."""
    axes = axes_of(context.recording)
    disputed = (conflict.claims for conflict in axes.conflicts if "batch" in conflict.claims)
    layers = [claims.get("token") or claims.get("time") for claims in disputed]
    # A loss that works element by element says nothing of the batch, and so makes no conflict.
    names = [
        name for at, size in enumerate(prediction.shape) if size > 1 for name, _ in axes.roles(prediction, at)
    ]
    if names[0] in ("token", "time") and "batch" not in names and len(prediction.shape) <= 2:
        layers += [op for op in ops if _runs_along(context, op, prediction.shape[0])]
    found = []
    for layer in layers:
        if layer is not None and layer in ops:
            results = ahead(context, set(layer.outputs))
            picks = (op for op in ops if not results.isdisjoint(op.inputs[:1]))
            if not any(_picks_a_sequence(context, op) for op in picks):
                found.append(layer)
    return found


def _runs_along(context: Context, op: Op, size: int) -> bool:
    """Whether it is a recurrent layer, or gives attention's weights, for several sequences of this length."""
    is_attention = op.name in _ATTENTIONS and op.group is not None
    if not (op.name in _RECURRENT or is_attention) or len(op.inputs[0].shape) < 3:
        return False
    axes, given = axes_of(context.recording), op.inputs[0]
    roles = [role for at in range(len(given.shape)) for role in axes.roles(given, at)]
    is_batched = any(name == "batch" and count > 1 for name, count in roles)
    return is_batched and not {("token", size), ("time", size)}.isdisjoint(roles)


def _picks_a_sequence(context: Context, op: Op) -> bool:
    """As `logits[0]` does, or a loop over them all. The result's rows are tokens, which are meant to mix."""
    if op.name not in ("getitem", "select", "unbind") or len(op.inputs[0].shape) < 3:
        return False
    others = [other for other in context.readers(op.inputs[0]) if other.source == op.source]
    if op.name == "unbind" or len(others) > 1:
        return True
    key = op.args[1] if op.args[1:] else 0
    first = key[0] if isinstance(key, tuple) and key else key
    return isinstance(first, Value) or (isinstance(first, int) and first >= 0)


def _examples_seen(sight: Sight, value: Value, size: int) -> int | None:
    """How many examples the prediction sees in a value, at the least. None if it has no such axis."""
    if (mask := sight.seen(value)) is None:
        return None
    counts = [len(positions(mask, at)) for at, found in enumerate(value.shape) if found == size]
    for at, found in enumerate(value.shape):
        if found % size == 0 and found > size:  # the batch may be merged with a later axis
            seen = positions(mask, at)
            counts += [1] if seen[0] * size // found == seen[-1] * size // found else []
    return min(counts, default=None)


def _judge(
    context: Context, prediction: Value, size: int, found: list[Op], sequences: list[Op], sight: Sight
) -> Finding | None:
    for op in reversed(found):
        given, result = op.inputs[0], op.outputs[0]
        count = _examples_seen(sight, given, size) or 0
        if op.name in _SOFTMAXES and (mask := sight.seen(given)) is not None and len(given.shape) == 2:
            # With one class in sight, an axis of classes would pass for a single example.
            is_square = given.shape[0] == given.shape[1]
            count = count if is_square or given.shape[0] != size else len(positions(mask, 0))
        if count < 2 or _examples_seen(sight, result, size) != 1:
            continue
        if op.name in _SOFTMAXES:
            cause = f"normalises {words.name(given)} {words.shape(given)} over its {size} examples"
            fix = "Pass the axis of the classes or tokens as `dim`, which is usually -1."
        elif _is_undone(sight, given, size):
            continue
        else:
            cause = (
                f"reads {words.name(given)} {words.shape(given)} as {words.shape(result)} in the same order"
            )
            fix = "Swap axes with `transpose` or `permute` first. A reshape only regroups the elements."
        return _finding(context, op, cause, fix, prediction, count)
    for op in sequences:
        masks = [
            (value, mask)
            for value in op.inputs[:3]
            if not is_trainable(value) and (mask := sight.seen(value)) is not None
        ]
        counts = [
            len(positions(m, at)) for v, m in masks for at, found in enumerate(v.shape) if found == size
        ]
        if max(counts, default=0) > 1:
            cause = f"takes the batch of {size} examples for one sequence"
            fix = "Make the layer with the `batch_first` that fits its input, or transpose the input."
            return _finding(context, op, cause, fix, prediction, max(counts))
    return None


def _is_undone(sight: Sight, given: Value, size: int) -> bool:
    """Whether an earlier reshape had scrambled the examples, and this one only puts them back."""
    earlier = (value.op for value in behind([given], past_cuts=True) if value.op)
    return any(_moves_axis(op, size) and _examples_seen(sight, op.inputs[0], size) == 1 for op in earlier)


def _finding(context: Context, op: Op, cause: str, fix: str, prediction: Value, count: int) -> Finding:
    message = (
        f"{words.call(op)} {cause}, so one example's {words.name(prediction)} depends on {count} examples."
    )
    return context.finding("batch-leak", op, message, fix, (op, *op.outputs, prediction))

"""A column against a row of the same length, where element by element was meant."""

import math
from collections.abc import Iterator

from nbtensor.findings import words
from nbtensor.findings.context import Context, is_trainable
from nbtensor.findings.finding import Finding, file_and_line, follow, with_ops
from nbtensor.recording import Op, Value
from nbtensor.recording.op_facts import MOVES, base_name, is_loss, named, operands

_ARITHMETIC = named("add sub subtract mul multiply div true_divide minimum maximum min max where")
_POINTWISE = _ARITHMETIC | named("""
    neg abs pow square sqrt exp log log1p clamp clip clamp_min clamp_max relu softplus sigmoid log_sigmoid
    tanh detach clone to float double contiguous lt le gt ge squeeze flatten view reshape data
""")
_PAIRED_LOSSES = named("mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss kl_div")
_REDUCTIONS = named("sum mean norm linalg_norm linalg_vector_norm std var nanmean")


def broadcast(context: Context) -> Iterator[Finding]:
    """(N, 1) against (N,) makes N × N pairs, which are then just added up into the loss.

    A table of pairs is meant when both sides come from one tensor, when the column was made for the
    purpose, or when the table is used as one: indexed, multiplied, or set against another table.
    """
    # The results of a doubtful broadcast, and whatever is computed from them element by element.
    tables: set[Value] = set()
    candidates = []
    paired = {value for op in context.recording.ops if _pairs_with_itself(op) for value in op.inputs}
    for op in context.recording.ops:
        if not op.outputs or not (base_name(op) in _POINTWISE or is_loss(op)):
            continue
        if not tables.isdisjoint(op.inputs):
            tables.update(op.outputs)
        elif (pair := _mismatch(op)) and context.reaches_loss(op.outputs[0]):
            if not is_loss(op) and (pair[0] in paired or _is_deliberate(context, op, *pair)):
                continue
            tables.update(op.outputs)
            candidates.append((op, *pair))
    lines, explained = set(), set[Value]()
    for op, column, row in candidates:
        if file_and_line(op.source) not in lines:
            lines.add(file_and_line(op.source))
            if is_loss(op) or _is_just_summed(context, op, column, tables, explained):
                yield _explain(context, op, column, row)


def _mismatch(op: Op) -> tuple[Value, Value] | None:
    """Two arguments whose shapes differ only by an axis of size 1, and broadcast to more elements."""
    if len(op.inputs) < 2 or not (base_name(op) in _ARITHMETIC or op.name in _PAIRED_LOSSES):
        return None
    pairs = [op.inputs[:2], op.inputs[1:3], op.inputs[:3:2]] if op.name == "where" else [op.inputs[:2]]
    for pair in pairs:
        if len(pair) == 2:
            row, column = sorted(pair, key=lambda value: len(value.shape))
            alike = [n for n in row.shape if n != 1] == [n for n in column.shape if n != 1]
            may_be_mistake = alike and (len(row.shape) < len(column.shape) or is_loss(op))
            if may_be_mistake and _broadcast_size(column, row) > row.shape.numel():
                return column, row
    return None


def _broadcast_size(column: Value, row: Value) -> int:
    padded = (1,) * (len(column.shape) - len(row.shape)) + tuple(row.shape)
    return math.prod(map(max, column.shape, padded))


def _is_deliberate(context: Context, op: Op, column: Value, row: Value) -> bool:
    """Whether the table of pairs looks deliberate, as in `x[:, None] - y`."""
    if _origin(column) is _origin(row) or (is_trainable(row) and row.kind == "parameter"):
        return True
    maker = column.op
    # `view(-1, 1)` before a squared error is an attempt to match shapes: nobody wants that of all pairs.
    readers = context.readers(op.outputs[0])
    squared = base_name(op) == "sub" and any(base_name(use) in ("pow", "square") for use in readers)
    if maker and maker.name in ("view", "reshape") and squared and column.requires_grad != row.requires_grad:
        return False
    if maker is None or base_name(maker) not in MOVES or len(maker.inputs[0].shape) >= len(column.shape):
        return False
    # The column was given its extra axis. Labels often get one on an earlier line, for another purpose.
    return column.requires_grad or file_and_line(maker.source) == file_and_line(op.source)


def _pairs_with_itself(op: Op) -> bool:
    grows = len(op.inputs) == 2 and any(v.shape.numel() > op.inputs[0].shape.numel() for v in op.outputs)
    return grows and _origin(op.inputs[0]) is _origin(op.inputs[1])


def _origin(value: Value) -> Value:
    """The earliest value with the same numbers, before any views, casts and copies."""
    while (op := value.op) and op.inputs and (base_name(op) in MOVES or op.name == "detach"):
        if op.inputs[0].shape.numel() != value.shape.numel():
            break
        value = op.inputs[0]
    return value


def _is_just_summed(
    context: Context, op: Op, column: Value, tables: set[Value], explained: set[Value]
) -> bool:
    """Whether the op's table is only added up into the loss, and leads to none that was seen before."""
    count, waiting, seen = op.outputs[0].shape.numel(), [op.outputs[0]], {op.outputs[0]}
    while waiting:
        for use in context.readers(waiting.pop()):
            if not any(map(context.reaches_loss, use.outputs)):
                continue
            result = use.outputs[0]
            if any(v.shape.numel() >= count and v not in tables for v in operands(use)):
                return False
            if result.shape.numel() == 1 and (base_name(use) in _REDUCTIONS or use.name in _PAIRED_LOSSES):
                continue
            is_error = base_name(op) == "sub" and column.requires_grad
            if is_error and use.name in ("sum", "mean") and result in context.loss_terms:
                continue
            if result not in tables or result.shape.numel() != count:
                return False
            if result not in seen:
                seen.add(result)
                waiting.append(result)
    fresh = explained.isdisjoint(seen)
    explained |= seen
    return fresh


def _explain(context: Context, op: Op, column: Value, row: Value) -> Finding:
    values = follow(op.outputs[0], context.toward_loss)
    message = (
        f"{words.call(op)} sets {words.name(column)} of shape {words.shape(column)} against "
        f"{words.name(row)} of shape {words.shape(row)}. Broadcasting pairs each element with all the "
        f"others, so {words.name(values[-1])} is made of {_broadcast_size(column, row):,} pairs "
        f"where {row.shape.numel():,} were meant."
    )
    fix = f"Give both one shape, as with `.view_as(…)`, or `.squeeze(…)` on {words.name(column)}."
    return context.finding("broadcast", op, message, fix, (column, row, op, *with_ops(values)))

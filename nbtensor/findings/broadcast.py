"""A column against a row of the same length, where element by element was meant."""

from collections.abc import Iterator

from nbtensor.findings import words
from nbtensor.findings.finding import Finding
from nbtensor.findings.survey import Survey
from nbtensor.findings.vocabulary import chain, is_variable, line_of, with_ops
from nbtensor.recording import Op, Value
from nbtensor.recording.op_facts import MOVES, base_name, is_loss, named, operands

_ARITHMETIC = named("add sub subtract mul multiply div true_divide minimum maximum min max where")
_POINTWISE = _ARITHMETIC | named("""
    neg abs pow square sqrt exp log log1p clamp clip clamp_min clamp_max relu softplus sigmoid log_sigmoid
    tanh detach clone to float double contiguous lt le gt ge squeeze flatten view reshape data
""")
_PAIRED_LOSSES = named("mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss kl_div")
_TOTALS = named("sum mean norm linalg_norm linalg_vector_norm std var nanmean")


def broadcast(survey: Survey) -> Iterator[Finding]:
    """(N, 1) against (N,) makes N × N pairs, which are then just added up into the loss.

    A table of pairs is meant when both sides come from one tensor, when the column was made for the
    purpose, or when the table is used as one: indexed, multiplied, or set against another table.
    """
    accidents: set[Value] = set()
    suspects = []
    paired = {value for op in survey.recording.ops if _pairs_with_itself(op) for value in op.inputs}
    for op in survey.recording.ops:
        if not op.outputs or not (base_name(op) in _POINTWISE or is_loss(op)):
            continue
        if not accidents.isdisjoint(op.inputs):
            accidents.update(op.outputs)
        elif (pair := _mismatch(op)) and survey.reaches_loss(op.outputs[0]):
            if not is_loss(op) and (pair[0] in paired or _is_prepared(survey, op, *pair)):
                continue
            accidents.update(op.outputs)
            suspects.append((op, *pair))
    lines, settled = set(), set[Value]()
    for op, column, row in suspects:
        if line_of(op.source) not in lines:
            lines.add(line_of(op.source))
            if is_loss(op) or _is_just_summed(survey, op, column, accidents, settled):
                yield _explain(survey, op, column, row)


def _mismatch(op: Op) -> tuple[Value, Value] | None:
    """Two arguments whose shapes differ only by an axis of size 1, and that blow each other up."""
    if len(op.inputs) < 2 or not (base_name(op) in _ARITHMETIC or op.name in _PAIRED_LOSSES):
        return None
    pairs = [op.inputs[:2], op.inputs[1:3], op.inputs[:3:2]] if op.name == "where" else [op.inputs[:2]]
    for pair in pairs:
        if len(pair) == 2:
            row, column = sorted(pair, key=lambda value: len(value.shape))
            alike = [n for n in row.shape if n != 1] == [n for n in column.shape if n != 1]
            if (
                alike
                and (len(row.shape) < len(column.shape) or is_loss(op))
                and _spread(column, row) > row.shape.numel()
            ):
                return column, row
    return None


def _spread(column: Value, row: Value) -> int:
    count, padded = 1, (1,) * (len(column.shape) - len(row.shape)) + tuple(row.shape)
    for left, right in zip(column.shape, padded, strict=True):
        count *= max(left, right)
    return count


def _is_prepared(survey: Survey, op: Op, column: Value, row: Value) -> bool:
    if _origin(column) is _origin(row) or (is_variable(row) and row.kind == "parameter"):
        return True
    maker = column.op
    # `view(-1, 1)` is how shapes are mended, and nobody wants the squared error of all pairs.
    squared = base_name(op) == "sub" and any(
        base_name(use) in ("pow", "square") for use in survey.uses[op.outputs[0]]
    )
    if maker and maker.name in ("view", "reshape") and squared and column.requires_grad != row.requires_grad:
        return False
    widened = (
        maker is not None and base_name(maker) in MOVES and len(maker.inputs[0].shape) < len(column.shape)
    )
    # A column of labels is often made early, for another purpose.
    return bool(maker and widened and (column.requires_grad or line_of(maker.source) == line_of(op.source)))


def _pairs_with_itself(op: Op) -> bool:
    grows = len(op.inputs) == 2 and any(v.shape.numel() > op.inputs[0].shape.numel() for v in op.outputs)
    return grows and _origin(op.inputs[0]) is _origin(op.inputs[1])


def _origin(value: Value) -> Value:
    while (
        value.op is not None
        and value.op.inputs
        and (base_name(value.op) in MOVES or value.op.name == "detach")
    ):
        if value.op.inputs[0].shape.numel() != value.shape.numel():
            break
        value = value.op.inputs[0]
    return value


def _is_just_summed(
    survey: Survey, op: Op, column: Value, accidents: set[Value], settled: set[Value]
) -> bool:
    """`settled` holds tables that an earlier suspect has explained already."""
    count, waiting, seen = op.outputs[0].shape.numel(), [op.outputs[0]], {op.outputs[0]}
    while waiting:
        for use in survey.uses[waiting.pop()]:
            if not any(map(survey.reaches_loss, use.outputs)):
                continue
            result = use.outputs[0]
            if any(v.shape.numel() >= count and v not in accidents for v in operands(use)):
                return False
            if result.shape.numel() == 1 and (base_name(use) in _TOTALS or use.name in _PAIRED_LOSSES):
                continue
            if (
                use.name in ("sum", "mean")
                and base_name(op) == "sub"
                and column.requires_grad
                and result in survey.terms
            ):
                continue
            if result not in accidents or result.shape.numel() != count:
                return False
            if result not in seen:
                seen.add(result)
                waiting.append(result)
    fresh = settled.isdisjoint(seen)
    settled |= seen
    return fresh


def _explain(survey: Survey, op: Op, column: Value, row: Value) -> Finding:
    values = chain(op.outputs[0], survey.toward_loss)
    message = (
        f"{words.call(op)} sets {words.name(column)} of shape {words.shape(column)} against "
        f"{words.name(row)} of shape {words.shape(row)}. Broadcasting pairs each element with all the "
        f"others, so {words.name(values[-1])} is made of {_spread(column, row):,} pairs "
        f"where {row.shape.numel():,} were meant."
    )
    fix = f"Give both one shape, as with `.view_as(…)`, or `.squeeze(…)` on {words.name(column)}."
    return survey.finding("broadcast", op, message, fix, (column, row, op, *with_ops(values)))

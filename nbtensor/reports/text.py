"""A recording as a table of plain text."""

import math
import re

import torch

from nbtensor.common.elements import dense
from nbtensor.common.stats import Kept, Sketch, extremes
from nbtensor.common.words import counted, dtype_text, number_text, shape_text, shorten
from nbtensor.recording import Op, Recording, Value
from nbtensor.recording.graph import is_uninitialised, uninitialised_text
from nbtensor.recording.lookup import has_only_shapes, why_missing

_HEADINGS = ("#", "name", "op", "shape", "value", "gradient", "pass", "line")
_MAX_ROWS = 200
_MAX_NUMBERS = 4
_WIDEST_NAME, _WIDEST_PATH = 40, 120
_PATH = re.compile(r"[\w#]+(\.\w+)+(\(…\))?")


def table(recording: Recording, *, until: int | None = None) -> str:
    """A row for each value in order, and one for an op that failed. A long tape loses its middle.

    For a quiz, it has no gradients, and only the values of the steps `until` a position.
    """
    values = recording.values if until is None else _without_gradients(recording, until)
    entries: list[Value | Op] = [*values, *(op for op in recording.ops if op.error)]
    hidden = len(entries) - _MAX_ROWS
    if hidden > 0:
        del entries[_MAX_ROWS // 2 : -_MAX_ROWS // 2]
    traced = has_only_shapes(recording)
    rows = [
        tuple("dtype" if traced and heading == "value" else heading for heading in _HEADINGS),
        *(_row(entry, traced) if isinstance(entry, Value) else _failure(entry) for entry in entries),
    ]
    left_out = ("gradient", "pass") if until is not None else ("pass",) if len(recording.passes) < 2 else ()
    rows = [
        tuple(cell for cell, of in zip(row, _HEADINGS, strict=True) if of not in left_out) for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if hidden > 0:
        lines.insert(1 + _MAX_ROWS // 2, f"… {hidden:,} more values …")
    return "\n".join([summary(recording), *(lines if entries else []), *_remarks(recording)])


def summary(recording: Recording) -> str:
    passes = counted(len(recording.passes), "backward pass", "backward passes")
    return f"Tape of {counted(len(recording.ops), 'op')} and {passes}"


def _without_gradients(recording: Recording, until: int) -> list[Value]:
    """Later values, such as an updated weight, tell the gradient. So does the `.grad` of an earlier run."""
    ops = [step.op for step in recording.steps[:until]]
    seen = {value for op in ops for value in (*op.inputs, *op.outputs)}
    return [value for value in recording.values if value in seen and not (value.grad_of or value.origin)]


def _remarks(recording: Recording) -> list[str]:
    return [
        *(f"{op.name} failed: {op.error}" for op in recording.ops if op.error),
        *(
            f"Backward failed{f' at {run.failed.name}' if run.failed else ''}: {run.error}"
            for run in recording.passes
            if run.error
        ),
        *recording.notes,
    ]


def _row(value: Value, traced: bool) -> tuple[str, ...]:
    data, grad = dtype_text(value.dtype) if traced else _data(value), ""
    if value.gradients:
        grad = "yes" if traced else _numbers(value.gradients[max(value.gradients)].kept, value)
    index, made_by, line = _origin(value.op) if value.op else ("", value.kind, "")
    return index, _name(value), made_by, _shape(value), data, grad, _pass(value), line


def _name(value: Value) -> str:
    """Paths differ anywhere along their length, so they are written whole. An expression loses its middle."""
    most = _WIDEST_PATH if _PATH.fullmatch(value.name) else _WIDEST_NAME
    return shorten(value.name, most, tail=most // 2)


def _pass(value: Value) -> str:
    """The pass that its gradient is from, counted from 1 as in the viewer."""
    count = len(value.gradients)
    return f"{max(value.gradients) + 1}{f' (last of {count})' * (count > 1)}" if count else ""


def _failure(op: Op) -> tuple[str, ...]:
    index, made_by, line = _origin(op)
    return index, "(failed)", made_by, ", ".join(map(_shape, op.inputs)), "", "", "", line


def _origin(op: Op) -> tuple[str, str, str]:
    return str(op.index), op.name, str(op.source.line) if op.source else ""


def _shape(value: Value) -> str:
    return shape_text(value.shape, "×")


def _data(value: Value) -> str:
    if is_uninitialised(value):
        return uninitialised_text(value)
    return _numbers(value.kept, value) + (f" ({uninitialised_text(value)})" if value.uninitialised else "")


def _numbers(kept: Kept, value: Value) -> str:
    """A few numbers in full, or else their range."""
    if isinstance(kept, Sketch) and (kept.stats.nan or kept.stats.inf):
        return "has NaN" if kept.stats.nan else "has inf"
    if isinstance(kept, torch.Tensor) and kept.numel() <= _MAX_NUMBERS:
        listed = ", ".join(map(number_text, dense(kept).flatten().tolist()))
        return f"[{listed}]" if kept.dim() else listed
    if isinstance(kept, torch.Tensor) and kept.layout != torch.strided:
        return f"{kept.to_sparse_coo().coalesce().values().numel():,} stored"
    if kept is None or (span := extremes(kept)) is None:
        return why_missing(value, traced=False)
    if math.isnan(span[0]):
        return "has NaN"
    numbers = f"all {number_text(span[0])}" if span[0] == span[1] else " to ".join(map(number_text, span))
    return "size " * kept.dtype.is_complex + numbers

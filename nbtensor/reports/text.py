"""A recording as a table of plain text."""

import torch

from nbtensor.common.elements import unexpanded
from nbtensor.common.stats import Kept, Sketch
from nbtensor.recording import Op, Recording, Value
from nbtensor.recording.lookup import has_only_shapes, why_missing

_HEADINGS = ("#", "name", "op", "shape", "value", "gradient", "line")
_MAX_ROWS = 200
_MAX_NUMBERS = 4
_WIDEST_NAME = 40


def table(recording: Recording, *, gradients: bool = True) -> str:
    """A row for each value in order, and one for an op that failed. A long tape loses its middle."""
    entries: list[Value | Op] = [*recording.values, *(op for op in recording.ops if op.error)]
    hidden = len(entries) - _MAX_ROWS
    if hidden > 0:
        del entries[_MAX_ROWS // 2 : -_MAX_ROWS // 2]
    traced = has_only_shapes(recording)
    rows = [
        tuple("dtype" if traced and heading == "value" else heading for heading in _HEADINGS),
        *(_row(entry, traced) if isinstance(entry, Value) else _failure(entry) for entry in entries),
    ]
    if not gradients:
        column = _HEADINGS.index("gradient")
        rows = [row[:column] + row[column + 1 :] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if hidden > 0:
        lines.insert(1 + _MAX_ROWS // 2, f"… {hidden:,} more values …")
    return "\n".join([summary(recording), *(lines if entries else []), *_remarks(recording)])


def summary(recording: Recording) -> str:
    ops, passes = len(recording.ops), len(recording.passes)
    return f"Tape of {ops:,} op{'s' * (ops != 1)} and {passes:,} backward pass{'es' * (passes != 1)}"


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
    op = value.op
    name = value.name if len(value.name) <= _WIDEST_NAME else value.name[: _WIDEST_NAME - 1] + "…"
    data = str(value.dtype).removeprefix("torch.") if traced else _numbers(value.kept, value)
    grad = (
        ""
        if not value.gradients
        else "yes"
        if traced
        else _numbers(value.gradients[max(value.gradients)].kept, value)
    )
    index, made_by, line = _origin(op) if op else ("", value.kind, "")
    return index, name, made_by, _shape(value), data, grad, line


def _failure(op: Op) -> tuple[str, ...]:
    index, made_by, line = _origin(op)
    return index, "(failed)", made_by, ", ".join(map(_shape, op.inputs)), "", "", line


def _origin(op: Op) -> tuple[str, str, str]:
    return str(op.index), op.name, str(op.source.line) if op.source else ""


def _shape(value: Value) -> str:
    return "×".join(map(str, value.shape)) or "scalar"


def _numbers(tensor: Kept, value: Value) -> str:
    if tensor is None:
        return why_missing(value, traced=False)
    if isinstance(tensor, Sketch):
        figures = tensor.stats
        if figures.nan or figures.inf:
            return "has NaN" if figures.nan else "has inf"
        return f"{'size ' * tensor.dtype.is_complex}{_number(figures.min)} to {_number(figures.max)}"
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.numel() <= _MAX_NUMBERS:
        listed = ", ".join(map(_number, tensor.to_dense().flatten().tolist()))
        return f"[{listed}]" if tensor.dim() else listed
    if tensor.layout != torch.strided:
        return f"{tensor.to_sparse_coo().coalesce().values().numel():,} stored"
    tensor = unexpanded(tensor).cpu()
    numbers = tensor.to(torch.complex128).abs() if tensor.is_complex() else tensor.double()
    if numbers.isnan().any():
        return "has NaN"
    return (
        f"{'size ' * tensor.is_complex()}{_number(numbers.min().item())} to {_number(numbers.max().item())}"
    )


def _number(number: complex) -> str:
    return str(number) if isinstance(number, int) else f"{number:.4g}"

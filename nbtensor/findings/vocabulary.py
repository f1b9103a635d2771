"""What kinds of op there are, and how to walk from one to the next."""

from collections.abc import Iterable, Mapping

from nbtensor.recording import Op, Source, Value
from nbtensor.recording.op_facts import operands


def is_variable(value: Value) -> bool:
    return value.requires_grad and value.kind in ("parameter", "leaf")


def is_scratch(value: Value) -> bool:
    """A leaf that each call of a model makes anew, as many an RNN does its first state, cannot learn."""
    return value.kind == "leaf" and value.op is not None and bool(value.op.module) and not operands(value.op)


def line_of(source: Source | None) -> tuple[str, int] | None:
    return (source.file, source.line) if source else None


def chain(start: Value, onward: Mapping[Value, Value]) -> list[Value]:
    values = [start]
    while values[-1] in onward:
        values.append(onward[values[-1]])
    return values


def with_ops(values: Iterable[Value]) -> list[Op | Value]:
    """Values in the order they were made, with the op that made each from the one before."""
    path: list[Op | Value] = []
    for value in values:
        path += [value.op, value] if path and value.op else [value]
    return path

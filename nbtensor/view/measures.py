"""The figures by which the viewer colours its nodes."""

import math
from collections.abc import Callable

from nbtensor.common.stats import norm
from nbtensor.recording import Op, Recording, Value
from nbtensor.view.numbers import encode
from nbtensor.view.schema import Json


def measure(recording: Recording, request: Json) -> Json:
    """A figure, or None, for each span of ops from a first to a last, and then for each value."""
    recording.update()
    of_ops = _MEASURES[request["by"]]
    figures = [of_ops(recording.ops[first : last + 1]) for first, last in request["spans"]]
    values = [recording.values[index] for index in request["values"]]
    figures += [_largest_gradient([value]) if request["by"] == "gradient" else None for value in values]
    return {"figures": [None if figure is None else encode(float(figure)) for figure in figures]}


def _largest_gradient(values: list[Value]) -> float | None:
    """The greatest norm, or NaN if there is one, among the gradients of the newest pass to reach each."""
    gradients = (value.gradients[max(value.gradients)] for value in values if value.gradients)
    norms = [found for gradient in gradients if (found := norm(gradient.kept)) is not None]
    return max(norms, key=lambda size: (math.isnan(size), size), default=None)


def _seconds(ops: list[Op]) -> float | None:
    timed = [op.seconds for op in ops if op.seconds is not None]
    return sum(timed) if timed else None


def _saved_bytes(ops: list[Op]) -> int:
    """A tensor that several ops save is in memory once."""
    saved = [part for op in ops for part in op.saved]
    shared = {part.value: part.nbytes for part in saved if part.value}
    return sum(shared.values()) + sum(part.nbytes for part in saved if not part.value)


_MEASURES: dict[str, Callable[[list[Op]], float | None]] = {
    "gradient": lambda ops: _largest_gradient([value for op in ops for value in op.outputs]),
    "time": _seconds,
    "saved": _saved_bytes,
}

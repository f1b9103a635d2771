"""The figures by which the viewer colours its nodes."""

import math
from collections.abc import Callable, Iterable
from functools import cache, partial

from nbtensor.common.stats import norm
from nbtensor.recording import Op, Recording, Value
from nbtensor.view.numbers import encode
from nbtensor.view.schema import Json


def measure(recording: Recording, request: Json) -> Json:
    """A figure, or None, for each span of ops from a first to a last, and then for each value.

    A gradient is that of the newest pass to reach a value, up to the request's `pass` if it has one.
    """
    recording.update()
    # A fold and the folds around it cover the same values.
    norm_of = cache(partial(_gradient_norm, request.get("pass")))
    measures: dict[str, Callable[[list[Op]], float | None]] = {
        "gradient": lambda ops: _largest(norm_of(value) for op in ops for value in op.outputs),
        "time": _seconds,
        "saved": _saved_bytes,
    }
    of_ops = measures[request["by"]]
    figures = [of_ops(recording.ops[first : last + 1]) for first, last in request["spans"]]
    values = [recording.values[index] for index in request["values"]]
    figures += [norm_of(value) if request["by"] == "gradient" else None for value in values]
    return {"figures": [None if figure is None else encode(float(figure)) for figure in figures]}


def _gradient_norm(last_pass: int | None, value: Value) -> float | None:
    passes = [index for index in value.gradients if last_pass is None or index <= last_pass]
    return norm(value.gradients[max(passes)].kept) if passes else None


def _largest(norms: Iterable[float | None]) -> float | None:
    """NaN counts as the largest."""
    known = (found for found in norms if found is not None)
    return max(known, key=lambda found: (math.isnan(found), found), default=None)


def _seconds(ops: list[Op]) -> float | None:
    timed = [op.seconds for op in ops if op.seconds is not None]
    return sum(timed) if timed else None


def _saved_bytes(ops: list[Op]) -> int:
    """A tensor that several ops save is in memory once."""
    saved = [part for op in ops for part in op.saved]
    shared = {part.value: part.nbytes for part in saved if part.value}
    return sum(shared.values()) + sum(part.nbytes for part in saved if not part.value)

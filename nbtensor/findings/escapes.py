"""Guesses where numbers that left torch, as by `.item()` or `.numpy()`, came back into it.

The tape cannot see Python or NumPy arithmetic, so this compares them with the constants of later ops.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import filterfalse
from typing import Any, Generic, TypeVar

import numpy as np

from nbtensor.common.elements import is_inexact
from nbtensor.common.stats import Sketch
from nbtensor.findings import measures
from nbtensor.recording import Event, Op, Value

T = TypeVar("T")

#: How many numbers of one tensor or call are compared, and how many of the calls that follow an escape.
_MAX_NUMBERS = 256
_NEAREST = 8
_FACTORIES = ("tensor", "as_tensor", "asarray", "from_numpy", "new_tensor", "scalar_tensor")


class EscapeMatcher(Generic[T]):
    """Note ops from last to first, each with a tag, so that an escape matches only what came after it."""

    def __init__(self, escapes: list[Event]) -> None:
        self._by_number: dict[float, T] = {}
        #: Constants that look computed, and those that look like literals, the nearest first.
        self._nearest: deque[tuple[float, T]] = deque(maxlen=_NEAREST)
        self._literals: deque[tuple[float, T]] = deque(maxlen=_MAX_NUMBERS)
        #: By line, the total of its `.item()` calls, as a running loss would be.
        self._sums: dict[object, float] = defaultdict(float)
        for event in escapes:
            if event.detail == "item" and event.value is not None:
                self._sums[event.source] += sum(_elements(event.value))

    def note_op(self, op: Op, tag: T) -> None:
        if op.name in _FACTORIES and not op.inputs:
            self.note_value(op.outputs[0], tag)
        else:
            self._note(list(_numbers((op.args, list(op.kwargs.values())))), tag)

    def note_value(self, value: Value, tag: T) -> None:
        numbers = _elements(value)
        if is_inexact(value.dtype):
            self._note(numbers, tag)
        elif numbers:  # integers match by chance, so list the op only as a guess, under a dummy number
            self._nearest.appendleft((math.pi, tag))

    def match(self, event: Event) -> tuple[T, bool] | None:
        """The tag of where these numbers came back, and whether that is certain or only the nearest place."""
        assert event.value is not None
        elements = _elements(event.value)
        numbers = [number for number in elements if not _is_round(number, 4)]
        if numbers and abs(numbers[0]) in self._by_number and not _is_literal(numbers[0]):
            return self._by_number[abs(numbers[0])], True
        if event.detail == "item" and numbers:
            for constant, tag in self._nearest:
                if _is_multiple(constant, numbers[0]) or _is_multiple(constant, self._sums[event.source]):
                    return tag, True
        if len(elements) == 1 and event.value.requires_grad and math.isfinite(elements[0]):
            # A round number may have escaped too: a parameter often starts as one, and `int` makes one.
            forms = (elements[0], 1 - elements[0], *[whole for whole in [int(elements[0])] if whole > 1])
            for constant, tag in self._literals:
                if any(math.isclose(abs(constant), abs(form), rel_tol=1e-6) for form in forms):
                    return tag, False
        return (self._nearest[0][1], False) if self._nearest else None

    def _note(self, numbers: list[float], tag: T) -> None:
        self._by_number.update(dict.fromkeys(map(abs, numbers), tag))
        if (computed := next(filterfalse(_is_literal, numbers), None)) is not None:
            self._nearest.appendleft((computed, tag))
        else:
            self._literals.extendleft((number, tag) for number in numbers[:_NEAREST])


def _elements(value: Value) -> list[float]:
    data = value.kept.thumbnail if isinstance(value.kept, Sketch) else value.data
    if (flat := measures.real_elements(data)) is None:
        return []
    while flat.numel() > _MAX_NUMBERS and flat.dim() > 1 and flat[0].numel() >= _MAX_NUMBERS:
        flat = flat[0]
    return list(flat.reshape(-1)[:_MAX_NUMBERS].tolist())


def _numbers(arguments: Any) -> Iterator[float]:
    if isinstance(arguments, float | np.floating):
        yield float(arguments)
    elif isinstance(arguments, int) and 1 < abs(arguments) < 10_000:
        yield arguments
    elif isinstance(arguments, slice):
        yield from _numbers((arguments.start, arguments.stop))
    elif isinstance(arguments, np.ndarray) and arguments.dtype.kind == "f":
        yield from arguments.flat[:_MAX_NUMBERS].tolist()
    elif isinstance(arguments, list | tuple):
        for item in arguments[:_NEAREST]:
            yield from _numbers(item)


def _is_round(number: float, digits: int, tolerance: float = 1e-7) -> bool:
    return not math.isfinite(number) or math.isclose(number, float(f"{number:.{digits}g}"), rel_tol=tolerance)


def _is_literal(number: float) -> bool:
    """Whether it looks written in the program, like `0.1`, `1 / 3`, `math.sqrt(8)` or `2 * math.pi`."""
    if _is_round(number, 4) or not 1e-100 < abs(number) < 1e100:
        return True
    return any(_is_round(form, 4, 1e-13) for form in (1 / number, number**2, number**-2, number / math.pi))


def _is_multiple(constant: float, number: float) -> bool:
    """As in `0.01 * x.item()` or `x.item() / 32`, which Python works out in double precision."""
    if not (number and math.isfinite(number)):
        return False
    return _is_round(constant / number, 4, 1e-13) or _is_round(number / constant, 4, 1e-13)

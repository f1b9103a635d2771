"""Marks a gradient that a student worked out by hand."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from nbtensor.checks.compare.closeness import Tolerance, default_rtol, distance, noise
from nbtensor.checks.marking import MANY_DIGITS, RTOL, AnswerKey, answer_key, arithmetic_rtol, digits_of
from nbtensor.checks.mistakes import Attempt, hint_for
from nbtensor.common.elements import as_real, dense
from nbtensor.explain.by_hand import ByHand
from nbtensor.recording import Op, Value
from nbtensor.recording.turns import turn_name

Verdict = Literal["exact", "close", "wrong"]
#: The digits of the viewer and the slides, and of a printed tape.
_SHOWN_DIGITS = (3, 4)
#: In a larger tensor that has long numbers, the short ones are short by chance.
_MAX_TYPED = 64
#: A larger answer was not rounded by hand, so its digits are not counted.
_MAX_ROUNDED = 10_000


@dataclass(frozen=True, slots=True)
class Mark:
    """`largest` is the largest difference from the tape's gradient, or None where the shapes differ.

    If the tape has several passes, `against` says which of them the answer was held against.
    """

    name: str
    verdict: Verdict
    largest: float | None
    hint: str = ""
    against: str = ""


def marks(
    answers: list[tuple[str, Value, int, Tensor]],
    rtol: float | None,
    atol: float | None,
    jacobians: Callable[[Op], Mapping[int, Tensor]],
) -> list[Mark]:
    """An answer is a name, a value, a pass in which its gradient was kept, and the student's numbers."""
    by_hand, found = cache(partial(ByHand, jacobians=jacobians)), []
    for name, value, index, answer in answers:
        marker = _Marker(value, by_hand(index), answer.dtype, rtol, atol)
        run = value.recording.passes[index]
        roots = " and ".join(map(turn_name, run.roots[:2]))
        against = f"pass {index + 1}, from {roots}" if len(value.recording.passes) > 1 else ""
        found.append(Mark(name, *marker.mark(dense(answer).cpu()), against))
    return found


class _Marker:
    """Marks by `marking.py` or, if `rtol` or `atol` is given, by that tolerance alone."""

    def __init__(
        self, value: Value, by_hand: ByHand, dtype: torch.dtype, rtol: float | None, atol: float | None
    ) -> None:
        self._value, self._index = value, by_hand.pass_index
        total = value.gradients[self._index].total
        assert total is not None
        self._truth = dense(total).cpu()  # not every device has float64
        of_tape = arithmetic_rtol(value, self._index)
        allowed = max(of_tape, default_rtol(dtype)) if rtol is None else rtol
        self._tolerance = Tolerance(allowed, atol, noise(value, self._index, min(allowed, of_tape)))
        self._counts_digits = rtol is None and atol is None and total.numel() <= _MAX_ROUNDED
        self._is_half = default_rtol(dtype) > RTOL
        self._key = cache(partial(answer_key, value, by_hand, _SHOWN_DIGITS))

    def mark(self, answer: Tensor) -> tuple[Verdict, float | None, str]:
        truth = self._truth
        if answer.numel() == truth.numel() == 1:
            answer = answer.reshape(truth.shape)
        answer = answer.to(torch.complex128 if answer.is_complex() or truth.is_complex() else torch.float64)
        parts = self._value.gradients[self._index].contributions
        attempt = Attempt(self._value, parts, answer, truth, self._same)
        if answer.shape != truth.shape:
            shapes = (
                f"Yours has shape {list(answer.shape)}, but a gradient has its value's: {list(truth.shape)}."
            )
            return "wrong", None, f"{shapes} {hint_for(attempt)}".strip()
        apart = distance(truth, _as_stored(answer, truth), self._tolerance)
        if not apart.largest:
            return "exact", 0.0, ""
        count, largest, index = apart.count, apart.largest, apart.index
        if self._counts_digits:
            off = self._off(truth, answer)
            count = int(off.sum())
            gaps = (answer - truth).abs().nan_to_num(torch.inf, torch.inf)
            gaps = gaps.where(off if count else truth.isfinite(), 0)
            largest = float(gaps.max())
            index = tuple(map(int, np.unravel_index(int(gaps.argmax()), truth.shape)))
        if not count:
            return "close", largest, ""
        where = f"{count:,} of {truth.numel():,} elements are off, most of all {list(index)}."
        return "wrong", largest, hint_for(attempt) or where * (truth.numel() > 1)

    def _same(self, expected: Tensor, given: Tensor) -> bool:
        if expected.shape != given.shape:
            return False
        if self._counts_digits:
            return not self._off(expected, given).any()
        return not distance(expected, given, self._tolerance).count

    def _off(self, expected: Tensor, given: Tensor) -> Tensor:
        """The elements that are wrong."""
        numbers = as_real(given)
        if expected is self._truth and not given.is_complex():
            key = self._key()
        else:
            exact = as_real(expected.to(given.dtype))
            sizes = expected.abs().double().reshape(expected.shape + (1,) * given.is_complex())
            key = AnswerKey(exact[None], (self._tolerance.rtol * sizes).clamp(min=self._tolerance.noise))
        off = ~key.is_right(numbers)
        if not distance(expected, _as_stored(given, expected), self._tolerance).count:
            # A computed element may carry the rounding of much larger ones. A typed one cannot.
            is_short = digits_of(numbers) < MANY_DIGITS
            is_typed = not self._is_half and (given.numel() <= _MAX_TYPED or bool(is_short.all()))
            off &= is_short & is_typed
        return off.any(-1) if given.is_complex() else off


def _as_stored(answer: Tensor, truth: Tensor) -> Tensor:
    return answer.to(truth.dtype.to_complex() if answer.is_complex() else truth.dtype)

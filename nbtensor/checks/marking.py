"""The rule by which both the quiz and `tape.check` mark a number.

An answer is right if it is the gradient to the digits given, two or more, or what the rounded numbers on
screen give. `extension/src/viewer/quiz/marking.ts` has `rounds_to` too, and `tests/checks/marking.json`
holds both to the same cases.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from nbtensor.checks.compare.closeness import noise, rtols
from nbtensor.explain.by_hand import ByHand, as_float64
from nbtensor.recording import Value

#: Loose enough for the same arithmetic in another order, and for five digits typed by hand.
RTOL = 1e-4
#: The fewest digits that are not counted, because `RTOL` allows for their rounding.
MANY_DIGITS = 5


@dataclass(frozen=True, slots=True)
class AnswerKey:
    """`accepted` stacks the gradient and the other right results. `tolerance` is for each element."""

    accepted: Tensor
    tolerance: Tensor

    def is_right(self, given: Tensor) -> Tensor:
        digits = digits_of(given)
        # Python drops the last zero of [0.34, 0.10], but the other numbers show that it was written.
        places = first_place(given) + 1 - digits
        finest = places.nan_to_num(torch.inf, torch.inf, torch.inf).min() if given.numel() else 0
        digits = digits.masked_fill((digits == 1) & (places - 1 == finest), 2)
        return rounds_to(given, digits, self.accepted, self.tolerance).any(0)


def rounds_to(given: Tensor, digits: Tensor, exact: Tensor, tolerance: Tensor) -> Tensor:
    """Whether `given` is `exact` to so many significant digits, two at least, or is within the tolerance."""
    # 0.10 is 0.0986 to the place given. A bare 0.1 must be right to the gradient's own second digit.
    size = torch.where(digits < 2, torch.minimum(given.abs(), exact.abs()), given.abs())
    half_unit = 10 ** (first_place(size) + 1 - digits.clamp(min=2)) / 2
    # A tie may be rounded either way, though float32 has it a little to one side.
    allowed = torch.maximum(half_unit + 1e-6 * exact.abs(), tolerance)
    is_near = ((given - exact).abs() <= allowed) & given.isfinite() & exact.isfinite()
    return is_near | (given == exact) | (given.isnan() & exact.isnan())


def first_place(numbers: Tensor) -> Tensor:
    """The power of ten of each first digit. In float32, 0.01 is a little less than that."""
    return (numbers.abs() * (1 + 1e-6)).log10().floor()


def digits_of(given: Tensor) -> Tensor:
    """The significant digits that each number was typed with, even if it has been through float32 since."""
    digits = torch.full_like(given, MANY_DIGITS)
    leading = given.abs() / 10 ** first_place(given)
    for count in range(MANY_DIGITS - 1, 0, -1):
        scaled = leading * 10 ** (count - 1)
        digits[(scaled - scaled.round()).abs() <= torch.finfo(torch.float32).eps * scaled] = count
    return digits.masked_fill(given == 0, 1)


def arithmetic_rtol(value: Value, pass_index: int) -> float:
    """`RTOL`, or more if half precision went into the gradient."""
    recording = value.recording
    return max(RTOL, *(recording.cached(rtols)[v] for v in (value, *recording.passes[pass_index].roots)))


def answer_key(value: Value, by_hand: ByHand, shown_digits: Iterable[int]) -> AnswerKey:
    """For a real gradient that was kept, on screens that show so many digits."""
    index = by_hand.pass_index
    total = value.gradients[index].total
    assert total is not None
    truth, rtol = as_float64(total), arithmetic_rtol(value, index)
    accepted, tolerance = [truth], rtol * truth.abs().nan_to_num(0, 0, 0)
    is_small = by_hand.total(value) is not None
    if is_small:
        accepted += [result for digits in shown_digits for result in by_hand.results(value, digits)]
        tolerance = torch.maximum(tolerance, by_hand.noise(value))
    if not (is_small and by_hand.has_rules(value)):
        tolerance = tolerance.clamp(min=noise(value, index, rtol))
    return AnswerKey(torch.stack(accepted), tolerance)

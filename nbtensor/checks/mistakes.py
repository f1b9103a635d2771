"""Recognises the usual mistakes in a gradient that was worked out by hand."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, combinations, islice, permutations

import torch
from torch import Tensor

from nbtensor.checks.marking import digits_of, first_place
from nbtensor.common.elements import dense
from nbtensor.common.words import counted
from nbtensor.explain.notation import axes_in_words, shorten
from nbtensor.explain.uses import turn_of, written
from nbtensor.recording import Contribution, Value
from nbtensor.recording.turns import turn_name

_MAX_GUESSES = 64
#: How many missed uses a hint names.
_MAX_NAMED = 2


@dataclass(frozen=True, slots=True)
class Attempt:
    """A wrong `answer`. `same(expected, given)` says whether `given` would be marked right for `expected`."""

    value: Value
    parts: list[Contribution]
    answer: Tensor
    truth: Tensor
    same: Callable[[Tensor, Tensor], bool]

    def is_right(self, guess: Tensor) -> bool:
        return self.same(self.truth, guess)


def hint_for(attempt: Attempt) -> str:
    return next((hint for mistake in _MISTAKES for hint in mistake(attempt)), "")


def _not_finite(attempt: Attempt) -> Iterator[str]:
    if attempt.truth.isfinite().all() and not attempt.answer.isfinite().all():
        yield "Yours has a NaN or an infinity. Look for a division by zero, or the log of one."


def _transposed(attempt: Attempt) -> Iterator[str]:
    answer = attempt.answer
    for order in islice(permutations(range(answer.dim())), 1, _MAX_GUESSES):
        if attempt.is_right(answer.permute(order)):
            by_axes = f"Its axes are transposed: .permute{order} is right."
            yield "It is the transpose of the right one." if answer.dim() == 2 else by_axes


def _unsummed(attempt: Attempt) -> Iterator[str]:
    answer, truth = attempt.answer, attempt.truth
    axes = range(answer.dim()) if answer.numel() > truth.numel() else range(0)
    choices = (chosen for count in axes for chosen in combinations(axes, count + 1))
    for chosen in islice(choices, _MAX_GUESSES):
        summed = answer.sum(chosen)
        if summed.numel() != truth.numel():
            continue
        # The terms may have been rounded, which their sum no longer shows.
        rounding = 0.01 * answer.abs().sum(chosen).flatten()
        is_near = bool(((summed.flatten() - truth.flatten()).abs() <= rounding).all())
        if is_near or attempt.is_right(summed.reshape(truth.shape)):
            which = axes_in_words(chosen)
            yield f"A sum is missing: {turn_name(attempt.value)} was broadcast, so sum yours over {which}."


def _wrong_shape(attempt: Attempt) -> Iterator[str]:
    answer, truth = attempt.answer, attempt.truth
    if answer.numel() == truth.numel() and attempt.is_right(answer.reshape(truth.shape)):
        yield "The numbers are right: reshape it, or sum with keepdim=True."
    if answer.numel() < truth.numel() and answer.dim() <= truth.dim():
        fits = all(
            size in (1, full) for size, full in zip(answer.shape[::-1], truth.shape[::-1], strict=False)
        )
        if fits and attempt.is_right(answer.expand(truth.shape)):
            yield "The numbers are right: each element needs its own, so expand it."


def _wrong_sign(attempt: Attempt) -> Iterator[str]:
    if attempt.is_right(-attempt.answer):
        yield "The sign is wrong: yours is -1 times the right one."
    if attempt.answer.is_complex() and attempt.is_right(attempt.answer.conj()):
        yield "Yours is the conjugate of torch's gradient."


def _missed_path(attempt: Attempt) -> Iterator[str]:
    value, parts = attempt.value, attempt.parts
    if len(parts) < 2:
        return
    uses = f"A sum is missing: {turn_name(value)} is used {len(parts)} times, and yours"
    factor = "".join(f" {hint}" for hint in _scaled(attempt, alone=True))
    sent = {part: dense(part.data).cpu() for part in parts[:_MAX_GUESSES] if part.data is not None}

    def lacks(found: list[Contribution]) -> str:
        missed = [part for part in parts if part not in found]
        more = f" and {counted(len(missed) - _MAX_NAMED, 'more use')}" * (len(missed) > _MAX_NAMED)
        return f" It lacks {' and '.join(_use(part, value) for part in missed[:_MAX_NAMED])}{more}."

    for part, own in sent.items():
        if attempt.same(attempt.truth - own, attempt.answer):
            yield f"{uses} lacks a contribution from {_use(part, value)}.{factor}"
    for part, own in sent.items():
        if attempt.same(own, attempt.answer):
            yield f"{uses} is only a contribution from {_use(part, value)}.{lacks([part])}{factor}"
    for count, (part, so_far) in enumerate(zip(sent, accumulate(sent.values()), strict=True), 1):
        if count < len(parts) and attempt.same(so_far, attempt.answer):
            yield f"{uses} stops at {_use(part, value)}.{lacks(parts[:count])}{factor}"


def _use(part: Contribution, value: Value) -> str:
    op = part.op
    line = f" on line {op.source.line}" if op.source else ""
    return f"{shorten(written(op)) or op.module or op.name}{line}{turn_of(op, value)}"


def _too_few_digits(attempt: Attempt) -> Iterator[str]:
    answer, truth = attempt.answer, attempt.truth
    if answer.shape != truth.shape or answer.is_complex():
        return
    digits, truth = digits_of(answer), truth.double()
    # With one digit, the unit is ten times that of the second.
    half_unit = 10 ** first_place(torch.minimum(answer.abs(), truth.abs())) / 2
    is_coarse = (digits == 1) & ((answer - truth).abs() <= half_unit)
    if is_coarse.any() and attempt.is_right(torch.where(is_coarse, truth, answer)):
        yield "It is right to one digit. Give each number to two significant digits or more."


def _scaled(attempt: Attempt, alone: bool = False) -> Iterator[str]:
    answer, truth = attempt.answer, attempt.truth.to(attempt.answer.dtype)
    if answer.shape != truth.shape:
        return
    factor = float(((truth.conj() * answer).sum() / truth.abs().square().sum()).real)
    if not (math.isfinite(factor) and factor):
        return
    size = abs(factor) if abs(factor) > 1 else 1 / abs(factor)
    ratio = round(size)
    exactly = math.copysign(ratio if abs(factor) > 1 else 1 / ratio, factor)
    whole = (
        ratio > 1
        and math.isclose(size, ratio, abs_tol=0.1, rel_tol=1e-5)
        and attempt.same(truth * exactly, answer)
    )
    if not (whole or attempt.same(truth * factor, answer)):
        return
    if abs(factor - 1) < 2e-3:
        yield "It is very near. Give more digits, or look for a small constant."
    # One number is some multiple of any other, so there only a whole factor means anything.
    elif whole or truth.count_nonzero() > 1:
        factor = exactly if whole else factor
        times = f"{'-' * (factor < 0)}1/{ratio}" if whole and abs(factor) < 1 else f"{factor:.4g}"
        advice = "" if alone else " Look for a dropped constant, or a mean taken for a sum."
        yield f"It is off by a constant factor: yours is {times} times the right one.{advice}"


def _value_for_gradient(attempt: Attempt) -> Iterator[str]:
    data = attempt.value.data
    if data is not None and attempt.same(dense(data).cpu(), attempt.answer):
        yield f"That is the value of {turn_name(attempt.value)}, not its gradient."


#: The first that applies gives the hint.
_MISTAKES: tuple[Callable[[Attempt], Iterator[str]], ...] = (
    _not_finite,
    _transposed,
    _unsummed,
    _wrong_shape,
    _wrong_sign,
    _missed_path,
    _too_few_digits,
    _scaled,
    _value_for_gradient,
)

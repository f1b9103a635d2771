"""Marks a gradient that a student worked out by hand, and recognises the usual mistakes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations, islice, permutations
from typing import Literal

import torch
from torch import Tensor

from nbtensor.checks.compare.closeness import Tolerance, default_rtol, distance, noise, rtols
from nbtensor.common.elements import dense
from nbtensor.explain.notation import axes_in_words, shorten
from nbtensor.recording import Recording, Value

Verdict = Literal["exact", "close", "wrong"]
#: Loose enough for the same arithmetic in another order, and for five digits typed by hand.
_RTOL = 1e-4
_MAX_GUESSES = 64


@dataclass(frozen=True, slots=True)
class Mark:
    """`largest` is the largest difference from the tape's gradient, or None where the shapes differ."""

    name: str
    verdict: Verdict
    largest: float | None
    hint: str = ""


@dataclass(frozen=True, slots=True)
class _Attempt:
    value: Value
    answer: Tensor
    truth: Tensor
    tolerance: Tolerance

    def same(self, expected: Tensor, given: Tensor) -> bool:
        return expected.shape == given.shape and not distance(expected, given, self.tolerance).count

    def is_right(self, guess: Tensor) -> bool:
        return self.same(self.truth, guess)


def marks(
    recording: Recording, answers: list[tuple[str, Value, Tensor]], rtol: float | None, atol: float | None
) -> list[Mark]:
    """Each value must have a gradient that was kept."""
    defaults, found = rtols(recording), []
    for name, value, answer in answers:
        index = max(value.gradients)
        gradient = value.gradients[index]
        assert gradient.total is not None
        rounding = max(defaults[used] for used in (value, *recording.passes[index].roots))
        allowed = max(_RTOL, rounding, default_rtol(answer.dtype)) if rtol is None else rtol
        tolerance = Tolerance(allowed, atol, noise(value, index, min(allowed, max(rounding, _RTOL))))
        found.append(_mark(name, value, dense(answer), dense(gradient.total), tolerance))
    return found


def _mark(name: str, value: Value, answer: Tensor, truth: Tensor, tolerance: Tolerance) -> Mark:
    truth = truth.cpu()  # not every device has float64
    answer = answer.cpu().to(truth.dtype.to_complex() if answer.is_complex() else truth.dtype)
    if answer.numel() == truth.numel() == 1:
        answer = answer.reshape(truth.shape)
    apart = distance(truth, answer, tolerance) if answer.shape == truth.shape else None
    if apart is not None and not apart.count:
        return Mark(name, "close" if apart.largest else "exact", apart.largest)
    attempt = _Attempt(value, answer.to(torch.promote_types(answer.dtype, torch.float64)), truth, tolerance)
    hint = next((hint for mistake in _MISTAKES for hint in mistake(attempt)), "")
    if apart is None:
        shapes = f"Yours has shape {list(answer.shape)}, but a gradient has its value's: {list(truth.shape)}."
        return Mark(name, "wrong", None, f"{shapes} {hint}".strip())
    if not hint and truth.numel() > 1:
        hint = f"{apart.count:,} of {truth.numel():,} elements are off, most of all {list(apart.index)}."
    return Mark(name, "wrong", apart.largest, hint)


def _not_finite(attempt: _Attempt) -> Iterator[str]:
    if attempt.truth.isfinite().all() and not attempt.answer.isfinite().all():
        yield "Yours has a NaN or an infinity. Look for a division by zero, or the log of one."


def _transposed(attempt: _Attempt) -> Iterator[str]:
    answer = attempt.answer
    for order in islice(permutations(range(answer.dim())), 1, _MAX_GUESSES):
        if attempt.is_right(answer.permute(order)):
            by_axes = f"Its axes are transposed: .permute{order} is right."
            yield "It is the transpose of the right one." if answer.dim() == 2 else by_axes


def _unsummed(attempt: _Attempt) -> Iterator[str]:
    answer, truth = attempt.answer, attempt.truth
    axes = range(answer.dim()) if answer.numel() > truth.numel() else range(0)
    choices = (chosen for count in axes for chosen in combinations(axes, count + 1))
    for chosen in islice(choices, _MAX_GUESSES):
        summed = answer.sum(chosen)
        if summed.numel() == truth.numel() and attempt.is_right(summed.reshape(truth.shape)):
            which = axes_in_words(chosen)
            yield f"A sum is missing: {attempt.value.name} was broadcast, so sum yours over {which}."


def _wrong_shape(attempt: _Attempt) -> Iterator[str]:
    answer, truth = attempt.answer, attempt.truth
    if answer.numel() == truth.numel() and attempt.is_right(answer.reshape(truth.shape)):
        yield "The numbers are right: reshape it, or sum with keepdim=True."
    if answer.numel() < truth.numel() and answer.dim() <= truth.dim():
        fits = all(
            size in (1, full) for size, full in zip(answer.shape[::-1], truth.shape[::-1], strict=False)
        )
        if fits and attempt.is_right(answer.expand(truth.shape)):
            yield "The numbers are right: each element needs its own, so expand it."


def _wrong_sign(attempt: _Attempt) -> Iterator[str]:
    if attempt.is_right(-attempt.answer):
        yield "The sign is wrong: yours is -1 times the right one."
    if attempt.answer.is_complex() and attempt.is_right(attempt.answer.conj()):
        yield "Yours is the conjugate of torch's gradient."


def _missed_path(attempt: _Attempt) -> Iterator[str]:
    parts = attempt.value.contributions
    for part in parts[:_MAX_GUESSES] if len(parts) > 1 else ():
        if part.data is not None:
            source = part.op.source
            use = f"{shorten(source.expression)} on line {source.line}" if source else part.op.name
            uses = f"A sum is missing: {attempt.value.name} is used {len(parts)} times, and"
            own, factor = dense(part.data).cpu(), "".join(f" {hint}" for hint in _scaled(attempt, alone=True))
            if attempt.same(attempt.truth - own, attempt.answer):
                yield f"{uses} yours lacks a contribution from {use}.{factor}"
            if attempt.same(own, attempt.answer):
                yield f"{uses} yours is only a contribution from {use}.{factor}"


def _scaled(attempt: _Attempt, alone: bool = False) -> Iterator[str]:
    answer, truth = attempt.answer, attempt.truth.to(attempt.answer.dtype)
    if answer.shape != truth.shape:
        return
    factor = float(((truth.conj() * answer).sum() / truth.abs().square().sum()).real)
    if not (math.isfinite(factor) and factor and attempt.is_right(answer / factor)):
        return
    if abs(factor - 1) < 2e-3:
        yield "It is very near. Give more digits, or look for a small constant."
        return
    size = abs(factor) if abs(factor) > 1 else 1 / abs(factor)
    ratio = round(size)
    whole = math.isclose(size, ratio, abs_tol=1e-2, rel_tol=1e-5) and ratio > 1
    # One number is some multiple of any other, so there only a whole factor means anything.
    if whole or truth.count_nonzero() > 1:
        times = f"{'-' * (factor < 0)}1/{ratio}" if whole and abs(factor) < 1 else f"{factor:.4g}"
        advice = "" if alone else " Look for a dropped constant, or a mean taken for a sum."
        yield f"It is off by a constant factor: yours is {times} times the right one.{advice}"


def _value_for_gradient(attempt: _Attempt) -> Iterator[str]:
    data = attempt.value.data
    if data is not None and attempt.same(dense(data).cpu(), attempt.answer):
        yield f"That is the value of {attempt.value.name}, not its gradient."


#: The first that applies gives the hint.
_MISTAKES: tuple[Callable[[_Attempt], Iterator[str]], ...] = (
    _not_finite,
    _transposed,
    _unsummed,
    _wrong_shape,
    _wrong_sign,
    _missed_path,
    _scaled,
    _value_for_gradient,
)

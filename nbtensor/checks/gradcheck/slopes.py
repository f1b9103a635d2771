"""The slopes of a function's outputs along one input, on each side of a point, with their error bounds.

No one step suits every function: curvature and nearby kinks spoil a long step, and rounding spoils a short
one. So where the usual step does not confirm autograd, a geometric series of steps is tried.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nbtensor.checks.gradcheck.verdicts import Array

Function = Callable[[float], Array]

_USUAL_STEP = 1e-6
#: Of each step to the one before. A round ratio would repeat the same rounding errors, and so hide them.
_RATIO = 3.7
_MAX_STEPS = 90
#: An error bound is this many times the noise that was observed.
_SAFETY = 4


class Slopes(NamedTuple):
    """One number for each output. A side on which the function is not finite repeats the other side."""

    left: Array
    right: Array
    error: Array
    #: By how much the output jumps at the point; 0 where it is continuous.
    jump: Array


def measure(f: Function, x: float, y: Array, claimed: Array, epsilon: float) -> Slopes:
    """The slopes of `f` at `x`, where it gives `y`. `claimed` is autograd's answer."""
    slopes = Slopes(*np.zeros((4, len(y))))
    if not np.isfinite(x):  # no step moves it
        return slopes
    scale = max(abs(x), 1)
    step = _USUAL_STEP * scale
    left, right = ((f(x + h) - y) / (x + h - x) for h in (-step, step))
    slopes.left[:] = slopes.right[:] = central = (left + right) / 2
    confirmed = (abs(central - claimed) <= 1e-5 * abs(claimed)) & (abs(right - left) <= 0.01 * abs(claimed))
    confirmed &= np.isfinite(claimed)
    if (claimed == 0).any():  # a slight slope may have been rounded away
        confirmed &= (claimed != 0) | ((f(x - 0.01 * scale) == y) & (f(x + 0.01 * scale) == y))
    if (rest := ~confirmed & np.isfinite(y)).any():
        found = _from_many_steps(lambda to: f(to)[rest], x, y[rest], claimed[rest], epsilon)
        for whole, part in zip(slopes, found, strict=True):
            whole[rest] = part
    return slopes


def _from_many_steps(f: Function, x: float, y: Array, claimed: Array, epsilon: float) -> Slopes:
    longest = 0.93 * max(abs(x), 1)
    shortest = max(1e-14 * min(abs(x) or 1e-10, 1), 16 * np.spacing(abs(x)), 1e-305)
    count = min(int((np.log(longest) - np.log(shortest)) / np.log(_RATIO)), _MAX_STEPS)
    steps = np.geomspace(shortest, longest, count)
    left, right = (_Side(f, x, y, sign * steps, epsilon) for sign in (-1, 1))

    (low, low_error), (high, high_error) = left.best_estimate(), right.best_estimate()
    low, low_error = np.where(np.isfinite(low_error), (low, low_error), (high, high_error))
    high, high_error = np.where(np.isfinite(high_error), (high, high_error), (low, low_error))
    error = np.maximum(low_error, high_error)

    # Rounding inside the function makes it piecewise constant. Then use the slope across many pieces, on
    # which both sides agree. But where the pieces are wide and autograd says 0, as for `round`, it is 0.
    errors, means = np.maximum(left.errors, right.errors), (left.slopes + right.slopes) / 2
    agree = abs(left.slopes - right.slopes) <= errors
    relative_error, mean, mean_error = _best(np.where(agree, errors / abs(means), np.inf), means, errors)
    explains = (np.minimum(low, high) - error <= claimed) & (claimed <= np.maximum(low, high) + error)
    narrow = (low == 0) & (high == 0) & ~(left.flat | right.flat)
    use_mean = (relative_error < 0.25) & ~(explains & (error <= 1e-3 * abs(mean)) & ~narrow)
    low, high, error = np.where(use_mean, (mean, mean, mean_error), (low, high, error))

    # Where the slope is too slight to change an intermediate result near 1, as in the tail of `gelu`, no step
    # can measure it. Widen the error to cover autograd's answer, so that it is not called wrong.
    slight = (abs(claimed) * _USUAL_STEP < epsilon) & (np.maximum(abs(low), abs(high)) < 0.1 * abs(claimed))
    unmeasurable = slight & (np.fmax(left.max_change, right.max_change) > epsilon) & (abs(y) < 1e-3)
    error = np.where(unmeasurable, np.maximum(error, 1.1 * abs(claimed)), error)
    return Slopes(low, high, error, np.maximum(left.jump, right.jump))


class _Side:
    """An estimate of the slope from each step on one side, shortest step first."""

    def __init__(self, f: Function, x: float, y: Array, steps: Array, epsilon: float) -> None:
        values = np.stack([f(x + step) for step in steps])
        steps, changes = (x + steps - x)[:, None], values - y
        # Chords between steps leave the point itself out, so they give the slope beside a jump too.
        chords, middles = np.diff(values, axis=0) / np.diff(steps, axis=0), (steps[1:] + steps[:-1]) / 2
        slopes = chords[:-1] - np.diff(chords, axis=0) * (middles[:-1] / np.diff(middles, axis=0))
        lengths = abs(steps[1:-1])

        # Noise that shows between the estimates at short steps is still in the outputs at longer ones.
        moves = abs(np.diff(slopes, axis=0))
        noise = np.fmax.accumulate(moves * lengths[:-1], axis=0)
        # Estimates that close in on a limit have a geometric series of such moves still to make.
        ratios = moves[1:-1] / moves[2:]
        remaining = 2 * moves[2:] / (1 - np.where(ratios < 1, np.minimum(ratios, 0.95), 0))
        # An output that is a difference of larger numbers moves by their rounding, not by its own.
        least = np.where(abs(changes) > 0, abs(changes), np.inf).min(axis=0)
        resolution = np.where(np.isfinite(least), np.minimum(least, epsilon), 0) + np.spacing(0)
        rounding = epsilon * np.maximum(abs(values[2:]), abs(values[:-2])) + resolution
        # The first estimates serve only to sample the noise. Their own bounds would rest on too few samples.
        self.slopes = slopes[3:]
        errors = np.maximum((_SAFETY * (noise + rounding[1:]) / lengths[1:])[2:], remaining)
        self.errors = np.where(np.isfinite(self.slopes + errors), errors, np.inf)

        self.flat = ((changes == 0) | (abs(steps) > max(_USUAL_STEP, abs(steps[0, 0])))).all(axis=0)
        self.max_change = np.fmax.reduce(abs(changes), axis=0)
        gap = abs(changes[0])
        is_constant = (abs(changes[:4] - changes[0]) < 0.01 * gap).all(axis=0)
        self.jump = np.where(is_constant & (gap > 1000 * rounding[0]), gap, 0)

    def best_estimate(self) -> tuple[Array, Array]:
        """The most precise estimate that no shorter step contradicts (Lepski's rule), and its error."""
        floor = np.fmax.accumulate(self.slopes - self.errors, axis=0)
        ceiling = np.fmin.accumulate(self.slopes + self.errors, axis=0)
        error, slope = _best(np.where(floor <= ceiling, self.errors, np.inf), self.slopes)
        return np.where(np.isfinite(error), slope, np.nan), error


def _best(costs: Array, *tables: Array) -> list[Array]:
    """In each column, the least cost and what each table holds in that row."""
    costs = np.where(np.isnan(costs), np.inf, costs)
    rows = costs.argmin(axis=0)[None]
    return [np.take_along_axis(table, rows, axis=0)[0] for table in (costs, *tables)]

"""Tells a spike in the loss or the gradient from the noise of a healthy run."""

import math
import statistics
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from nbtensor.common.words import number_in_words

#: How many steps tell the run's noise, how many make its recent level, and how many come before any verdict.
_WINDOW, _RECENT, _LEAST_STEPS = 200, 30, 8
#: How many of the newest steps are not yet part of the recent peak. A climb over a few would else raise it.
_LAG = 3
#: How many standard deviations of the logarithms a spike must be above the recent level.
_DEVIATIONS = 5.0
#: After so many steps of one spike, its level is the new normal.
_MAX_LENGTH = 10


class _Series:
    """The recent values of a positive number.

    A spike is at least `factor` times their peak, and `floor` times the run's first level. A run that has
    converged jitters far below that level, and is none the worse for it.
    """

    def __init__(self, factor: float, floor: float) -> None:
        self._factor, self._floor = factor, floor
        self._values: deque[float] = deque(maxlen=_WINDOW)
        self._first: float | None = None

    def add(self, value: float) -> None:
        if math.isfinite(value):
            self._values.append(value)
            if self._first is None and len(self._values) == _LEAST_STEPS:
                self._first = statistics.median(self._values)

    def restart(self) -> None:
        self._values.clear()

    def level(self) -> float:
        return statistics.median(list(self._values)[-_RECENT:]) if self._values else math.nan

    def is_high(self, value: float) -> bool:
        if len(self._values) < _LEAST_STEPS:
            return False
        return 0 < self._factor * max(list(self._values)[-_RECENT:-_LAG]) < value

    def is_spike(self, value: float) -> bool:
        """Small batches give losses that differ a thousandfold, so the bar rises with the noise."""
        values, first = self._values, self._first or 0.0
        if not self.is_high(value) or value < self._floor * first:
            return False
        # Few values may understate both the peak and the noise.
        if value > 10 * (1 + 40 / len(values)) * max(first, *map(abs, values)):
            return True
        if min(values) <= 0:  # as a hinge loss or a log-likelihood may be, so ratios say little
            return False
        # Differences between neighbours leave out the trend.
        noise = math.sqrt(statistics.fmean((math.log(b) - math.log(a)) ** 2 for a, b in pairwise(values)) / 2)
        return math.log(value) - math.log(self.level()) > _DEVIATIONS * (1 + 4 / len(values)) * noise


@dataclass(frozen=True, slots=True)
class Spike:
    #: The layer whose gradient grew the most, and a phrase such as "loss 7× its recent level; …".
    layer: str
    words: str
    #: Whether the loss spiked, and not only the gradient.
    in_loss: bool


class Spikes:
    """Watches the updates of one optimiser. A spike stays out of the recent level, so the next shows."""

    def __init__(self) -> None:
        self._loss, self._gradient = _Series(factor=2, floor=0.1), _Series(factor=5, floor=1)
        self._layers: deque[Mapping[str, float]] = deque(maxlen=_RECENT)
        #: For the spike that is still going on: how many steps it has had.
        self._length = 0

    def judge(self, loss: float, norms: Mapping[str, float]) -> Spike | None:
        """`norms` are by layer, and finite. A spike of several steps is reported at its first."""
        gradient = math.hypot(*norms.values())
        in_loss = self._loss.is_spike(loss)
        is_spike = in_loss or self._gradient.is_spike(gradient)
        if self._length and (self._loss.is_high(loss) or self._gradient.is_high(gradient)):
            self._length += 1
            is_spike = False
            if self._length == _MAX_LENGTH:
                self._loss.restart()
                self._gradient.restart()
        elif is_spike:
            self._length = 1
        else:
            self._length = 0
            self._loss.add(loss)
            self._gradient.add(gradient)
            self._layers.append(norms)
        return self._describe(loss, norms, gradient, in_loss) if is_spike else None

    def _describe(self, loss: float, norms: Mapping[str, float], gradient: float, in_loss: bool) -> Spike:
        # Only layers with a real part in the gradient count. One that is all rounding may grow more.
        large = [layer for layer, norm in norms.items() if norm >= 0.1 * max(norms.values())]
        growth = {layer: self._growth(layer, norms[layer]) for layer in large}
        layer = max(growth, key=growth.__getitem__)
        name = f"layer `{layer}`" if layer[0].isdigit() else f"`{layer}`"
        level, grew = self._loss.level(), growth[layer]
        words = (
            f"{name} gradient {_times(grew) if grew else number_in_words(gradient) + ', where it had none'}"
        )
        if level > 0 and loss >= 1.5 * level:
            return Spike(layer, f"loss {_times(loss / level)} its recent level; {words}", in_loss)
        return Spike(layer, f"{words} its recent level" if grew else words, in_loss)

    def _growth(self, layer: str, norm: float) -> float:
        recent = [norms[layer] for norms in self._layers if norms.get(layer)]
        return norm / statistics.median(recent) if recent else 0.0


def _times(ratio: float) -> str:
    return f"{ratio:,.0f}×" if 9.5 <= ratio < 1e6 else f"{number_in_words(ratio, 2)}×"

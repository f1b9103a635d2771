"""A monitor's history as four charts, which `charts_svg` draws live and `charts_figure` on request."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nbtensor.common.words import capitalised, counted, shorten
from nbtensor.monitoring.history import MEASURES, History, Measure, Numbers

#: The viewer's hues and three more, for a light page and a dark one. Each line is also named at its end.
LINES = [
    ("#1662d4", "#7db3ff"),
    ("#e8690f", "#ffa45c"),
    ("#07857a", "#4fd6c5"),
    ("#8a4fd6", "#c9a5ff"),
    ("#a07800", "#e6cf5c"),
    ("#c2479a", "#f59ad3"),
    ("#5b6472", "#a6aebc"),
    ("#2396c4", "#6ad3f7"),
]
#: Heat maps grow darker with size. Orange is backward and blue is forward, as in the viewer.
_BACKWARD = ("#fdeedd", "#f8b97c", "#e8690f", "#a03408", "#43140b")
_FORWARD = ("#e6effd", "#9cc3f8", "#3b82e8", "#164aa6", "#0d1c47")
#: The viewer's colour for what is not finite.
NOT_FINITE = "#ffd600"
_KINDS: dict[Measure, tuple[str, Sequence[str]]] = {
    "gradient_norm": ("Gradient norm", _BACKWARD),
    "update_ratio": ("Update ÷ weight", _BACKWARD),
    "activation_std": ("Activation spread (std)", _FORWARD),
    "dead_or_saturated": ("Dead or saturated units", _FORWARD),
}
_MAX_POINTS = 256
_MAX_LABEL_LENGTH = 20
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")

Ticks = list[tuple[float, str]]
Scaled = tuple[Numbers, Ticks, tuple[float, float] | None]


@dataclass(frozen=True)
class Chart:
    """`levels` has a row for each layer, from 0 to 1 along the scale, and so have the `ticks`.

    A level is NaN where nothing was measured, and infinite where the number was not finite. `colours` has
    each layer's index into `LINES`, or is None where there are too many for lines: then it is a heat map.
    """

    title: str
    labels: list[str]
    steps: NDArray[np.int64]
    levels: Numbers
    ticks: Ticks
    #: The powers of ten at the two ends of a logarithmic scale; None for a share.
    powers: tuple[float, float] | None
    colours: list[int] | None
    ramp: Sequence[str]
    #: What to say in place of the chart, if there is nothing to draw.
    why_empty: str

    def numbers(self, levels: Numbers) -> Numbers:
        if self.powers is None:
            return levels
        low, high = self.powers
        return np.power(10.0, low + levels * (high - low))


def charts(history: History) -> list[Chart]:
    tables = {measure: history.table(measure) for measure in MEASURES}
    order = list(dict.fromkeys(layer for layers, _ in tables.values() for layer in layers))
    stride = max(1, math.ceil(len(history.steps()) / _MAX_POINTS))
    found = []
    for measure, (layers, numbers) in tables.items():
        if layers:
            numbers = np.fmax.reduceat(numbers, np.arange(0, numbers.shape[1], stride), axis=1)
        as_lines = len(layers) <= len(LINES)
        if not as_lines and measure != "gradient_norm":
            # Where no layer was measured, repeat the last step that has numbers, or the map would be striped.
            measured = ~np.isnan(numbers).all(0)
            numbers = numbers.take(np.maximum.accumulate(np.arange(measured.size) * measured), axis=1)
        scale = _shares(numbers) if measure == "dead_or_saturated" else _logarithms(numbers)
        # Where it can, a layer keeps one colour on all four charts.
        palette = order if len(order) <= len(LINES) else layers
        colours = [palette.index(layer) for layer in layers] if as_lines else None
        labels = [_label(layer, history.types[layer]) for layer in layers]
        title, ramp = _KINDS[measure]
        why_empty = "" if layers else _why_empty(history, measure, bool(tables["activation_std"][0]))
        found.append(Chart(title, labels, history.steps()[::stride], *scale, colours, ramp, why_empty))
    return found


def headline(history: History) -> tuple[str, str]:
    """How far the run has come, and its alarm if it has one."""
    progress = counted(history.count, "step")
    if skipped := history.skipped().sum():
        progress += f" · {skipped:,} skipped by GradScaler"
    if (alarm := history.alarm) is None:
        return progress, ""
    kind = capitalised(alarm.kind)
    return progress, f"{kind} gradient at step {alarm.step:,}, from layer {_short_path(alarm.layer, 40)}"


def last_step(history: History) -> int:
    return max(history.count - 1, history.alarm.step if history.alarm else 0, 1)


def step_ticks(history: History) -> list[tuple[int, str]]:
    last = last_step(history)
    gap = max(1, round(_round_gap(last / 5)))
    size, unit = (10**6, "M") if last >= 10**6 else (1000, "k") if last >= 10_000 else (1, "")
    return [(step, f"{step / size:g}{unit}" if step else "0") for step in range(0, last + 1, gap)]


def label_levels(chart: Chart, gap: float) -> list[float]:
    """Where to name each line: beside its end, but `gap` away from the other names."""
    ends = [next(iter(row[np.isfinite(row)][::-1]), 0.0) for row in chart.levels]
    order = np.argsort(ends, kind="stable")
    room = np.arange(len(order)) * gap
    wanted = np.take(ends, order) - room
    pushed_up, pushed_down = np.maximum.accumulate(wanted), np.minimum.accumulate(wanted[::-1])[::-1]
    placed = np.clip((pushed_up + pushed_down) / 2, 0, 1 - room[-1]) + room
    return [float(level) for level in placed[np.argsort(order)]]


def named_rows(chart: Chart, most: int) -> range:
    """The rows of a heat map that there is room to name."""
    return range(0, len(chart.labels), math.ceil(len(chart.labels) / most))


def pixels(chart: Chart) -> NDArray[np.uint8]:
    """A heat map as RGBA, one pixel to a cell."""
    stops = np.array([[*bytes.fromhex(colour[1:]), 255] for colour in (*chart.ramp, NOT_FINITE)])
    fine, coarse = np.linspace(0, 1, 254), np.linspace(0, 1, len(chart.ramp))
    shades = np.transpose([np.interp(fine, coarse, channel) for channel in stops[:-1].T])
    palette = np.vstack([shades, stops[-1], [0, 0, 0, 0]]).astype(np.uint8)
    codes = np.nan_to_num(chart.levels * 253, nan=255, posinf=254).astype(np.intp)
    return palette.take(codes, axis=0)


def _logarithms(numbers: Numbers) -> Scaled:
    """A logarithmic scale. Zero has no logarithm, so it gets a tick of its own below the rest."""
    with np.errstate(divide="ignore"):
        powers = np.log10(numbers)
    finite = powers[np.isfinite(powers)]
    low, high = (math.floor(finite.min()), math.ceil(finite.max())) if finite.size else (-1, 0)
    high = max(high, low + 1)
    gap = math.ceil((high - low) / 5)
    bottom = low - 0.14 * (high - low) * bool((numbers == 0).any())
    marked = [power for power in range(low, high + 1) if power % gap == 0]
    ticks = [((power - bottom) / (high - bottom), _power(power)) for power in marked]
    levels = (np.maximum(powers, bottom) - bottom) / (high - bottom)
    return levels, [(0.0, "0")] * (bottom < low) + ticks, (bottom, high)


def _shares(numbers: Numbers) -> Scaled:
    return numbers, [(quarter / 4, f"{25 * quarter}%") for quarter in range(5)], None


def _power(power: int) -> str:
    return f"{10.0**power:g}" if -2 <= power <= 2 else "10" + str(power).translate(_SUPERSCRIPTS)


def _round_gap(least: float) -> float:
    decade = 10.0 ** math.floor(math.log10(least))
    return next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= least)


def _label(layer: str, kind: str) -> str:
    """A number alone says little, so a `Sequential`'s layers also get their class, if it fits."""
    full = f"{layer} {kind}"
    numbered = layer.rpartition(".")[2].isdigit() and kind
    return _short_path(full if numbered and len(full) <= _MAX_LABEL_LENGTH else layer, _MAX_LABEL_LENGTH)


def _short_path(name: str, most: int) -> str:
    """Shorten a module's path to its end and the number of its block, which say the most."""
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    if len(name) <= most:
        return name
    parts = name.split(".")
    at = next((at for at, part in enumerate(parts[:-1]) if part.isdigit()), None)
    if at is None:
        return shorten(name, most, tail=most - 1)
    rest, start = ".".join(parts[at + 1 :]), f"…{parts[at]}"
    return f"{start}.{rest}" if len(start + rest) < most else f"{start}…{rest[len(start) + 1 - most :]}"


def _why_empty(history: History, measure: Measure, saw_layers: bool) -> str:
    if not history.count:
        return "No training step yet"
    if measure == "dead_or_saturated" and saw_layers:
        return "No ReLU, tanh or the like was seen"
    return "Not seen: compiled code hides its layers" if _KINDS[measure][1] is _FORWARD else "Not measured"

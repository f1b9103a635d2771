"""A monitor's history as charts, which `charts_svg` draws live and `charts_figure` on request."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nbtensor.common.torch_state import unobserved
from nbtensor.common.words import counted, first_few, shorten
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
#: So many alarms are spelled out under the loss, and so many are marked on it.
_MAX_LISTED, _MAX_MARKED = 4, 40
_MAX_LABEL_LENGTH = 20
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")

Ticks = list[tuple[float, str]]
Scaled = tuple[Numbers, Ticks, tuple[float, float], bool]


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
    #: The two ends of the scale: as powers of ten, if it is logarithmic.
    ends: tuple[float, float]
    is_logarithmic: bool
    colours: list[int] | None
    ramp: Sequence[str]
    #: What to say in place of the chart, if there is nothing to draw.
    why_empty: str
    caption: str = ""

    def numbers(self, levels: Numbers) -> Numbers:
        low, high = self.ends
        return (
            np.power(10.0, low + levels * (high - low))
            if self.is_logarithmic
            else low + levels * (high - low)
        )


@dataclass(frozen=True)
class Mark:
    """A step that has an alarm, a tape, or both."""

    step: int
    is_alarm: bool
    is_kept: bool
    words: str


def loss_chart(history: History) -> Chart:
    losses = history.loss()
    stride = max(1, math.ceil(len(losses) / (3 * _MAX_POINTS)))
    numbers = (
        np.fmax.reduceat(losses, np.arange(0, len(losses), stride))[None] if len(losses) else losses[None]
    )
    finite = numbers[np.isfinite(numbers)]
    is_wide = finite.size and finite.min() > 0 and finite.max() > 20 * finite.min()
    why_empty = "No backward pass began at a scalar" if history.count else "No training step yet"
    scale = _logarithms(numbers) if is_wide else _linear(numbers)
    return Chart(
        "Loss", [""], history.steps()[::stride], *scale, [0], (), why_empty * np.isnan(numbers).all().item()
    )


def marks(history: History, kept: Collection[int] = ()) -> list[Mark]:
    """Every kept step, and the first alarms and the newest."""
    alarms = history.alarms
    shown = {alarm.step for alarm in alarms[: _MAX_MARKED // 2] + alarms[-_MAX_MARKED // 2 :]}.union(kept)
    words = {alarm.step: _plain(alarm.message) for alarm in reversed(alarms)}
    return [
        Mark(step, step in words, step in kept, words.get(step, f"step {step}")) for step in sorted(shown)
    ]


def alarm_lines(history: History, width: int) -> list[str]:
    """The first alarm and the newest ones, each in at most so many letters."""
    lines = [
        shorten(_plain(alarm.message), width)
        for alarm in history.alarms[:1] + history.alarms[1:][1 - _MAX_LISTED :]
    ]
    if (more := len(history.alarms) - len(lines)) > 0:
        lines[1] = f"… {more + 1:,} more, in run.alarms"
    return lines


def charts(history: History) -> list[Chart]:
    tables = {measure: history.table(measure) for measure in MEASURES}
    order = list(dict.fromkeys(layer for layers, _ in tables.values() for layer in layers))
    stride = max(1, math.ceil(len(history.steps()) / _MAX_POINTS))
    found = []
    for measure, (layers, numbers) in tables.items():
        if layers:
            numbers = np.fmax.reduceat(numbers, np.arange(0, numbers.shape[1], stride), axis=1)
        as_lines = len(layers) <= len(LINES)
        scale = _shares(numbers) if measure == "dead_or_saturated" else _logarithms(numbers)
        # Where it can, a layer keeps one colour on all four charts.
        palette = order if len(order) <= len(LINES) else layers
        colours = [palette.index(layer) for layer in layers] if as_lines else None
        labels = [_label(layer, history.types[layer]) for layer in layers]
        title, ramp = _KINDS[measure]
        why_empty = "" if layers else _why_empty(history, measure, bool(tables["activation_std"][0]))
        caption = _deadest(history) if measure == "dead_or_saturated" else ""
        steps = history.steps()[::stride]
        found.append(Chart(title, labels, steps, *scale, colours, ramp, why_empty, caption))
    return found


def headline(history: History) -> tuple[str, str]:
    """How far the run has come, and how many alarms it has had."""
    progress = counted(history.count, "step")
    if skipped := history.skipped().sum():
        progress += f" · {skipped:,} skipped by GradScaler"
    return progress, counted(len(history.alarms), "alarm") if history.alarms else ""


def step_range(history: History) -> tuple[int, int]:
    """The steps at the two ends of every chart."""
    first = int(history.steps()[0]) if history.count else 0
    return first, max(history.last, history.alarms[-1].step if history.alarms else 0, first + 1)


def step_ticks(history: History, most: int = 5) -> list[tuple[int, str]]:
    first, last = step_range(history)
    gap = max(1, round(_round_gap((last - first) / most)))
    size, unit = (10**6, "M") if gap >= 10**5 else (1000, "k") if gap >= 1000 else (1, "")
    steps = range(math.ceil(first / gap) * gap, last + 1, gap)
    return [(step, f"{step / size:.10g}{unit}" if step else "0") for step in steps]


def label_levels(chart: Chart, gap: float) -> list[float]:
    """Where to name each line: beside its end, but `gap` away from the other names."""
    ends = [next(iter(row[np.isfinite(row)][::-1]), 0.0) for row in chart.levels]
    order = np.argsort(ends, kind="stable")
    room = np.arange(len(order)) * gap
    wanted = np.take(ends, order) - room
    pushed_up, pushed_down = np.maximum.accumulate(wanted), np.minimum.accumulate(wanted[::-1])[::-1]
    placed = np.clip((pushed_up + pushed_down) / 2, 0, 1 - room[-1]) + room
    return [float(level) for level in placed[np.argsort(order)]]


def named_rows(chart: Chart, most: int) -> list[int]:
    """The rows of a heat map that there is room to name. Those that end furthest from the rest go first."""
    gap = math.ceil(len(chart.labels) / most)
    ends = np.array([next(iter(row[~np.isnan(row)][::-1]), np.nan) for row in np.minimum(chart.levels, 2)])
    known = ends[~np.isnan(ends)]
    distances = np.nan_to_num(np.abs(ends - (np.median(known) if known.size else 0)))
    unusual = [int(row) for row in np.argsort(-distances, kind="stable") if distances[row] > 0.25]
    named: list[int] = []
    for row in *unusual, *range(len(ends)):
        if all(abs(row - other) >= gap for other in named):
            named.append(row)
    return sorted(named)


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
    return levels, [(0.0, "0")] * (bottom < low) + ticks, (bottom, high), True


def _shares(numbers: Numbers) -> Scaled:
    return numbers, [(quarter / 4, f"{25 * quarter}%") for quarter in range(5)], (0.0, 1.0), False


def _linear(numbers: Numbers) -> Scaled:
    finite = numbers[np.isfinite(numbers)]
    least, most = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    gap = _round_gap(max(most / 4 - least / 4, abs(most) * 1e-4) or 1.0)
    low = math.floor(least / gap)
    count = max(math.ceil(most / gap) - low, 1)
    ticks = [
        (at / count, f"{(low + at) * gap:.6g}".replace("-", "−", 1 if low + at < 0 else 0))
        for at in range(count + 1)
    ]
    return (numbers / gap - low) / count, ticks, (low * gap, (low + count) * gap), False


def _deadest(history: History) -> str:
    """A sentence on the layer with the greatest share of dead units in its newest step."""
    with unobserved():
        dead = {layer: (units <= 0).tolist() for layer, units in history.highest.items()}
    layer = max(dead, key=lambda layer: sum(dead[layer]) / len(dead[layer]), default=None)
    if layer is None or not any(dead[layer]):
        return ""
    units = [str(unit) for unit, is_dead in enumerate(dead[layer]) if is_dead]
    name, count = _short_path(layer, _MAX_LABEL_LENGTH), len(dead[layer])
    if len(units) == count:
        return f"All {counted(count, 'unit')} of layer {name} are dead"
    return (
        f"Dead in layer {name}: {'unit' if len(units) == 1 else 'units'} {first_few(units, 5)} of {count:,}"
    )


def _plain(message: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in message.replace("`", ""))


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

"""The live picture of a monitor's charts. Matplotlib would be too slow for the training loop."""

from collections.abc import Collection
from typing import Any

import numpy as np
from PIL import Image

from nbtensor.common.assets import template
from nbtensor.common.data_urls import data_url, png_url
from nbtensor.monitoring.history import History
from nbtensor.reports import charts
from nbtensor.reports.charts import Chart, Mark

#: In pixels: the picture, its heading, the loss's plotting area, and the least and most of a layer chart's.
_WIDTH, _HEADING, _LOSS_HEIGHT, _MIN_HEIGHT, _MAX_HEIGHT = 940, 38, 140, 130, 390
_LETTER, _LINE_HEIGHT, _AXIS, _MARGIN = 6.7, 13, 44, 16
#: The loss's plotting area: its left, its top and its width. Marks stand on top of it.
_LOSS_LEFT, _LOSS_TOP, _LOSS_WIDTH = _MARGIN + _AXIS, _HEADING + 52, _WIDTH - _AXIS - _MARGIN - 62


def html(history: History, kept: Collection[int] = (), name: str = "") -> str:
    """An `<img>` of the class `name`. JupyterLab would strip inline SVG from an untrusted notebook."""
    picture, height = svg(history, kept)
    source = data_url("image/svg+xml", picture.encode())
    return str(_macros().image(source, _WIDTH, height, text(history, ". "), name))


def text(history: History, separator: str = "\n") -> str:
    return separator.join(
        [" · ".join(filter(None, charts.headline(history))), *charts.alarm_lines(history, 300)]
    )


def buttons_style(history: History, kept: Collection[int], name: str) -> str:
    """For buttons of the class "nbt-step-N", in a box of the class "NAME-box" with the picture."""
    places = [
        (step, 100 * _mark_left(history, step) / _WIDTH, 100 * (_LOSS_TOP - 11) / _WIDTH) for step in kept
    ]
    return str(_macros().buttons(name, _WIDTH, _LOSS_TOP + _LOSS_HEIGHT + 28, places))


def _mark_left(history: History, step: int) -> float:
    """How far from the picture's left edge a step's mark is."""
    first, last = charts.step_range(history)
    return round(_LOSS_LEFT + (step - first) / (last - first) * _LOSS_WIDTH, 1)


def svg(history: History, kept: Collection[int] = ()) -> tuple[str, int]:
    """The picture, and its height."""
    found, marks = charts.charts(history), charts.marks(history, kept)
    alarms = charts.alarm_lines(history, 140)
    names = _LETTER * max(6, *(len(label) for chart in found for label in ["", *chart.labels])) + 12
    axis = _AXIS if any(chart.colours is not None for chart in found) else 0
    width = round(_WIDTH / 2 - _MARGIN - axis - names - 8)
    panels = [
        _panel(
            history, marks, charts.loss_chart(history), _MARGIN, _LOSS_TOP, _AXIS, _LOSS_WIDTH, _LOSS_HEIGHT
        )
    ]
    alarms_top = _LOSS_TOP + _LOSS_HEIGHT + 40
    top = alarms_top + 20 * len(alarms) + 40
    for pair in found[:2], found[2:]:
        rows = max(len(chart.labels) for chart in pair)
        height = min(max(_MIN_HEIGHT, _LINE_HEIGHT * rows), _MAX_HEIGHT)
        for at, chart in enumerate(pair):
            panels.append(_panel(history, marks, chart, at * _WIDTH // 2 + _MARGIN, top, axis, width, height))
        top += height + 76
    full_height = top - 44 + 18 * bool(found[-1].caption)
    picture = _macros().picture(
        size=(_WIDTH, full_height),
        headline=charts.headline(history),
        panels=panels,
        marks=_labelled([(_mark_left(history, mark.step), mark) for mark in marks]),
        marks_top=_LOSS_TOP,
        alarms=[(alarms_top + 20 * at, line) for at, line in enumerate(alarms)],
        palette=charts.LINES,
    )
    return str(picture), full_height


def _labelled(marks: list[tuple[float, Mark]]) -> list[tuple[float, Mark, bool]]:
    """Each mark, and whether there is room to write its step above it."""
    found, free = [], _MARGIN + 40.0  # the chart's title comes first
    for left, mark in marks:
        half = _LETTER * len(str(mark.step)) / 2 + 4
        found.append((left, mark, left - half >= free))
        free = left + half if left - half >= free else free
    return found


def _panel(
    history: History, marks: list[Mark], chart: Chart, left: int, top: int, axis: int, width: int, height: int
) -> dict[str, Any]:
    first, last = charts.step_range(history)
    scale = width / (last - first)
    ticks = charts.step_ticks(history, max(5, width // 90))
    drawn = (
        _heat_map(chart, height)
        if chart.colours is None
        else _lines(chart, (chart.steps - first) * scale, height)
    )
    return {
        "chart": chart,
        "box": (left, top, axis, width, height),
        "steps": [(round((step - first) * scale), label) for step, label in ticks],
        "alarms": [round((mark.step - first) * scale, 1) for mark in marks if mark.is_alarm],
        **drawn,
    }


def _lines(chart: Chart, lefts: Any, height: int) -> dict[str, Any]:
    if chart.why_empty:
        return {}
    xs = np.rint(10 * lefts)
    ends = charts.label_levels(chart, _LINE_HEIGHT / height)
    lines = []
    for label, levels, colour, end in zip(chart.labels, chart.levels, chart.colours or [], ends, strict=True):
        # A line runs on over steps that did not use its layer, and breaks where it was not finite.
        known = ~np.isnan(levels)
        points = np.stack([xs[known], np.rint((1 - levels[known]) * 10 * height)], axis=1)
        finite = np.isfinite(levels[known])
        runs = [
            run for run in np.split(points, np.flatnonzero(np.diff(finite)) + 1) if np.isfinite(run).all()
        ]
        path = "".join(
            f"M{' '.join(map(str, run.astype(int).ravel().tolist()))}h0" for run in runs if len(run)
        )
        lines.append({"label": label, "path": path, "colour": colour, "y": round((1 - end) * height)})
    return {"lines": lines, "dots": len(xs) == 1}


def _heat_map(chart: Chart, height: int) -> dict[str, Any]:
    row = height / len(chart.labels)
    named = charts.named_rows(chart, height // (_LINE_HEIGHT - 1))
    return {
        "image": png_url(Image.fromarray(charts.pixels(chart)), compress_level=1),
        "rows": [(round((at + 0.5) * row, 1), chart.labels[at]) for at in named],
    }


def _macros() -> Any:
    return template("reports", "charts.html").module

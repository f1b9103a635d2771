"""The live picture of a monitor's charts. Matplotlib would be too slow for the training loop."""

from typing import Any

import numpy as np
from PIL import Image

from nbtensor.common.assets import template
from nbtensor.common.data_urls import data_url, png_url
from nbtensor.monitoring.history import History
from nbtensor.reports import charts
from nbtensor.reports.charts import Chart

#: In pixels: the picture, its heading, and a chart's plotting area.
_WIDTH, _HEADING, _PLOT_HEIGHT, _TALL_PLOT_HEIGHT = 940, 38, 150, 240
_LETTER, _LINE_HEIGHT, _AXIS, _MARGIN = 6.7, 13, 38, 16


def html(history: History) -> str:
    """An `<img>`, because JupyterLab strips inline SVG from a notebook that is not trusted."""
    picture, height = svg(history)
    source = data_url("image/svg+xml", picture.encode())
    words = ". ".join(filter(None, charts.headline(history)))
    return str(_macros().image(source, _WIDTH, height, words))


def svg(history: History) -> tuple[str, int]:
    """The picture, and its height."""
    found = charts.charts(history)
    height = _TALL_PLOT_HEIGHT if max(len(chart.labels) for chart in found) > 12 else _PLOT_HEIGHT
    names = _LETTER * max(6, *(len(label) for chart in found for label in ["", *chart.labels])) + 12
    axis = _AXIS if any(chart.colours is not None for chart in found) else 0
    width = round(_WIDTH / 2 - _MARGIN - axis - names - 8)
    last = charts.last_step(history)
    panels = [
        {
            "chart": chart,
            "left": at % 2 * _WIDTH // 2 + _MARGIN,
            "top": _HEADING + at // 2 * (height + 70) + 44,
            **(_heat_map if chart.colours is None else _lines)(chart, width, height, last),
        }
        for at, chart in enumerate(found)
    ]
    full_height = _HEADING + 2 * (height + 70) + 8
    picture = _macros().picture(
        size=(_WIDTH, full_height),
        plot=(axis, width, height),
        headline=charts.headline(history),
        panels=panels,
        steps=[(round(step / last * width), text) for step, text in charts.step_ticks(history)],
        alarm=round(history.alarm.step / last * width) if history.alarm else None,
        palette=charts.LINES,
    )
    return str(picture), full_height


def _lines(chart: Chart, width: int, height: int, last: int) -> dict[str, Any]:
    if chart.why_empty:
        return {}
    xs = np.rint(chart.steps * (10 * width / last))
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


def _heat_map(chart: Chart, width: int, height: int, last: int) -> dict[str, Any]:
    row = height / len(chart.labels)
    named = charts.named_rows(chart, height // (_LINE_HEIGHT - 1))
    return {
        "image": png_url(Image.fromarray(charts.pixels(chart)), compress_level=1),
        "rows": [(round((at + 0.5) * row, 1), chart.labels[at]) for at in named],
    }


def _macros() -> Any:
    return template("reports", "charts.html").module

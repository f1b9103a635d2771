"""A monitor's charts as a matplotlib figure."""

from typing import Any

import numpy as np
from matplotlib import get_backend, pyplot
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from nbtensor.monitoring.history import History
from nbtensor.reports import charts, charts_style
from nbtensor.reports.charts import Chart
from nbtensor.reports.charts_style import ALARM, AS_TEXT, GRID, MUTED, themed

#: A heat map grows until it has room to name so many rows.
_MAX_ROWS = 32


def figure(history: History) -> Figure:
    found = charts.charts(history)
    rows = [min(max(len(chart.labels) for chart in pair), _MAX_ROWS) for pair in (found[:2], found[2:])]
    heights = [2.4, *(max(2.4, 0.9 + 0.16 * count) for count in rows)]
    alarms = charts.alarm_lines(history, 150)
    made = charts_style.new_figure(11, sum(heights) + 0.2 * len(alarms))
    made.suptitle(" · ".join(filter(None, charts.headline(history))), fontsize=11, **AS_TEXT)
    grid, steps = made.add_gridspec(3, 2, height_ratios=heights), charts.step_range(history)
    places = grid[1, 0], grid[1, 1], grid[2, 0], grid[2, 1], grid[0, :]
    for place, chart in zip(places, [*found, charts.loss_chart(history)], strict=True):
        charts_style.style_axes(ax := made.add_subplot(place), chart.title, "left")
        if chart.why_empty:
            charts_style.show_message(ax, chart.why_empty)
            continue
        (_heat_map if chart.colours is None else _lines)(ax, chart, steps)
        ax.set_xticks(*zip(*charts.step_ticks(history), strict=True))
        ax.set_xlabel("\n".join(filter(None, ["step", chart.caption])), **AS_TEXT)
        ax.set_xlim(*steps)
        for mark in charts.marks(history):
            ax.axvline(mark.step, color=themed(ax, ALARM), linestyle="--", lw=1, clip_on=False, zorder=1)
    if alarms:
        below: dict[str, Any] = {
            "xy": (0, 0),
            "xycoords": "axes fraction",
            "xytext": (0, -34),
            "textcoords": "offset points",
        }
        ax.annotate("\n".join(alarms), **below, va="top", fontsize=9, color=themed(ax, ALARM), **AS_TEXT)
    if "inline" in get_backend():
        pyplot.close(made)  # or a notebook would show it twice: as the cell's result, and as an open figure
    return made


def _lines(ax: Axes, chart: Chart, _: tuple[int, int]) -> None:
    ax.set(yscale="log" if chart.is_logarithmic else "linear")
    ends = charts.label_levels(chart, 0.075)
    for label, levels, colour, end in zip(chart.labels, chart.levels, chart.colours or [], ends, strict=True):
        known, tint = ~np.isnan(levels), themed(ax, charts.LINES[colour])
        marker = "o" if np.isfinite(levels).sum() == 1 else ""
        numbers = chart.numbers(levels[known])
        ax.plot(chart.steps[known], numbers, color=tint, marker=marker, label=label, lw=1.3, clip_on=False)
        ax.text(1.02, end, label, transform=ax.transAxes, color=tint, va="center", fontsize=9, **AS_TEXT)
    ax.set_yticks(
        chart.numbers(np.array([level for level, _ in chart.ticks])), [text for _, text in chart.ticks]
    )
    ax.set_ylim(*chart.numbers(np.array([0.0, 1.0])))
    ax.minorticks_off()
    ax.grid(axis="y", color=themed(ax, GRID))


def _heat_map(ax: Axes, chart: Chart, steps: tuple[int, int]) -> None:
    extent = (*steps, len(chart.labels) - 0.5, -0.5)
    ax.imshow(charts.pixels(chart), aspect="auto", interpolation="nearest", extent=extent)
    rows = charts.named_rows(chart, _MAX_ROWS)
    ax.set_yticks(rows, [chart.labels[row] for row in rows], **AS_TEXT)
    ramp = ScalarMappable(cmap=LinearSegmentedColormap.from_list(chart.title, chart.ramp))
    bar = ax.figure.colorbar(ramp, ax=ax, aspect=30, pad=0.02)
    bar.set_ticks([level for level, _ in chart.ticks], labels=[text for _, text in chart.ticks])
    bar.ax.set_frame_on(False)
    bar.ax.tick_params(length=0, labelsize=9, labelcolor=themed(ax, MUTED))

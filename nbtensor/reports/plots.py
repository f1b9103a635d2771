"""A tape's gradients, drawn with matplotlib."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox

from nbtensor.common.stats import Kept, norm
from nbtensor.common.words import shorten
from nbtensor.recording import Op, Recording, Value
from nbtensor.recording.index import index_of
from nbtensor.reports import charts_style
from nbtensor.reports.charts_style import AS_TEXT, BACKWARD, FORWARD, GRID, themed

_MAX_LEAF_NAMES = 200
_NAMES_PER_INCH = 3


def plot_gradients(recording: Recording, ax: Axes | None = None) -> Axes:
    """Depth is the longest chain of ops from the inputs. A leaf stands at the first op that uses it."""
    points = _gradient_points(recording)
    ax = charts_style.axes_for(ax, 8, 4)
    charts_style.style_axes(ax, "Gradient norm by depth")
    if not points:
        charts_style.show_message(ax, "No gradients yet: call backward() or tape.gradient()")
        return ax
    depths, norms = np.array([point[1:] for point in points]).T
    is_leaf = np.array([not _is_intermediate(value) for value, *_ in points])
    drawable = np.isfinite(norms) & (norms > 0)
    size = 5 if len(points) < 200 else 2
    for label, chosen, pair, marker in (
        ("results", ~is_leaf, BACKWARD, "o"),
        ("leaves", is_leaf, FORWARD, "D"),
    ):
        if (shown := chosen & drawable).any():
            ax.plot(depths[shown], norms[shown], marker, ms=size, color=themed(ax, pair), label=label)
    if (shown := ~is_leaf & drawable).any():
        greatest = np.full(int(depths.max()) + 1, np.nan)
        np.fmax.at(greatest, depths[shown].astype(int), norms[shown])
        (known,) = np.nonzero(~np.isnan(greatest))
        ax.plot(known, greatest[known], color=themed(ax, BACKWARD), lw=1.2, alpha=0.5, zorder=1)
    ax.set(yscale="log", xlabel="depth, from the inputs to the loss", ylabel="norm")
    charts_style.mark_edge(ax, depths[norms == 0], "zero")
    charts_style.mark_edge(ax, depths[~np.isfinite(norms)], "NaN or infinite")
    _name_depths(ax, points)
    _name_leaves(ax, [point for point, shown in zip(points, is_leaf & drawable, strict=True) if shown])
    ax.grid(axis="y", color=themed(ax, GRID))
    ax.legend(loc="best", edgecolor=themed(ax, GRID), fontsize=9, handletextpad=0)
    return ax


def _gradient_points(recording: Recording) -> list[tuple[Value, int, float]]:
    """Each value that has a gradient, with its depth and that gradient's norm."""
    recording.update()
    depths: dict[Op | None, int] = {}
    for op in recording.ops:
        # A parameter has depth 0, even if an update on the tape made it.
        below = [depths.get(value.op, 0) for value in op.inputs if _is_intermediate(value)]
        depths[op] = 1 + max(below, default=0)
    points, users = [], index_of(recording).users
    for value in recording.values:
        if (size := norm(_gradient(value))) is not None:
            at = value.op if _is_intermediate(value) else next(iter(users[value]), None)
            points.append((value, depths.get(at, 0), size))
    return points


def _gradient(value: Value) -> Kept:
    value.recording.update()
    return value.gradients[max(value.gradients)].kept if value.gradients else None


def _is_intermediate(value: Value) -> bool:
    return value.op is not None and value.kind == "result" and value.requires_grad


def _name_depths(ax: Axes, points: list[tuple[Value, int, float]]) -> None:
    names = {depth: _tick_label(value) for value, depth, _ in points if _is_intermediate(value)}
    if not names:
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        return
    room = max(1.0, _NAMES_PER_INCH * ax.bbox.width / ax.figure.dpi)
    depths = sorted(names, reverse=True)[:: math.ceil(len(names) / room)][::-1]
    labels = [names[depth] for depth in depths]
    ax.set_xticks(depths, labels, rotation=40, ha="right", rotation_mode="anchor", **AS_TEXT)


def _name_leaves(ax: Axes, points: list[tuple[Value, int, float]]) -> None:
    """Write each name beside its dot where there is room, beginning with the greatest and the least norm."""
    ax.autoscale_view()
    ordered = sorted(points, key=lambda point: -point[2])
    taken: list[Bbox] = []
    for value, depth, size in (ordered[:1] + ordered[1:][-1:] + ordered[1:-1])[:_MAX_LEAF_NAMES]:
        name = shorten(value.name, 24, tail=23)
        x, y = ax.transData.transform((depth, size)) * 72 / ax.figure.dpi
        width, side = 5.0 * len(name), -1 if depth > sum(ax.get_xlim()) / 2 else 1
        box = Bbox.from_bounds(x - width * (side < 0) + 5 * side, y - 6, width, 12)
        if not any(map(box.overlaps, taken)):
            taken.append(box)
            place: dict[str, Any] = {"textcoords": "offset points", "ha": "left" if side > 0 else "right"}
            colour = themed(ax, FORWARD)
            ax.annotate(
                name, (depth, size), (5 * side, 0), **place, va="center", fontsize=8, color=colour, **AS_TEXT
            )


def _tick_label(value: Value) -> str:
    """A value's variable, or else the end of its module's path."""
    op = value.op
    name = op.module if op is not None and op.module and not value.name.isidentifier() else value.name
    return shorten(name, 24, tail=23 if op and name == op.module else 0)

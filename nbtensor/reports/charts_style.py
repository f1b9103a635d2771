"""The viewer's look for matplotlib axes, which otherwise follow the user's own style."""

from typing import Any, Literal

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from numpy.typing import NDArray

#: Keeps matplotlib from reading `$` and `_` in the user's names as mathematics.
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
#: For a light page and a dark one.
FORWARD, BACKWARD = ("#1662d4", "#7db3ff"), ("#e8690f", "#ffa45c")
ALARM, MUTED = ("#c4133f", "#ff8aa3"), ("#5b6472", "#a6aebc")
GRID, OUTLINE = ("#e2e5ea", "#30353f"), ("#c6ccd6", "#4a5160")


def themed(ax: Axes, pair: tuple[str, str]) -> str:
    """The first colour on a light background, and the second on a dark one."""
    return pair[sum(to_rgb(ax.get_facecolor())) < 1.5]


def new_figure(width: float, height: float) -> Figure:
    return pyplot.figure(figsize=(width, height), layout="constrained")


def style_axes(ax: Axes, title: str, loc: Literal["left"] | None = None) -> None:
    """With no `loc`, the title goes where `set_title` puts one, so that the user's own replaces it."""
    ax.set_title(title, loc=loc, fontsize=11, fontweight="bold", **AS_TEXT)
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.spines["bottom"].set_color(themed(ax, OUTLINE))
    ax.tick_params(which="both", color=themed(ax, OUTLINE), labelcolor=themed(ax, MUTED), labelsize=9)
    ax.tick_params(axis="y", which="both", length=0)
    ax.set_axisbelow(True)
    for label in ax.xaxis.label, ax.yaxis.label:
        label.set(color=themed(ax, MUTED), fontsize=9)


def show_message(ax: Axes, text: str) -> None:
    """Show a sentence in place of a plot."""
    ax.set_axis_off()
    ax.text(0.5, 0.5, text, transform=ax.transAxes, ha="center", color=themed(ax, MUTED), **AS_TEXT)


def axes_for(ax: object, width: float, height: float) -> Axes:
    """The user's axes, or else those of a new figure of this size."""
    if ax is None:
        return new_figure(width, height).add_subplot()
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, not {type(ax).__name__}.")
    return ax


def split(ax: Axes, down: int, across: int, count: int) -> list[Axes]:
    """So many axes on a grid in the room of these, which become the first."""
    if count == 1:
        return [ax]
    spec = ax.get_subplotspec()
    if spec is None:
        left, bottom, width, height = ax.get_position().bounds
        width, height = width / across, height / down
        size = width * (0.8 if across > 1 else 1), height * (0.7 if down > 1 else 1)
        boxes = [
            (left + at % across * width, bottom + (down - 1 - at // across) * height, *size)
            for at in range(count)
        ]
        ax.set_position(boxes[0])
        return [ax, *map(ax.figure.add_axes, boxes[1:])]
    gap = None if ax.figure.figure.get_layout_engine() else 0.75
    cells = spec.subgridspec(down, across, hspace=gap, wspace=gap)
    ax.set_subplotspec(cells[0])
    return [ax, *(ax.figure.add_subplot(cells[at]) for at in range(1, count))]


def mark_edge(ax: Axes, places: NDArray[np.generic], label: str) -> None:
    """Mark numbers that the scale cannot show: zero on the bottom edge, and NaN or infinity on the top."""
    if places.size:
        level, marker, pair = (0.0, "v", MUTED) if label == "zero" else (0.98, "X", ALARM)
        across = ax.get_xaxis_transform()
        levels = np.full(places.size, level)
        ax.plot(places, levels, marker, color=themed(ax, pair), label=label, transform=across, clip_on=False)

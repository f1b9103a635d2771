"""The viewer's look for matplotlib axes, which otherwise follow the user's own style."""

from typing import Any, Literal

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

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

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
RULE, OUTLINE = ("#e2e5ea", "#30353f"), ("#c6ccd6", "#4a5160")


def shade(ax: Axes, pair: tuple[str, str]) -> str:
    return pair[sum(to_rgb(ax.get_facecolor())) < 1.5]


def new_figure(width: float, height: float) -> Figure:
    return pyplot.figure(figsize=(width, height), layout="constrained")


def dress(ax: Axes, title: str, loc: Literal["left"] | None = None) -> None:
    """With no `loc`, the title goes where `set_title` puts one, so that the user's own replaces it."""
    ax.set_title(title, loc=loc, fontsize=11, fontweight="bold", **AS_TEXT)
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.spines["bottom"].set_color(shade(ax, OUTLINE))
    ax.tick_params(which="both", color=shade(ax, OUTLINE), labelcolor=shade(ax, MUTED), labelsize=9)
    ax.tick_params(axis="y", which="both", length=0)
    ax.set_axisbelow(True)
    for label in ax.xaxis.label, ax.yaxis.label:
        label.set(color=shade(ax, MUTED), fontsize=9)


def excuse(ax: Axes, text: str) -> None:
    """Say why there is nothing to draw."""
    ax.set_axis_off()
    ax.text(0.5, 0.5, text, transform=ax.transAxes, ha="center", color=shade(ax, MUTED), **AS_TEXT)

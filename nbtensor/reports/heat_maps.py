"""Matrices as matplotlib images, in the viewer's hues."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from torch import Tensor

from nbtensor.common import elements
from nbtensor.common.words import shorten, token_text
from nbtensor.reports.charts import NOT_FINITE
from nbtensor.reports.charts_style import AS_TEXT, MUTED, themed

Array = NDArray[np.float64]

#: For negative numbers, and for positive ones.
HUES = {"value": ("#de3e4c", "#2171e2"), "gradient": ("#7c52d6", "#ea6c0a")}
MAX_CELLS = 256
_MAX_WRITTEN, _MAX_LABELS = 8, 40


def as_array(tensor: Tensor) -> Array:
    return elements.ordered(tensor.cpu()).double().numpy()


def scaled_down(matrices: Tensor, most: int = MAX_CELLS) -> tuple[Array, tuple[int, int]]:
    """At most so many cells to a side, and the rows and columns that each is the largest of."""
    block = math.ceil(matrices.size(-2) / most), math.ceil(matrices.size(-1) / most)
    return as_array(elements.pooled(matrices, block)), block


def draw_matrix(
    ax: Axes,
    cells: Array,
    block: tuple[int, int],
    role: str,
    limits: tuple[float, float],
    written: bool = True,
) -> AxesImage:
    """`limits` are from 0 or are symmetric. If `written`, a small matrix has its numbers on it."""
    (negative, positive), (low, limit) = HUES[role], limits
    colours = [*[negative] * (low < 0), ax.get_facecolor(), positive]
    rows, columns = np.multiply(cells.shape, block)
    image = ax.imshow(
        np.ma.masked_invalid(cells),
        cmap=LinearSegmentedColormap.from_list(role, colours, N=255).with_extremes(bad=NOT_FINITE),
        vmin=low,
        vmax=limit,
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, columns - 0.5, rows - 0.5, -0.5),
    )
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_locator(MaxNLocator("auto", integer=True))
    if written and max(rows, columns) <= _MAX_WRITTEN:
        for (row, column), number in np.ndenumerate(cells):
            ink = "black" if not math.isfinite(number) else "white" if abs(number) > 0.7 * limit else None
            text = f"{number:.{3 if columns < 5 else 2}g}"
            if 0 < abs(number) < 0.01 and columns > 3:  # its leading zeros would run into the next cell
                text = f"{number:.0e}".replace("e-0", "e-")
            ax.text(column, row, text, ha="center", va="center", fontsize=9 if columns < 6 else 7, color=ink)
    return image


def add_key(ax: Axes, image: AxesImage) -> None:
    """An end of the scale that some cells go beyond is pointed."""
    cells, (low, high) = np.ma.masked_invalid(image.get_array()).compressed(), image.get_clim()  # type: ignore[arg-type]
    ends: tuple[Literal["neither", "min", "max", "both"], ...] = ("neither", "min", "max", "both")
    extend = ends[int((cells < low).any()) + 2 * int((cells > high).any())]
    bar = ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.035, 1)), extend=extend)
    bar.ax.set_frame_on(False)
    bar.ax.tick_params(length=0, labelsize=9, labelcolor=themed(ax, MUTED))


def name_axis(axis: Axis, name: str, labels: Sequence[str] | None, ticks: bool = True) -> None:
    """Labels replace the indices if there is room for all of them."""
    axis.set_label_text(name, **AS_TEXT)
    if not ticks:
        axis.set_ticks([])
    elif labels and len(labels) <= _MAX_LABELS:
        texts = [shorten(token_text(label).strip() or label, 16) for label in labels]
        turn = 90 if axis is axis.axes.xaxis and sum(map(len, texts)) > 24 else 0
        axis.set_ticks(
            range(len(texts)), texts, fontsize=8 if len(texts) <= 24 else 6, rotation=turn, **AS_TEXT
        )

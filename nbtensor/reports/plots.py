"""A value, and a tape's gradients, drawn with matplotlib."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox
from numpy.typing import NDArray
from torch import Tensor

from nbtensor.common import elements
from nbtensor.common.stats import Kept, Sketch, count_nonfinite, norm
from nbtensor.common.words import shape_text, shorten
from nbtensor.recording import Op, Recording, Value, lookup
from nbtensor.recording.graph import uninitialised_text
from nbtensor.recording.index import index_of
from nbtensor.reports import charts_style
from nbtensor.reports.charts import NOT_FINITE
from nbtensor.reports.charts_style import ALARM, AS_TEXT, BACKWARD, FORWARD, GRID, MUTED, themed

Array = NDArray[np.float64]

#: The viewer's hues: for a line, and for a heat map's negative and positive ends.
_HUES = {"value": (FORWARD, "#de3e4c", "#2171e2"), "gradient": (BACKWARD, "#7c52d6", "#ea6c0a")}
_MAX_CELLS, _MAX_POINTS, _MAX_BARS, _MAX_WRITTEN = 256, 2048, 40, 8
_MAX_LEAF_NAMES = 200
_NAMES_PER_INCH = 3


def plot_value(value: Value, ax: Axes | None = None) -> Axes:
    """Draws the value on the axes, and its gradient beside it or under it, in the room that the axes had."""
    gradient = _gradient(value)
    tensors = {"value": value.kept} | ({} if gradient is None else {"gradient": gradient})
    is_flat = sum(size > 1 for size in value.shape) <= 1
    if value.shape.numel() == 1:
        ax = _axes(ax, 4.5, 1.9)
        _scalars(ax, value, tensors)
        return ax
    ax = _axes(ax, *((7, 2.2 * len(tensors)) if is_flat else (4.6 * len(tensors), 3.8)))
    panels = [ax] if len(tensors) == 1 else _halves(ax, is_flat)
    for panel, (role, kept) in zip(panels, tensors.items(), strict=True):
        tensor = kept.thumbnail if isinstance(kept, Sketch) else kept
        title = f"{'∇ ' * (role == 'gradient')}{shorten(value.name, 32)}"
        reason = _why_missing(value, role) if tensor is None else elements.why_unreadable(tensor)
        if tensor is None or reason:
            charts_style.style_axes(panel, title)
            charts_style.show_message(panel, f"Nothing to draw: {reason}")
            continue
        cells, block, notes = _cells(tensor, is_flat)
        if isinstance(kept, Sketch):
            block, notes = kept.block, ["thumbnail only"]
        if role == "value" and value.uninitialised:
            notes.append(uninitialised_text(value))
        charts_style.style_axes(panel, title)
        (_vector if is_flat else _matrix)(panel, cells, block, role)
        shape = shape_text(value.shape) + " elements" * (len(value.shape) == 1)
        panel.set_xlabel(" · ".join([shape, *notes]))
    return ax


def plot_gradients(recording: Recording, ax: Axes | None = None) -> Axes:
    """Depth is the longest chain of ops from the inputs. A leaf stands at the first op that uses it."""
    points = _gradient_points(recording)
    ax = _axes(ax, 8, 4)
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
    _mark_edge(ax, depths[norms == 0], "zero")
    _mark_edge(ax, depths[~np.isfinite(norms)], "NaN or infinite")
    _name_depths(ax, points)
    _name_leaves(ax, [point for point, shown in zip(points, is_leaf & drawable, strict=True) if shown])
    ax.grid(axis="y", color=themed(ax, GRID))
    ax.legend(loc="best", edgecolor=themed(ax, GRID), fontsize=9, handletextpad=0)
    return ax


def _why_missing(value: Value, role: str) -> str:
    if role == "value" and value.uninitialised:
        return uninitialised_text(value)
    return lookup.why_missing(value, lookup.has_only_shapes(value.recording))


def _axes(ax: object, width: float, height: float) -> Axes:
    if ax is None:
        return charts_style.new_figure(width, height).add_subplot()
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, not {type(ax).__name__}.")
    return ax


def _halves(ax: Axes, stacked: bool) -> list[Axes]:
    """Split the axes in two. The original becomes the first half."""
    spec = ax.get_subplotspec()
    if spec is None:
        left, bottom, width, height = ax.get_position().bounds
        ax.set_position((left, bottom, 0.42 * width, height))
        return [ax, ax.figure.add_axes((left + 0.55 * width, bottom, 0.42 * width, height))]
    laid_out = ax.figure.figure.get_layout_engine() is not None
    gap = None if laid_out else 0.75
    halves = spec.subgridspec(2, 1, hspace=gap) if stacked else spec.subgridspec(1, 2, wspace=gap)
    ax.set_subplotspec(halves[0])
    return [ax, ax.figure.add_subplot(halves[1])]


def _scalars(ax: Axes, value: Value, tensors: dict[str, Kept]) -> None:
    charts_style.style_axes(ax, shorten(value.name, 40))
    for row, (role, tensor) in enumerate(tensors.items()):
        colour, text, length = themed(ax, _HUES[role][0]), _why_missing(value, role), 0.0
        if isinstance(tensor, Tensor) and not elements.why_unreadable(tensor):
            number = elements.readable(tensor).item()
            text, length = f"{number:.4g}", abs(number) if isinstance(number, complex) else float(number)
        if not math.isfinite(length):
            colour, length = themed(ax, ALARM), 0.0
        ax.bar_label(ax.barh(row, length, 0.55, color=colour), [text], padding=5, color=colour)
    ax.set_yticks(range(len(tensors)), list(tensors))
    ax.set_ylim(len(tensors) - 0.4, -0.6)
    ax.axvline(0, color=themed(ax, MUTED), lw=0.8)
    ax.use_sticky_edges = False
    ax.margins(x=0.3)


def _cells(tensor: Tensor, is_flat: bool) -> tuple[Array, tuple[int, int], list[str]]:
    """A matrix small enough to draw, the elements that each cell stands for, and what a reader must know."""
    tensor = elements.readable(tensor)
    notes = ["magnitudes"] * tensor.is_complex()
    index: Sequence[int] = ()
    if tensor.is_sparse:
        index = [0] * (tensor.ndim - 2)
        notes += ["first matrix"] * bool(index)
    elif is_flat:
        tensor = tensor.flatten()
    else:
        tensor = tensor.squeeze()
        notes += ["matrices stacked"] * (tensor.ndim > 2)
        tensor = tensor.flatten(0, -2)
    rows, columns = elements.matrix_shape(tensor.shape)
    most = _MAX_POINTS if is_flat else _MAX_CELLS
    grid = elements.grid(tensor, index, range(rows), range(columns), (most, most))
    if grid.block != (1, 1):
        notes.append(f"largest of every {math.prod(grid.block):,}")
    if nonfinite := sum(count_nonfinite(tensor)):
        notes.append(f"{nonfinite:,} NaN or infinite")
    return elements.ordered(grid.cells.cpu()).double().numpy(), grid.block, notes


def _vector(ax: Axes, cells: Array, block: tuple[int, int], role: str) -> None:
    numbers, colour = cells.ravel(), themed(ax, _HUES[role][0])
    places, finite = np.arange(numbers.size) * math.prod(block), np.isfinite(numbers)
    if numbers.size <= _MAX_BARS:
        ax.bar(places, np.where(finite, numbers, 0), 0.7, color=colour)
    else:
        ax.plot(places, numbers, color=colour, lw=1)
    _mark_edge(ax, places[~finite], "NaN or infinite")
    ax.axhline(0, color=themed(ax, MUTED), lw=0.8)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    ax.grid(axis="y", color=themed(ax, GRID))


def _matrix(ax: Axes, cells: Array, block: tuple[int, int], role: str) -> None:
    _, negative, positive = _HUES[role]
    ramp = LinearSegmentedColormap.from_list(role, [negative, ax.get_facecolor(), positive], N=255)
    limit = float(np.abs(cells[np.isfinite(cells)]).max(initial=0)) or 1.0
    rows, columns = np.multiply(cells.shape, block)
    image = ax.imshow(
        np.ma.masked_invalid(cells),
        cmap=ramp.with_extremes(bad=NOT_FINITE),
        vmin=-limit,
        vmax=limit,
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, columns - 0.5, rows - 0.5, -0.5),
    )
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_locator(MaxNLocator("auto", integer=True))
    if max(rows, columns) <= _MAX_WRITTEN:
        for (row, column), number in np.ndenumerate(cells):
            ink = "black" if not math.isfinite(number) else "white" if abs(number) > 0.7 * limit else None
            text = f"{number:.{3 if columns < 5 else 2}g}"
            if 0 < abs(number) < 0.01 and columns > 3:  # its leading zeros would run into the next cell
                text = f"{number:.0e}".replace("e-0", "e-")
            ax.text(column, row, text, ha="center", va="center", fontsize=9 if columns < 6 else 7, color=ink)
    bar = ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.035, 1)))
    bar.ax.set_frame_on(False)
    bar.ax.tick_params(length=0, labelsize=9, labelcolor=themed(ax, MUTED))


def _mark_edge(ax: Axes, places: NDArray[np.generic], label: str) -> None:
    """Mark numbers that the scale cannot show: zero on the bottom edge, and NaN or infinity on the top."""
    if places.size:
        level, marker, pair = (0.0, "v", MUTED) if label == "zero" else (0.98, "X", ALARM)
        across = ax.get_xaxis_transform()
        levels = np.full(places.size, level)
        ax.plot(places, levels, marker, color=themed(ax, pair), label=label, transform=across, clip_on=False)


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

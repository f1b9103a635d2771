"""A value and its gradient, drawn with matplotlib."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from nbtensor.axes import Meaning, meaning_of
from nbtensor.common import elements, layouts
from nbtensor.common.stats import Kept, Sketch, count_nonfinite, stats
from nbtensor.common.words import shape_text, shorten, token_text
from nbtensor.recording import Value, lookup
from nbtensor.recording.graph import uninitialised_text
from nbtensor.reports import charts_style, heat_maps
from nbtensor.reports.charts import NOT_FINITE
from nbtensor.reports.charts_style import ALARM, AS_TEXT, BACKWARD, FORWARD, GRID, MUTED, themed
from nbtensor.reports.heat_maps import Array, as_array

_LINES = {"value": FORWARD, "gradient": BACKWARD}
_MAX_POINTS, _MAX_BARS, _MAX_TILES, _MAX_RANKED, _MAX_TOKENS = 2048, 40, 64, 10, 200


def plot_value(value: Value, ax: Axes | None = None) -> Axes:
    """Draws the value on the axes, and its gradient beside it or under it, in the room that the axes had."""
    value.recording.update()
    gradient = value.gradients[max(value.gradients)].kept if value.gradients else None
    tensors = {"value": value.kept} | ({} if gradient is None else {"gradient": gradient})
    if value.shape.numel() == 1:
        ax = charts_style.axes_for(ax, 4.5, 1.9)
        _scalars(ax, value, tensors)
        return ax
    meaning = meaning_of(value)
    is_flat = sum(size > 1 for size in value.shape) <= 1 and not any(meaning.labels)
    ax = charts_style.axes_for(ax, *((7, 2.2 * len(tensors)) if is_flat else (4.6 * len(tensors), 3.8)))
    panels = charts_style.split(ax, *((len(tensors), 1) if is_flat else (1, len(tensors))), len(tensors))
    for panel, (role, kept) in zip(panels, tensors.items(), strict=True):
        tensor = kept.thumbnail if isinstance(kept, Sketch) else kept
        charts_style.style_axes(panel, f"{'∇ ' * (role == 'gradient')}{shorten(value.name, 32, tail=24)}")
        reason = _why_missing(value, role) if tensor is None else elements.why_unreadable(tensor)
        if tensor is None or reason:
            charts_style.show_message(panel, f"Nothing to draw: {reason}")
            continue
        tensor = elements.readable(tensor)
        if isinstance(kept, Sketch):
            _plain(panel, as_array(tensor), kept.block, role)
            notes = ["thumbnail only"]
        else:
            notes = _draw(panel, tensor, meaning, role, value.data) + ["magnitudes"] * tensor.is_complex()
        if nonfinite := sum(count_nonfinite(kept)):
            notes.append(f"{nonfinite:,} NaN or infinite")
        if role == "value" and value.uninitialised:
            notes.append(uninitialised_text(value))
        panel.set_xlabel(_caption(meaning, notes), **AS_TEXT)
    return ax


def _caption(meaning: Meaning, notes: list[str]) -> str:
    if not any(meaning.names):
        return " · ".join([shape_text(meaning.shape) + " elements" * (len(meaning.shape) == 1), *notes])
    sizes = (f"{name or ''} {size}".strip() for name, size in zip(meaning.names, meaning.shape, strict=True))
    return "\n".join(filter(None, (" × ".join(sizes), " · ".join(notes))))


def _draw(ax: Axes, tensor: Tensor, meaning: Meaning, role: str, data: Tensor | None) -> list[str]:
    """Returns what a reader must know about the picture."""
    is_known = meaning.plane or meaning.is_attention or any(meaning.labels)
    if tensor.is_sparse or tensor.shape != meaning.shape or not is_known:
        cells, block, notes = _stacked(tensor)
        _plain(ax, cells, block, role)
        return notes
    layout, heads, text = meaning.layout, meaning.axes("head"), meaning.text_axis()
    if meaning.is_attention and heads and meaning.shape[heads[0]] > 1:
        layout = (*layout[: heads[0]], "tiles", *layout[heads[0] + 1 :])
    is_ids = tensor.dtype in (torch.int32, torch.int64)
    if text is not None and (role == "gradient" or is_ids) and meaning.shape[text] <= _MAX_TOKENS:
        layout = meaning.layout_of_text(("norm",) * len(layout))
        others = [
            n for n, use in enumerate(layout) if isinstance(use, str) and n != text and tensor.size(n) > 1
        ]
        numbers = as_array(layouts.along(tensor, layout, text, "norm"))
        notes = _text(ax, meaning.labels_along(text, layout) or (), None if is_ids else numbers, role)
        notes += [f"norm over {', '.join(map(meaning.title, others))}"] * bool(others)
    else:
        tiles = layouts.arranged(tensor, layout)
        if meaning.plane or "tiles" in layout:
            notes = _tiles(ax, tensor, meaning, layout, role, data)
        else:
            notes = _labelled(ax, tiles[0, 0], meaning, layout, role)
    sliced = [n for n, use in enumerate(layout) if isinstance(use, int) and meaning.shape[n] > 1]
    return [f"{meaning.title(axis)} = {layout[axis]}" for axis in sliced] + notes


def _stacked(tensor: Tensor) -> tuple[Array, tuple[int, int], list[str]]:
    """All of a tensor as one matrix small enough to draw, and the elements that each cell stands for."""
    notes: list[str] = []
    index: Sequence[int] = ()
    is_flat = sum(size > 1 for size in tensor.shape) <= 1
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
    most = _MAX_POINTS if is_flat else heat_maps.MAX_CELLS
    grid = elements.grid(tensor, index, range(rows), range(columns), (most, most))
    return as_array(grid.cells), grid.block, notes + _pooling(grid.block)


def _pooling(block: tuple[int, int]) -> list[str]:
    return [f"largest of every {math.prod(block):,}"] * (block != (1, 1))


def _plain(ax: Axes, cells: Array, block: tuple[int, int], role: str) -> None:
    if min(cells.shape) == 1:
        _vector(ax, cells, block, role)
    else:
        limit = _limit(cells)
        heat_maps.add_key(ax, heat_maps.draw_matrix(ax, cells, block, role, (-limit, limit)))


def _limit(cells: Array) -> float:
    return layouts.trimmed_limit(cells) or 1.0


def _labelled(ax: Axes, matrix: Tensor, meaning: Meaning, layout: layouts.Layout, role: str) -> list[str]:
    across = meaning.labels_along(layout.index("columns"), layout)
    if len(matrix) == 1 and across and len(across) > _MAX_BARS:
        numbers = as_array(matrix[0])
        order = np.argsort(-(numbers if role == "value" else np.abs(numbers)), kind="stable")[:_MAX_RANKED]
        order = order if role == "value" else order[numbers[order] != 0]
        ax.barh(
            range(len(order)),
            np.nan_to_num(numbers[order], posinf=0, neginf=0),
            color=themed(ax, _LINES[role]),
        )
        heat_maps.name_axis(ax.yaxis, "", [across[at] for at in order])
        ax.set_ylim(_MAX_RANKED - 0.4, -0.6)
        return ["the greatest" if role == "value" else "the largest in magnitude"]
    cells, block = heat_maps.scaled_down(matrix)
    _plain(ax, cells, block, role)
    heat_maps.name_axis(ax.xaxis, "", across)
    if "rows" in layout and len(matrix) > 1:
        rows = layout.index("rows")
        heat_maps.name_axis(ax.yaxis, meaning.title(rows), meaning.labels_along(rows, layout))
    return _pooling(block)


def _tiles(
    ax: Axes, tensor: Tensor, meaning: Meaning, layout: layouts.Layout, role: str, data: Tensor | None
) -> list[str]:
    """An image, with its gradient over it; or a grid of channels, filters or heads."""
    every = layouts.arranged(tensor, layout)
    tiles, notes = every[:_MAX_TILES], []
    across = math.ceil(math.sqrt(len(tiles)))
    most = 2 * heat_maps.MAX_CELLS // across
    is_overlay = meaning.is_image and role == "gradient"
    shown = (None if data is None else elements.dense(data)) if is_overlay else tensor
    found = stats(shown) if meaning.is_image or "colour" in layout else None
    is_pixels = found is not None
    if shown is not None and found is not None:
        limit = layouts.colour_limit(shown)
        ends = layouts.pixel_range(found.min, found.max) if meaning.is_image else (-limit, limit)
        images = layouts.pixels(layouts.arranged(shown, layout)[:_MAX_TILES], *ends, most)
        sheet, size = layouts.as_grid(images, across, 255), images.shape[1:3]
        if is_overlay:
            sheet = (sheet.mean(-1, keepdims=True) * 0.6).astype(np.uint8).repeat(3, -1)
        ax.imshow(sheet, interpolation="nearest")
    if is_overlay or not is_pixels:
        cells, block = heat_maps.scaled_down(elements.largest(tiles, [1])[:, 0], 75 if is_overlay else most)
        limit, size = _limit(cells), cells.shape[1:3]
        notes += _pooling(block) + ["magnitudes"] * is_pixels
        if is_pixels:
            hue = heat_maps.HUES[role][1]
            ramp = LinearSegmentedColormap.from_list(role, [to_rgba(hue, 0), to_rgba(hue)])
            over = np.ma.masked_invalid(np.abs(cells[0]))
            options = {"extent": ax.images[0].get_extent(), "interpolation": "nearest"}
            image = ax.imshow(over, ramp.with_extremes(bad=NOT_FINITE), vmin=0, vmax=limit, **options)  # type: ignore[arg-type]
        else:
            grid = layouts.as_grid(cells, across, 0.0)
            image = heat_maps.draw_matrix(ax, grid, (1, 1), role, (-limit, limit), written=len(tiles) == 1)
        heat_maps.add_key(ax, image)
    ax.set(aspect="equal" if 0.2 < size[0] / size[1] < 5 else "auto", xticks=[], yticks=[])
    ax.spines["bottom"].set_visible(False)
    if "tiles" in layout:
        axis = layout.index("tiles")
        dead = layouts.dead_positions(tensor, axis)
        _mark_tiles(ax, len(tiles), across, size, dead)
        notes += [f"the first {len(tiles)} of {meaning.title(axis)}"] * (len(tiles) < len(every))
        notes += [f"{len(dead)} dead"] * bool(dead)
    return notes


def _mark_tiles(ax: Axes, count: int, across: int, size: Sequence[int], dead: list[int]) -> None:
    """Rules between the tiles, the number of each row's first, and a cross on each dead one."""
    height, width = size[0] + 1, size[1] + 1
    starts = range(0, count, across)
    ax.set_yticks([(at // across + 0.5) * height - 1 for at in starts], map(str, starts))
    for row in range(1, len(starts)):
        ax.axhline(row * height - 1, color=themed(ax, GRID), lw=0.8)
    for column in range(1, across):
        ax.axvline(column * width - 1, color=themed(ax, GRID), lw=0.8)
    if shown := [at for at in dead if at < count]:
        rows, columns = np.divmod(shown, across)
        x, y = (columns + 0.5) * width - 1, (rows + 0.5) * height - 1
        ax.plot(x, y, "x", color=themed(ax, ALARM), ms=80 / across, label="dead", scalex=False, scaley=False)


def _text(ax: Axes, tokens: Sequence[str], numbers: Array | None, role: str) -> list[str]:
    """Tokens in lines of a fixed-width font, each on the colour of its number."""
    words = [shorten(token_text(token).strip(), 20) or "␣" for token in tokens]
    letters = max(40, math.ceil(math.sqrt(4 * sum(len(word) + 1 for word in words))))
    # In points. A letter is 0.6 of the font's size wide.
    size = min(ax.bbox.width / ax.figure.dpi * 72 / (0.6 * letters), 14)
    peak = 0.0 if numbers is None else float(np.abs(numbers[np.isfinite(numbers)]).max(initial=0))
    line = column = 0
    for at, word in enumerate(words):
        if column + len(word) > letters:
            line, column = line + 1, 0
        number = 0.0 if numbers is None else float(numbers[at])
        hue = heat_maps.HUES[role][number > 0]
        colour = to_rgba(hue, 0.7 * abs(number) / (peak or 1)) if math.isfinite(number) else NOT_FINITE
        box = {"facecolor": colour, "edgecolor": "none", "pad": 0.2 * size}
        place = 0.6 * size * column, -1.9 * size * (line + 1)
        style = {"family": "monospace", "fontsize": size, "bbox": box, "in_layout": False, **AS_TEXT}
        ax.annotate(word, (0, 1), place, "axes fraction", "offset points", **style)
        column += len(word) + 1
    ax.set(xticks=[], yticks=[])
    return [f"strongest colour {peak:.3g}"] * (numbers is not None)


def _why_missing(value: Value, role: str) -> str:
    if role == "value" and value.uninitialised:
        return uninitialised_text(value)
    return lookup.why_missing(value, lookup.has_only_shapes(value.recording))


def _scalars(ax: Axes, value: Value, tensors: dict[str, Kept]) -> None:
    charts_style.style_axes(ax, shorten(value.name, 40))
    for row, (role, tensor) in enumerate(tensors.items()):
        colour, text, length = themed(ax, _LINES[role]), _why_missing(value, role), 0.0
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


def _vector(ax: Axes, cells: Array, block: tuple[int, int], role: str) -> None:
    numbers, colour = cells.ravel(), themed(ax, _LINES[role])
    places, finite = np.arange(numbers.size) * math.prod(block), np.isfinite(numbers)
    if numbers.size <= _MAX_BARS:
        ax.bar(places, np.where(finite, numbers, 0), 0.7, color=colour)
    else:
        ax.plot(places, numbers, color=colour, lw=1)
    charts_style.mark_edge(ax, places[~finite], "NaN or infinite")
    ax.axhline(0, color=themed(ax, MUTED), lw=0.8)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    ax.grid(axis="y", color=themed(ax, GRID))

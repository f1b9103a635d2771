"""Attention weights, drawn with matplotlib."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from torch import Tensor

from nbtensor.axes import Meaning
from nbtensor.common.words import shorten
from nbtensor.reports import charts_style, heat_maps


def plot_attention(
    weights: Tensor, meaning: Meaning, name: str, example: int, heads: Sequence[int], ax: Axes | None
) -> Axes:
    """A panel for each head, in the room that the axes had. They become the first panel."""
    across = min(len(heads), max(4, math.ceil(math.sqrt(len(heads)))))
    down, side = math.ceil(len(heads) / across), 4.6 if len(heads) == 1 else 2.7
    is_own_figure = ax is None
    ax = charts_style.axes_for(ax, side * across + 1, side * down + 0.8)
    panels = charts_style.split(ax, down, across, len(heads))
    of_example = f", example {example}" * (len(weights) > 1)
    if is_own_figure:
        ax.figure.suptitle(shorten(name, 48) + of_example, fontweight="bold", **charts_style.AS_TEXT)
    for at, (panel, head) in enumerate(zip(panels, heads, strict=True)):
        layout, labels = (example, head, "rows", "columns"), meaning.labels[1]
        charts_style.style_axes(panel, f"head {labels.rows[0][head] if labels else head}")
        cells, block = heat_maps.scaled_down(weights[example, head])
        image = heat_maps.draw_matrix(panel, cells, block, "value", limits=(0, 1), written=len(heads) == 1)
        is_left, is_bottom = at % across == 0, at + across >= len(heads)
        heat_maps.name_axis(panel.yaxis, "query" * is_left, meaning.labels_along(2, layout), is_left)
        heat_maps.name_axis(panel.xaxis, "key" * is_bottom, meaning.labels_along(3, layout), is_bottom)
        if at == across - 1:
            heat_maps.add_key(panel, image)
    return ax

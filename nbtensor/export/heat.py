"""A preview as a heat map, in the hues of extension/src/viewer/tensor/heat.ts."""

import base64
import io

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from nbtensor.export.blocks import Block, beside, drawn, label, lines_of, stacked
from nbtensor.export.shapes import MUTED, OUTLINE, Area, Paint, Rectangle
from nbtensor.export.text_metrics import SMALL
from nbtensor.view.preview import INFINITE, NAN, ZERO, heat
from nbtensor.view.schema import Preview

#: For negative numbers, and for positive ones.
_HUES = {
    "data": ((222, 62, 76), (33, 113, 226)),
    "gradient": ((124, 82, 214), (234, 108, 10)),
    "tangent": ((186, 120, 30), (8, 150, 140)),
}
#: How many shades each hue has. Fewer make a smaller file.
_SHADES = 14
_GREY, _YELLOW, _BLACK = range(2 * _SHADES + 1, 2 * _SHADES + 4)
#: Each side is scaled up to this. Some SVG readers smooth images, which would blur large cells together.
_MIN_PIXELS = 40
_COARSE_CELLS = 10


def heat_map(preview: Preview, role: str, faded: bool = False) -> Image.Image:
    """Infinity is yellow, and NaN a yellow and black check. A dead channel is grey."""
    if "image" in preview:
        return Image.open(io.BytesIO(base64.b64decode(preview["image"]))).convert("RGB")
    cells = preview.get("cells") or heat(_matrix(preview))["cells"]
    codes = np.frombuffer(base64.b64decode(cells), np.uint8).reshape(preview["rows"], preview["columns"])
    dead = np.zeros(codes.shape, bool)
    for top, left, height, width in preview.get("dead", ()):
        dead[top : top + height, left : left + width] = True
    for axis, length in enumerate(codes.shape):
        codes, dead = (each.repeat(2 * -(-_MIN_PIXELS // (2 * length)), axis) for each in (codes, dead))
    rows, columns = np.indices(codes.shape)
    half_cells = rows * 2 * preview["rows"] // len(rows) + columns * 2 * preview["columns"] // rows.shape[1]
    dark = half_cells % 2 == 1
    shades = np.where(codes >= INFINITE, _YELLOW, np.where(dead, _GREY, np.rint(codes / ZERO * _SHADES)))
    image = Image.fromarray(np.where((codes == NAN) & dark, _BLACK, shades).astype(np.uint8))
    colours = _colours(np.linspace(-1, 1, 2 * _SHADES + 1) * (0.45 if faded else 1), role)
    image.putpalette([*colours.flatten().tolist(), 204, 207, 211, 255, 214, 0, 0, 0, 0])
    return image


def limit_of(preview: Preview) -> float | None:
    """The magnitude that has the darkest shade. An image has its own colours, and so none."""
    if "image" in preview:
        return None
    return (preview if "cells" in preview else heat(_matrix(preview))).get("limit")


def heat_key(roles: list[str], room: float) -> Block:
    """What the shades mean, for each role that has heat maps."""
    entries = []
    for role in roles:
        colours = ("#" + bytes(colour).hex() for colour in _colours(np.linspace(-1, 1, 7), role).tolist())
        swatches = [Rectangle(Area(at * 9, 0, 9, 10), 0, Paint(fill)) for at, fill in enumerate(colours)]
        bar = drawn(63, 10, [*swatches, Rectangle(Area(0, 0, 63, 10), 0, Paint(stroke=OUTLINE))], 9)
        name = "value" if role == "data" else role
        entries.append(beside([label(f"{name}  −", SMALL, MUTED), bar, label("+", SMALL, MUTED)], 4))
    entries.append(label("White is 0, and the darkest shade is at the ± under each map.", SMALL, MUTED))
    return stacked(lines_of(entries, room, 20))


def _colours(levels: NDArray[np.float64], role: str) -> NDArray[np.int64]:
    """Red, green and blue for each level from -1 to 1."""
    levels = levels[:, None]
    colours = 255 - abs(levels) * (255 - np.where(levels < 0, *_HUES[role]))
    return np.array(colours.round(), np.int64)


def coarse(image: Image.Image) -> Image.Image:
    """A heat map in few bytes. Each block takes its strongest shade, so that a NaN still shows."""
    if image.mode == "RGB":
        return image.resize((2 * _COARSE_CELLS,) * 2)
    shades = np.asarray(image).astype(int)
    for axis in 0, 1:
        blocks = np.array_split(shades, _COARSE_CELLS, axis)
        strongest = (
            np.take_along_axis(b, abs(b - _SHADES).argmax(axis, keepdims=True), axis) for b in blocks
        )
        shades = np.concatenate(list(strongest), axis)
    smaller = Image.fromarray(shades.astype(np.uint8))
    smaller.putpalette(image.getpalette() or [])
    return min(smaller, image, key=_png_size)


def _png_size(image: Image.Image) -> int:
    image.save(png := io.BytesIO(), "png", optimize=True)
    return png.tell()


def _matrix(preview: Preview) -> torch.Tensor:
    numbers = [abs(complex(*map(float, n))) if isinstance(n, list) else float(n) for n in preview["numbers"]]
    return torch.tensor(numbers, dtype=torch.float64, device="cpu").view(preview["rows"], preview["columns"])

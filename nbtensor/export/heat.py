"""A glance as a heat map, in the hues of extension/src/viewer/tensor/heat.ts."""

import base64
import io

import numpy as np
import torch
from PIL import Image

from nbtensor.view.elements import Json
from nbtensor.view.preview import INFINITE, NAN, ZERO, heat

#: For negative numbers, and for positive ones.
_HUES = {
    "forward": ((222, 62, 76), (33, 113, 226)),
    "backward": ((124, 82, 214), (234, 108, 10)),
    "tangent": ((186, 120, 30), (8, 150, 140)),
}
#: So many shades of each hue. Fewer make a smaller file.
_SHADES = 14
_YELLOW, _BLACK = 2 * _SHADES + 1, 2 * _SHADES + 2
#: Some readers of SVG smooth an image, which would blur a few large cells into one another.
_MIN_PIXELS = 40
_COARSE_CELLS = 10


def heat_map(glance: Json, phase: str, faded: bool = False) -> Image.Image:
    """Infinity is yellow, and NaN a yellow and black check."""
    cells = glance.get("cells") or heat(_matrix(glance))["cells"]
    codes = np.frombuffer(base64.b64decode(cells), np.uint8).reshape(glance["rows"], glance["columns"])
    for axis, length in enumerate(codes.shape):
        codes = codes.repeat(2 * -(-_MIN_PIXELS // (2 * length)), axis)
    rows, columns = np.indices(codes.shape)
    dark = (
        rows * 2 * glance["rows"] // len(rows) + columns * 2 * glance["columns"] // rows.shape[1]
    ) % 2 == 1
    shades = np.where(codes >= INFINITE, _YELLOW, np.rint(codes / ZERO * _SHADES))
    image = Image.fromarray(np.where((codes == NAN) & dark, _BLACK, shades).astype(np.uint8))
    levels = np.linspace(-1, 1, 2 * _SHADES + 1)[:, None] * (0.45 if faded else 1)
    colours = 255 - abs(levels) * (255 - np.where(levels < 0, *_HUES[phase]))
    image.putpalette([*colours.round().astype(int).flatten().tolist(), 255, 214, 0, 0, 0, 0])
    return image


def coarse(image: Image.Image) -> Image.Image:
    """A heat map in few bytes. Each block takes its strongest shade, so that a NaN still shows."""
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


def _matrix(glance: Json) -> torch.Tensor:
    numbers = [abs(complex(*map(float, n))) if isinstance(n, list) else float(n) for n in glance["numbers"]]
    return torch.tensor(numbers, dtype=torch.float64, device="cpu").reshape(glance["rows"], glance["columns"])

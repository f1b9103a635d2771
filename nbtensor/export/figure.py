"""Drawings as PNG or PDF, with matplotlib. The user's style and pyplot's state are ignored."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import IO, Any

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, PathPatch
from matplotlib.patches import Polygon as PolygonPatch
from matplotlib.path import Path
from matplotlib.transforms import Affine2D

from nbtensor.export.shapes import (
    Bitmap,
    Curve,
    Drawing,
    Glyph,
    Paint,
    Point,
    Polygon,
    Rectangle,
    Shape,
    Text,
)
from nbtensor.export.text_metrics import fitted

#: A pixel of the drawing is a point of the figure.
_POINTS_PER_INCH = 72
#: A PNG is this many times the drawing's size, or less if it would pass either limit in pixels.
_PNG_SCALE, _MAX_PIXELS, _MAX_SIDE = 2.5, 24_000_000, 30_000
#: TrueType keeps a PDF's text searchable.
_SETTINGS: dict[Any, Any] = {"pdf.fonttype": 42, "text.parse_math": False, "image.composite_image": False}
_ALIGNMENTS = {"start": "left", "middle": "center", "end": "right"}
_COMMANDS = {"M": Path.MOVETO, "L": Path.LINETO, "Q": Path.CURVE3, "C": Path.CURVE4, "Z": Path.CLOSEPOLY}


def write_png(drawing: Drawing, file: IO[bytes]) -> None:
    width, height = drawing.width, drawing.height
    scale = min(_PNG_SCALE, math.sqrt(_MAX_PIXELS / (width * height)), _MAX_SIDE / max(width, height))
    with _default_style():
        figure = _figure(drawing)
        figure.savefig(file, format="png", dpi=scale * _POINTS_PER_INCH, metadata={"Title": drawing.title})


def write_pdf(drawings: Iterable[Drawing], file: IO[bytes]) -> None:
    with _default_style(), PdfPages(file, metadata={"CreationDate": None}) as pages:
        for drawing in drawings:
            pages.savefig(_figure(drawing))


@contextmanager
def _default_style() -> Iterator[None]:
    with matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        # Matplotlib warns about each missing glyph. `_families` gives one warning for them all.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _figure(drawing: Drawing) -> Figure:
    figure = Figure(figsize=(drawing.width / _POINTS_PER_INCH, drawing.height / _POINTS_PER_INCH))
    ax = figure.add_axes((0, 0, 1, 1))
    ax.set_axis_off()
    ax.set(xlim=(0, drawing.width), ylim=(drawing.height, 0))
    letters = {letter for shape in drawing.shapes if isinstance(shape, Text) for letter in shape.text}
    families = _families(letters)
    for order, shape in enumerate(drawing.shapes):
        _add(ax, shape, order, families)
    _add_glyphs(ax, drawing)
    return figure


def _add_glyphs(ax: Axes, drawing: Drawing) -> None:
    """Equal glyphs are one collection, which is quick to draw, and whose outline a PDF holds only once."""
    places: defaultdict[tuple[str, float, str], list[Point]] = defaultdict(list)
    for shape in drawing.shapes:
        if isinstance(shape, Glyph):
            places[shape.outline, round(shape.scale, 2), shape.colour].append((shape.x, shape.y))
    for (outline, scale, colour), points in places.items():
        glyphs = PathCollection([_path(outline)], offsets=points, offset_transform=ax.transData)
        size = (
            Affine2D().scale(scale / _POINTS_PER_INCH, -scale / _POINTS_PER_INCH) + ax.figure.dpi_scale_trans
        )
        glyphs.set(transform=size, facecolor=colour, linewidth=0, snap=False, zorder=len(drawing.shapes))
        ax.add_collection(glyphs, autolim=False)


@lru_cache(maxsize=1024)
def _path(outline: str) -> Path:
    points: list[Point] = []
    codes = []
    for command, arguments in re.findall("([MLQCZ])([^MLQCZ]*)", outline):
        numbers = [float(number) for number in arguments.split()] or [0, 0]
        points += zip(numbers[::2], numbers[1::2], strict=True)
        codes += [_COMMANDS[command]] * (len(numbers) // 2)
    return Path(points, codes)


def _add(ax: Axes, shape: Shape, order: int, families: list[str]) -> None:
    match shape:
        case Rectangle(area, radius, paint):
            outline = f"round,pad=0,rounding_size={radius}"
            ax.add_artist(
                FancyBboxPatch((area.x, area.y), area.width, area.height, outline, **_paint(paint, order))
            )
        case Curve(points, paint):
            codes = [Path.MOVETO] + [Path.CURVE4] * (len(points) - 1)
            ax.add_artist(PathPatch(Path(points, codes), **_paint(paint, order)))
        case Polygon(points, paint):
            ax.add_artist(PolygonPatch(points, **_paint(paint, order)))
        case Bitmap(area, image):
            extent = area.x, area.x + area.width, area.y + area.height, area.y
            pixels = np.array(image.convert("RGB"))
            ax.imshow(pixels, extent=extent, aspect="auto", interpolation="none", zorder=order)
        case Text(x, y, text, font, colour, anchor, room):
            family = ["DejaVu Sans Mono"] * ("Mono" in font.face) + families
            weight = "bold" if "Bold" in font.face else "normal"
            style = {"size": font.size, "weight": weight, "family": family}
            ax.text(x, y, fitted(text, font, room), style, color=colour, ha=_ALIGNMENTS[anchor], zorder=order)


def _paint(paint: Paint, order: int) -> dict[str, Any]:
    return {
        "facecolor": paint.fill or "none",
        "edgecolor": paint.stroke or "none",
        "linewidth": paint.width,
        "linestyle": (0, (3 / paint.width, 3 / paint.width)) if paint.dashed else "-",
        "joinstyle": "round",
        "zorder": order,
    }


def _families(letters: set[str]) -> list[str]:
    """DejaVu Sans, and for the scripts that it lacks, whatever fonts this machine has for them."""
    found = {letter: _family_with(letter) for letter in sorted(letters) if letter.isprintable()}
    if missing := "".join(letter for letter, family in found.items() if family is None):
        warnings.warn(
            f"No installed font can draw {missing[:20]}. Install one, or export as .svg.", stacklevel=1
        )
    return list(dict.fromkeys(["DejaVu Sans", *filter(None, found.values())]))


@cache
def _family_with(letter: str) -> str | None:
    fonts = [font for font in font_manager.fontManager.ttflist if font.style == "normal"]
    fonts.sort(key=lambda font: (font.name != "DejaVu Sans", "Sans" not in font.name, font.name))
    for font in fonts:
        # Last Resort draws every letter as a box. Color Emoji has only bitmaps, which matplotlib cannot use.
        useless = any(word in font.name for word in ("Last Resort", "Color Emoji"))
        if not useless and font_manager.get_font(font.fname).get_char_index(ord(letter)):
            return font.name
    return None

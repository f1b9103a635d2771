"""What every format can draw. Lengths are CSS pixels, and y grows downward."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from PIL.Image import Image

from nbtensor.export.text_metrics import Font

Point = tuple[float, float]

#: The light theme of extension/src/viewer/styles/theme.css.
PAPER, LEAF, BOX, RULE, OUTLINE, EDGE = "#ffffff", "#f3f5f9", "#f7f8f9", "#e2e5ea", "#c6ccd6", "#9aa3b1"
INK, MUTED, ALARM, REVERSED_EDGE = "#1a1e26", "#5b6472", "#c4133f", "#f2ae7c"
UNSEEN = "none"


class Hue(NamedTuple):
    text: str
    line: str
    fill: str


HUES = {
    "forward": Hue("#1662d4", "#1662d4", "#eff4fc"),
    "backward": Hue("#bd4a06", "#e8690f", "#fdf4ee"),
    "tangent": Hue("#07756c", "#07756c", "#eef5f5"),
    "failed": Hue(ALARM, ALARM, "#fbeef2"),
}
#: A value's data and gradient take the hues of the phases that compute them.
HUES |= {"data": HUES["forward"], "gradient": HUES["backward"]}


@dataclass(frozen=True)
class Area:
    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True)
class Paint:
    fill: str | None = None
    stroke: str | None = None
    width: float = 1
    dashed: bool = False


@dataclass(frozen=True)
class Rectangle:
    area: Area
    radius: float
    paint: Paint


@dataclass(frozen=True)
class Curve:
    """A start, and three more points for each cubic piece."""

    points: list[Point]
    paint: Paint


@dataclass(frozen=True)
class Polygon:
    points: list[Point]
    paint: Paint


@dataclass(frozen=True)
class Text:
    x: float
    y: float
    text: str
    font: Font
    colour: str
    anchor: Literal["start", "middle", "end"] = "start"
    #: Text that is wider than this is cut short.
    room: float = float("inf")


@dataclass(frozen=True)
class Bitmap:
    area: Area
    image: Image


@dataclass(frozen=True)
class Glyph:
    """One symbol of a formula."""

    x: float
    y: float
    scale: float
    #: An SVG path around the origin, of the commands M, L, Q, C and Z.
    outline: str
    colour: str


Shape = Rectangle | Curve | Polygon | Text | Bitmap | Glyph


def moved(shape: Shape, dx: float, dy: float, scale: float) -> Shape:
    """The shape scaled about the origin, and then shifted."""

    def area(old: Area) -> Area:
        return Area(old.x * scale + dx, old.y * scale + dy, old.width * scale, old.height * scale)

    def paint(old: Paint) -> Paint:
        return replace(old, width=old.width * scale)

    match shape:
        case Rectangle():
            return Rectangle(area(shape.area), shape.radius * scale, paint(shape.paint))
        case Curve() | Polygon():
            return type(shape)(
                [(x * scale + dx, y * scale + dy) for x, y in shape.points], paint(shape.paint)
            )
        case Bitmap():
            return Bitmap(area(shape.area), shape.image)
    x, y = shape.x * scale + dx, shape.y * scale + dy
    if isinstance(shape, Glyph):
        return Glyph(x, y, shape.scale * scale, shape.outline, shape.colour)
    font = shape.font._replace(size=shape.font.size * scale)
    return replace(shape, x=x, y=y, font=font, room=shape.room * scale)


@dataclass(frozen=True)
class Drawing:
    width: int
    height: int
    title: str
    shapes: list[Shape]

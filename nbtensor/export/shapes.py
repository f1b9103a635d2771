"""What every format can draw. Lengths are CSS pixels, and y grows downward."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from PIL.Image import Image

from nbtensor.export.text_metrics import Font

Point = tuple[float, float]

#: The light theme of extension/src/viewer/styles/theme.css.
PAPER, LEAF, BOX, RULE, OUTLINE, EDGE = "#ffffff", "#f3f5f9", "#f7f8f9", "#e2e5ea", "#c6ccd6", "#9aa3b1"
INK, MUTED, ALARM, REVERSED_EDGE = "#1a1e26", "#5b6472", "#c4133f", "#f2ae7c"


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


Shape = Rectangle | Curve | Polygon | Text | Bitmap


@dataclass(frozen=True)
class Drawing:
    width: int
    height: int
    title: str
    shapes: list[Shape]

"""Sets a formula as shapes, with ziamath, which needs no TeX and no browser."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any
from xml.etree.ElementTree import Element, fromstring, tostring

from ziamath.config import config as ziamath_config
from ziamath.zmath import Latex, Math

from nbtensor.explain.notation import uncoloured
from nbtensor.export import mathml
from nbtensor.export.blocks import Block, lines_of, paragraph, stacked
from nbtensor.export.shapes import INK, UNSEEN, Area, Glyph, Paint, Rectangle, Shape, Text, moved
from nbtensor.export.text_metrics import NUMBER, Font, width_of

#: The size of a formula's letters, and the space between its lines.
SIZE, LINE_GAP = 17, 7
#: ziamath takes twice as long for each row inside another.
_MAX_NESTING = 10
#: It gives an empty part a size beyond this.
_MAX_LENGTH = 9000
#: Its "em" is this many times the size of the font.
_EM = 1.333
#: DejaVu at this part of a size is as large as ziamath's font.
_DEJAVU = 0.85
#: A part of a formula is made this much smaller before it is broken inside its brackets.
_MIN_SCALE = 0.85


def typeset(latex: str, room: float) -> list[Block]:
    """A block for each side of an equation, none wider than `room`. One that cannot be set stays LaTeX."""
    try:
        return strictly_typeset(latex, room)
    except Exception:  # a user's own rule may hold anything, and neither library has errors of one kind
        return [paragraph(uncoloured(latex).removeprefix("{}"), NUMBER, room)]


def strictly_typeset(latex: str, room: float) -> list[Block]:
    sides = mathml.split(_parsed(latex), mathml.RELATIONS)
    return [stacked(lines_of(_pieces(side, room), room), LINE_GAP) for side in sides]


_parsed = lru_cache(maxsize=256)(mathml.parse)


def _pieces(elements: Sequence[Element], room: float) -> Iterator[Block]:
    """The parts between operators. One that is too wide is broken inside its longest brackets or fraction."""
    for run in mathml.split(elements, mathml.OPERATORS):
        piece = _set(tostring(mathml.element("math", run, display="block")))
        rows = [one for one in run if one.tag in ("mrow", "mfrac") and len(one)]
        if piece.width * _MIN_SCALE <= room or not rows:
            yield piece
        else:
            longest = max(rows, key=lambda row: len(list(row.iter())))
            at = run.index(longest)
            inside = mathml.contents(longest) if longest.tag == "mrow" else mathml.with_slash(longest)
            yield from _pieces([*run[:at], *inside, *run[at + 1 :]], room)


@lru_cache(maxsize=1024)
def _set(source: bytes) -> Block:
    # An element, since ziamath would rewrite `==` and more in a string, even inside a user's name.
    root = fromstring(source)
    if mathml.nesting(root) > _MAX_NESTING:
        raise ValueError("The formula is nested too deeply.")
    typed = mathml.plain_text(root)
    with _own_settings():
        foreign: dict[str, Text] = {}
        _leave_room_for_foreign_text(root, INK, foreign)
        math = Math(root, size=SIZE)
        picture, box = math.svgxml(), math.node.bbox
    if not all(abs(side) < _MAX_LENGTH for side in (box.xmin, box.xmax, box.ymin, box.ymax)):
        raise ValueError("ziamath found no size for the formula.")
    left = max(0, -box.xmin)
    parts = [(left, box.ymax, shape) for shape in _shapes(picture, foreign)]
    # Glyphs are only outlines. Unseen text lies over them, to be searched for, copied or read aloud.
    font = Font(min(SIZE, (left + box.xmax) / (width_of(typed, Font(1)) or 1)))
    parts.append((0, box.ymax, Text(0, 0, typed, font, UNSEEN)))
    return Block(left + box.xmax, box.ymax - box.ymin, parts, box.ymax)


@contextmanager
def _own_settings() -> Iterator[None]:
    """ziamath's settings are global, and the user's program may have its own."""
    config: Any = ziamath_config
    fields, svg2, precision = dict(vars(config)), config.svg2, config.precision
    vars(config).update(vars(type(config)()))
    config.svg2, config.precision = True, 2
    try:
        yield
    finally:
        vars(config).update(fields)
        config.svg2, config.precision = svg2, precision


def _leave_room_for_foreign_text(one: Element, colour: str, foreign: dict[str, Text]) -> None:
    """Puts a box in place of each text that the font lacks, such as Chinese, and lists it by its fill."""
    colour = one.get("mathcolor", colour)
    if one.text and not all(map(_font().glyphindex, one.text)):
        foreign[mark := f"text{len(foreign)}"] = Text(0, 0, one.text, Font(1), colour)
        width = width_of(one.text, Font(_DEJAVU)) / _EM
        one.tag, one.text = "mspace", None
        one.attrib = {"width": f"{width}em", "height": f"{_DEJAVU / _EM}em", "mathbackground": mark}
    for child in one:
        _leave_room_for_foreign_text(child, colour, foreign)


@cache
def _font() -> Any:
    return Latex("x").font


def _shapes(picture: Element, foreign: dict[str, Text]) -> Iterator[Shape]:
    """Reads ziamath's SVG: each glyph is a `use` of a `symbol`, and each bar a `rect`."""
    symbols = {f"#{symbol.get('id')}": symbol for symbol in picture.iter("symbol")}
    for one in picture:
        fill = one.get("fill", "black")
        colour = fill if fill.startswith("#") else INK
        area = Area(*(float(one.get(name) or 0) for name in ("x", "y", "width", "height")))
        if one.tag == "use":
            symbol = symbols[one.attrib["href"]]
            left, top, _, height = (float(number or 0) for number in symbol.attrib["viewBox"].split(" "))
            scale = area.height / height
            for path in symbol.iter("path"):
                yield Glyph(area.x - left * scale, area.y - top * scale, scale, path.attrib["d"], colour)
        elif fill in foreign:
            yield moved(foreign[fill], area.x, area.y + area.height * 0.9, area.height)
        elif one.tag == "rect" and fill != "none":
            yield Rectangle(area, 0, Paint(colour))
        elif one.tag != "symbol":
            raise ValueError(f"The print renderer cannot draw a formula's {one.tag}.")

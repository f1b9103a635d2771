"""A drawing as SVG. It uses attributes and no style sheet, which slide programs and editors read best."""

from xml.etree.ElementTree import Element, SubElement, tostring

from nbtensor.common.data_urls import png_url
from nbtensor.export.shapes import (
    PAPER,
    Area,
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
from nbtensor.export.text_metrics import fitted, printable

_SANS = "Inter,Segoe UI,Helvetica,Arial,DejaVu Sans,sans-serif"
_FACES = {
    "DejaVuSans-Bold": {"font-weight": "600"},
    "DejaVuSansMono": {"font-family": "Menlo,Consolas,monospace"},
}


def svg_text(drawing: Drawing, prefix: str = "glyph") -> str:
    """Its ids start with `prefix`, which must differ between the drawings of one web page."""
    size = {"width": str(drawing.width), "height": str(drawing.height)}
    root = Element(
        "svg", size, xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {drawing.width} {drawing.height}"
    )
    root.attrib |= {"role": "img", "font-family": _SANS, "stroke-linejoin": "round", "xml:space": "preserve"}
    root.set("style", "image-rendering:pixelated")
    SubElement(root, "title").text = printable(drawing.title)
    SubElement(root, "rect", size, fill=PAPER)
    outlines = dict.fromkeys(shape.outline for shape in drawing.shapes if isinstance(shape, Glyph))
    ids = {outline: f"{prefix}{number}" for number, outline in enumerate(outlines)}
    if ids:
        SubElement(root, "defs").extend(Element("path", id=name, d=outline) for outline, name in ids.items())
    for shape in drawing.shapes:
        _add(root, shape, ids)
    return tostring(root, encoding="unicode")


def _add(root: Element, shape: Shape, ids: dict[str, str]) -> None:
    match shape:
        case Rectangle(area, radius, paint):
            SubElement(
                root, "rect", _area(area) | _paint(paint) | ({"rx": _number(radius)} if radius else {})
            )
        case Curve([start, *rest], paint):
            pieces = zip(rest[::3], rest[1::3], rest[2::3], strict=True)
            path = "".join(f"L{_points(b)}" if a != c == b else f"C{_points(a, b, c)}" for a, b, c in pieces)
            SubElement(root, "path", _paint(paint), d=f"M{_points(start)}{path}")
        case Polygon(points, paint):
            SubElement(root, "polygon", _paint(paint), points=_points(*points))
        case Bitmap(area, image):
            SubElement(
                root, "image", _area(area), preserveAspectRatio="none", href=png_url(image, optimize=True)
            )
        case Glyph(x, y, scale, outline, colour):
            place = f"translate({x:.2f} {y:.2f}) scale({scale:.3f})"
            SubElement(root, "use", href=f"#{ids[outline]}", transform=place, fill=colour)
        case Text(x, y, text, font, colour, anchor, room) if shown := fitted(text, font, room):
            style = {"font-size": _number(font.size), **_FACES.get(font.face, {})}
            style |= {} if anchor == "start" else {"text-anchor": anchor}
            if shown != printable(text):
                root = SubElement(root, "g")
                SubElement(root, "title").text = printable(text)
            SubElement(root, "text", style, x=_number(x), y=_number(y), fill=colour).text = shown


def _number(number: float) -> str:
    return f"{number:.1f}".removesuffix(".0")


def _points(*points: Point) -> str:
    return " ".join(f"{_number(x)},{_number(y)}" for x, y in points)


def _area(area: Area) -> dict[str, str]:
    return {name: _number(length) for name, length in vars(area).items()}


def _paint(paint: Paint) -> dict[str, str]:
    attributes = {
        "fill": paint.fill or "none",
        "stroke": paint.stroke,
        "stroke-width": paint.width != 1 and _number(paint.width),
        "stroke-dasharray": paint.dashed and "3 3",
    }
    return {name: setting for name, setting in attributes.items() if isinstance(setting, str)}

"""Text in a picture: how wide it is, and how a number is written."""

import re
import unicodedata
from functools import cache, lru_cache
from importlib.metadata import distribution
from typing import Any, NamedTuple

from PIL import ImageFont

from nbtensor.view.elements import Json

#: What XML forbids, or would break a line or turn the rest of it around.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\ud800-\udfff\ufffe\uffff]")
_DIGITS = 3
#: No reader of SVG collapses a run of these.
_SPACE = "\N{NO-BREAK SPACE}"


class Font(NamedTuple):
    size: float
    face: str = "DejaVuSans"


TITLE, CAPTION = Font(12.5, "DejaVuSans-Bold"), Font(14, "DejaVuSans-Bold")
LABEL, SMALL, BADGE = Font(12), Font(10.5), Font(10, "DejaVuSans-Bold")
NUMBER, PARCEL, CELL = (Font(size, "DejaVuSansMono") for size in (13, 11.5, 11))


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: " " if found[0].isspace() else "\ufffd", text)


@cache
def _face(name: str) -> ImageFont.FreeTypeFont:
    """Matplotlib ships these fonts, but takes longer to import than a picture takes to draw."""
    path = distribution("matplotlib").locate_file(f"matplotlib/mpl-data/fonts/ttf/{name}.ttf")
    return ImageFont.truetype(str(path), 1000, layout_engine=ImageFont.Layout.BASIC)


@lru_cache(maxsize=4096)
def _advance(character: str, face: str) -> float:
    return (
        1.05 if unicodedata.east_asian_width(character) in "WF" else _face(face).getlength(character) / 1000
    )


def width_of(text: str, font: Font) -> float:
    """DejaVu is wider than the fonts that an SVG's reader may use in its place, so the text fits in those."""
    return font.size * sum(_advance(character, font.face) for character in printable(text))


def fitted(text: str, font: Font, room: float) -> str:
    text = printable(text)
    if width_of(text, font) <= room + 0.01:
        return text
    room -= width_of("…", font)
    for length, character in enumerate(text):
        room -= width_of(character, font)
        if room < 0:
            return text[:length].rstrip() + "…" if length else ""
    return text


def number_text(number: Any) -> str:
    """As extension/src/viewer/model/format.ts writes a scene's number."""
    if isinstance(number, list):
        real, imaginary = map(number_text, number)
        return f"{real}{'' if imaginary.startswith('-') else '+'}{imaginary}j"
    if isinstance(number, str | bool):
        return str(number)
    if number == 0:
        return "0"
    if not 1e-4 <= abs(number) < 1e6:
        digits, exponent = f"{number:.{_DIGITS - 1}e}".split("e")
        return f"{float(digits):g}e{int(exponent)}"
    return f"{number:.0f}" if abs(number) >= 10**_DIGITS else f"{float(f'{number:.{_DIGITS}g}'):g}"


def glance_text(glance: Json) -> str | None:
    """A glance as a few characters, unless it needs a picture."""
    numbers = glance.get("numbers", ())
    return number_text(numbers[0]) if len(numbers) == 1 else glance.get("missing")


def table_rows(glance: Json) -> list[str]:
    """A few numbers in aligned columns. A vector stands upright, which takes less width."""
    cells = [number_text(number) for number in glance.get("numbers", ())]
    count = glance["columns"] if cells and glance["rows"] > 1 else 1
    widths = [max(map(len, cells[column::count]), default=0) for column in range(count)]
    padded = [cell.rjust(widths[at % count], _SPACE) for at, cell in enumerate(cells)]
    return [_SPACE.join(padded[at : at + count]) for at in range(0, len(cells), count)]


def fault_of(glance: Json | None) -> str | None:
    return next((fault for fault in ("NaN", "inf") if glance and fault.lower() in glance), None)

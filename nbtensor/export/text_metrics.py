"""Text in a picture: how wide it is, and how a number is written."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from importlib.metadata import distribution
from itertools import repeat, zip_longest
from typing import Any, NamedTuple

from PIL import ImageFont

from nbtensor.view.schema import Preview

#: Characters that XML forbids, that break a line, or that change the direction of text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\ud800-\udfff\ufffe\uffff]")
#: Pads the columns of a table. SVG readers may collapse a run of ordinary spaces.
_SPACE = "\N{NO-BREAK SPACE}"


class Font(NamedTuple):
    size: float
    face: str = "DejaVuSans"


TITLE, CAPTION = Font(12.5, "DejaVuSans-Bold"), Font(14, "DejaVuSans-Bold")
LABEL, SMALL, LIMIT, BADGE = Font(12), Font(10.5), Font(9.5), Font(10, "DejaVuSans-Bold")
NUMBER, PILL, CELL = (Font(size, "DejaVuSansMono") for size in (13, 11.5, 11))


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: " " if found[0].isspace() else "\ufffd", text)


@cache
def _face(name: str) -> ImageFont.FreeTypeFont:
    """Loads one of matplotlib's fonts without importing matplotlib, which takes longer than drawing does."""
    path = distribution("matplotlib").locate_file(f"matplotlib/mpl-data/fonts/ttf/{name}.ttf")
    return ImageFont.truetype(str(path), 1000, layout_engine=ImageFont.Layout.BASIC)


@lru_cache(maxsize=4096)
def _advance(character: str, face: str) -> float:
    is_wide = unicodedata.east_asian_width(character) in "WF"
    return 1.05 if is_wide else _face(face).getlength(character) / 1000


def width_of(text: str, font: Font) -> float:
    """The width in DejaVu. The fonts that an SVG reader may use instead are narrower, so they fit too."""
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


def format_number(number: Any, digits: int = 3) -> str:
    """A scene's number as extension/src/viewer/model/format.ts writes it, except that ties round to even."""
    if isinstance(number, list):
        real, imaginary = (format_number(part, digits) for part in number)
        return f"{real}{'' if imaginary.startswith('-') else '+'}{imaginary}j"
    if isinstance(number, str | bool):
        return str(number)
    if number == 0:
        return "0"
    if not 1e-4 <= abs(number) < 1e6:
        mantissa, exponent = f"{number:.{digits - 1}e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{number:.0f}" if abs(number) >= 10**digits else f"{float(f'{number:.{digits}g}'):g}"


def preview_text(preview: Preview) -> str | None:
    """A preview as a few characters, unless it needs a picture."""
    numbers = preview.get("numbers", ())
    return format_number(numbers[0]) if len(numbers) == 1 else preview.get("missing")


def column_widths(previews: Iterable[Preview]) -> tuple[int, ...]:
    """How many characters each column needs, for tables of one shape to line up."""
    rows = (row for preview in previews for row in _cells(preview))
    return tuple(max(map(len, column)) for column in zip_longest(*rows, fillvalue=""))


def table_rows(preview: Preview, widths: Sequence[int]) -> list[str]:
    """A few numbers in aligned columns. A vector is one row."""
    return [_SPACE.join(map(str.rjust, row, widths, repeat(_SPACE))) for row in _cells(preview)]


def _cells(preview: Preview) -> list[list[str]]:
    cells = [format_number(number) for number in preview.get("numbers", ())]
    count = preview["columns"] if cells else 1
    return [cells[at : at + count] for at in range(0, len(cells), count)]


def nonfinite_label(preview: Preview | None) -> str | None:
    return next((label for label in ("NaN", "inf") if preview and label.lower() in preview), None)

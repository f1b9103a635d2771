"""A report that is a headline and a table, as text and as HTML."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from nbtensor.common.assets import template


@dataclass(frozen=True, slots=True)
class Cell:
    text: str
    style: Literal["", "name", "code", "number", "fault", "corner", "note"] = ""
    #: The length of a bar beside the text, from 0 to 1.
    bar: float | None = None


@dataclass(frozen=True, slots=True)
class TableReport:
    ok: bool
    headline: str
    #: The sentence after the headline.
    detail: str
    headings: Sequence[str] = ()
    #: The last cell of a short row spans the columns that are left.
    rows: Sequence[Sequence[Cell]] = ()
    notes: Sequence[str] = ()
    #: Lines of the user's code, each after a label.
    quotes: Sequence[tuple[str, str]] = ()

    def text(self) -> str:
        table = [self.headings, *([cell.text for cell in row] for row in self.rows)] if self.rows else []
        widths = [
            max((len(row[at]) for row in table if row[at + 1 :]), default=0)
            for at in range(len(self.headings))
        ]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        quotes = [f"  {label}: {code}" for label, code in self.quotes]
        headline = f"{self.headline}. {self.detail}".rstrip()
        return "\n".join([headline, *quotes, *([""] if quotes and lines else []), *lines, *self.notes])

    def html(self, figure: dict[str, Any] | None = None) -> str:
        parts = {name: getattr(self, name) for name in self.__slots__}
        return template("reports", "table.html").render(**parts, figure=figure)

"""The report of `tape.why`, as text and as HTML."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nbtensor.common.assets import template
from nbtensor.common.words import counted, number_in_words, number_text, shorten

#: A table's row, by heading. None is drawn as a dash.
Row = dict[str, Any]

_MAX_EXAMPLES, _MAX_TERMS, _MAX_ROWS, _MAX_BARS, _MAX_NAMES = 5, 12, 200, 256, 8


@dataclass(slots=True)
class Section:
    title: str
    rows: Sequence[Row]
    note: str = ""
    #: For a bar chart above the table: each bar's label, and its height from -1 to 1.
    chart: Sequence[tuple[str, float]] = ()

    @property
    def headings(self) -> list[str]:
        return list(self.rows[0]) if self.rows else []

    @property
    def cells(self) -> list[list[tuple[str, float | None]]]:
        """Each cell's text and, for a share, the signed length of its bar."""
        bars = _scaled([row.get("share", 0) for row in self.rows])
        return [
            [(_text(item), bar if heading == "share" else None) for heading, item in row.items()]
            for row, bar in zip(self.rows, bars, strict=True)
        ]

    def lines(self) -> list[str]:
        table = [self.headings, *([text for text, _ in row] for row in self.cells)] if self.rows else []
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return [*filter(None, [self.title]), *lines, *([f"  {self.note}"] if self.note else [])]


@dataclass(slots=True)
class WhyReport:
    headline: str
    total: float
    notes: list[str]
    #: The sentences after the headline.
    summary: list[str] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)

    def add_examples(self, ranking: Sequence[Row], rest: float) -> None:
        """`ranking` has the largest share first."""
        if not ranking:
            return
        has_batches = len({row["batch"] for row in ranking}) > 1
        headings = ["example", *(["batch", "row"] if has_batches else []), "share"]
        rows = [self._with_percent({h: row[h] for h in headings}) for row in ranking[:_MAX_EXAMPLES]]
        note = f"The largest {len(rows)} of {len(ranking):,}." if len(rows) < len(ranking) else ""
        if abs(rest) > 0.005 * sum(abs(row["share"]) for row in ranking):
            note = f"{note} {number_in_words(rest)} passes through no example.".lstrip()
        drawn = sorted(ranking[:_MAX_BARS], key=lambda row: row["example"])
        labels = [f"Example {row['example']}: {number_text(row['share'])}" for row in drawn]
        chart = list(zip(labels, _scaled([row["share"] for row in drawn]), strict=True))
        self.sections.append(Section("Examples", rows, note, chart if len(ranking) > len(rows) else ()))
        if len(ranking) > 1:
            self._add_to_summary(f"Example {ranking[0]['example']}", ranking[0]["share"])

    def add_terms(self, terms: Sequence[Row], norms: list[float], agreement: list[list[float]]) -> None:
        """Without `norms` and `agreement`, there are only the shares."""
        if len(terms) < 2:
            return
        rows = list(map(self._with_percent, terms))
        for row, norm, cosines in zip(rows, norms, agreement, strict=False):
            row["norm"] = norm
            for at, (other, cosine) in enumerate(zip(terms, cosines, strict=True)):
                heading = f"cos with {shorten(other['term'], 24)}"
                row[f"{heading} ({at + 1})" if heading in row else heading] = (
                    round(cosine, 2) if math.isfinite(cosine) else None
                )
        largest = sorted(
            rows, key=lambda row: -abs(row["share"]) if math.isfinite(row["share"]) else -math.inf
        )
        note = f"The largest {_MAX_TERMS} of {len(rows):,}." if len(rows) > _MAX_TERMS else ""
        self.sections.append(Section("Terms of the loss", largest[:_MAX_TERMS] if note else rows, note))
        self._add_to_summary(f"The term {largest[0]['term']}", largest[0]["share"])

    def add_layers(self, rows: Sequence[Row]) -> None:
        has_dash = any(item is None for row in rows for heading, item in row.items() if "cos(" not in heading)
        note = "A dash for a norm means that no path leads from the layer to the term." if has_dash else ""
        self.sections.append(Section("Layers", rows[:_MAX_ROWS], note))

    def add_paths(self, paths: Sequence[tuple[list[str], float]]) -> None:
        rows = [self._with_percent({"share": share}) | {"path": _path(names)} for names, share in paths]
        if rows:
            self.sections.append(Section("Heaviest paths", rows))

    def text(self) -> str:
        head = [" ".join(filter(None, [self.headline and f"{self.headline}.", *self.summary])), *self.notes]
        blocks = ["\n".join(head), *("\n".join(section.lines()) for section in self.sections)]
        return "\n\n".join(filter(None, blocks))

    def html(self) -> str:
        return template("reports", "why.html").render(report=self)

    def _percent(self, share: float) -> str | None:
        part = share / self.total if self.total else math.nan
        if not (math.isfinite(100 * part) and math.isfinite(self.total)):
            return None
        return f"{round(100 * part, 1 if abs(part) < 0.1 else 0) + 0.0:g}%"

    def _with_percent(self, row: Row) -> Row:
        return row | {"of total": self._percent(row["share"])}

    def _add_to_summary(self, subject: str, share: float) -> None:
        if not math.isfinite(share):
            self.summary.append(f"{subject} gives {number_in_words(share)}.")
        elif percent := self._percent(share):
            self.summary.append(f"{subject} gives {percent} of it.")


def headline(label: str, index: tuple[int, ...] | None, total: float) -> str:
    if index is None:
        return f"The gradient of {label} has norm {number_in_words(total, 4)}"
    element = f"[{', '.join(map(str, index))}]" if index else ""
    return f"The gradient of {label}{element} is {number_in_words(total, 4)}"


def rows_report(rows: Sequence[Row]) -> WhyReport:
    """One table by itself."""
    note = f"And {counted(len(rows) - _MAX_ROWS, 'more row')}." if len(rows) > _MAX_ROWS else ""
    return WhyReport("", math.nan, [], sections=[Section("", rows[:_MAX_ROWS], note if rows else "No rows.")])


def _text(item: Any) -> str:
    return "–" if item is None else number_text(item) if isinstance(item, float) else str(item)


def _scaled(numbers: list[float]) -> list[float]:
    """From -1 to 1. One that is not finite gets the full length."""
    largest = max((abs(number) for number in numbers if math.isfinite(number)), default=0) or 1
    return [round(number / largest, 3) if math.isfinite(number) else 1.0 for number in numbers]


def _path(names: list[str]) -> str:
    half = _MAX_NAMES // 2
    if len(names) > _MAX_NAMES + 1:
        names = [*names[:half], f"({len(names) - _MAX_NAMES:,} more)", *names[-half:]]
    return " → ".join(shorten(name, 32) for name in names)

"""A student's marks as a table."""

from nbtensor.checks.answers import Mark
from nbtensor.common.words import number_text, shorten
from nbtensor.reports.table import Cell, TableReport


def summarize(marks: list[Mark]) -> TableReport:
    count, wrong = len(marks), sum(mark.verdict == "wrong" for mark in marks)
    if count == 1:
        headline = f"Your gradient is {'wrong' if wrong else 'right'}"
    elif wrong:
        headline = f"{wrong} of {count} gradients {'is' if wrong == 1 else 'are'} wrong"
    else:
        headline = "Both gradients are right" if count == 2 else f"All {count} gradients are right"
    rows = [
        [
            Cell(shorten(mark.name, 40), "name"),
            Cell(mark.verdict, "fault" if mark.verdict == "wrong" else "corner"),
            Cell("" if mark.largest is None else number_text(mark.largest, 3), "number"),
            Cell(mark.hint),
        ]
        for mark in marks
    ]
    headings = ["gradient of", "verdict", "largest difference", "hint"][: 4 if wrong else 3]
    passes = "; ".join(dict.fromkeys(mark.against for mark in marks if mark.against))
    detail = passes and f"Of several backward passes, this used {passes}."
    return TableReport(not wrong, headline, detail, headings, [row[: len(headings)] for row in rows])

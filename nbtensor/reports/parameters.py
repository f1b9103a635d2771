"""`tape.parameters()` as a table."""

from nbtensor.common.words import counted, number_text
from nbtensor.findings.parameters import FAULTS, ParameterRow, summary
from nbtensor.reports.table import Cell, TableReport

_HEADINGS = ("parameter", "gradient norm", "optimiser", "update norm", "verdict")


def parameters_report(rows: list[ParameterRow]) -> TableReport:
    cells = [
        (
            Cell(row.name, "name"),
            _number(row.grad_norm),
            Cell(row.optimizer or "–"),
            _number(row.update_norm),
            Cell(row.verdict, "fault" if row.verdict in FAULTS else ""),
        )
        for row in rows
    ]
    detail = f"{summary(rows)}." if rows else "No module with parameters ran, and no optimiser stepped."
    is_sound = not any(row.verdict in FAULTS for row in rows)
    return TableReport(is_sound, counted(len(rows), "parameter"), detail, _HEADINGS, cells)


def _number(number: float | None) -> Cell:
    return Cell("–" if number is None else number_text(number, 3), "number")

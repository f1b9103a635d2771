"""`tape.parameters()`: which parameters learn."""

from dataclasses import asdict
from typing import Any

from nbtensor.api.why import Rows
from nbtensor.common.torch_state import unobserved
from nbtensor.findings.parameters import ParameterRow, parameter_rows
from nbtensor.recording import Recording
from nbtensor.reports.parameters import parameters_report


class Parameters(Rows[ParameterRow]):
    """A list of rows that displays as a table."""

    def __str__(self) -> str:
        return parameters_report(self).text()

    __repr__ = __str__

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return parameters_report(self).html()


def parameters(recording: Recording) -> Parameters:
    if recording.is_cut:
        raise RuntimeError(
            "Recording stopped at max_ops, so the tape does not know what became of the parameters. "
            "Record again with a larger max_ops."
        )
    with unobserved():
        return Parameters(parameter_rows(recording), asdict)

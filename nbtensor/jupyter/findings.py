"""What a tape has to say beside the traceback of a cell that raised."""

from IPython.display import display

from nbtensor.analysis.findings import find
from nbtensor.capture.copies import unobserved
from nbtensor.diagnosis import Findings
from nbtensor.tape import Tape


def show_findings(tape: Tape) -> None:
    """Displays nothing if there are none. No code of the user's is run."""
    with unobserved():
        findings, _ = find(tape._read())
    if findings:
        display(Findings(findings))

"""What a tape has to say beside the traceback of a cell that raised."""

from IPython.display import display

from nbtensor.api.diagnosis import Findings
from nbtensor.api.tape import Tape, recording_of
from nbtensor.common.torch_state import unobserved
from nbtensor.findings import find


def show_findings(tape: Tape) -> None:
    """Displays nothing if there are none. No code of the user's is run."""
    with unobserved():
        findings, _ = find(recording_of(tape))
    if findings:
        display(Findings(findings))

"""What a tape has to say beside the traceback of a cell that raised."""

from dataclasses import replace

from IPython.display import display

from nbtensor.api.diagnosis import Findings
from nbtensor.api.tape import Tape, recording_of
from nbtensor.common.torch_state import unobserved
from nbtensor.findings import Finding, find
from nbtensor.recording.shared_source import SharedSource, shared_source


def show_findings(tape: Tape) -> None:
    """Displays nothing if there are none. No code of the user's is run."""
    with unobserved():
        findings, *_ = find(recording_of(tape))
    if findings:
        shared = shared_source(recording_of(tape))
        display(Findings(_as_shared(finding, shared) for finding in findings))


def _as_shared(finding: Finding, shared: SharedSource) -> Finding:
    """The notebook saves this output, which the user did not ask for."""
    return replace(
        finding,
        source=finding.source and shared.source(finding.source),
        caller=finding.caller and shared.source(finding.caller),
        message=shared.message(finding.message),
        fix=shared.message(finding.fix),
    )

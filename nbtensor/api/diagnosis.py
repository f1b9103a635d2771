"""`tape.diagnose()`: the findings that the recording holds, and the one that takes running code again."""

import warnings
from collections.abc import Iterable

from nbtensor.checks.custom_backward import disagreements
from nbtensor.common.assets import template
from nbtensor.common.torch_state import unobserved
from nbtensor.findings import CUSTOM, Finding, custom_ops, find, validate_kinds
from nbtensor.recording import Recording
from nbtensor.view.findings import report
from nbtensor.view.schema import Report


class Findings(list[Finding]):
    """A list that prints as paragraphs, and displays as cards in a notebook."""

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self)) or "No findings."

    def _repr_html_(self) -> str:
        return template("reports", "findings.html").render(findings=self)


def diagnose(recording: Recording, ignore: str | Iterable[str] = ()) -> Findings:
    ignored = validate_kinds(ignore)
    slopes = [] if CUSTOM in ignored else disagreements(custom_ops(recording))
    with unobserved():
        findings, failures = find(recording, slopes)
    for failure in failures:
        warnings.warn(failure, RuntimeWarning, stacklevel=3)
    return Findings(finding for finding in findings if finding.kind not in ignored)


def check_custom_gradients(recording: Recording) -> Report:
    """The viewer's report, once its button has been pressed."""
    slopes = disagreements(custom_ops(recording))
    with unobserved():
        return report(recording, slopes)

"""`tape.diagnose()`: the findings that the recording holds, and those that take running code again."""

import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

from nbtensor.api.why import asking
from nbtensor.checks.custom_backward import disagreements
from nbtensor.checks.leaks import Differentiate, leaks
from nbtensor.common.assets import template
from nbtensor.common.file_names import short_name
from nbtensor.common.torch_state import unobserved
from nbtensor.common.words import first_few
from nbtensor.findings import CUSTOM, NO_NUMBERS, Finding, custom_ops, find, has_own_backward, validate_kinds
from nbtensor.recording import Op, Recording
from nbtensor.recording.lookup import has_only_shapes
from nbtensor.replay.rerun import Origin
from nbtensor.view.findings import report
from nbtensor.view.schema import Report
from nbtensor.why.differentiate import differentiate


class Findings(list[Finding]):
    """A list that prints as paragraphs, and displays as cards in a notebook."""

    def __init__(self, findings: Iterable[Finding] = (), unchecked: Iterable[str] = ()) -> None:
        super().__init__(findings)
        #: A sentence for each check that this kind of tape does not allow, or that failed.
        self.unchecked = list(unchecked)

    def __repr__(self) -> str:
        return "\n\n".join([*map(str, self), *self.unchecked] if self else [self._nothing()])

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        """A notebook saves this text unseen beside the cards, so it has no absolute path."""
        text = repr(self)
        for source in (source for finding in self for source in (finding.source, finding.caller) if source):
            text = text.replace(f"{source.file}:", f"{short_name(source.file)}:")
        printer.text(text)

    def _nothing(self) -> str:
        if self.unchecked:
            return " ".join(["Nothing found in what was checked.", *self.unchecked])
        return "No findings."

    def _repr_html_(self) -> str:
        return template("reports", "findings.html").render(
            findings=self, notes=self.unchecked if self else [self._nothing()]
        )


def diagnose(origin: Origin, ignore: str | Iterable[str] = ()) -> Findings:
    recording = origin.recording
    ignored = validate_kinds(ignore)
    slopes, checked = disagreements([] if CUSTOM in ignored else custom_ops(recording))
    with asking():
        leaked, open_questions = leaks(recording, _differentiator(origin), ignored)
    with unobserved():
        findings, failures, absent = find(recording, slopes, ignored, leaked)
    for failure in failures:
        warnings.warn(failure, RuntimeWarning, stacklevel=3)
    if has_only_shapes(recording):
        failures.append(NO_NUMBERS)
    elif CUSTOM not in ignored and (names := _unchecked_customs(recording, checked)):
        failures.append(
            f"The custom backward of {first_few(names)} could not be run again or has no measurable slope, "
            "so it was not checked."
        )
    return Findings(findings, [*failures, *open_questions, *absent])


def _differentiator(origin: Origin) -> Differentiate | str:
    if origin.recording.loaded:
        return "that takes the original program, and this tape was loaded from a file"
    return partial(differentiate, origin)


def _unchecked_customs(recording: Recording, checked: list[Op]) -> list[str]:
    functions = {op.function for op in checked}
    ops = (op for op in recording.ops if has_own_backward(op) and op.function not in functions)
    return list(dict.fromkeys(op.name for op in ops))


def check_custom_gradients(recording: Recording) -> Report:
    """The viewer's report, once its button has been pressed."""
    slopes, checked = disagreements(custom_ops(recording))
    with unobserved():
        return report(recording, slopes, checked)

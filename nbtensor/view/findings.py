"""Findings for the viewer. `extension/src/viewer/findings/report.ts` describes the fields."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from nbtensor.findings import NO_NUMBERS, Finding, SlopeMismatch, custom_ops, find, has_own_backward
from nbtensor.recording import Op, Recording
from nbtensor.recording.lookup import has_only_shapes
from nbtensor.recording.shared_source import shared_source
from nbtensor.view import schema

#: Past either, the viewer draws the tape first and asks for its findings afterwards.
_QUICK_OPS, _QUICK_ELEMENTS = 1_000, 5_000_000
_MAX_FINDINGS = 20
_LEAKS = "Leaks between examples and from targets were not checked here. tape.diagnose() checks for them."


def if_quick(recording: Recording) -> schema.Report | None:
    """The report, unless working it out would hold up the picture."""
    quick = len(recording.ops) <= _QUICK_OPS and (
        sum(value.shape.numel() for value in recording.values) <= _QUICK_ELEMENTS
    )
    return report(recording) if quick else recording.cached(_Latest).report


def report(
    recording: Recording, slopes: Iterable[SlopeMismatch] | None = None, checked: Sequence[Op] = ()
) -> schema.Report:
    """`slopes` are the outcome of the check on custom gradients, once it has run on the `checked` ops."""
    latest = recording.cached(_Latest)
    if latest.report is None or slopes is not None:
        findings, failures, absent = find(recording, slopes=slopes or ())
        failures += [*absent, *[_LEAKS] * any(op.module and op.differentiable for op in recording.ops)]
        message = shared_source(recording).message
        checkable = custom_ops(recording) if slopes is None else checked
        if slopes is not None:
            failed = {op.name for op in custom_ops(recording)}.difference(op.name for op in checked)
            failures += [
                f"{name} could not be measured in float64, so it was not checked." for name in sorted(failed)
            ]
        customs = checkable if checkable or slopes is not None else filter(has_own_backward, recording.ops)
        latest.report = {
            "found": [_describe(finding, message) for finding in findings[:_MAX_FINDINGS]],
            "count": len(findings),
            "failures": [*map(message, failures), *[NO_NUMBERS] * has_only_shapes(recording)],
            "customs": list(dict.fromkeys(op.name for op in customs)),
            "checkable": bool(checkable),
            "checked": slopes is not None,
        }
    return latest.report


class _Latest:
    """Keeps a recording's report, since a new scene is built whenever a group is opened."""

    def __init__(self, _: Recording) -> None:
        self.report: schema.Report | None = None


def _describe(finding: Finding, message: Callable[[str], str]) -> schema.Finding:
    ops = {item if isinstance(item, Op) else item.op for item in (*finding.path, finding.op) if item}
    indices = sorted(op.index for op in ops if op)
    runs = [list(run) for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
    return {
        "kind": finding.kind,
        "message": message(finding.message),
        "fix": message(finding.fix),
        "step": finding.step,
        "op": finding.op.index if finding.op else None,
        "path": [[run[0][1], run[-1][1]] for run in runs],
    }

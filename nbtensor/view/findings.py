"""Findings for the viewer, and as HTML. extension/src/viewer/findings/report.ts describes the fields."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any
from weakref import WeakKeyDictionary

from nbtensor.common.assets import template
from nbtensor.findings import Finding, Slope, custom_ops, find, has_own_backward
from nbtensor.recording import Op, Recording
from nbtensor.view.elements import Json

#: Past either, the viewer draws the tape first and asks for its findings afterwards.
_QUICK_OPS, _QUICK_ELEMENTS = 1_000, 5_000_000
_MAX_FINDINGS = 20
#: A scene is built again whenever a group is opened, and the findings stay the same.
_reports: WeakKeyDictionary[Recording, tuple[object, Json]] = WeakKeyDictionary()


def for_scene(recording: Recording) -> Json | None:
    """The report, unless it would hold up the picture."""
    known = _reports.get(recording, (None,))[0] == _extent(recording)
    quick = len(recording.ops) <= _QUICK_OPS and (
        sum(value.shape.numel() for value in recording.values) <= _QUICK_ELEMENTS
    )
    return report(recording) if known or quick else None


def report(recording: Recording, slopes: Iterable[Slope] | None = None) -> Json:
    """`slopes` are the outcome of the check on custom gradients, once the user has asked for that."""
    extent, made = _reports.get(recording, (None, {}))
    if slopes is not None or extent != _extent(recording):
        findings, failures = find(recording, slopes=slopes or ())
        checkable = custom_ops(recording)
        made = {
            "found": [_describe(finding) for finding in findings[:_MAX_FINDINGS]],
            "count": len(findings),
            "failures": failures,
            "customs": list(
                dict.fromkeys(op.name for op in checkable or filter(has_own_backward, recording.ops))
            ),
            "checkable": bool(checkable),
            "checked": slopes is not None,
        }
        _reports[recording] = _extent(recording), made
    return made


def html(findings: Sequence[Finding]) -> str:
    return template("reports", "findings.html").render(findings=findings)


def _extent(recording: Recording) -> tuple[Any, ...]:
    edits = sum(v.edited + sum(g.edited for g in v.gradients.values()) for v in recording.values)
    passes = [(run.error, run.planned) for run in recording.passes]
    return len(recording.steps), len(recording.events), edits, passes


def _describe(finding: Finding) -> Json:
    ops = {item if isinstance(item, Op) else item.op for item in (*finding.path, finding.op) if item}
    indices = sorted(op.index for op in ops if op)
    runs = [list(run) for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
    return {
        "kind": finding.kind,
        "message": finding.message,
        "fix": finding.fix,
        "step": finding.step,
        "op": finding.op and finding.op.index,
        "path": [[run[0][1], run[-1][1]] for run in runs],
    }

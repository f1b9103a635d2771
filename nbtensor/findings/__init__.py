"""What is wrong with a recording's gradients.

Start at `find`, which runs each diagnosis in `_DIAGNOSES`. A diagnosis is a function from a `Context` to
findings, and `unused` is a typical one. To add one, see docs/findings.md.
"""

from collections.abc import Callable, Collection, Iterable, Sequence

from nbtensor.common.collector import collector_paused
from nbtensor.findings import words
from nbtensor.findings.advantage import stray_grad
from nbtensor.findings.blocked import zero_gradient
from nbtensor.findings.broadcast import broadcast
from nbtensor.findings.clipping import clip
from nbtensor.findings.context import Context
from nbtensor.findings.custom import SlopeMismatch, custom_ops, has_own_backward, wrong_custom_gradient
from nbtensor.findings.cuts import cut_graph
from nbtensor.findings.dead_terms import dead_term
from nbtensor.findings.decay import weight_decay
from nbtensor.findings.dot_grad import non_leaf, stale_grad
from nbtensor.findings.finding import Finding, file_and_line
from nbtensor.findings.incomplete import INCOMPLETE, NO_NUMBERS, incomplete
from nbtensor.findings.lost_grad import lost_grad
from nbtensor.findings.magnitudes import exploding, vanishing
from nbtensor.findings.modes import mode
from nbtensor.findings.nan_backward import nan_backward
from nbtensor.findings.nan_forward import nan_forward
from nbtensor.findings.not_stepped import not_stepped
from nbtensor.findings.padding import padding_in_loss
from nbtensor.findings.precision import precision
from nbtensor.findings.probabilities import double_softmax
from nbtensor.findings.saved import double_backward, inplace
from nbtensor.findings.skips import altered_skip
from nbtensor.findings.unchecked import unchecked
from nbtensor.findings.uninitialised import uninitialised
from nbtensor.findings.unused import unused
from nbtensor.recording import Recording
from nbtensor.recording.op_facts import named

__all__ = [
    "CUSTOM",
    "KINDS",
    "NO_NUMBERS",
    "Finding",
    "SlopeMismatch",
    "custom_ops",
    "find",
    "has_own_backward",
    "validate_kinds",
]

CUSTOM = "wrong-custom-gradient"
_LEAKS = ("batch-leak", "target-leak")
_WRONG_SIZES = named("zero-gradient vanishing exploding")
#: These rest on something never happening, which a tape that stopped at `max_ops` cannot show.
_NEED_WHOLE_PROGRAM = named("cut unused")
#: These rest on what a training step has not done by its end. A live session may be paused in the middle.
_NEED_WHOLE_STEP = named("not-stepped lost-grad dead-term clip decay precision mode")

#: Each kind, its diagnosis, and the later kinds that are skipped once it is found, being its symptoms.
_DIAGNOSES: dict[str, tuple[Callable[..., Iterable[Finding]], frozenset[str]]] = {
    "inplace": (lambda context: [*inplace(context), *altered_skip(context)], named("non-leaf")),
    "double-backward": (double_backward, named("")),
    "uninitialised": (uninitialised, named("nan-forward nan-backward") | _WRONG_SIZES),
    "stale-grad": (stale_grad, named("nan-forward nan-backward") | _WRONG_SIZES),
    "nan-forward": (nan_forward, _WRONG_SIZES),
    "nan-backward": (nan_backward, _WRONG_SIZES),
    CUSTOM: (wrong_custom_gradient, _WRONG_SIZES),
    "cut": (cut_graph, named("non-leaf dead-term")),
    "lost-grad": (lost_grad, named("not-stepped clip")),
    "not-stepped": (not_stepped, named("dead-term")),
    "dead-term": (dead_term, named("")),
    "clip": (clip, named("")),
    "decay": (weight_decay, named("")),
    "stray-grad": (stray_grad, named("")),
    "padding": (padding_in_loss, named("")),
    "precision": (precision, _WRONG_SIZES),
    "mode": (mode, named("")),
    "non-leaf": (non_leaf, named("")),
    "broadcast": (broadcast, named("")),
    **dict.fromkeys(_LEAKS, (lambda _, confirmed: confirmed, named(""))),
    "double-softmax": (double_softmax, _WRONG_SIZES),
    "exploding": (exploding, _WRONG_SIZES),
    "zero-gradient": (zero_gradient, _WRONG_SIZES),
    "vanishing": (vanishing, named("")),
    "unused": (unused, named("")),
    INCOMPLETE: (incomplete, named("")),
}
KINDS = tuple(_DIAGNOSES)


@collector_paused()
def find(
    recording: Recording,
    slopes: Iterable[SlopeMismatch] = (),
    ignored: Collection[str] = (),
    leaks: Sequence[Finding] = (),
) -> tuple[list[Finding], list[str], list[str]]:
    """The findings, root cause first; a sentence for each diagnosis that failed; and one for each part of a
    training step that is not on the tape. No user's code is run.

    `slopes` are the disagreements that `checks.custom_backward` found among `custom_ops(recording)`, and
    `leaks` are what `checks.leaks` found.
    An `ignored` kind is left out, and so are its symptoms.
    """
    context, failures = Context(recording), []
    findings: dict[object, Finding] = {}
    skipped = set(_NEED_WHOLE_PROGRAM if recording.is_cut else ())
    if recording.is_cut or recording.program is not None:
        skipped |= _NEED_WHOLE_STEP
    given: dict[str, list[object]] = {CUSTOM: [slopes]}
    given |= {kind: [[leak for leak in leaks if leak.kind == kind]] for kind in _LEAKS}
    for kind, (diagnosis, symptoms) in _DIAGNOSES.items():
        if kind in skipped:
            continue
        unanswered = dict(context.unanswered)
        try:
            with words.about(recording):
                found = list(diagnosis(context, *given.get(kind, ())))
        except Exception as error:  # the viewer runs this on every tape, and must still show the tape
            failures.append(f"The check for {kind} could not read this tape: {error!r}")
            continue
        if found:
            skipped |= symptoms
        if found or kind in ignored:  # then it does not matter what else this diagnosis could not check
            context.unanswered = unanswered
        for finding in () if kind in ignored else found:
            findings.setdefault((kind, file_and_line(finding.source)), finding)
    return list(findings.values()), failures, [] if failures else unchecked(context)


def validate_kinds(ignore: str | Iterable[str]) -> set[str]:
    if not isinstance(ignore, Iterable):
        raise TypeError(f"ignore must be a kind of finding or a list of them, not {type(ignore).__name__}.")
    kinds = [ignore] if isinstance(ignore, str) else list(ignore)
    for kind in kinds:
        if kind not in KINDS:
            raise ValueError(
                f"ignore has {kind!r}, which is no kind of finding. The kinds are {', '.join(KINDS)}."
            )
    return set(kinds)

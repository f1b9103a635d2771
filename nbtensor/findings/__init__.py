"""What is wrong with a recording's gradients. A diagnosis is a function from a survey to findings."""

from collections.abc import Callable, Iterable
from functools import partial

from nbtensor.findings.blocked import zero_gradient
from nbtensor.findings.broadcast import broadcast
from nbtensor.findings.custom import Slope, custom_ops, has_own_backward, wrong_custom_gradient
from nbtensor.findings.cuts import cut
from nbtensor.findings.dot_grad import non_leaf, stale_grad
from nbtensor.findings.finding import Finding
from nbtensor.findings.magnitudes import exploding, vanishing
from nbtensor.findings.nan_backward import nan_backward
from nbtensor.findings.nan_forward import nan_forward
from nbtensor.findings.probabilities import double_softmax
from nbtensor.findings.saved import double_backward, inplace
from nbtensor.findings.survey import Survey
from nbtensor.findings.unused import unused
from nbtensor.findings.vocabulary import line_of
from nbtensor.recording import Recording
from nbtensor.recording.op_facts import named

__all__ = ["CUSTOM", "KINDS", "Finding", "Slope", "custom_ops", "find", "has_own_backward", "kinds_in"]

CUSTOM = "wrong-custom-gradient"
_SIZES = named("zero-gradient vanishing exploding")

#: Causes before what they cause: each kind, its diagnosis, and the kinds that would only echo it.
_DIAGNOSES: dict[str, tuple[Callable[..., Iterable[Finding]], frozenset[str]]] = {
    "inplace": (inplace, named("non-leaf")),
    "double-backward": (double_backward, named("")),
    "stale-grad": (stale_grad, named("nan-forward nan-backward") | _SIZES),
    "nan-forward": (nan_forward, _SIZES),
    "nan-backward": (nan_backward, _SIZES),
    CUSTOM: (wrong_custom_gradient, _SIZES),
    "cut": (cut, named("non-leaf")),
    "non-leaf": (non_leaf, named("")),
    "broadcast": (broadcast, named("")),
    "double-softmax": (double_softmax, _SIZES),
    "exploding": (exploding, _SIZES),
    "zero-gradient": (zero_gradient, _SIZES),
    "vanishing": (vanishing, named("")),
    "unused": (unused, named("")),
}
KINDS = tuple(_DIAGNOSES)


def find(recording: Recording, slopes: Iterable[Slope] = ()) -> tuple[list[Finding], list[str]]:
    """The findings, root cause first, and a sentence for each diagnosis that failed. No user's code is run.

    `slopes` are the disagreements that `replay` found among `custom_ops(recording)`.
    """
    survey, failures = Survey(recording), []
    findings: dict[object, Finding] = {}
    echoes: set[str] = set()
    for kind, (diagnosis, causes) in _DIAGNOSES.items():
        if kind in echoes:
            continue
        try:
            found = list((partial(diagnosis, slopes=slopes) if kind == CUSTOM else diagnosis)(survey))
        except Exception as error:  # the viewer asks unbidden, and must show the tape all the same
            failures.append(f"The check for {kind} could not read this tape: {error!r}")
            continue
        for finding in found:
            echoes |= causes
            findings.setdefault((kind, line_of(finding.source)), finding)
    return list(findings.values()), failures


def kinds_in(ignore: str | Iterable[str]) -> set[str]:
    if not isinstance(ignore, Iterable):
        raise TypeError(f"ignore must be a kind of finding or a list of them, not {type(ignore).__name__}.")
    kinds = [ignore] if isinstance(ignore, str) else list(ignore)
    for kind in kinds:
        if kind not in KINDS:
            raise ValueError(
                f"ignore has {kind!r}, which is no kind of finding. The kinds are {', '.join(KINDS)}."
            )
    return set(kinds)

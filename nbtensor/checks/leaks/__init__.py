"""Predictions that see what they should not: other examples, or their own targets.

The recording shows where a leak could be. The gradient of one prediction then shows what it sees.
"""

from collections.abc import Collection

from nbtensor.checks.leaks.batch import batch_suspects
from nbtensor.checks.leaks.sight import Differentiate, Sight, Suspect
from nbtensor.checks.leaks.target import target_suspects
from nbtensor.findings import Finding, words
from nbtensor.findings.context import Context
from nbtensor.recording import Recording
from nbtensor.recording.lookup import has_only_shapes

__all__ = ["Differentiate", "leaks"]

_SEARCHES = {
    "batch-leak": (batch_suspects, "other examples of its batch"),
    "target-leak": (target_suspects, "its own target"),
}


def leaks(
    recording: Recording, differentiate: Differentiate | str, ignored: Collection[str] = ()
) -> tuple[list[Finding], list[str]]:
    """The leaks, and a sentence for each question left open. A string is why no op can be run again."""
    context, findings, unchecked = Context(recording), list[Finding](), []
    for kind, (search, seen) in _SEARCHES.items():
        if kind in ignored or recording.is_cut or has_only_shapes(recording):
            continue
        try:
            with words.about(recording):
                suspects: list[Suspect] = list(search(context))
                if isinstance(differentiate, str):
                    reason = differentiate if suspects else ""
                else:
                    judged = (s.judge(Sight(differentiate(s.prediction, s.element))) for s in suspects)
                    findings += filter(None, judged)
                    reason = ""
        except Exception as error:  # a replay may be refused, and the other findings must still be given
            reason = str(error).rstrip(".")
        if reason:
            unchecked.append(f"Whether a prediction sees {seen} was not checked: {reason}.")
    return findings, unchecked

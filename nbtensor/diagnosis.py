"""`tape.diagnose()`: the findings that the recording holds, and the one that takes running code again."""

from collections.abc import Iterable

from nbtensor.analysis.findings import CUSTOM, Finding, custom_ops, find, kinds_in
from nbtensor.capture.copies import unobserved
from nbtensor.recording import Recording
from nbtensor.replay.custom_slopes import disagreements

__all__ = ["Finding", "diagnose"]


def diagnose(recording: Recording, ignore: str | Iterable[str] = ()) -> list[Finding]:
    ignored = kinds_in(ignore)
    slopes = [] if CUSTOM in ignored else disagreements(custom_ops(recording))
    with unobserved():
        return find(recording, ignored, slopes)

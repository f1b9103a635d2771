"""A fault in the user's gradients: what it is, where it is, and the way out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePath

from nbtensor.recording import Op, Source, Value


@dataclass(frozen=True, slots=True, repr=False)
class Finding:
    """`message` and `fix` are sentences, with code in backticks."""

    kind: str
    source: Source | None
    message: str
    fix: str
    #: The user's own call, where `source` is inside a library.
    caller: Source | None = None
    #: The op at fault. A call of `backward` or `item` is none, and has the op that made its tensor.
    op: Op | None = field(default=None, compare=False)
    #: Where to look on the timeline, as in `tape.show(step=finding.step)`.
    step: int = 0
    #: The ops and values that lead from the cause to the symptom.
    path: tuple[Op | Value, ...] = field(default=(), compare=False)

    def __str__(self) -> str:
        lines = [f"{self.kind}: {self.message}"]
        for source in filter(None, (self.source, self.caller)):
            lines.append(f"  {source.file}:{source.line}")
            lines += [f"    {line}" for line in source.text.splitlines()[:3]]
        return "\n".join([*lines, f"  Fix: {self.fix}"])

    def __repr__(self) -> str:
        return f"<Finding {self.kind}: {self.message} {self.fix}>"


def in_library(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)


def own_call(source: Source | None, callers: Iterable[Source]) -> Source | None:
    """For a line inside a library, the innermost of its callers that is the user's."""
    if source is None or not in_library(source.file):
        return None
    return next((caller for caller in callers if not in_library(caller.file)), None)

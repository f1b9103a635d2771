"""A fault in the user's gradients: what it is, where it is, and the way out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from nbtensor.recording import Op, Source, Value


@dataclass(frozen=True, slots=True, repr=False)
class Finding:
    """`message` and `fix` are sentences, with code in backticks."""

    kind: str
    #: It is not compared, since a saved tape has shorter file names. `message` and `step` tell the place.
    source: Source | None = field(compare=False)
    message: str
    fix: str
    #: The user's own call, where `source` is inside a library.
    caller: Source | None = field(default=None, compare=False)
    #: The op at fault. For a call that is not an op, such as `backward`, it is the op that made its tensor.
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


def follow(start: Value, onward: Mapping[Value, Value]) -> list[Value]:
    """`start`, then `onward[start]`, and so on to the end."""
    values = [start]
    while values[-1] in onward:
        values.append(onward[values[-1]])
    return values


def with_ops(values: Iterable[Value]) -> list[Op | Value]:
    """A finding's path: these values, and between each two the op that made the second."""
    path: list[Op | Value] = []
    for value in values:
        path += [value.op, value] if path and value.op else [value]
    return path


def file_and_line(source: Source | None) -> tuple[str, int] | None:
    return (source.file, source.line) if source else None

"""Which steps a live session pauses after."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from nbtensor.common.stats import Kept, count_nonfinite
from nbtensor.recording import Op, Source, Step
from nbtensor.recording.timeline import Phase

NON_FINITE = "nonfinite"


@dataclass(frozen=True, slots=True)
class Condition:
    """A breakpoint. A step matches it if it matches every field that is not None."""

    op: str | None = None
    phase: Phase | None = None
    line: int | None = None
    #: With a file, `line` may also be one that calls the op's own code. Without, it is that of any file.
    file: str | None = None
    module: str | None = None
    #: The expression that ran the op.
    source: Source | None = None
    when: Callable[[Step], object] | None = None

    def __call__(self, step: Step) -> bool:
        here = self.phase in (None, step.phase) and self.covers(step.op)
        return here and (self.when is None or bool(self.when(step)))

    def covers(self, op: Op) -> bool:
        return (
            self.op in (None, op.name, op.name.removesuffix("_"))
            and self.source in (None, op.source)
            and (self.line is None or self._is_on_line(op, self.line))
            and (self.module is None or _is_inside(op.module, self.module))
        )

    def __str__(self) -> str:
        when = "first NaN or infinity" if self.when is makes_non_finite else self.when and "a condition"
        what = (self.source and not self.module and self.source.expression) or self.op
        parts = what, self.phase, self.line and f"line {self.line}", self.module, when
        return " · ".join(str(part) for part in parts if part) or "every step"

    def _is_on_line(self, op: Op, line: int) -> bool:
        sites = [op.source, *(op.callers if self.file else ())]
        return any(
            site and self.file in (None, site.file) and site.line <= line <= site.end_line for site in sites
        )


def _is_inside(path: str, module: str) -> bool:
    """Whether `path` is `module` or lies inside it. `module` may leave out the model's own name."""
    return any(f"{own}.".startswith(f"{module}.") for own in (path, path.partition(".")[2]))


def makes_non_finite(step: Step) -> bool:
    """Whether the step gave a NaN or an infinity, and did not merely pass on one from an earlier step."""
    op = step.op
    if step.pass_index is None:
        return _severity(v.kept for v in op.outputs) > _severity(
            v.kept for v in op.inputs if v.op is not None
        )
    above, below = (
        [value.gradients[step.pass_index] for value in side if step.pass_index in value.gradients]
        for side in (op.outputs, dict.fromkeys(op.inputs))
    )
    # This op's contributions are the newest. Reading all those of a much-used leaf would slow every step.
    newest = (part for gradient in below for part in gradient.contributions[-len(op.inputs) :])
    received = (gradient.kept for gradient in above if gradient.contributions and not gradient.edited)
    return _severity(part.kept for part in newest if part.op is op) > _severity(received)


def _severity(tensors: Iterable[Kept]) -> int:
    """2 if any holds a NaN, else 1 if any holds an infinity, else 0."""
    return max((2 if nan else 1 if inf else 0 for nan, inf in map(count_nonfinite, tensors)), default=0)

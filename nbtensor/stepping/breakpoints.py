"""Which steps a live session pauses after."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from weakref import WeakSet

from nbtensor.capture import Recorder, State
from nbtensor.findings import nonfinite
from nbtensor.recording import Op, Source, Step, Value
from nbtensor.recording.timeline import Phase

NON_FINITE = "nonfinite"

_made_by_dropped_ops: WeakSet[Value] = WeakSet()


@dataclass(slots=True)
class Condition:
    """A breakpoint. A step matches it if it matches every field that is not None.

    A step is on the line of its op. The first step of a backward pass is also on the line that started the
    pass: the methods get that call, and the calls that led to it, as `started_by`.
    """

    op: str | None = None
    phase: Phase | None = None
    line: int | None = None
    #: With a file, `line` may also be one that calls the op's own code. Without, it is that of any file.
    file: str | None = None
    module: str | None = None
    #: The expression that ran the op.
    source: Source | None = None
    when: Callable[[Step], object] | None = None
    #: Gives the paths of a module that was named by its object. The op must be inside one of them.
    paths: Callable[[], list[str]] | None = None
    #: Whether a step has been at its place since it was set, whatever `when` said of that step.
    was_reached: bool = field(default=False, compare=False)

    def matches(self, step: Step, started_by: Sequence[Source]) -> bool:
        return self._reaches(step, started_by) and (self.when is None or bool(self.when(step)))

    def matches_dropped(
        self, step: Step, started_by: Sequence[Source], is_first_node: bool, is_non_finite: bool
    ) -> bool:
        """For a node of a dropped op. Its step has no numbers, so `is_non_finite` says what it made."""
        if self.when is makes_non_finite:
            return is_non_finite and self._reaches(step, started_by)
        return is_first_node and self.matches(step, started_by)

    def _reaches(self, step: Step, started_by: Sequence[Source]) -> bool:
        is_here = self.phase in (None, step.phase) and self.covers(step.op, started_by)
        self.was_reached |= is_here
        return is_here

    def covers(self, op: Op, started_by: Sequence[Source] = ()) -> bool:
        return (
            self.op in (None, op.name, op.name.removesuffix("_"))
            and self.source in (None, op.source)
            and (self.line is None or self._is_on_line(op, started_by, self.line))
            and (self.module is None or _is_inside(op.module, self.module))
            and (self.paths is None or any(_is_inside(op.module, path) for path in self.paths()))
        )

    def __str__(self) -> str:
        when = "first NaN or infinity" if self.when is makes_non_finite else self.when and "a condition"
        what = (self.source and not self.module and self.source.expression) or self.op
        module = self.module or (self.paths and next(iter(self.paths()), "a module"))
        parts = what, self.phase, self.line and f"line {self.line}", module, when
        return " · ".join(str(part) for part in parts if part) or "every step"

    def _is_on_line(self, op: Op, started_by: Sequence[Source], line: int) -> bool:
        sites = [op.source, *op.callers, *started_by] if self.file else [op.source, *started_by[:1]]
        return any(
            site and self.file in (None, site.file) and site.line <= line <= site.end_line for site in sites
        )


def unreached_lines(conditions: Sequence[Condition]) -> str:
    """A sentence that names the breakpoints on lines at which no step has been. Empty if there are none."""
    idle = [str(stop) for stop in conditions if stop.line and not stop.was_reached]
    return f"No op or backward pass has reached the breakpoint at {' or at '.join(idle)}." if idle else ""


def _is_inside(path: str, module: str) -> bool:
    """Whether `path` is `module` or lies inside it. `module` may leave out the model's own name."""
    return any(f"{own}.".startswith(f"{module}.") for own in (path, path.partition(".")[2]))


def makes_non_finite(step: Step) -> bool:
    return nonfinite.makes_non_finite(step, _made_by_dropped_ops)


def carry_over(old: Recorder, new: Recorder) -> None:
    """Note which inputs of a session's new tape its old one saw being made, so that they are no news."""
    for tensor, tracked in new.tracker.live():
        first, before = _first_value(tracked.state), _first_value(old.tracker.known_state(tensor))
        if first and first.op is None and before and (before.op or before in _made_by_dropped_ops):
            _made_by_dropped_ops.add(first)


def _first_value(state: State | None) -> Value | None:
    while state is not None and state.previous is not None:
        state = state.previous
    return state.value if state else None

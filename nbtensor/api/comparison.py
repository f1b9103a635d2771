"""`nt.compare`: where two tapes first differ, and by how much."""

from os import PathLike

from nbtensor.api.arguments import tolerance
from nbtensor.api.tape import Tape
from nbtensor.checks.compare import differences
from nbtensor.checks.compare.differences import Difference, Outcome
from nbtensor.common.torch_state import unobserved
from nbtensor.reports.comparison import pictures, summarize


class ComparisonReport:
    """What `compare` found. It displays as a table, and is true if it is `ok`."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome

    @property
    def ok(self) -> bool:
        """Whether nothing differs, and nothing was left unchecked."""
        return not (self._outcome.differences or self._outcome.unchecked)

    @property
    def first(self) -> Difference | None:
        """The difference that happened first, from which the others may follow."""
        return next(iter(self._outcome.differences), None)

    @property
    def differences(self) -> list[Difference]:
        """In the order of the first tape's timeline."""
        return list(self._outcome.differences)

    @property
    def unchecked(self) -> list[Difference]:
        """What a tape lacks: all that came after `max_ops`, or some numbers of a value or gradient."""
        return list(self._outcome.unchecked)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return summarize(self._outcome).text()

    def _repr_html_(self) -> str:
        with unobserved():
            return summarize(self._outcome).html(pictures(self.first))


def compare(a: Tape, b: Tape, *, rtol: float | None = None, atol: float | None = None) -> ComparisonReport:
    """Pair the ops of two tapes, and list the values, gradients and tangents that differ beyond rounding.

    Elements agree within `atol + rtol * |a|`. By default `rtol` suits the coarsest dtype that went into a
    tensor, and `atol` is `rtol` times the largest element that differs. `rtol=0` asks for equality.
    """
    for name, tape in ("a", a), ("b", b):
        if not isinstance(tape, Tape):
            advice = " Open a saved one with nt.load." if isinstance(tape, str | PathLike) else ""
            raise TypeError(f"{name} must be a tape, not {type(tape).__name__}.{advice}")
    tolerances = tolerance("rtol", rtol), tolerance("atol", atol)
    recordings = a._read(), b._read()
    with unobserved():
        return ComparisonReport(differences.compare(*recordings, *tolerances))

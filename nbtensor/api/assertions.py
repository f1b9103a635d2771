"""`nt.assert_learns`: a test of one training step."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from nbtensor.api.gradient_tape import GradientTape
from nbtensor.capture import MAX_BYTES, MAX_OPS
from nbtensor.findings import validate_kinds


def assert_learns(
    step: Callable[[], object],
    *,
    skip: str | Iterable[str] = (),
    ignore: str | Iterable[str] = (),
    max_ops: int = MAX_OPS,
    max_bytes: int = MAX_BYTES,
) -> GradientTape:
    """Run a training step, and fail unless every parameter that is not frozen learns and nothing is found.

    `skip` has patterns, such as "*.pooler.*", for parameters that need not learn. `ignore` has kinds of
    finding. The `AssertionError` shows the parameters and the findings. Returns the step's tape.
    """
    __tracebackhide__ = True
    if not callable(step):
        raise TypeError(f"step must be a function that runs one training step, not {type(step).__name__}.")
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f'skip must be a pattern such as "*.bias", or a list of them, not {skip!r}.')
    ignored = validate_kinds(ignore)
    with GradientTape(max_ops=max_ops, max_bytes=max_bytes) as tape:
        step()
    rows, findings = tape.parameters(), tape.diagnose(ignored)
    wanted = [
        row
        for row in rows
        if row.verdict != "frozen"
        if not any(row.name == pattern or fnmatchcase(row.name, pattern) for pattern in patterns)
    ]
    failing = sum(row.verdict != "learns" for row in wanted)
    if any(row.verdict == "has gradient" for row in wanted):
        problem = "The step computes gradients, but never calls an optimiser's step()."
    elif failing:
        problem = f"Not every parameter learns: {failing:,} of {len(wanted):,} do not."
    elif not wanted:
        problem = "The step trains no parameter."
    elif findings:
        problem = "Every parameter learns, but the step has findings."
    elif findings.unchecked:
        problem = "Every parameter learns, but a check could not be made. To do without it, ignore its kind."
    else:
        return tape
    raise AssertionError(f"{problem}\n\n{rows}\n\n{findings!r}")

import contextlib
import inspect
import io
import warnings

import pytest
import torch

import nbtensor as nt


@pytest.fixture
def record():
    """Runs a seeded function under a tape, which it returns."""

    def record(run, raises=False, **options):
        torch.manual_seed(0)
        tape = nt.GradientTape(**options)
        outcome = pytest.raises(RuntimeError) if raises else contextlib.nullcontext()
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            outcome,
            tape,
        ):
            run()
        return tape

    return record


@pytest.fixture
def culprits():
    """The lines of a function that are marked as at fault."""

    def culprits(run):
        lines, first = inspect.getsourcelines(run)
        return {number for number, line in enumerate(lines, first) if line.endswith("# culprit\n")}

    return culprits

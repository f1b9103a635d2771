from math import inf, nan
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nbtensor.checks.gradcheck.verdicts import compare


def measured(autograd, left, right, error=0.0, jump=0.0, value=1.0, connected=True, seeded=None):
    """One output, and an input `x` with an element for each of `autograd`."""
    autograd = np.atleast_2d(np.array(autograd, dtype=float))
    tables = {"left": left, "right": right, "error": error, "jump": jump}
    return SimpleNamespace(
        inputs={"x": torch.zeros(autograd.size)},
        outputs={"output": torch.zeros(())},
        values=np.array([value]),
        autograd=autograd,
        connected=np.full(autograd.shape, connected),
        seed=np.array([-2.0]),
        seeded=-2 * autograd[0] if seeded is None else np.array([seeded]),
        notes=[],
        **{name: np.full(autograd.shape, table, dtype=float) for name, table in tables.items()},
    )


@pytest.mark.parametrize(
    ("numbers", "verdict", "ok"),
    [
        (measured(2, 2.00001, 2.00001), "agrees", True),
        (measured(2, 2.001, 2.001), "wrong", False),
        (measured(2, 2.001, 2.001, error=0.002), "agrees", True),
        (measured(2e-40, 2.02e-40, 2.02e-40), "wrong", False),
        (measured(2, 2.1, 2.1, error=0.2), "unresolved", False),
        (measured(2, 3, 3, error=0.2), "wrong", False),
        (measured(1e-17, 0, 0), "agrees", True),
        (measured(0.5, 0, 1), "kink", True),
        (measured(0, 1, -1), "kink", True),
        (measured(1.01, 0, 1), "wrong", False),
        (measured(0, 0, 0, jump=1), "jump", True),
        (measured(1, 0, 0, jump=1), "wrong", False),
        (measured(0, 1, 1, connected=False), "missing", False),
        (measured(0, 0, 0, connected=False), "agrees", True),
        (measured(nan, 1, 1), "wrong", False),
        (measured(inf, 1, 1), "wrong", False),
        (measured(1, nan, nan, value=nan), "undefined", False),
        (measured(1, nan, nan, value=inf), "undefined", False),
        (measured(2, 2, 2, seeded=2), "agrees", False),
    ],
)
def test_the_verdict_follows_from_the_numbers(numbers, verdict, ok):
    block = compare(numbers).worst
    assert (block.worst.verdict, block.ok) == (verdict, ok)


def test_the_worst_entry_is_the_largest_fault_however_large_a_kink():
    block = compare(measured([0, 1.1, 1.5, 1], left=[0, 1, 1, 1], right=[100, 1, 1, 1])).worst
    assert block.worst.input == "x[2]"
    assert block.counts == {"kink": 1, "wrong": 2, "agrees": 1}

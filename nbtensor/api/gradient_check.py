"""Autograd against finite differences."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nbtensor.checks.gradcheck.differences import jacobians
from nbtensor.checks.gradcheck.verdicts import Comparison, Entry, compare
from nbtensor.reports import gradcheck


class GradientReport:
    """What `check_gradients` found. It displays both Jacobians in a notebook, and is true if it is `ok`."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison

    @property
    def ok(self) -> bool:
        """Whether finite differences confirm autograd. At a kink, any slope between the two will do."""
        return self._comparison.worst.ok

    @property
    def worst(self) -> Entry:
        """The entry of the Jacobian with the worst verdict and, among those, the largest gap."""
        return self._comparison.worst.worst

    @property
    def jacobians(self) -> dict[str, tuple[Tensor, Tensor]]:
        """By input: autograd's matrix and that of central differences, with a row for each output element."""
        blocks = self._comparison.blocks
        return {
            b.name: (torch.from_numpy(b.autograd.copy()), torch.from_numpy(b.differences.copy()))
            for b in blocks
        }

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return gradcheck.text(self._comparison)

    def _repr_html_(self) -> str:
        return gradcheck.html(self._comparison)


def check_gradients(fn: Callable[..., Any], *inputs: Any) -> GradientReport:
    """Compare autograd's Jacobian of `fn(*inputs)` with central differences, in float64.

    Every floating input is checked, whatever its dtype and `requires_grad`, and so are the parameters of a
    module. All of it happens on copies, with the same random draws on each call. The limits are 5,000
    numbers in, 5,000 out and 1,000,000 entries in the Jacobian.
    """
    if not callable(fn):
        raise TypeError(
            f"fn must be a function or a module, not {type(fn).__name__}: check_gradients(fn, *inputs)."
        )
    return GradientReport(compare(jacobians(fn, inputs)))

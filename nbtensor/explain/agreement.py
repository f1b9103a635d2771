"""Checks a rule's result against what torch computed, so that a wrong formula is never shown."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from nbtensor.common.elements import as_real, dense, is_inexact
from nbtensor.common.stats import extremes
from nbtensor.recording import Op, Value


def precision(value: Value) -> float:
    """The relative rounding error of the coarsest arithmetic that torch may have used on this value."""
    # A GPU may multiply float32 as TF32, which has float16's digits.
    tf32 = value.dtype == torch.float32 and value.device.type == "cuda"
    return torch.finfo(torch.float16 if tf32 else value.dtype).eps if is_inexact(value.dtype) else 0


def op_precision(op: Op) -> float:
    return max(torch.finfo(op.autocast).eps if op.autocast else 0, *map(precision, op.inputs + op.outputs))


def agrees(computed: Tensor, recorded: Tensor, summands: Iterable[Tensor | None], eps: float) -> bool:
    """Whether the two differ by no more than rounding explains. NaNs and infinities must be the same.

    Half the digits of the largest element must match. A result that cancels to nearly nothing has no
    digits to match, so the rounding of the `summands` that went into it is allowed too.
    """
    computed, recorded = as_real(dense(computed)), as_real(dense(recorded))
    if computed.shape != recorded.shape:
        return False
    expected = recorded.to(computed)
    gap = _largest(computed - expected)
    if not math.isfinite(gap):  # equal infinities also subtract to NaN
        gap = _largest((computed - expected).masked_fill(computed.isclose(expected, 0, 0, equal_nan=True), 0))
    # Even in float64, a few of torch's kernels use a float32 constant, such as hardsigmoid's 1/6.
    allowed = max(math.sqrt(eps), 1e-7) * _largest_finite(recorded)
    rounding = (
        4 * eps * _largest_finite(part) * math.sqrt(max(1, part.numel() / max(1, recorded.numel())))
        for part in summands
        if part is not None
    )
    return gap <= allowed or gap <= allowed + sum(rounding)


def _largest(tensor: Tensor) -> float:
    """The greatest magnitude of an element, which is NaN if any element is."""
    return max(map(abs, extremes(tensor) or [0]))


def _largest_finite(tensor: Tensor) -> float:
    return _largest(as_real(dense(tensor)).nan_to_num(0, 0, 0))

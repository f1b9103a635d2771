"""How far apart two tensors are, and whether rounding explains it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nbtensor.common.elements import dense, is_half_complex, is_inexact
from nbtensor.common.stats import Sketch, norm
from nbtensor.recording import Op, Recording, Value

_RTOLS = {torch.float64: 1e-9, torch.float32: 5e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
#: Larger elements do not set the tolerance, or an attention mask's -1e9 would hide every difference.
_MASK_SIZE = 1e8
#: The relative error allowed in a mean: equal tensors with different strides are summed in different orders.
_MEAN_RTOL = 1e-12


@dataclass(frozen=True, slots=True)
class Tolerance:
    """Elements are close within `atol + rtol * |a|`.

    Without `atol`, it is `rtol` times the largest of the elements that differ at all, since a sum
    that nearly cancels keeps the rounding of its terms. It is then at least `noise`.
    """

    rtol: float
    atol: float | None = None
    noise: float = 0.0


@dataclass(frozen=True, slots=True)
class Distance:
    #: How many elements are beyond the tolerance.
    count: int = 0
    #: The largest difference, among those elements if there are any; infinite between a number and a NaN.
    largest: float = 0.0
    #: The norm of the difference over the norm of the larger tensor.
    relative: float = 0.0
    index: tuple[int, ...] = ()
    #: What each has at `index`.
    numbers: tuple[complex, complex] = (0, 0)
    #: Set where only sketches could be compared: the name of the statistic that `numbers` are.
    statistic: str = ""


def default_rtol(dtype: torch.dtype) -> float:
    if not is_inexact(dtype):
        return 0.0
    return _RTOLS.get(dtype.to_real(), 2 * torch.finfo(dtype).eps)


def rtols(recording: Recording) -> dict[Value, float]:
    """For each value, the default for the coarsest arithmetic that went into it."""
    found: dict[Value, float] = {}
    so_far = 0.0
    of_inputs = cache(partial(_largest_of_inputs, found))
    for value in recording.values:
        rtol = default_rtol(value.dtype)
        if rtol and value.op is not None:
            rtol = max(rtol, of_inputs(value.op), default_rtol(value.op.autocast or value.dtype))
        if rtol and (value.grad_of or value.origin):
            rtol = max(rtol, so_far)
        found[value], so_far = rtol, max(so_far, rtol)
    return found


def noise(value: Value, pass_index: int, rtol: float) -> float:
    """The rounding left in a gradient that is a sum and cancels, as that of a bias before batch norm does."""
    total = 0.0
    parts = value.gradients[pass_index].contributions
    for output in (output for part in parts for output in part.op.outputs[:1]):
        above = output.gradients[pass_index].kept if pass_index in output.gradients else None
        if above is not None and above.shape.numel() > value.shape.numel() > 0:
            total += _sum_of_sizes(above) / value.shape.numel()
    return total * rtol / 50


def _sum_of_sizes(kept: Tensor | Sketch) -> float:
    """Of the finite elements. A sketch gives the most that its norm allows."""
    if isinstance(kept, Sketch):
        return kept.stats.norm * math.sqrt(kept.shape.numel() - kept.stats.zeros)
    return float(dense(kept).cpu().abs().nan_to_num(0, 0).sum(dtype=torch.float64))


def noises(recording: Recording, rtol_of: Callable[[Value], float]) -> dict[Value, float]:
    """That rounding, for each `.grad` that the program went on to use, and for what it made of them."""
    found: dict[Value, float] = {}
    of_inputs = cache(partial(_largest_of_inputs, found))
    # For each value, the newest state of its tensor so far that has a gradient, and the pass that gave it.
    newest: dict[Value | None, tuple[Value, int] | None] = {}
    for value in recording.values:
        newest[value] = (value, max(value.gradients)) if value.gradients else newest.get(value.previous)
    for value in recording.values:
        floor = of_inputs(value.op) if value.op else 0
        if value.op is None and (owner := newest.get(value.grad_of)):
            floor = noise(*owner, rtol_of(value))
        if floor:
            found[value] = floor
    return found


def _largest_of_inputs(found: dict[Value, float], op: Op) -> float:
    """Work it out once for each op: an optimiser's may have thousands of inputs, and as many outputs."""
    return max((found.get(value, 0) for value in op.inputs), default=0)


def identical(a: Tensor | Sketch, b: Tensor | Sketch) -> bool:
    """A quick test. False proves nothing: `distance` decides."""
    if isinstance(a, Sketch) or isinstance(b, Sketch) or (a.dtype, a.device) != (b.dtype, b.device):
        return False
    # Torch has no `equal` for half-precision complex numbers.
    return not is_half_complex(a.dtype) and a.layout is b.layout is torch.strided and torch.equal(a, b)


@np.errstate(all="ignore")
def distance(a: Tensor | Sketch, b: Tensor | Sketch, tolerance: Tolerance) -> Distance:
    """For two of one shape. NaN equals NaN."""
    if isinstance(a, Sketch) or isinstance(b, Sketch):
        return _distance_of_sketches(_sketched(a), _sketched(b), tolerance)
    # On the small tensors that long tapes are made of, NumPy takes a fraction of torch's time.
    dtype = _common_dtype(a.dtype, b.dtype)
    left, right = (dense(side).cpu().to(dtype).numpy(force=True).ravel() for side in (a, b))
    alike = (left == right) | (np.isnan(left) & np.isnan(right))
    if a.dtype != b.dtype and a.is_floating_point() and b.is_floating_point():
        alike |= _is_masked(left, a.dtype) & _is_masked(right, b.dtype)
    (unequal,) = (~alike).nonzero()
    if not len(unequal):
        return Distance()
    ours, theirs = left[unequal], right[unequal]
    gaps, sizes = abs(ours - theirs), abs(ours)
    gaps = np.where(np.isnan(gaps), np.inf, gaps)
    atol = tolerance.atol
    if atol is None:
        atol = max(tolerance.rtol * float(sizes[sizes < _MASK_SIZE].max(initial=0)), tolerance.noise)
    beyond = (gaps > atol + tolerance.rtol * sizes) | np.isinf(gaps)
    count = int(np.count_nonzero(beyond))
    at = (np.where(beyond, gaps, 0) if count else gaps).argmax()
    scale = max(_norm(side[np.isfinite(side)]) for side in (left, right))
    return Distance(
        count,
        float(gaps[at]),
        _norm(gaps) / scale if scale else math.inf,
        tuple(map(int, np.unravel_index(unequal[at], tuple(a.shape)))) if a.dim() else (),
        (ours[at].item(), theirs[at].item()),
    )


def _is_masked(numbers: NDArray[Any], dtype: torch.dtype) -> Any:
    """Models mask with the lowest number that their dtype has, and add scores to that."""
    return np.isfinite(numbers) & (numbers <= 0.99 * torch.finfo(dtype).min)


def _common_dtype(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    if a.is_complex or b.is_complex:
        return torch.complex128
    if a.is_floating_point and b.is_floating_point and max(a.itemsize, b.itemsize) <= 4:
        return torch.float32
    return torch.int64 if a == b == torch.int64 else torch.float64


def _norm(numbers: NDArray[Any]) -> float:
    return norm(torch.from_numpy(abs(numbers).astype(np.float64))) or 0.0


def _sketched(kept: Tensor | Sketch) -> Sketch:
    return kept if isinstance(kept, Sketch) else Sketch.of(kept)


def _distance_of_sketches(a: Sketch, b: Sketch, tolerance: Tolerance) -> Distance:
    ours, theirs = _statistics(a), _statistics(b)
    typical = max(ours["root mean square"], theirs["root mean square"])
    atol = max(tolerance.rtol * typical, tolerance.noise) if tolerance.atol is None else tolerance.atol
    found = []
    for name, mine in ours.items():
        gap, counted = abs(mine - theirs[name]), name.startswith("count")
        summing = _MEAN_RTOL * typical if "mean" in name else 0
        beyond = gap > (0 if counted else atol + tolerance.rtol * abs(mine) + summing)
        relative = math.inf if counted and gap else gap / (typical or 1)
        found.append(Distance(int(beyond), gap, relative, (), (mine, theirs[name]), name))
    worst = max(found, key=lambda one: (one.count, one.relative))
    if not worst.count and a.block == b.block:
        # Sizes, since rounding may decide whether a positive or a negative element is the greatest.
        patches = distance(a.thumbnail.abs(), b.thumbnail.abs(), tolerance)
        return replace(patches, statistic="greatest size in one patch") if patches.count else worst
    return worst


def _statistics(sketch: Sketch) -> dict[str, float]:
    found = sketch.stats
    count = sketch.shape.numel() - found.nan - found.inf
    numbers = (found.min, found.max, found.mean, found.norm / count**0.5) if count else (0.0,) * 4
    of_finite = zip(("minimum", "maximum", "mean", "root mean square"), numbers, strict=True)
    return {"count of NaNs": found.nan, "count of infinities": found.inf, **dict(of_finite)}

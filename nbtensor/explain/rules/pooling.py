"""Pooling and resizing."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nbtensor.explain.explanation import Panel
from nbtensor.explain.registry import Worked, chain_rule
from nbtensor.explain.rules.convolution import Sizes, per_axis
from nbtensor.explain.rules.products import above
from nbtensor.recording import Op

#: A matrix of weights is built for each axis, which is too large for the long axes of raw audio.
MAX_AXIS = 4096

MAX_POOLS: dict[str, Callable[..., Any]] = {
    f"{kind}max_pool{n}d{suffix}": getattr(F, f"{kind}max_pool{n}d_with_indices")
    for kind in ("", "adaptive_")
    for n in (1, 2, 3)
    for suffix in ("", "_with_indices")
}


def _spatial_axes(op: Op) -> int:
    return next(int(character) for character in op.name if character.isdigit())


def _argmax(x: Tensor, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    indices: Tensor = MAX_POOLS[op.name](x, *args, **kwargs)[1]
    return indices.flatten(-_spatial_axes(op))


def _tied(x: Tensor, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """A mask of the windows with a tie. Pooling ranks picks the last of equals, and pooling `x` the first."""
    ranks = x.flatten(-_spatial_axes(op)).argsort(stable=True).argsort().reshape(x.shape)
    return _argmax(ranks.to(x.dtype), op, args, kwargs) != _argmax(x, op, args, kwargs)


@chain_rule(
    " ".join(MAX_POOLS),
    latex=r"\sum_{\text{windows}} {grad} \cdot \mathbf{1}[\text{largest in the window}]",
    text="{grad} goes to the largest element of {x} in each window, and the rest get 0",
    kink=(_tied, "at a tie, torch gives all of it to the first in the window"),
)
def max_pool(grad: Tensor, x: Tensor, op: Op, *args: Any, **kwargs: Any) -> Worked:
    n, indices = _spatial_axes(op), _argmax(x, op, args, kwargs)
    planes = torch.zeros_like(x).flatten(-n)
    picked = Panel("winners in {x}", planes.scatter(-1, indices, 1).reshape(x.shape), "local")
    return Worked(
        planes.scatter_add(-1, indices, grad.flatten(-n)).reshape(x.shape),
        picture=(above(grad), "sent to", picked),
    )


def _back_by_axis(grad: Tensor, x: Tensor, n: int, forward: Callable[[Tensor, int], Tensor]) -> Tensor | None:
    """Go back through an op that takes weighted sums along each of the last `n` axes in turn.

    Given an identity matrix, `forward` shows the weight of each input in each output of one axis.
    """
    if max(x.shape[-n:]) > MAX_AXIS:
        return None
    for axis in range(n):
        identity = torch.eye(x.shape[axis - n], dtype=grad.dtype, device=grad.device)
        grad = (grad.movedim(axis - n, -1) @ forward(identity, axis).T).movedim(-1, axis - n)
    return grad


_AVERAGED: dict[str, Any] = {
    "latex": r"\sum_{\text{windows}} \frac{grad}{\text{size of the window}}",
    "text": "{grad} is shared evenly among the elements of {x} in each window",
    "structural": False,
}


@chain_rule("avg_pool1d avg_pool2d avg_pool3d", **_AVERAGED)
def avg_pool(
    grad: Tensor,
    x: Tensor,
    op: Op,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor | Worked | None:
    n = _spatial_axes(op)
    windows = list(
        zip(*(per_axis(sizes, n) for sizes in (kernel_size, stride or kernel_size, padding)), strict=True)
    )

    def forward(identity: Tensor, axis: int) -> Tensor:
        size, step, pad = windows[axis]
        weights = F.avg_pool1d(identity, size, step, pad, ceil_mode, count_include_pad)
        return weights.sign() if divisor_override else weights

    value = _back_by_axis(grad, x, n, forward)
    if value is None or not divisor_override:
        return value
    return Worked(
        value / divisor_override,
        latex=r"\sum_{\text{windows}} \frac{grad}{divisor_override}",
        text="{grad}, over {divisor_override}, goes to every element of {x} in each window",
    )


@chain_rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d", **_AVERAGED)
def adaptive_avg_pool(grad: Tensor, x: Tensor, op: Op, output_size: Sizes) -> Tensor | None:
    n = _spatial_axes(op)
    return _back_by_axis(
        grad, x, n, lambda identity, axis: F.adaptive_avg_pool1d(identity, grad.shape[axis - n])
    )


@chain_rule(
    "interpolate",
    latex=r"\sum_{\text{results}} {grad} \cdot \text{weight of } {x} \text{ in that result}",
    text="Each element of {x} collects {grad} with the weights that {mode} interpolation gave it",
    structural=False,
)
def interpolate(
    grad: Tensor,
    x: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor | None:
    n = x.ndim - 2
    scales = [scale_factor] * n if isinstance(scale_factor, int | float) else scale_factor

    def forward(identity: Tensor, axis: int) -> Tensor:
        def only_here(item: Any) -> list[Any]:
            return [item if other == axis else 1 for other in range(n)]

        lines = identity.reshape(1, -1, *only_here(len(identity)))
        sizes, factors = (
            (None, only_here(scales[axis])) if scales else (only_here(grad.shape[2 + axis]), None)
        )
        resized: Tensor = F.interpolate(
            lines, sizes, factors, mode, align_corners, recompute_scale_factor, antialias
        )
        return resized.reshape(len(identity), -1)

    return _back_by_axis(grad, x, n, forward)

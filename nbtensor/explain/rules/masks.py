"""Ops that choose, element by element, which input to use. The gradient follows the choice."""

import operator
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from nbtensor.common.torch_versions import CLAMP_PASSES_ON_BOUND
from nbtensor.explain.registry import Worked, elementwise, gate

TIE = (lambda x, other: x == other, "at a tie, torch gives half to each")


@gate(
    "where",
    wrt="x",
    latex=r"\mathbf{1}[{condition}]",
    text="to {x} where {condition} was true",
    structural=False,
)
def where(condition: Tensor, x: Tensor, other: Tensor) -> Tensor:
    return condition.bool()


@gate(
    "where",
    wrt="other",
    latex=r"\mathbf{1}[\neg {condition}]",
    text="to {other} where {condition} was false",
    structural=False,
)
def where_other(condition: Tensor, x: Tensor, other: Tensor) -> Tensor:
    return ~condition.bool()


@gate("masked_fill", latex=r"\mathbf{1}[\neg {mask}]", text="to {x} where {mask} was false", structural=False)
def masked_fill(x: Tensor, mask: Tensor, value: float) -> Tensor:
    return ~mask


@gate(
    "masked_fill",
    wrt="value",
    latex=r"\mathbf{1}[{mask}]",
    text="to {value} where {mask} was true",
    structural=False,
)
def masked_fill_value(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    return mask


@gate(
    "tril",
    latex=r"\mathbf{1}[\text{column} - \text{row} \le {diagonal}]",
    text="to the lower triangle of {x}",
    structural=False,
)
def tril(grad: Tensor, x: Tensor, diagonal: int = 0) -> Tensor:
    return grad.new_ones(x.shape[-2:], dtype=torch.bool).tril(diagonal)


@gate(
    "triu",
    latex=r"\mathbf{1}[\text{column} - \text{row} \ge {diagonal}]",
    text="to the upper triangle of {x}",
    structural=False,
)
def triu(grad: Tensor, x: Tensor, diagonal: int = 0) -> Tensor:
    return grad.new_ones(x.shape[-2:], dtype=torch.bool).triu(diagonal)


@gate("nan_to_num", latex=r"\mathbf{1}[\lvert {x} \rvert < \infty]", text="where {x} was finite")
def nan_to_num(x: Tensor, nan: float = 0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    return x.isfinite()


def _on_bound(x: Tensor, min: Tensor | None, max: Tensor | None) -> Tensor | bool:
    return (min is not None and x == min) | (max is not None and x == max)


def _is_halved(x: Tensor, min: Tensor | float | None, max: Tensor | float | None) -> bool:
    """Whether torch splits some element's gradient at a tie, which a gate cannot show."""
    if CLAMP_PASSES_ON_BOUND or not (isinstance(min, Tensor) or isinstance(max, Tensor)):
        return False
    pairs = combinations([item for item in (x, min, max) if item is not None], 2)
    return any(torch.as_tensor(a == b).any() for a, b in pairs)


if CLAMP_PASSES_ON_BOUND:
    _in_order, ORDER, ON_BOUND = operator.le, r"\le", "exactly on a bound, torch gives all of it to {x}"
    ABOVE: dict[str, Any] = {"latex": r"\mathbf{1}[{x} \ge {min}]", "text": "where {x} was at least {min}"}
    BELOW: dict[str, Any] = {"latex": r"\mathbf{1}[{x} \le {max}]", "text": "where {x} was at most {max}"}
else:
    _in_order, ORDER, ON_BOUND = operator.lt, "<", "exactly on a bound, torch gives none of it to {x}"
    ABOVE = {"latex": r"\mathbf{1}[{x} > {min}]", "text": "where {x} was above {min}"}
    BELOW = {"latex": r"\mathbf{1}[{x} < {max}]", "text": "where {x} was below {max}"}


@gate(
    "clamp clip",
    latex=rf"\mathbf{{1}}[{{min}} {ORDER} {{x}} {ORDER} {{max}}]",
    text="where {x} was between {min} and {max}",
    kink=(_on_bound, ON_BOUND),
)
def clamp(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Any:
    if _is_halved(x, min, max):
        return None
    if min is None:
        return None if max is None else Worked(_in_order(x, max), **BELOW)
    return Worked(_in_order(min, x), **ABOVE) if max is None else _in_order(min, x) & _in_order(x, max)


@gate("clamp_min", **ABOVE, kink=(lambda x, min: x == min, ON_BOUND))
def clamp_min(x: Tensor, min: Tensor | float) -> Any:
    return None if _is_halved(x, min, None) else _in_order(min, x)


@gate("clamp_max", **BELOW, kink=(lambda x, max: x == max, ON_BOUND))
def clamp_max(x: Tensor, max: Tensor | float) -> Any:
    return None if _is_halved(x, None, max) else _in_order(x, max)


@gate(
    "clamp clip clamp_min", wrt="min", latex=r"\mathbf{1}[{x} < {min}]", text="to {min} where it raised {x}"
)
def lower_bound(x: Tensor, min: Tensor, max: Tensor | None = None) -> Tensor | Worked | None:
    if _is_halved(x, min, max):
        return None
    if max is None:
        return x < min
    return Worked((x < min) & (min < max), latex=r"\mathbf{1}[{x} < {min} < {max}]")


@gate("clamp_max", wrt="max", latex=r"\mathbf{1}[{x} > {max}]", text="to {max} where it lowered {x}")
def only_upper_bound(x: Tensor, max: Tensor) -> Tensor | None:
    return None if _is_halved(x, None, max) else x > max


@gate("clamp clip", wrt="max", latex=r"\mathbf{1}[{x} > {max}]", text="to {max} where it set the result")
def upper_bound(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor | Worked | None:
    if _is_halved(x, min, max):
        return None
    if max is None or min is None:
        return None if max is None else x > max
    return Worked((x > max) | (min > max), latex=r"\mathbf{1}[\max({x}, {min}) > {max}]")


def _share(loses: Tensor, ties: Tensor) -> Tensor:
    return torch.where(loses, 0.0, torch.where(ties, 0.5, 1.0))


def _share_latex(relation: str) -> str:
    return (
        rf"\mathbf{{1}}[{{x}} {relation} {{other}}] + \frac{{1}}{{2}} \cdot \mathbf{{1}}[{{x}} = {{other}}]"
    )


# `other` may be an int here, because the 1 of `max(x, 1)` is an axis and not a number to compare with.
@elementwise("maximum max", latex=_share_latex(">"), text="1 where {x} was the larger, else 0", kink=TIE)
def maximum(x: Tensor, other: Tensor | int) -> Tensor | None:
    return _share(x < other, x == other) if isinstance(other, Tensor) else None


@elementwise(
    "maximum max",
    wrt="other",
    latex=_share_latex("<"),
    text="1 where {other} was the larger, else 0",
    kink=TIE,
)
def maximum_other(x: Tensor, other: Tensor) -> Tensor:
    return _share(other < x, x == other)


@elementwise("minimum min", latex=_share_latex("<"), text="1 where {x} was the smaller, else 0", kink=TIE)
def minimum(x: Tensor, other: Tensor | int) -> Tensor | None:
    return _share(x > other, x == other) if isinstance(other, Tensor) else None


@elementwise(
    "minimum min",
    wrt="other",
    latex=_share_latex(">"),
    text="1 where {other} was the smaller, else 0",
    kink=TIE,
)
def minimum_other(x: Tensor, other: Tensor) -> Tensor:
    return _share(other > x, x == other)

"""Ops that reduce axes to one number. The gradient from above is repeated along those axes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nbtensor.explain.notation import AxesOf
from nbtensor.explain.registry import Worked, chain_rule, elementwise

Dims = int | Sequence[int] | None
CENTRED = r"{x} - \operatorname{mean}_{axes}({x})"


def axes_of(x: Tensor, dim: Dims) -> tuple[int, ...]:
    """The axes that a `dim` argument means. None at all means every one."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return tuple(sorted(axis % x.ndim for axis in dims)) if x.ndim else ()


def _count(x: Tensor, dim: Dims) -> int:
    return math.prod(x.shape[axis] for axis in axes_of(x, dim))


def _keepdim(y: Tensor, x: Tensor, dim: Dims) -> Tensor:
    """The result as `keepdim=True` gives it, so that it broadcasts against the input."""
    axes = axes_of(x, dim)
    return y.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])


def _along(slope: Tensor, x: Tensor, dim: Dims, latex: str = "", **facts: Any) -> Worked:
    axes = axes_of(x, dim)
    return Worked(slope, {"axes": AxesOf("x", axes), **facts}, latex, reduced=axes)


@elementwise("sum", latex="1", text="1 for each of the {n} elements of {x} that were added up along {axes}")
def total(grad: Tensor, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Worked:
    return _along(grad.real.new_ones(()).expand(x.shape), x, dim, n=_count(x, dim))


@elementwise(
    "mean", latex=r"\frac{1}{n}", text="1/{n} for each element of {x} that was averaged along {axes}"
)
def mean(grad: Tensor, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Worked:
    n = _count(x, dim)
    return _along((grad.real.new_ones(()) / n).expand(x.shape), x, dim, n=n)


@elementwise(
    "nansum",
    latex=r"\mathbf{1}[{x} = {x}]",
    text="1 for each element of {x} that is not NaN, and so equals itself",
)
def nansum(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Worked:
    return _along((x == x).to(x.real.dtype), x, dim)


@elementwise("prod", latex=r"\frac{y}{x}", text="the product of the other elements of {x} along {axes}")
def prod(x: Tensor, y: Tensor, dim: int | None = None, keepdim: bool = False) -> Worked:
    if x.all():
        return _along(_keepdim(y, x, dim) / x, x, dim)
    zeros = x == 0
    factors = x.masked_fill(zeros, 1)
    rest = factors.prod() if dim is None else factors.prod(dim, keepdim=True)
    no_other_zero = zeros.sum(dim, keepdim=True) == zeros
    return _along(rest / factors * no_other_zero, x, dim, r"\prod_{\text{others}} {x}")


@elementwise("logsumexp special_logsumexp", latex="e^{{x} - {y}}", text="the softmax of {x} along {axes}")
def logsumexp(x: Tensor, y: Tensor, dim: Dims, keepdim: bool = False) -> Worked:
    return _along((x - _keepdim(y, x, dim)).exp(), x, dim)


def _deviations(x: Tensor, dim: Dims, unbiased: bool, correction: float | None) -> tuple[Tensor, Dims, float]:
    """The distances from the mean, the axes, and the divisor of a variance."""
    if isinstance(dim, bool):  # `x.var(False)` gives `unbiased` where `dim` would be
        unbiased, dim = bool(dim), ()
    divisor = _count(x, dim) - (unbiased if correction is None else correction)
    return x - x.mean(axes_of(x, dim), keepdim=True), dim, max(divisor, 0)


@elementwise(
    "var",
    latex=rf"\frac{{2 \cdot ({CENTRED})}}{{n}}",
    text="2/{n} of how far {x} is from its mean along {axes}",
)
def var(
    x: Tensor,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Worked:
    deviations, dim, n = _deviations(x, dim, unbiased, correction)
    return _along(2 * deviations / n, x, dim, n=n)


@elementwise(
    "std",
    latex=rf"\frac{{{CENTRED}}}{{{{n}} \cdot {{y}}}}",
    text="1/{n} of how far {x} is from its mean along {axes}, in standard deviations",
    kink=(lambda y: y == 0, "where there is no spread at all, torch chooses a slope of 0"),
)
def std(
    x: Tensor,
    y: Tensor,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Worked:
    deviations, dim, n = _deviations(x, dim, unbiased, correction)
    y = _keepdim(y, x, dim)
    return _along(torch.where(y == 0, 0, deviations / (n * y)), x, dim, n=n)


_NORM: dict[str, Any] = {
    "latex": r"\frac{x}{y}",
    "text": "the direction in which the norm of {x} along {axes} grows",
    "kink": (lambda y: y == 0, "where the norm is 0, torch chooses a slope of 0"),
}


@elementwise("linalg_vector_norm", **_NORM)
def vector_norm(
    x: Tensor, y: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False
) -> Worked | None:
    if ord == 0:
        return None
    if math.isinf(ord):
        latex = r"\operatorname{sgn}({x}) \odot " + _SHARED["latex"].replace("{x}", r"\lvert {x} \rvert")
        size = x.abs().amax(axes_of(x, dim)) if ord > 0 else x.abs().amin(axes_of(x, dim))
        return _along(x.sgn() * amax(x.abs(), size, dim).value, x, dim, latex)
    y = _keepdim(y, x, dim)
    slope = torch.where((x == 0) | (y == 0), 0, x.sgn() * (x.abs() / y) ** (ord - 1))
    latex = r"\operatorname{sgn}({x}) \odot \left(\frac{\lvert {x} \rvert}{y}\right)^{{order} - 1}"
    return _along(
        slope, x, dim, "" if ord == 2 else r"\operatorname{sgn}({x})" if ord == 1 else latex, order=ord
    )


@elementwise("norm", **_NORM)
def norm(
    x: Tensor, y: Tensor, p: float | str | None = 2, dim: Dims = None, keepdim: bool = False
) -> Worked | None:
    p = 2 if p is None or p == "fro" else p
    return None if isinstance(p, str) else vector_norm(x, y, p, dim)


@elementwise("linalg_norm", **_NORM)
def linalg_norm(
    x: Tensor, y: Tensor, ord: float | str | None = None, dim: Dims = None, keepdim: bool = False
) -> Worked | None:
    of_matrix = len(axes_of(x, dim)) == 2 and ord not in (None, "fro")
    return None if of_matrix else norm(x, y, ord, dim)


def _is_extreme(x: Tensor, y: Tensor, dim: Dims) -> Tensor:
    y = _keepdim(y, x, dim)
    return (x == y) | (x.isnan() & y.isnan())


def _tied(x: Tensor, y: Tensor, dim: Dims) -> Tensor:
    extreme = _is_extreme(x, y, dim)
    return extreme & (extreme.sum(axes_of(x, dim), keepdim=True) > 1)


_SHARED: dict[str, Any] = {
    "latex": r"\frac{\mathbf{1}[{x} = {y}]}{\sum_{axes} \mathbf{1}[{x} = {y}]}",
    "text": "1 for the element of {x} that {op} picked along {axes}, and 0 for the rest",
}


@elementwise("amax amin", **_SHARED, kink=(_tied, "at a tie, torch shares it evenly"))
def amax(x: Tensor, y: Tensor, dim: Dims = None, keepdim: bool = False) -> Worked:
    extreme = _is_extreme(x, y, dim).to(x.dtype)
    return _along(extreme / extreme.sum(axes_of(x, dim), keepdim=True), x, dim)


@elementwise(
    "max min median", **_SHARED, kink=(lambda x, y: _tied(x, y, None), "at a tie, torch shares it evenly")
)
def overall(x: Tensor, y: Tensor) -> Worked:
    return amax(x, y)


_PICKED: dict[str, Any] = {
    "latex": r"\mathbf{1}[\text{position along } {axes} = {indices}]",
    "text": "1 for the element of {x} that {op} picked along {axes}, and 0 for the rest",
    "kink": (_tied, "at a tie, torch gives all of it to the one whose index it returned"),
}


@elementwise("max min median mode", **_PICKED)
def picked(x: Tensor, outputs: list[Tensor], dim: int = -1, keepdim: bool = False) -> Worked | None:
    if len(outputs) != 2:
        return None
    chosen = outputs[0].new_zeros(x.shape).scatter(dim, _keepdim(outputs[1], x, dim), 1)
    return _along(chosen, x, dim, indices="returned index")


@elementwise("kthvalue", **_PICKED)
def kthvalue(x: Tensor, outputs: list[Tensor], k: int, dim: int = -1, keepdim: bool = False) -> Worked | None:
    return picked(x, outputs, dim)


@chain_rule(
    "cumsum",
    latex=r"\sum_{\text{here and later}} {grad}",
    text="Each element of {x} is in every later total along axis {dim}, and collects their gradients",
)
def cumsum(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    return grad.flip(dim).cumsum(dim).flip(dim)


@chain_rule(
    "cumprod",
    latex=r"\frac{1}{\conj{x}} \odot \sum_{\text{here and later}} {grad} \odot \conj{y}",
    text="Each element of {x} is a factor of every later product along axis {dim}, and shares in each",
)
def cumprod(grad: Tensor, x: Tensor, y: Tensor, dim: int) -> Tensor | None:
    return cumsum(grad * y.conj(), x, dim) / x.conj() if x.all() else None

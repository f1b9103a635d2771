"""Ops that rescale along a whole axis, so that each result depends on every element along it."""

import torch
from torch import Tensor

from nbtensor.explain.explanation import Panel
from nbtensor.explain.notation import AxesOf
from nbtensor.explain.registry import Worked, chain_rule, elementwise
from nbtensor.explain.rules.products import above
from nbtensor.explain.rules.reductions import axes_of


@chain_rule(
    "softmax special_softmax",
    latex=r"{y} \odot \left({grad} - \sum_{axes} {grad} \odot {y}\right)",
    text="Each probability in {y}, times how far {grad} exceeds its weighted mean along {axes}",
)
def softmax(grad: Tensor, x: Tensor, y: Tensor, dim: int | None = None, dtype: object = None) -> Worked:
    dim = _axis(x, dim)
    mean = (grad * y).sum(dim, keepdim=True)
    picture = ("(", above(grad), "−", above(mean, "its weighted mean"), ")", "⊙", Panel("{y}", y, "local"))
    return Worked(y * (grad - mean), {"axes": AxesOf("x", axes_of(x, dim))}, picture=picture)


@chain_rule(
    "log_softmax special_log_softmax",
    latex=r"{grad} - e^{y} \odot \sum_{axes} {grad}",
    text="{grad}, less its total along {axes} shared out by the probabilities that {x} stands for",
)
def log_softmax(grad: Tensor, x: Tensor, y: Tensor, dim: int | None = None, dtype: object = None) -> Worked:
    dim = _axis(x, dim)
    total, probabilities = grad.sum(dim, keepdim=True), y.exp()
    local = Panel("probabilities", probabilities, "local")
    picture = (above(grad), "−", local, "⊙", above(total, "total from above"))
    return Worked(grad - probabilities * total, {"axes": AxesOf("x", axes_of(x, dim))}, picture=picture)


@chain_rule(
    "softmin",
    latex=r"{y} \odot \left(\left(\sum_{axes} {grad} \odot {y}\right) - {grad}\right)",
    text="Each probability in {y}, times how far {grad} falls short of its weighted mean along {axes}",
)
def softmin(grad: Tensor, x: Tensor, y: Tensor, dim: int | None = None) -> Worked:
    dim = _axis(x, dim)
    return Worked(y * ((grad * y).sum(dim, keepdim=True) - grad), {"axes": AxesOf("x", axes_of(x, dim))})


def _axis(x: Tensor, dim: int | None) -> int:
    """`nn.Softmax()` without an axis guesses one."""
    return dim if dim is not None else 0 if x.ndim in (0, 1, 3) else 1


@chain_rule(
    "normalize",
    latex=r"\frac{{grad} - {y} \odot \sum_{axes} {grad} \odot {y}}{N}",
    where=(r"{N} = \sqrt{\sum_{axes} {x}^2}",),
    text="{grad}, less its part in the direction of {y}, over the length of {x} along {axes}",
)
def normalize(
    grad: Tensor, x: Tensor, y: Tensor, p: float = 2, dim: int = 1, eps: float = 1e-12
) -> Worked | None:
    length = (x**2).sum(dim, keepdim=True).sqrt()
    if p != 2 or x.is_complex() or (length < eps).any():
        return None
    value = (grad - y * (grad * y).sum(dim, keepdim=True)) / length
    return Worked(value, {"axes": AxesOf("x", axes_of(x, dim)), "N": length})


def _cosine(
    own: Tensor, other: Tensor, y: Tensor, dim: int, eps: float, names: tuple[str, str]
) -> Worked | None:
    if own.shape != other.shape:
        return None
    m, n = ((x**2).sum(dim, keepdim=True).sqrt() for x in (own, other))
    if (torch.minimum(m, n) < eps).any():
        return None
    return Worked(
        (other / n - y.reshape(m.shape) * own / m) / m,
        {"M": m, "N": n, "axes": AxesOf("wrt", axes_of(own, dim))},
        where=tuple(
            rf"{{{key}}} = \sqrt{{\sum_{{axes}} {name}^2}}" for key, name in zip("MN", names, strict=True)
        ),
        reduced=axes_of(own, dim),
    )


@elementwise(
    "cosine_similarity",
    latex=r"\frac{{other} / {N} - {y} \odot {x} / {M}}{M}",
    text="the part of the direction of {other} that is at right angles to {x}, over the length of {x}",
)
def cosine(x: Tensor, other: Tensor, y: Tensor, dim: int = 1, eps: float = 1e-8) -> Worked | None:
    return _cosine(x, other, y, dim, eps, ("{x}", "{other}"))


@elementwise(
    "cosine_similarity",
    wrt="other",
    latex=r"\frac{{x} / {N} - {y} \odot {other} / {M}}{M}",
    text="the part of the direction of {x} that is at right angles to {other}, over the length of {other}",
)
def cosine_other(x: Tensor, other: Tensor, y: Tensor, dim: int = 1, eps: float = 1e-8) -> Worked | None:
    return _cosine(other, x, y, dim, eps, ("{other}", "{x}"))

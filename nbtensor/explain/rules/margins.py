"""Losses on a margin, and the likelihood of counts."""

import operator

from torch import Tensor

from nbtensor.common.torch_versions import CLAMP_PASSES_ON_BOUND
from nbtensor.explain.registry import Worked, elementwise
from nbtensor.explain.rules.losses import reduced

# Torch computes these losses with `clamp_min`, and so makes the same choice on the margin.
_is_inside, UP_TO, SIDE = (
    (operator.le, r"\le", "inside") if CLAMP_PASSES_ON_BOUND else (operator.lt, "<", "outside")
)
INSIDE = r"\mathbf{1}[{target} \odot ({x} - {other}) " + UP_TO + " {margin}]"
ON_MARGIN = f"exactly on the margin, torch counts it as {SIDE}"


@elementwise(
    "soft_margin_loss",
    latex=r"-{target} \odot \operatorname{sigmoid}(-{target} \odot {x})",
    text="minus {target}, weighted by the probability that {x} gives to the wrong side",
)
def soft_margin(x: Tensor, target: Tensor, *, reduction: str = "mean") -> Worked:
    return reduced(-target * (-target * x).sigmoid(), reduction)


@elementwise(
    "margin_ranking_loss",
    latex=r"-{target} \odot " + INSIDE,
    text="minus {target} for each pair inside the margin of {margin}, and 0 for the rest",
    kink=(lambda x, other, target, margin: target * (x - other) == margin, ON_MARGIN),
)
def ranking(
    x: Tensor, other: Tensor, target: Tensor, margin: float = 0, *, reduction: str = "mean"
) -> Worked:
    return reduced(-target * _is_inside(target * (x - other), margin), reduction)


@elementwise(
    "margin_ranking_loss",
    wrt="other",
    latex=r"{target} \odot " + INSIDE,
    text="{target} for each pair inside the margin of {margin}, and 0 for the rest",
    kink=(lambda x, other, target, margin: target * (x - other) == margin, ON_MARGIN),
)
def ranking_other(
    x: Tensor, other: Tensor, target: Tensor, margin: float = 0, *, reduction: str = "mean"
) -> Worked:
    return reduced(target * _is_inside(target * (x - other), margin), reduction)


@elementwise(
    "hinge_embedding_loss",
    latex=r"\mathbf{1}[{target} \ne -1] - \mathbf{1}[{target} \ne 1] \odot \mathbf{1}[{x} "
    + UP_TO
    + " {margin}]",
    text="1 for a similar pair, and -1 for a dissimilar one whose distance {x} is inside the margin",
    kink=(lambda x, target, margin: (x == margin) & (target != 1), ON_MARGIN),
)
def hinge(x: Tensor, target: Tensor, margin: float = 1, *, reduction: str = "mean") -> Worked:
    return reduced(
        (target != -1).to(x.dtype) - ((target != 1) & _is_inside(x, margin)).to(x.dtype), reduction
    )


@elementwise("poisson_nll_loss", latex="e^{x} - {target}", text="the rate that {x} predicts, less {target}")
def poisson(
    x: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Worked:
    if log_input:
        return reduced(x.exp() - target, reduction)
    latex, text = r"1 - \frac{target}{{x} + {eps}}", "1 less the ratio of {target} to the rate {x}"
    return reduced(1 - target / (x + eps), reduction, latex=latex, text=text)

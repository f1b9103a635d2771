"""Loss functions. Each slope is that of one element's loss, before any mean is taken."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbtensor.explain.notation import AxesOf
from nbtensor.explain.registry import Worked, elementwise


def reduced(slope: Tensor, reduction: str, weight: Tensor | None = None, **details: Any) -> Worked:
    slope = slope if weight is None else weight * slope
    return Worked(slope, averaged=slope.numel() if reduction == "mean" else 1, **details)


def _error_losses(wrt: str, sign: int, against: str) -> None:
    """Register the losses that depend only on `x - target`. The two arguments' slopes differ in `sign`."""
    error = f"{{wrt}} - {against}"

    @elementwise(
        "mse_loss", wrt=wrt, latex=rf"2 \cdot ({error})", text=f"twice the error of {{wrt}} against {against}"
    )
    def mse(x: Tensor, target: Tensor, *, reduction: str = "mean") -> Worked:
        return reduced(2 * sign * (x - target), reduction)

    @elementwise(
        "l1_loss",
        wrt=wrt,
        latex=rf"\operatorname{{sgn}}({error})",
        text=f"the sign of the error of {{wrt}} against {against}",
        kink=(lambda x, target: x == target, "where there is no error, torch chooses a slope of 0"),
    )
    def l1(x: Tensor, target: Tensor, *, reduction: str = "mean") -> Worked:
        return reduced(sign * (x - target).sgn(), reduction)

    @elementwise(
        "smooth_l1_loss",
        wrt=wrt,
        latex=rf"\operatorname{{clamp}}\left(\frac{{{error}}}{{beta}}, -1, 1\right)",
        text="the error in units of {beta}, held between -1 and 1",
    )
    def smooth_l1(x: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1) -> Worked:
        if beta == 0:
            latex, text = rf"\operatorname{{sgn}}({error})", "the sign of the error"
            return replace(l1(x, target, reduction=reduction), latex=latex, text=text)
        return reduced((sign * (x - target) / beta).clamp(-1, 1), reduction)

    @elementwise(
        "huber_loss",
        wrt=wrt,
        latex=rf"\operatorname{{clamp}}({error}, -{{delta}}, {{delta}})",
        text="the error, held between -{delta} and {delta}",
    )
    def huber(x: Tensor, target: Tensor, *, reduction: str = "mean", delta: float = 1) -> Worked:
        return reduced((sign * (x - target)).clamp(-delta, delta), reduction)


_error_losses("x", 1, "{target}")
_error_losses("target", -1, "{x}")


@elementwise(
    "binary_cross_entropy",
    latex=r"{weight} \odot \frac{{x} - {target}}{{x} \odot (1 - {x})}",
    text="the error of {x} against {target}, magnified as {x} nears 0 or 1",
    kink=(lambda x: x * (1 - x) < 1e-12, "at 0 and 1, torch keeps the divisor from falling below 1e-12"),
)
def bce(x: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean") -> Worked:
    return reduced((x - target) / (x * (1 - x)).clamp(min=1e-12), reduction, weight)


@elementwise(
    "binary_cross_entropy",
    wrt="target",
    latex=r"{weight} \odot \ln \frac{1 - {x}}{x}",
    text="the log of the odds against, according to {x}",
)
def bce_target(x: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean") -> Worked:
    return reduced(-x.logit(), reduction, weight)


@elementwise(
    "binary_cross_entropy_with_logits",
    latex=r"{weight} \odot (\operatorname{sigmoid}({x}) - {target})",
    text="the error of the probability that {x} stands for, against {target}",
)
def bce_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Worked:
    if pos_weight is None:
        return reduced(x.sigmoid() - target, reduction, weight)
    latex = (
        r"{weight} \odot ((1 - {target}) \odot \operatorname{sigmoid}({x})"
        r" - {pos_weight} \odot {target} \odot \operatorname{sigmoid}(-{x}))"
    )
    slope = (1 - target) * x.sigmoid() - pos_weight * target * (-x).sigmoid()
    return reduced(slope, reduction, weight, latex=latex)


@elementwise(
    "binary_cross_entropy_with_logits",
    wrt="target",
    latex=r"{weight} \odot (-{x})",
    text="the log of the odds against, according to {x}",
)
def bce_with_logits_target(
    x: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Worked:
    return reduced(-x, reduction, weight)


def _divergence(slope: Tensor, x: Tensor, target: Tensor, reduction: str, latex: str = "") -> Worked:
    worked = reduced(slope.expand(np.broadcast_shapes(x.shape, target.shape)), reduction, latex=latex)
    return replace(worked, averaged=x.shape[0]) if reduction == "batchmean" and x.ndim else worked


@elementwise("kl_div", latex="-{target}", text="minus the probabilities that {target} gives")
def kl_div(x: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Worked:
    if log_target:
        return _divergence(-target.exp(), x, target, reduction, "-e^{target}")
    return _divergence(-target, x, target, reduction)


@elementwise(
    "kl_div", wrt="target", latex=r"1 + \ln {target} - {x}", text="the slope of the divergence in {target}"
)
def kl_div_target(x: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Worked:
    if log_target:
        latex = r"e^{target} \odot (1 + {target} - {x})"
        return _divergence(target.exp() * (1 + target - x), x, target, reduction, latex)
    return _divergence(1 + target.log() - x, x, target, reduction)


def _target_weights(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> Worked:
    """T, the weight of each log-probability in the loss, with its definition and the count for a mean."""
    axis = min(1, x.ndim - 1)
    classes = [n if at == axis else 1 for at, n in enumerate(x.shape)]
    weights = 1 if weight is None else weight.reshape(classes)
    if target.is_floating_point():
        targets, counted, definition = target, None, "{target}"
        count = float(x.numel() // x.shape[axis])
    else:
        labels = target.reshape([1 if at == axis else n for at, n in enumerate(x.shape)])
        counted = labels != ignore_index
        targets = (labels == torch.arange(x.shape[axis], device=grad.device).reshape(classes)).to(grad.dtype)
        definition = r"\operatorname{onehot}({target})"
        count = (targets * counted * weights).sum().item()
    if smoothing:
        targets = (1 - smoothing) * targets + smoothing / x.shape[axis]
        definition = rf"((1 - {{label_smoothing}}) \cdot {definition} + {{label_smoothing}} / {{classes}})"
    if counted is not None and not counted.all():
        targets = targets * counted
        definition += r" \odot \mathbf{1}[{target} \ne {ignore_index}]"
    targets = targets * weights
    return Worked(
        targets,
        {"T": targets, "classes": x.shape[axis], "axes": AxesOf("x", [axis])},
        where=(r"{T} = {weight} \odot " + definition,),
        reduced=(axis,) if reduction == "none" else (),
        averaged=count if reduction == "mean" and count else 1,
    )


@elementwise("nll_loss", latex="-{T}", text="-1 at the class that {target} names, and 0 at the rest")
def nll(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Worked:
    targets = _target_weights(grad, x, target, weight, ignore_index, reduction, smoothing=0)
    text = "" if weight is None else "minus the weight of the class that {target} names, and 0 at the rest"
    return replace(targets, value=-targets.value, text=text)


@elementwise(
    "cross_entropy",
    latex=r"\operatorname{softmax}_{axes}({x}) \odot \left(\sum_{axes} {T}\right) - {T}",
    text="the probabilities that {x} predicts less those that {target} asks for",
)
def cross_entropy(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0,
) -> Worked:
    targets = _target_weights(grad, x, target, weight, ignore_index, reduction, label_smoothing)
    axis = min(1, x.ndim - 1)
    totals = targets.facts["T"].sum(axis, keepdim=True)
    worked = replace(targets, value=x.softmax(axis) * totals - targets.value)
    if weight is None and not label_smoothing and not target.is_floating_point() and (totals == 1).all():
        return replace(
            worked, latex=r"\operatorname{softmax}_{axes}({x}) - \operatorname{onehot}({target})", where=()
        )
    return worked


@elementwise(
    "cross_entropy",
    wrt="target",
    latex=r"{unsmoothed} \cdot {weight} \odot \left(-\ln \operatorname{softmax}_{axes}({x})\right)",
    text="how surprising each class is according to {x}",
)
def cross_entropy_target(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0,
) -> Worked:
    axis = min(1, x.ndim - 1)
    weights = 1 if weight is None else weight.reshape(-1, *[1] * (x.ndim - axis - 1))
    return Worked(
        (label_smoothing - 1) * weights * x.log_softmax(axis),
        {"axes": AxesOf("x", [axis]), "unsmoothed": 1 - label_smoothing},
        reduced=(axis,) if reduction == "none" else (),
        averaged=x.numel() // x.shape[axis] if reduction == "mean" else 1,
    )

"""Activation functions."""

import math

import torch
from torch import Tensor

from nbtensor.explain.registry import Worked, chain_rule, elementwise, gate
from nbtensor.explain.rules.functions import SLOPE

LEFT_SLOPE = (lambda x: x == 0, "at exactly 0, torch chooses the slope from the left")
SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772

# Some gates below say `~(x <= 0)` and not `x > 0`, because torch passes the gradient where x is NaN.


@elementwise("tanh", latex="1 - {y}^2", text=SLOPE)
def tanh(x: Tensor, y: Tensor) -> Tensor:
    return 1 - y**2


@elementwise("sigmoid special_expit", latex=r"{y} \odot (1 - {y})", text="the slope of the sigmoid at {x}")
def sigmoid(x: Tensor, y: Tensor) -> Tensor:
    return y * (1 - y)


@gate(
    "relu",
    latex=r"\mathbf{1}[{x} > 0]",
    text="where {x} was positive",
    kink=(lambda x: x == 0, "at exactly 0, torch chooses a slope of 0"),
)
def relu(x: Tensor) -> Tensor:
    return ~(x <= 0)


@gate(
    "threshold _threshold",
    latex=r"\mathbf{1}[{x} > {threshold}]",
    text="where {x} was above {threshold}",
    kink=(lambda x, threshold: x == threshold, "at exactly {threshold}, torch chooses a slope of 0"),
)
def thresholded(x: Tensor, threshold: float, value: float) -> Tensor:
    return ~(x <= threshold)


@gate(
    "hardtanh",
    latex=r"\mathbf{1}[{min_val} < {x} < {max_val}]",
    text="where {x} was between {min_val} and {max_val}",
    kink=(
        lambda x, min_val, max_val: (x == min_val) | (x == max_val),
        "on a bound, torch chooses a slope of 0",
    ),
)
def hardtanh(x: Tensor, min_val: float = -1, max_val: float = 1) -> Tensor:
    return (min_val < x) & (x < max_val)


@gate(
    "relu6",
    latex=r"\mathbf{1}[0 < {x} < 6]",
    text="where {x} was between 0 and 6",
    kink=(lambda x: (x == 0) | (x == 6), "at exactly 0 or 6, torch chooses a slope of 0"),
)
def relu6(x: Tensor) -> Tensor:
    return hardtanh(x, 0, 6)


@gate(
    "hardshrink softshrink",
    latex=r"\mathbf{1}[\lvert {x} \rvert > {lambd}]",
    text="where {x} was further than {lambd} from 0",
    kink=(lambda x, lambd: x.abs() == lambd, "at exactly that distance, torch chooses a slope of 0"),
)
def shrink(x: Tensor, lambd: float = 0.5) -> Tensor:
    return ~(x.abs() <= lambd)


@elementwise(
    "leaky_relu",
    latex=r"\mathbf{1}[{x} > 0] + {negative_slope} \cdot \mathbf{1}[{x} \le 0]",
    text="1 where {x} was positive and {negative_slope} elsewhere",
    kink=LEFT_SLOPE,
)
def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    return torch.full_like(x, negative_slope).masked_fill(x > 0, 1)


@elementwise(
    "prelu",
    latex=r"\mathbf{1}[{x} > 0] + {weight} \odot \mathbf{1}[{x} \le 0]",
    text="1 where {x} was positive and its channel's entry of {weight} elsewhere",
    kink=LEFT_SLOPE,
)
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    return torch.where(x > 0, 1, weight.reshape([-1] + [1] * (x.ndim - 2) if x.ndim else []))


@chain_rule(
    "prelu",
    wrt="weight",
    latex=r"\sum_{axes} {grad} \odot \min({x}, 0)",
    text="Each entry of {weight} collects {grad} times the negative elements of {x} that it scaled",
)
def prelu_weight(grad: Tensor, x: Tensor, weight: Tensor) -> Worked:
    product, shared = grad * x.clamp(max=0), weight.numel() == 1
    total = product.sum() if shared else product.transpose(0, 1).flatten(1).sum(1)
    return Worked(total.reshape(weight.shape), {"axes": "all axes" if shared else "each channel"})


@elementwise(
    "elu",
    latex=r"\mathbf{1}[{x} > 0] + ({y} + {alpha}) \odot \mathbf{1}[{x} \le 0]",
    text=SLOPE,
    kink=LEFT_SLOPE,
)
def elu(x: Tensor, alpha: float = 1) -> Tensor:
    return torch.where(x > 0, 1, alpha * x.exp())


@elementwise("celu", latex=r"e^{\min({x}, 0) / {alpha}}", text=SLOPE)
def celu(x: Tensor, alpha: float = 1) -> Tensor:
    return (x.clamp(max=0) / alpha).exp()


@elementwise(
    "selu",
    latex=r"{scale} \cdot \mathbf{1}[{x} > 0] + ({y} + {limit}) \odot \mathbf{1}[{x} \le 0]",
    text=SLOPE,
    kink=LEFT_SLOPE,
)
def selu(x: Tensor) -> Worked:
    return Worked(SELU_SCALE * elu(x, SELU_ALPHA), {"scale": SELU_SCALE, "limit": SELU_SCALE * SELU_ALPHA})


@elementwise("gelu", latex=r"\Phi({x}) + {x} \odot \varphi({x})", text=SLOPE)
def gelu(x: Tensor, approximate: str = "none") -> Worked:
    if approximate == "tanh":
        t = (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()
        return Worked(
            (1 + t) / 2 + x * (1 - t**2) * (1 + 0.134145 * x**2) / math.sqrt(2 * math.pi),
            {"T": t},
            r"\frac{1 + {T}}{2} + "
            r"\frac{{x} \odot (1 - {T}^2) \odot (1 + 0.134145 \cdot {x}^2)}{\sqrt{2 \cdot \pi}}",
            where=(r"{T} = \tanh\left(\sqrt{2 / \pi} \cdot ({x} + 0.044715 \cdot {x}^3)\right)",),
        )
    density = (-(x**2) / 2).exp() / math.sqrt(2 * math.pi)
    return Worked(
        torch.special.ndtr(x) + x * density,
        where=(r"\Phi, \varphi \text{ are the standard normal distribution function and density}",),
    )


@elementwise("silu", latex=r"{S} + {x} \odot {S} \odot (1 - {S})", text=SLOPE)
def silu(x: Tensor) -> Worked:
    s = x.sigmoid()
    return Worked(s + x * s * (1 - s), {"S": s}, where=(r"{S} = \operatorname{sigmoid}({x})",))


@elementwise("mish", latex=r"{T} + {x} \odot (1 - {T}^2) \odot \operatorname{sigmoid}({x})", text=SLOPE)
def mish(x: Tensor) -> Worked:
    t = x.exp().log1p().tanh()
    return Worked(t + x * (1 - t**2) * x.sigmoid(), {"T": t}, where=(r"{T} = \tanh(\ln(1 + e^{x}))",))


@elementwise(
    "softplus",
    latex=r"\operatorname{sigmoid}({beta} \cdot {x})",
    text=SLOPE,
    kink=(
        lambda x, beta, threshold: beta * x > threshold,
        "past its threshold, torch takes the slope to be 1",
    ),
)
def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return (beta * x).sigmoid().masked_fill(beta * x > threshold, 1)


@elementwise("log_sigmoid", latex=r"\operatorname{sigmoid}(-{x})", text=SLOPE)
def log_sigmoid(x: Tensor) -> Tensor:
    return (-x).sigmoid()


@elementwise("softsign", latex=r"\frac{1}{(1 + \lvert {x} \rvert)^2}", text=SLOPE)
def softsign(x: Tensor) -> Tensor | None:
    return None if x.is_complex() else 1 / (1 + x.abs()) ** 2


@elementwise("tanhshrink", latex=r"(\tanh {x})^2", text=SLOPE)
def tanhshrink(x: Tensor) -> Tensor:
    return x.tanh() ** 2


@elementwise(
    "hardsigmoid",
    latex=r"\frac{1}{6} \cdot \mathbf{1}[-3 < {x} < 3]",
    text=SLOPE,
    kink=(lambda x: x.abs() == 3, "at exactly -3 or 3, torch chooses a slope of 0"),
)
def hardsigmoid(x: Tensor) -> Tensor:
    return (x.abs() < 3).to(x.dtype) / 6


@elementwise(
    "hardswish",
    latex=r"\frac{2 \cdot {x} + 3}{6} \odot \mathbf{1}[-3 < {x} < 3] + \mathbf{1}[{x} \ge 3]",
    text=SLOPE,
    kink=(lambda x: x.abs() == 3, "torch chooses a slope of 0 at exactly -3, and 1 at exactly 3"),
)
def hardswish(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 3, (2 * x + 3) / 6, x >= 3)


@chain_rule(
    "glu",
    latex=r"\operatorname{cat}\left({grad} \odot {S}, {grad} \odot {y} \odot (1 - {S})\right)",
    where=(r"{S} \text{ is the sigmoid of the second half of } {x}",),
    text="The first half of {x} gets {grad} times the gate, and the second gets it through the sigmoid",
)
def glu(grad: Tensor, x: Tensor, y: Tensor, dim: int = -1) -> Worked:
    s = x.chunk(2, dim)[1].sigmoid()
    return Worked(torch.cat([grad * s, grad * y * (1 - s)], dim), {"S": s})

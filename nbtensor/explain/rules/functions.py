"""Roots, exponentials, logarithms, trigonometry and steps."""

import math

import torch
from torch import Tensor

from nbtensor.explain.registry import Worked, elementwise, gate

SLOPE = "the slope of {op} at {x}"


@elementwise(
    "abs absolute",
    latex=r"\operatorname{sgn}({x})",
    text="the sign of {x}",
    kink=(lambda x: x == 0, "at exactly 0, torch chooses a slope of 0"),
)
def absolute(x: Tensor) -> Tensor:
    return x.sgn()


@elementwise(
    "sqrt", latex=r"\frac{1}{2 \cdot {y}}", text=SLOPE, kink=(lambda x: x == 0, "at 0 it is infinite")
)
def sqrt(x: Tensor, y: Tensor) -> Tensor:
    return 1 / (2 * y)


@elementwise("rsqrt", latex=r"-\frac{{y}^3}{2}", text=SLOPE)
def rsqrt(x: Tensor, y: Tensor) -> Tensor:
    return -(y**3) / 2


@elementwise("exp", latex="{y}", text="the slope of exp, which is its own result, {y}")
def exp(x: Tensor, y: Tensor) -> Tensor:
    return y


@elementwise("exp2 special_exp2", latex=r"{y} \cdot \ln 2", text=SLOPE)
def exp2(x: Tensor, y: Tensor) -> Tensor:
    return y * math.log(2)


@elementwise("expm1 special_expm1", latex="{y} + 1", text=SLOPE)
def expm1(x: Tensor, y: Tensor) -> Tensor:
    return y + 1


@elementwise("log", latex=r"\frac{1}{x}", text=SLOPE)
def log(x: Tensor) -> Tensor:
    return 1 / x


@elementwise("log2", latex=r"\frac{1}{{x} \cdot \ln 2}", text=SLOPE)
def log2(x: Tensor) -> Tensor:
    return 1 / (x * math.log(2))


@elementwise("log10", latex=r"\frac{1}{{x} \cdot \ln 10}", text=SLOPE)
def log10(x: Tensor) -> Tensor:
    return 1 / (x * math.log(10))


@elementwise("log1p special_log1p", latex=r"\frac{1}{1 + {x}}", text=SLOPE)
def log1p(x: Tensor) -> Tensor:
    return 1 / (1 + x)


@elementwise("logit special_logit", latex=r"\frac{1}{{x} \odot (1 - {x})}", text=SLOPE)
def logit(x: Tensor, eps: float | None = None) -> Tensor | Worked:
    if eps is None:
        return 1 / (x * (1 - x))
    slope = torch.where((eps <= x) & (x <= 1 - eps), 1 / (x * (1 - x)), 0)
    return Worked(slope, latex=r"\frac{\mathbf{1}[{eps} \le {x} \le 1 - {eps}]}{{x} \odot (1 - {x})}")


@elementwise("logaddexp", latex=r"e^{{x} - {y}}", text="the share of {x} in the sum of exponentials")
def logaddexp(x: Tensor, other: Tensor) -> Tensor:
    return 1 / (1 + (other - x).exp())


@elementwise(
    "logaddexp",
    wrt="other",
    latex=r"e^{{other} - {y}}",
    text="the share of {other} in the sum of exponentials",
)
def logaddexp_other(x: Tensor, other: Tensor) -> Tensor:
    return 1 / (1 + (x - other).exp())


@elementwise("sin", latex=r"\cos {x}", text=SLOPE)
def sin(x: Tensor) -> Tensor:
    return x.cos()


@elementwise("cos", latex=r"-\sin {x}", text=SLOPE)
def cos(x: Tensor) -> Tensor:
    return -x.sin()


@elementwise("tan", latex="1 + {y}^2", text=SLOPE)
def tan(x: Tensor, y: Tensor) -> Tensor:
    return 1 + y**2


@elementwise("asin arcsin", latex=r"\frac{1}{\sqrt{1 - {x}^2}}", text=SLOPE)
def asin(x: Tensor) -> Tensor:
    return (1 - x**2).rsqrt()


@elementwise("acos arccos", latex=r"-\frac{1}{\sqrt{1 - {x}^2}}", text=SLOPE)
def acos(x: Tensor) -> Tensor:
    return -(1 - x**2).rsqrt()


@elementwise("atan arctan", latex=r"\frac{1}{1 + {x}^2}", text=SLOPE)
def atan(x: Tensor) -> Tensor:
    return 1 / (1 + x**2)


@elementwise("atan2 arctan2", latex=r"\frac{other}{{x}^2 + {other}^2}", text="the slope of the angle in {x}")
def atan2(x: Tensor, other: Tensor) -> Tensor:
    return other / (x**2 + other**2)


@elementwise(
    "atan2 arctan2",
    wrt="other",
    latex=r"-\frac{x}{{x}^2 + {other}^2}",
    text="the slope of the angle in {other}",
)
def atan2_other(x: Tensor, other: Tensor) -> Tensor:
    return -x / (x**2 + other**2)


@elementwise("hypot", latex=r"\frac{x}{y}", text="the side {x} over the hypotenuse")
def hypot(x: Tensor, other: Tensor, y: Tensor) -> Tensor:
    return x / y


@elementwise("hypot", wrt="other", latex=r"\frac{other}{y}", text="the side {other} over the hypotenuse")
def hypot_other(x: Tensor, other: Tensor, y: Tensor) -> Tensor:
    return other / y


@elementwise("sinh", latex=r"\cosh {x}", text=SLOPE)
def sinh(x: Tensor) -> Tensor:
    return x.cosh()


@elementwise("cosh", latex=r"\sinh {x}", text=SLOPE)
def cosh(x: Tensor) -> Tensor:
    return x.sinh()


@elementwise("asinh arcsinh", latex=r"\frac{1}{\sqrt{{x}^2 + 1}}", text=SLOPE)
def asinh(x: Tensor) -> Tensor:
    return (x**2 + 1).rsqrt()


@elementwise("acosh arccosh", latex=r"\frac{1}{\sqrt{{x} - 1} \odot \sqrt{{x} + 1}}", text=SLOPE)
def acosh(x: Tensor) -> Tensor:
    return (x - 1).rsqrt() * (x + 1).rsqrt()


@elementwise("atanh arctanh", latex=r"\frac{1}{1 - {x}^2}", text=SLOPE)
def atanh(x: Tensor) -> Tensor:
    return 1 / (1 - x**2)


@elementwise("erf special_erf", latex=r"\frac{2}{\sqrt{\pi}} \cdot e^{-{x}^2}", text=SLOPE)
def erf(x: Tensor) -> Tensor:
    return 2 / math.sqrt(math.pi) * (-(x**2)).exp()


@elementwise("erfc special_erfc", latex=r"-\frac{2}{\sqrt{\pi}} \cdot e^{-{x}^2}", text=SLOPE)
def erfc(x: Tensor) -> Tensor:
    return -erf(x)


@elementwise("deg2rad", latex=r"\frac{\pi}{180}", text="the radians in a degree")
def deg2rad(x: Tensor) -> float:
    return math.pi / 180


@elementwise("rad2deg", latex=r"\frac{180}{\pi}", text="the degrees in a radian")
def rad2deg(x: Tensor) -> float:
    return 180 / math.pi


@elementwise("frac", latex="1", text="1, since the fractional part grows as fast as {x}")
def frac(x: Tensor) -> float:
    return 1


@gate(
    "round floor ceil trunc fix sign",
    latex="0",
    text="nowhere, since it is flat between its steps and torch chooses a slope of 0 on them",
)
def step(x: Tensor, *, decimals: int = 0) -> Tensor:
    return torch.tensor(False)


@elementwise(
    "xlogy special_xlogy",
    latex=r"\ln {other}",
    text="the logarithm of {other}",
    kink=(
        lambda x, other: (x == 0) & (other <= 0),
        "where that is not finite and {x} is 0, torch chooses a slope of 0",
    ),
)
def xlogy(x: Tensor, other: Tensor) -> Tensor:
    return torch.where((x == 0) & (other <= 0), 0, other.log())


@elementwise("xlogy special_xlogy", wrt="other", latex=r"\frac{x}{other}", text="{x} over {other}")
def xlogy_other(x: Tensor, other: Tensor) -> Tensor:
    return x / other


@elementwise(
    "sinc special_sinc",
    latex=r"\frac{\cos(\pi \cdot {x}) - {y}}{x}",
    text=SLOPE,
    kink=(lambda x: x == 0, "at 0 the formula gives way to its limit, 0"),
)
def sinc(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(x == 0, 0, ((math.pi * x).cos() - y) / x)

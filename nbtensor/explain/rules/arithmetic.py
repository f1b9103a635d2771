"""Sums, products, quotients and powers, and the parts of complex numbers."""

import torch
from torch import Tensor

from nbtensor.explain.registry import Worked, chain_rule, elementwise
from nbtensor.recording import Op

DIV = "div divide true_divide"
UNCHANGED = "1: a sum passes its gradient on unchanged"
FIRST_TERM = "1: a difference passes its gradient unchanged to its first term"


@elementwise("add", latex="1", text=UNCHANGED)
def add(x: Tensor, other: Tensor, *, alpha: float = 1) -> float:
    return 1


@elementwise("sub subtract", latex="1", text=FIRST_TERM)
def sub(x: Tensor, other: Tensor, *, alpha: float = 1) -> float:
    return 1


@elementwise("add", wrt="other", latex="{alpha}", text="{alpha}, by which {other} was scaled")
def add_other(x: Tensor, other: Tensor, *, alpha: float = 1) -> float | Worked:
    return Worked(1, text=UNCHANGED) if alpha == 1 else alpha


@elementwise("sub subtract", wrt="other", latex="-{alpha}", text="-{alpha}, since {other} is subtracted")
def sub_other(x: Tensor, other: Tensor, *, alpha: float = 1) -> float:
    return -alpha


@elementwise("rsub", latex="-{alpha}", text="-{alpha}, since {x} is subtracted")
def rsub(x: Tensor, other: Tensor, *, alpha: float = 1) -> float:
    return -alpha


@elementwise("rsub", wrt="other", latex="1", text=FIRST_TERM)
def rsub_other(x: Tensor, other: Tensor, *, alpha: float = 1) -> float:
    return 1


@elementwise("neg negative", latex="-1", text="-1, since {x} changes sign")
def neg(x: Tensor) -> float:
    return -1


@elementwise("mul multiply", latex="{other}", text="the other factor, {other}")
def mul(x: Tensor, other: Tensor) -> Tensor:
    return other


@elementwise("mul multiply", wrt="other", latex="{x}", text="the other factor, {x}")
def mul_other(x: Tensor, other: Tensor) -> Tensor:
    return x


_ROUNDED = Worked(0, latex="0", text="0, since a rounded quotient is flat between its steps")


@elementwise(DIV, latex=r"\frac{1}{other}", text="one over the divisor, {other}")
def div(x: Tensor, other: Tensor, *, rounding_mode: str | None = None) -> Tensor | Worked:
    return _ROUNDED if rounding_mode else 1 / other


@elementwise(DIV, wrt="other", latex=r"-\frac{y}{other}", text="minus the quotient over the divisor, {other}")
def div_other(x: Tensor, other: Tensor, y: Tensor, *, rounding_mode: str | None = None) -> Tensor | Worked:
    return _ROUNDED if rounding_mode else -y / other


@elementwise("reciprocal", latex="-{y}^2", text="the slope of the reciprocal at {x}")
def reciprocal(x: Tensor, y: Tensor) -> Tensor:
    return -(y**2)


@elementwise("square", latex=r"2 \cdot {x}", text="the slope of the square at {x}")
def square(x: Tensor) -> Tensor:
    return 2 * x


@elementwise(
    "pow float_power",
    latex=r"{exponent} \cdot {x}^{{exponent} - 1}",
    text="the slope of the power {exponent} at {x}",
    kink=(lambda x, exponent: (x == 0) & (exponent == 0), "at 0 to the power 0, torch chooses a slope of 0"),
)
def power(x: Tensor, exponent: Tensor, op: Op) -> Tensor | Worked:
    slope = torch.where(exponent == 0, 0, exponent * x ** (exponent - 1))
    written = op.args[1] if len(op.args) > 1 else None
    if not isinstance(written, int | float):
        return slope
    if written == 2:
        return Worked(slope, latex=r"2 \cdot {x}", text="the slope of the square at {x}")
    return Worked(slope, {"lower": written - 1}, r"{exponent} \cdot {x}^{lower}")


@elementwise(
    "pow float_power",
    wrt="exponent",
    latex=r"{y} \odot \ln {x}",
    text="the power itself and the logarithm of its base, {x}",
    kink=(lambda x: x == 0, "for a base of 0 and an exponent of 0 or more, torch chooses a slope of 0"),
)
def power_exponent(x: Tensor, exponent: Tensor, y: Tensor) -> Tensor:
    flat = (x == 0) & (exponent == exponent.abs())
    return torch.where(flat, 0, y * x.to(y.dtype).log())


@elementwise("remainder fmod", latex="1", text="1, since a remainder grows as fast as {x}")
def remainder(x: Tensor, other: Tensor) -> float:
    return 1


@elementwise(
    "remainder fmod",
    wrt="other",
    latex=r"\frac{{y} - {x}}{other}",
    text="minus the number of times that {other} was taken away",
)
def remainder_other(x: Tensor, other: Tensor, y: Tensor) -> Tensor:
    return ((y - x) / other).round()


@elementwise("addcmul addcdiv", latex="1", text=UNCHANGED)
def addc(x: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> float:
    return 1


@elementwise("addcmul", wrt="tensor1", latex=r"{value} \cdot {tensor2}", text="what multiplied {tensor1}")
def addcmul_first(x: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return value * tensor2


@elementwise("addcmul", wrt="tensor2", latex=r"{value} \cdot {tensor1}", text="what multiplied {tensor2}")
def addcmul_second(x: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return value * tensor1


@elementwise("addcdiv", wrt="tensor1", latex=r"\frac{value}{tensor2}", text="{value} over {tensor2}")
def addcdiv_dividend(x: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return value / tensor2


@elementwise(
    "addcdiv",
    wrt="tensor2",
    latex=r"-\frac{{value} \cdot {tensor1}}{{tensor2}^2}",
    text="the slope of the quotient in its divisor, {tensor2}",
)
def addcdiv_divisor(x: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return -value * tensor1 / tensor2**2


@elementwise("lerp", latex="1 - {weight}", text="the share of {x} in the blend")
def lerp(x: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    return 1 - weight


@elementwise("lerp", wrt="end", latex="{weight}", text="the share of {end} in the blend")
def lerp_end(x: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    return weight


@elementwise("lerp", wrt="weight", latex="{end} - {x}", text="the way from {x} to {end}")
def lerp_weight(x: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    return end - x


@chain_rule("conj conj_physical", latex=r"\conj{grad}", text="{grad} is conjugated, as {x} was")
def conj(grad: Tensor, x: Tensor) -> Tensor:
    return grad.conj()


@elementwise("real", latex="1", text="1, so that it becomes the real part of the gradient of {x}")
def real(x: Tensor) -> float:
    return 1


@elementwise(
    "imag", latex=r"\mathrm{i}", text="i, so that it becomes the imaginary part of the gradient of {x}"
)
def imag(x: Tensor) -> Tensor:
    return torch.tensor(1j)


@chain_rule(
    "complex", latex=r"\operatorname{Re}\left({grad}\right)", text="{real} gets the real part of {grad}"
)
def complex_real(grad: Tensor, real: Tensor, imag: Tensor) -> Tensor:
    return grad.real


@chain_rule(
    "complex",
    wrt="imag",
    latex=r"\operatorname{Im}\left({grad}\right)",
    text="{imag} gets the imaginary part of {grad}",
)
def complex_imag(grad: Tensor, real: Tensor, imag: Tensor) -> Tensor:
    return grad.imag

"""Matrix products. Each factor's gradient is the gradient from above times the other factor, transposed."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nbtensor.explain.explanation import Panel
from nbtensor.explain.notation import AxesOf
from nbtensor.explain.registry import Worked, chain_rule, elementwise

PLAIN = "matmul linalg_matmul mm bmm mv dot"
ADDED = "addmm addmv addbmm baddbmm"

LEFT: dict[str, Any] = {
    "wrt": "left",
    "latex": r"{alpha} \cdot {grad} @ {right}^\adjoint",
    "text": "{grad}, times the transpose of {right}: {shapes}",
}
RIGHT: dict[str, Any] = {
    "wrt": "right",
    "latex": r"{alpha} \cdot {left}^\adjoint @ {grad}",
    "text": "The transpose of {left}, times {grad}: {shapes}",
}


def product(first: Panel, second: Panel, shape: tuple[int, ...] | None = None, **facts: Any) -> Worked:
    """Multiply two panels, and keep them as the picture. `shape` undoes what made vectors into matrices."""
    assert first.tensor is not None and second.tensor is not None
    value = first.tensor @ second.tensor
    shapes = "{} @ {} = {}".format(*(list(part.shape) for part in (first.tensor, second.tensor, value)))
    shapes = shapes.replace(", ", " × ") + (", conjugated since it is complex" if value.is_complex() else "")
    value = value if shape is None else value.reshape(shape)
    return Worked(value, {"shapes": shapes, "alpha": 1, **facts}, picture=(first, "@", second))


def above(grad: Tensor, label: str = "from above") -> Panel:
    return Panel(label, grad, "upstream")


def adjoint(name: str, matrix: Tensor) -> Panel:
    return Panel(name + ("ᴴ" if matrix.is_complex() else "ᵀ"), matrix.mH, "local")


def rows(tensor: Tensor) -> Tensor:
    """Fold the batch axes into the rows, so that one matrix product also sums over them."""
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _dot(grad: Tensor, other: Tensor, name: str) -> Worked:
    picture = (above(grad), "·", Panel(name, other.conj(), "local"))
    latex, text = rf"{{grad}} \cdot \conj{name}", f"{{grad}}, times the other vector, {name}"
    return Worked(grad * other.conj(), {}, latex, text, picture=picture)


@chain_rule(PLAIN, **LEFT)
def matmul_left(grad: Tensor, left: Tensor, right: Tensor) -> Worked:
    if left.ndim == right.ndim == 1:
        return _dot(grad, right, "{right}")
    if right.ndim == 1:
        return replace(
            product(above(grad[..., None]), adjoint("{right}", right[:, None])),
            latex=r"{alpha} \cdot {grad} \otimes \conj{right}",
            text="The outer product of {grad} and the vector {right}: {shapes}",
        )
    if left.ndim == 1:
        worked = product(above(grad[..., None, :]), adjoint("{right}", right), right.shape[:-1])
        latex = r"\operatorname{row}({grad}) @ {right}^\adjoint"
        return worked if right.ndim == 2 else replace(worked, latex=latex)
    return product(above(grad), adjoint("{right}", right))


@chain_rule(PLAIN, **RIGHT)
def matmul_right(grad: Tensor, left: Tensor, right: Tensor) -> Worked:
    if left.ndim == right.ndim == 1:
        return _dot(grad, left, "{left}")
    if left.ndim == 1:
        return replace(
            product(adjoint("{left}", left[None]), above(grad[..., None, :])),
            latex=r"\conj{left} \otimes {grad}",
            text="The outer product of the vector {left} and {grad}: {shapes}",
        )
    if right.ndim > 2:
        return product(adjoint("{left}", left), above(grad))
    columns = rows(grad[..., None] if right.ndim == 1 else grad)
    worked = product(adjoint("{left}", rows(left)), above(columns), right.shape, batch=_batch("left", left))
    if left.ndim == 2:
        return worked
    factor = r"\operatorname{column}({grad})" if right.ndim == 1 else "{grad}"
    text = "The transpose of {left}, times {grad}, summed over {batch} by stacking its rows: {shapes}"
    return replace(worked, latex=r"\sum_{batch} {left}^\adjoint @ " + factor, text=text)


def _batch(placeholder: str, matrices: Tensor) -> AxesOf:
    return AxesOf(placeholder, range(matrices.ndim - 2))


@elementwise(ADDED, latex="{beta}", text="{beta}, since {x} is added to the product")
def added(x: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> float:
    return beta


@chain_rule(ADDED, **LEFT)
def added_left(
    grad: Tensor, x: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1
) -> Worked:
    return _scaled(matmul_left(grad, left, right), alpha)


@chain_rule(ADDED, **RIGHT)
def added_right(
    grad: Tensor, x: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1
) -> Worked:
    return _scaled(matmul_right(grad, left, right), alpha)


def _scaled(worked: Worked, alpha: complex) -> Worked:
    if alpha == 1:
        return worked
    assert isinstance(worked.value, Tensor)
    factor = alpha.conjugate() if isinstance(alpha, complex) else alpha
    facts = {**worked.facts, "alpha": factor, "shapes": f"{worked.facts['shapes']}, scaled by alpha"}
    picture = (Panel("alpha", torch.tensor(factor), "local"), "·", *worked.picture)
    return replace(worked, value=factor * worked.value, facts=facts, picture=picture)


@chain_rule(
    "vdot", latex=r"\conj{grad} \cdot {right}", text="{grad}, conjugated as {left} was, times {right}"
)
def vdot_left(grad: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return grad.conj() * right


@chain_rule("vdot", wrt="right", latex=r"{grad} \cdot {left}", text="{grad}, times the other vector, {left}")
def vdot_right(grad: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return grad * left


@chain_rule("outer ger", latex=r"{grad} @ \conj{right}", text="{grad}, times the vector {right}: {shapes}")
def outer_left(grad: Tensor, left: Tensor, right: Tensor) -> Worked:
    return product(above(grad), Panel("{right}", right.conj().to(grad.dtype), "local"))


@chain_rule(
    "outer ger", wrt="right", latex=r"\conj{left} @ {grad}", text="The vector {left}, times {grad}: {shapes}"
)
def outer_right(grad: Tensor, left: Tensor, right: Tensor) -> Worked:
    return product(Panel("{left}", left.conj().to(grad.dtype), "local"), above(grad))


@chain_rule("linear", latex=r"{grad} @ \conj{weight}", text="{grad}, times {weight}: {shapes}")
def linear(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Worked | None:
    return product(above(grad), Panel("{weight}", weight.conj(), "local")) if weight.ndim == 2 else None


@chain_rule(
    "linear",
    wrt="weight",
    latex=r"\left({grad}\right)^\top @ \conj{x}",
    text="The transpose of {grad}, times {x}, which adds up an outer product for each row: {shapes}",
)
def linear_weight(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Worked | None:
    if weight.ndim != 2:
        return None
    worked = product(
        above(rows(grad).T, "from aboveᵀ"), Panel("{x}", rows(x).conj(), "local"), batch=_batch("x", x)
    )
    if x.ndim == 1:
        text = "The outer product of {grad} and {x}: {shapes}"
        return replace(worked, latex=r"{grad} \otimes \conj{x}", text=text)
    batched = r"\sum_{batch} \left({grad}\right)^\top @ \conj{x}"
    return worked if x.ndim == 2 else replace(worked, latex=batched)


@chain_rule("linear", wrt="bias", latex="{grad}", text="{grad} goes to {bias} as it is")
def linear_bias(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return grad

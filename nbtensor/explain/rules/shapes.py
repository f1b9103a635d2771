"""Ops that only rearrange elements. The gradient is arranged back."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nbtensor.explain.registry import Worked, chain_rule
from nbtensor.recording import Op

COPIES = (
    "clone contiguous resolve_conj resolve_neg to type type_as cpu cuda "
    "double float half bfloat16 cdouble cfloat"
)
RESHAPED: dict[str, Any] = {
    "latex": r"\operatorname{reshape}\left({grad}, {shape}\right)",
    "text": "{op} keeps the elements of {x} in order, so {grad} is only put back in its shape, {shape}",
}


@chain_rule(COPIES, latex="{grad}", text="{op} keeps the numbers of {x}, so {grad} goes back as it is")
def copy(grad: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return grad


@chain_rule(
    "reshape reshape_as view view_as flatten unflatten ravel squeeze unsqueeze "
    "view_copy squeeze_copy unsqueeze_copy",
    **RESHAPED,
)
def reshape(grad: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return grad.reshape(x.shape)


@chain_rule(
    "expand expand_as expand_copy broadcast_to", latex="{grad}", text="Each copy of {x} sends back {grad}"
)
def expand(grad: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return grad


@chain_rule(
    "transpose swapaxes swapdims",
    latex=r"\operatorname{transpose}\left({grad}, {dim0}, {dim1}\right)",
    text="{grad} has axes {dim0} and {dim1} swapped back, to match {x}",
)
def transpose(grad: Tensor, x: Tensor, dim0: int, dim1: int) -> Tensor:
    return grad.transpose(dim0, dim1)


@chain_rule("t T mT", latex=r"\left({grad}\right)^\top", text="{grad} is transposed back, to match {x}")
def matrix_transpose(grad: Tensor, x: Tensor, op: Op) -> Tensor | Worked:
    if op.name == "T" and x.ndim > 2:
        return _permuted(grad, range(x.ndim)[::-1])
    return grad.mT if x.ndim > 1 else grad


@chain_rule(
    "H mH adjoint",
    latex=r"\left({grad}\right)^\adjoint",
    text="{grad} is transposed back and conjugated, to match {x}",
)
def adjoint(grad: Tensor, x: Tensor) -> Tensor:
    return grad.mH if x.ndim > 1 else grad.conj()


def _permuted(grad: Tensor, order: Sequence[int]) -> Worked:
    return Worked(
        grad.permute(tuple(order)),
        {"order": str(tuple(order))},
        r"\operatorname{permute}\left({grad}, {order}\right)",
        "{grad} has its axes put back in the order of {x}, by the permutation {order}",
    )


@chain_rule("permute")
def permute(grad: Tensor, x: Tensor, *axes: Any, dims: Sequence[int] = ()) -> Worked:
    order = axes[0] if axes and not isinstance(axes[0], int) else axes or dims
    return _permuted(grad, sorted(range(x.ndim), key=lambda axis: order[axis] % x.ndim))


@chain_rule(
    "movedim moveaxis",
    latex=r"\operatorname{movedim}\left({grad}, ({destination}), ({source})\right)",
    text="{grad} has its axes moved back from {destination} to {source}, to match {x}",
)
def movedim(grad: Tensor, x: Tensor, source: Any, destination: Any) -> Tensor:
    return grad.movedim(destination, source)


#: Where each input of a `cat` starts. There may be thousands, so they are added up once.
_starts: WeakKeyDictionary[Op, list[int]] = WeakKeyDictionary()


_STRETCH: dict[str, Any] = {
    "latex": r"\operatorname{slice}\left({grad}, {axis}, {start}, {stop}\right)",
    "text": "{wrt} gets its own stretch of {grad}: from {start} up to {stop} along axis {axis}",
}


def _stretch(grad: Tensor, op: Op, nth: int, tensors: list[Tensor], axis: int, if_fewer_axes: int) -> Worked:
    """One input's part of the gradient. An input with fewer axes than the result has the given length."""
    if op not in _starts:
        lengths = (x.shape[axis] if x.ndim == grad.ndim else if_fewer_axes for x in tensors)
        _starts[op] = [0, *accumulate(lengths)]
    start, stop = _starts[op][nth : nth + 2]
    own = grad.narrow(axis, start, stop - start).reshape(tensors[nth].shape)
    return Worked(own, {"axis": axis, "start": start, "stop": stop})


@chain_rule("cat concat concatenate", **_STRETCH)
def cat(grad: Tensor, op: Op, nth: int, tensors: list[Tensor], dim: int = 0) -> Worked:
    if tensors[nth].ndim != grad.ndim:  # torch skips an empty vector, whatever the rank of the others
        return Worked(grad.new_zeros(0), latex="0", text="{wrt} is empty")
    return _stretch(grad, op, nth, tensors, dim, if_fewer_axes=0)


@chain_rule("hstack vstack dstack column_stack", **_STRETCH)
def fixed_axis_cat(grad: Tensor, op: Op, nth: int, tensors: list[Tensor]) -> Worked:
    axis = {"hstack": min(grad.ndim - 1, 1), "vstack": 0, "dstack": 2, "column_stack": 1}[op.name]
    return _stretch(grad, op, nth, tensors, axis, if_fewer_axes=1)


@chain_rule(
    "stack",
    latex=r"\operatorname{select}\left({grad}, {dim}, {layer}\right)",
    text="{wrt} gets its own layer of {grad}: number {layer} along axis {dim}",
)
def stack(grad: Tensor, nth: int, tensors: list[Tensor], dim: int = 0) -> Worked:
    return Worked(grad.select(dim, nth), {"layer": nth})


_JOINED = (
    "The gradients of the {n} pieces of {x} are put together again along axis {dim}, with 0 for any unused"
)


@chain_rule(
    "split split_with_sizes chunk", latex=r"\operatorname{cat}\left([{grads}], {dim}\right)", text=_JOINED
)
def split(grads: list[Tensor], x: Tensor, sizes: Any = None, dim: int = 0, **size_by_keyword: Any) -> Worked:
    return Worked(torch.cat(grads, dim), {"n": len(grads)})


@chain_rule("unbind", latex=r"\operatorname{stack}\left([{grads}], {dim}\right)", text=_JOINED)
def unbind(grads: list[Tensor], x: Tensor, dim: int = 0) -> Worked:
    return Worked(torch.stack(grads, dim), {"n": len(grads)})


@chain_rule(
    "view_as_real",
    latex=r"{grad}_{\ldots, 0} + \mathrm{i} \cdot {grad}_{\ldots, 1}",
    text="The pairs in {grad} become the real and imaginary parts of the gradient of {x}",
)
def view_as_real(grad: Tensor, x: Tensor) -> Tensor:
    return torch.complex(grad[..., 0], grad[..., 1])


@chain_rule(
    "view_as_complex",
    latex=r"\operatorname{stack}\left([\operatorname{Re} {grad}, \operatorname{Im} {grad}], -1\right)",
    text="The real and imaginary parts of {grad} go to the pairs of {x}",
)
def view_as_complex(grad: Tensor, x: Tensor) -> Tensor:
    return torch.stack([grad.real, grad.imag], -1)

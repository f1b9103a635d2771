"""Ops that write into a tensor. The gradient of each place goes to whatever was written there last."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nbtensor.explain.registry import chain_rule, elementwise, gate

KEPT: dict[str, Any] = {
    "latex": r"\mathbf{1}[\text{not overwritten}]",
    "text": "to the elements of {x} that were not overwritten",
    "structural": False,
}
READ_BACK: dict[str, Any] = {
    "latex": r"{grad}[\text{places written}]",
    "text": "{wrt} gets {grad} from the places that it was written to",
}


def _all_kept(grad: Tensor) -> Tensor:
    return torch.ones_like(grad, dtype=torch.bool)


@gate("setitem", **KEPT)
def setitem(grad: Tensor, x: Tensor, index: Any, value: Any) -> Tensor:
    kept = _all_kept(grad)
    kept[index] = False
    return kept


@chain_rule("setitem", wrt="value", **READ_BACK)
def setitem_value(grad: Tensor, x: Tensor, index: Any, value: Tensor) -> Tensor:
    places = grad[index]
    # Assignment, unlike broadcasting, drops leading axes of size 1.
    return places.reshape((1,) * (value.ndim - places.ndim) + places.shape)


@gate("index_put", **KEPT)
def index_put(
    grad: Tensor, x: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    return _all_kept(grad) if accumulate else setitem(grad, x, tuple(indices), values)


@chain_rule("index_put", wrt="values", **READ_BACK)
def index_put_values(
    grad: Tensor, x: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    return setitem_value(grad, x, tuple(indices), values)


@gate("copy fill zero", latex="0", text="to none of {x}, since all of it was overwritten", structural=False)
def overwrite(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return torch.tensor(False)


@chain_rule("copy fill", wrt="value", latex="{grad}", text="{value} took the place of {x}, so it gets {grad}")
def overwrite_value(grad: Tensor, x: Tensor, value: Tensor, non_blocking: bool = False) -> Tensor:
    return grad


@elementwise("index_add scatter_add", latex="1", text="1, since {x} is only added to")
def added_to(x: Tensor, *args: Any, **kwargs: Any) -> float:
    return 1


@gate("index_copy index_fill", **KEPT)
def index_copy(grad: Tensor, x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _all_kept(grad).index_fill(dim, index, False)


@chain_rule(
    "index_add index_copy",
    wrt="source",
    latex=r"{alpha} \cdot \operatorname{index\_select}\left({grad}, {dim}, {index}\right)",
    text="{source} gets {grad} from the places along axis {dim} that {index} sent it to",
)
def index_source(
    grad: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    return alpha * grad.index_select(dim, index).reshape(source.shape)


@gate("scatter", **KEPT)
def scatter(
    grad: Tensor, x: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None
) -> Tensor:
    return _all_kept(grad).scatter(dim, index, False)


@chain_rule(
    "scatter scatter_add",
    wrt="src",
    latex=r"\operatorname{gather}\left({grad}, {dim}, {index}\right)",
    text="{src} gets {grad} from the places along axis {dim} that {index} sent it to",
)
def scatter_source(grad: Tensor, x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return grad.gather(dim, index)


@gate(
    "masked_scatter", latex=r"\mathbf{1}[\neg {mask}]", text="to {x} where {mask} was false", structural=False
)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    return ~mask


@chain_rule(
    "masked_scatter",
    wrt="source",
    latex=r"{grad}[{mask}]",
    text="The leading elements of {source} get {grad} from where {mask} was true, and any left over get 0",
)
def masked_scatter_source(grad: Tensor, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    places = grad.masked_select(mask)
    return torch.cat([places, places.new_zeros(source.numel() - len(places))]).reshape(source.shape)


@chain_rule(
    "index_fill",
    wrt="value",
    latex=r"\sum {grad}[\text{places written}]",
    text="{value} collects {grad} from every place that it filled",
)
def index_fill_value(grad: Tensor, x: Tensor, dim: int, index: Tensor, value: Tensor) -> Tensor:
    return grad.masked_fill(index_copy(grad, x, dim, index), 0).sum()

"""Ops that copy some elements, perhaps many times each. Every copy sends its gradient back to its source."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nbtensor.common.devices import float64_device
from nbtensor.explain.registry import Worked, chain_rule
from nbtensor.explain.rules.shapes import RESHAPED
from nbtensor.recording import Op

_METHODS = (
    "select narrow index_select gather take take_along_dim masked_select diagonal diag diag_embed "
    "flip fliplr flipud roll rot90 repeat tile repeat_interleave tensor_split hsplit vsplit dsplit"
)
_FUNCTIONS = (
    "pixel_shuffle pixel_unshuffle channel_shuffle diagflat unsafe_split unsafe_chunk diagonal_copy "
    "narrow_copy permute_copy t_copy transpose_copy unbind_copy unfold_copy split_with_sizes_copy"
)
SELECTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(Tensor, name) for name in _METHODS.split()},
    **{name: getattr(torch, name) for name in _FUNCTIONS.split()},
    "fft_fftshift": torch.fft.fftshift,
    "fft_ifftshift": torch.fft.ifftshift,
    "linalg_diagonal": torch.linalg.diagonal,
    "getitem": Tensor.__getitem__,
}

SCATTERED: dict[str, Any] = {
    "latex": r"\operatorname{scatter\_add}\left(\mathbf{0}_{shape}, {grads}\right)",
    "text": "Each element of {wrt} gets back the gradient of every place that {op} copied it to: {usage}",
}


def scatter_back(
    grads: list[Tensor], x: Tensor, move: Callable[[Tensor], Tensor | Sequence[Tensor]]
) -> Worked:
    """Number the elements of `x` from 1, see where `move` puts the numbers, and add each gradient to its own.

    A place that holds 0, such as padding, came from no element.
    """
    moved = move(torch.arange(1, x.numel() + 1, device=grads[0].device).reshape(x.shape))
    sources = torch.cat([part.flatten() for part in ([moved] if isinstance(moved, Tensor) else moved)]).long()
    sent = torch.cat([grad.flatten() for grad in grads])
    total = sent.new_zeros(x.numel() + 1).index_add(0, sources, sent)
    copies = sources.bincount(minlength=x.numel() + 1)[1:]
    usage = f"{int((copies > 0).sum()):,} of {x.numel():,} were used"
    if (copies > 1).any():
        usage += f", {int((copies > 1).sum()):,} of them more than once"
    return Worked(
        total[1:].reshape(x.shape), {"usage": usage + ("" if copies.all() else ", and the rest get 0")}
    )


@chain_rule(" ".join(SELECTIONS), **SCATTERED)
def selection(grads: list[Tensor], op: Op, x: Tensor, *args: Any, **kwargs: Any) -> Worked:
    if op.name == "getitem" and _keeps_all(args[0]):
        return Worked(grads[0].reshape(x.shape), latex=RESHAPED["latex"], text=RESHAPED["text"])
    return scatter_back(grads, x, lambda numbers: SELECTIONS[op.name](numbers, *args, **kwargs))


def _keeps_all(index: Any) -> bool:
    """Whether an index at most adds axes, as `[:, None]` does."""
    parts = index if isinstance(index, tuple) else (index,)
    return all(
        part is None or part is ... or (isinstance(part, slice) and part == slice(None)) for part in parts
    )


@chain_rule("broadcast_tensors meshgrid", wrt="tensors", **SCATTERED)
def grid(grads: list[Tensor], op: Op, nth: int, *tensors: Tensor, **kwargs: Any) -> Worked:
    listed = list(tensors[0] if isinstance(tensors[0], list | tuple) else tensors)
    zeros = [grads[0].new_zeros(x.shape, dtype=torch.long) for x in listed]
    function = getattr(torch, op.name)
    return scatter_back(
        grads, listed[nth], lambda numbers: function(*zeros[:nth], numbers, *zeros[nth + 1 :], **kwargs)
    )


@chain_rule("pad", **SCATTERED)
def padding(
    grads: list[Tensor], x: Tensor, pad: list[int], mode: str = "constant", value: Any = None
) -> Worked:
    return scatter_back(grads, x, lambda numbers: F.pad(numbers, pad, mode))


@chain_rule("constant_pad_nd", **SCATTERED)
def constant_padding(grads: list[Tensor], x: Tensor, pad: list[int], value: Any = 0) -> Worked:
    return padding(grads, x, pad)


@chain_rule("unfold", **SCATTERED)
def unfold(grads: list[Tensor], op: Op, x: Tensor, *args: Any, **kwargs: Any) -> Worked:
    if op.function == "torch.Tensor.unfold":
        return scatter_back(grads, x, lambda numbers: numbers.unfold(*args, **kwargs))
    # It takes no integers, and float32 would round large ones.
    device = float64_device(grads[0].device)
    return scatter_back(
        grads, x, lambda numbers: F.unfold(numbers.to(device).double(), *args, **kwargs).long().to(numbers)
    )


@chain_rule("sort", **SCATTERED)
def sort(
    grads: list[Tensor], outputs: list[Tensor], x: Tensor, dim: int = -1, *args: Any, **kwargs: Any
) -> Worked:
    return scatter_back(grads[:1], x, lambda numbers: numbers.gather(dim, outputs[1]))


@chain_rule("cummax cummin", **SCATTERED)
def running_extreme(grads: list[Tensor], outputs: list[Tensor], x: Tensor, dim: int) -> Worked:
    return sort(grads, outputs, x, dim)


@chain_rule("topk", **SCATTERED)
def topk(
    grads: list[Tensor], outputs: list[Tensor], x: Tensor, k: int, dim: int = -1, *args: Any, **kwargs: Any
) -> Worked:
    return sort(grads, outputs, x, dim)


@chain_rule(
    "trace",
    latex=r"{grad} \cdot I",
    text="{grad} goes to each element on the diagonal of {x}",
    structural=False,
)
def trace(grad: Tensor, x: Tensor) -> Tensor:
    return grad * torch.eye(*x.shape, dtype=grad.dtype, device=grad.device)


_LOOKED_UP = r"\operatorname{index\_add}\left(\mathbf{0}_{shape}, {x}, {grad}\right)"


@chain_rule(
    "embedding",
    wrt="weight",
    latex=_LOOKED_UP,
    text="Each row of {weight} adds up the gradients of the places in {x} that looked it up: {usage}",
)
def embedding(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Worked:
    rows = x.flatten().long()
    total = grad.new_zeros(weight.shape).index_add_(0, rows, grad.reshape(len(rows), weight.shape[1]))
    lookups = rows.bincount(minlength=weight.shape[0])
    usage = f"{int((lookups > 0).sum()):,} of {len(lookups):,} rows were used"
    latex = _LOOKED_UP
    if padding_idx is not None:
        total[padding_idx] = 0
        usage += f", and the padding row, {padding_idx}, gets 0"
        latex += r" \odot \mathbf{1}[\text{row} \ne {padding_row}]"
    if scale_grad_by_freq:
        total /= lookups.clamp(min=1)[:, None]
        usage += ", each divided by its number of lookups"
        latex += r" / \text{lookups of the row}"
    return Worked(total, {"usage": usage, "padding_row": (padding_idx or 0) % len(lookups)}, latex)

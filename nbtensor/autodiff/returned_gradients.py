"""Checks what a user's backward rule returned against the arguments that it is for."""

from typing import Any

from torch import Tensor

from nbtensor.common.convert import as_tensor
from nbtensor.common.elements import is_inexact
from nbtensor.common.nests import leaves
from nbtensor.common.words import counted


def match_gradients(
    label: str, returned: Any, args: tuple[Any, ...], noun: str = "argument"
) -> list[Tensor | None]:
    """One gradient for each tensor in `args`. A rule may give one for each tensor, or for each argument."""
    tensors = leaves(args, Tensor)
    grads = _flat(returned)
    if len(grads) != len(tensors) and isinstance(returned, tuple | list) and len(returned) == len(args):
        pairs = zip(returned, args, strict=True)
        grads = [grad for given, arg in pairs if leaves(arg, Tensor) for grad in _flat(given)]
    if len(grads) != len(tensors):
        raise ValueError(
            f"{label} returned {counted(len(grads), 'gradient')}, but {len(tensors)} "
            f"expected: one for each tensor {noun}, or None for one that gets none."
        )
    return [
        _converted(f"{label} returned a gradient for {noun} {index} that", grad, tensor)
        for index, (grad, tensor) in enumerate(zip(grads, tensors, strict=True))
    ]


def _flat(returned: Any) -> list[Any]:
    """Every leaf of a nest, including each None and number."""
    if isinstance(returned, dict):
        returned = list(returned.values())
    if isinstance(returned, tuple | list):
        return [grad for item in returned for grad in _flat(item)]
    return [returned]


def _converted(label: str, grad: Any, tensor: Tensor) -> Tensor | None:
    if grad is None or not is_inexact(tensor.dtype):
        return None
    if isinstance(grad, Tensor) and grad.dim() >= tensor.dim() and grad.shape != tensor.shape:
        sizes = zip(reversed(tensor.shape), reversed(grad.shape), strict=False)
        if all(size in (1, larger) for size, larger in sizes):  # the argument was broadcast
            grad = grad.sum_to_size(tensor.shape)
    return as_tensor(label, grad, tensor)

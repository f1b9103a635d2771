"""The Jacobians of one small op, from running it again on copies of its inputs."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nbtensor.recording import Op, Value

#: The most elements that the outputs together, or one input, may have: a larger matrix is unreadable.
MAX_SIDE = 64
#: The most elements in all inputs, which bounds the work of each run.
MAX_INPUT = 4096


def local_jacobians(op: Op) -> dict[int, Tensor]:
    """Return a matrix for each small differentiable input, by its position in `op.inputs`.

    A matrix has a column per element of that input, and a row per element of the op's floating
    results, one result after another. An op that cannot safely be run again has none.
    """
    wanted = [at for at in sorted(op.differentiable) if 0 < op.inputs[at].shape.numel() <= MAX_SIDE]
    if not wanted or not _is_small(op) or not _is_repeatable(op):
        return op.jacobians or {}
    try:
        with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            return _differentiate(op, wanted)
    except (RuntimeError, TypeError, ValueError, IndexError):
        # The copies lack their originals' strides and storage, on which a few ops insist.
        return {}


def _results(op: Op) -> list[Value]:
    """The floating tensors that the op returned, and not others that it wrote to."""
    returned = (value for value in op.outputs if value is op.outputs[0] or value.previous is None)
    return [value for value in returned if value.dtype.is_floating_point]


def _is_small(op: Op) -> bool:
    rows = sum(value.shape.numel() for value in _results(op))
    return 0 < rows <= MAX_SIDE and sum(value.shape.numel() for value in op.inputs) <= MAX_INPUT


def _is_repeatable(op: Op) -> bool:
    """Whether a second run would call only torch, draw no random numbers and see all that the first saw."""
    arguments = list(_leaves((op.args, op.kwargs)))
    return (
        op.kind == "torch"
        and not op.overridden
        and op.call is not None
        and op.random_state is None
        and not any(callable(item) or isinstance(item, torch.Generator) for item in arguments)
        and sum(isinstance(item, Value) for item in arguments) == len(op.inputs)
        and all(value.data is not None for value in op.inputs)
        and not any(value.dtype.is_complex for value in (*op.inputs, *op.outputs))
    )


def _differentiate(op: Op, wanted: list[int]) -> dict[int, Tensor]:
    assert op.call is not None
    copies = [value.data.detach().clone() for value in op.inputs if value.data is not None]
    leaves = [copies[at].requires_grad_() for at in wanted]
    # An in-place op may not write to a leaf, so it gets a copy of the copy.
    args, kwargs = _substitute((op.args, op.kwargs), (copy.clone() for copy in copies))
    with torch.autocast(copies[0].device.type, op.autocast, enabled=op.autocast is not None):
        result = op.call(*args, **kwargs)
    returned = _leaves(args[0] if result is None else result)
    outputs = [item for item in returned if isinstance(item, Tensor) and item.is_floating_point()]
    if [item.shape for item in outputs] != [value.shape for value in _results(op)]:
        return {}
    elements = torch.cat([output.reshape(-1) for output in outputs])
    rows = [torch.autograd.grad(y, leaves, retain_graph=True, materialize_grads=True) for y in elements]
    columns = zip(*rows, strict=True)
    return {at: torch.stack(grads).reshape(len(rows), -1) for at, grads in zip(wanted, columns, strict=True)}


def _leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict | list | tuple):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from _leaves(item)
    else:
        yield tree


def _substitute(tree: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(tree, Value):
        return next(tensors)
    if isinstance(tree, dict):
        return {key: _substitute(item, tensors) for key, item in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(_substitute(item, tensors) for item in tree)
    return tree

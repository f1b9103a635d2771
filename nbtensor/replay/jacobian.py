"""The Jacobians of one small op, from running it again on copies of its inputs."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from nbtensor.common.nests import leaves, map_leaves
from nbtensor.recording import Op, Value
from nbtensor.recording.op_facts import MAX_JACOBIAN_SIDE, float_results

#: The most elements in all inputs, which bounds the work of each run.
MAX_INPUT = 4096


def local_jacobians(op: Op) -> dict[int, Tensor]:
    """Return a matrix for each small differentiable input, by its position in `op.inputs`.

    A matrix has a column per element of that input, and a row per element of the op's floating
    results, one result after another. An op that cannot safely be run again has none.
    """
    wanted = [at for at in sorted(op.differentiable) if 0 < op.inputs[at].shape.numel() <= MAX_JACOBIAN_SIDE]
    if not wanted or not _is_small(op) or not _is_repeatable(op):
        return op.jacobians or {}
    try:
        with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            return _differentiate(op, wanted)
    except (RuntimeError, TypeError, ValueError, IndexError):
        # The copies lack their originals' strides and storage, which a few ops need.
        return {}


def _is_small(op: Op) -> bool:
    rows = sum(value.shape.numel() for value in float_results(op))
    return 0 < rows <= MAX_JACOBIAN_SIDE and sum(value.shape.numel() for value in op.inputs) <= MAX_INPUT


def _is_repeatable(op: Op) -> bool:
    """Whether a second run would call only torch, draw no random numbers and see all that the first saw."""
    arguments = op.args, op.kwargs
    return (
        op.kind == "torch"
        and not op.overridden
        and op.call is not None
        and op.random_state is None
        and not leaves(arguments, torch.Generator)
        and not leaves(arguments, Callable)  # type: ignore[arg-type]
        and len(leaves(arguments, Value)) == len(op.inputs)
        and all(value.data is not None for value in op.inputs)
        and not any(value.dtype.is_complex for value in (*op.inputs, *op.outputs))
    )


def _differentiate(op: Op, wanted: list[int]) -> dict[int, Tensor]:
    assert op.call is not None
    copies = [value.data.detach().clone() for value in op.inputs if value.data is not None]
    sources = [copies[at].requires_grad_() for at in wanted]
    # An in-place op may not write to a leaf, so it gets a copy of the copy.
    clones = (copy.clone() for copy in copies)
    args, kwargs = map_leaves((op.args, op.kwargs), Value, lambda _: next(clones))
    with torch.autocast(copies[0].device.type, op.autocast, enabled=op.autocast is not None):
        result = op.call(*args, **kwargs)
    returned = leaves(args[0] if result is None else result, Tensor)
    outputs = [item for item in returned if item.is_floating_point()]
    if [item.shape for item in outputs] != [value.shape for value in float_results(op)]:
        return {}
    elements = torch.cat([output.reshape(-1) for output in outputs])
    rows = [torch.autograd.grad(y, sources, retain_graph=True, materialize_grads=True) for y in elements]
    columns = zip(*rows, strict=True)
    return {at: torch.stack(grads).reshape(len(rows), -1) for at, grads in zip(wanted, columns, strict=True)}

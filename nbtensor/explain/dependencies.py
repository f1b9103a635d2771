"""Which elements of its inputs each element of a small result depends on."""

import math
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

import nbtensor.explain.rules  # noqa: F401 (importing the rules registers them)
from nbtensor.explain.evaluation import Application, Declined, applications, evaluate, plain_arithmetic
from nbtensor.recording import Op, Value

MAX_RESULT = 256
MAX_INPUT = 4096


def dependencies(op: Op, output: int = 0, jacobians: Mapping[int, Tensor] | None = None) -> dict[int, Tensor]:
    """Return a boolean matrix for each input that can be traced, by its position in `op.inputs`.

    Row i marks the elements of that input, flattened, that element i of `op.outputs[output]` is
    computed from, even where the slope happens to be 0. No backward pass is needed. For an input
    without a rule, the marks are those of its matrix in `jacobians` that are not 0.
    """
    if not 0 <= output < len(op.outputs):
        raise IndexError(f"output is {output}, but {op.name} has {len(op.outputs)} outputs")
    if not 0 < op.outputs[output].shape.numel() <= MAX_RESULT:
        return {}
    found = {}
    with plain_arithmetic(op):
        for position, value in enumerate(op.inputs):
            marks = _by_rule(op, output, position) if value.shape.numel() <= MAX_INPUT else None
            if marks is None and jacobians and position in jacobians:
                marks = _by_jacobian(op, output, jacobians[position])
            if marks is not None:
                found[position] = marks
    return found


def _by_rule(op: Op, output: int, position: int) -> Tensor | None:
    for application in applications(op, position):
        with suppress(Declined):
            return marks_by(application, op.outputs[output])
    return None


def marks_by(application: Application, result: Value) -> Tensor:
    """One rule's marks for one result. Raises `Declined` if it cannot give them."""
    # Probe with zeros first: a NaN that comes from the op's own numbers would look like a mark.
    if _reached(application, result, None).any():
        raise Declined("the op's own numbers are not finite")
    return torch.stack([_reached(application, result, element) for element in range(result.shape.numel())])


def _reached(application: Application, result: Value, element: int | None) -> Tensor:
    """The input elements that a gradient from one element reaches. A NaN gets past a slope of 0."""
    dtype = torch.promote_types(result.dtype, torch.float32)
    probe = torch.zeros(result.shape, dtype=dtype, device=result.data_device)
    if element is not None:
        probe.view(-1)[element] = math.nan if application.rule.structural else 1
    outcome = evaluate(application, [probe if value is result else None for value in application.op.outputs])
    by_position = application.rule.structural and outcome.slope is not None
    reached = outcome.above.expand(outcome.product.shape) if by_position else outcome.product
    return (reached != 0).sum_to_size(application.input.shape).flatten() > 0


def _by_jacobian(op: Op, output: int, jacobian: Tensor) -> Tensor | None:
    if not op.outputs[output].dtype.is_floating_point:
        return None
    start = sum(value.shape.numel() for value in op.outputs[:output] if value.dtype.is_floating_point)
    return jacobian[start : start + op.outputs[output].shape.numel()] != 0

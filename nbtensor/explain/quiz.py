"""The numbers that a student may arrive at for a scalar's gradient, whether right or wrong."""

import dataclasses
import math
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

import nbtensor.explain.rules  # noqa: F401 (importing the rules registers them)
from nbtensor.common.nests import map_leaves
from nbtensor.explain.evaluation import Declined, Upstream, applications, evaluate, plain_arithmetic
from nbtensor.recording import Contribution, Op, Value

#: Nobody works through more numbers than this by hand.
_MAX_ELEMENTS = 1000


@dataclass(frozen=True, slots=True)
class Path:
    """One use of a scalar, which `sent` back the gradient from `above` times the local `slope`.

    `by_hand` is what its rule gives from numbers rounded as they are on screen. Where a rule subtracts,
    as tanh's does, that can be far from `sent`. Whatever is not one known number is None.
    """

    sent: float | None
    above: float | None
    slope: float | None
    by_hand: float | None


def number_of(tensor: Tensor | None) -> float | None:
    if tensor is None or tensor.numel() != 1 or tensor.is_complex() or tensor.is_meta:
        return None
    return float(tensor.to_dense())


def path_of(part: Contribution, pass_index: int, digits: int) -> Path:
    op, sent = part.op, number_of(part.data)
    upstream = [
        value.gradients[pass_index].total if pass_index in value.gradients else None for value in op.outputs
    ]
    above = number_of(upstream[0]) if len(upstream) == 1 else None
    by_rule = None if sent is None else _by_rule(op, part.positions, upstream)
    if sent is None or by_rule is None or not math.isclose(by_rule, sent, rel_tol=0.01):
        return Path(sent, above, sent / above if sent is not None and above else None, None)
    ones = [None if grad is None else torch.ones_like(grad) for grad in upstream]
    shown = [_rounded(grad, digits) for grad in upstream]
    by_hand = _by_rule(_as_on_screen(op, digits), part.positions, shown)
    return Path(sent, above, _by_rule(op, part.positions, ones), by_hand)


def _by_rule(op: Op, positions: tuple[int, ...], upstream: Upstream) -> float | None:
    if any(value.shape.numel() > _MAX_ELEMENTS for value in (*op.inputs, *op.outputs)):
        return None
    found: dict[int, float] = {}
    with plain_arithmetic(op):
        for position in positions:
            for application in applications(op, position):
                with suppress(Declined):
                    found.setdefault(position, float(evaluate(application, upstream).grad))
    return sum(found.values()) if positions and len(found) == len(positions) else None


def _as_on_screen(op: Op, digits: int) -> Op:
    """A copy of the op whose values are rounded to so many digits."""
    copies = {
        value: dataclasses.replace(value, kept=_rounded(value.data, digits))
        for value in (*op.inputs, *op.outputs)
    }
    args, kwargs, inputs, outputs = map_leaves((op.args, op.kwargs, op.inputs, op.outputs), Value, copies.get)
    return dataclasses.replace(op, args=args, kwargs=kwargs, inputs=inputs, outputs=outputs)


def _rounded(tensor: Tensor | None, digits: int) -> Tensor | None:
    if tensor is None or not tensor.is_floating_point():
        return tensor
    numbers = [float(f"{number:.{digits}g}") for number in tensor.to_dense().flatten().tolist()]
    return torch.tensor(numbers, dtype=tensor.dtype, device=tensor.device).view(tensor.shape)

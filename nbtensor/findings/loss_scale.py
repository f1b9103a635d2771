"""The large factor by which mixed precision multiplies a loss, and then divides its gradients."""

import math
from numbers import Real

from nbtensor.findings import measures
from nbtensor.recording import Op, Pass, Value
from nbtensor.recording.op_facts import base_name


def loss_scale(run: Pass) -> float | None:
    """The constant by which the pass's root was last multiplied, if it is above 1."""
    op = run.roots[0].op if run.roots else None
    if op is None or op.name != "mul" or len(op.differentiable) != 1:
        return None
    factor = _constant(op, op.inputs[min(op.differentiable)])
    return factor if factor is not None and factor > 1 else None


def unscales(op: Op, scale: float) -> bool:
    """Whether this op on a gradient takes the scale out again."""
    name = base_name(op).removeprefix("_foreach_")
    if name in ("mul", "div") and (factor := _constant(op, op.inputs[0])) is not None:
        return math.isclose(factor, scale if name == "div" else 1 / scale, rel_tol=1e-6)
    return "unscale" in op.name


def _constant(op: Op, other: Value) -> float | None:
    """The op's one number, beside the `other` operand."""
    for given in op.args:
        if isinstance(given, Real):
            return float(given)
        if isinstance(given, Value) and given is not other and given.shape.numel() == 1:
            span = measures.real_range(given.kept)
            return span[0] if span else None
    return None

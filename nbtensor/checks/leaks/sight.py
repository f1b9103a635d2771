"""Which elements of each value one prediction depends on."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from torch import Tensor

from nbtensor.common.elements import add
from nbtensor.common.stats import Sketch
from nbtensor.findings import Finding, measures
from nbtensor.findings.context import Context
from nbtensor.recording import Op, Recording, Value
from nbtensor.recording.op_facts import is_loss, is_recomputed

#: Gives a recording whose last pass starts at one element of a value. Its values keep their indices.
Differentiate = Callable[[Value, tuple[int, ...]], Recording]

#: A gradient this much smaller than the value's largest is rounding, as a convolution by FFT leaves.
_ROUNDING = 1e-5
#: Each loss that is looked at costs a run of the forward pass.
_MAX_LOSSES = 3


class Sight:
    def __init__(self, differentiated: Recording) -> None:
        self._values, self._pass = differentiated.values, len(differentiated.passes) - 1

    def seen(self, value: Value, through: Op | None = None) -> Tensor | None:
        """A mask of the elements that have a gradient, or get one `through` an op. None if none does."""
        found = (
            self._values[value.index].gradients.get(self._pass) if value.index < len(self._values) else None
        )
        if found is None or not value.shape.numel():
            return None
        kept = found.kept
        if through is not None:
            parts = [part.kept for part in found.contributions if part.op.index == through.index]
            kept = reduce(add, parts) if parts else None
        if isinstance(kept, Sketch):
            raise RuntimeError(f"the gradient of {value.name} did not fit in max_bytes")
        if (elements := measures.real_elements(kept)) is None:
            return None
        sizes = elements.abs()
        mask = sizes > _ROUNDING * sizes.max()
        return mask.cpu() if mask.any() else None


class Suspect(NamedTuple):
    """An element of a prediction, and a function that tells from what it sees whether it leaks."""

    prediction: Value
    element: tuple[int, ...]
    judge: Callable[[Sight], Finding | None]


def positions(mask: Tensor, axis: int) -> list[int]:
    """The positions along an axis at which the mask has any element, in order."""
    return mask.movedim(axis, 0).reshape(mask.shape[axis], -1).any(1).nonzero().flatten().tolist()


def training_losses(context: Context) -> list[Op]:
    """The first call from each line of one of torch's losses that a pass went through."""
    found: dict[object, Op] = {}
    for run in context.finished:
        for op in reversed(context.steps(run)):
            if is_loss(op) and 0 in op.differentiable and op.inputs[1:] and not is_recomputed(op):
                found.setdefault(op.source, op)
    return list(found.values())[:_MAX_LOSSES]

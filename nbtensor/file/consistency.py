"""Checks of a loaded recording that the schema cannot express. A cycle, for one, would hang its readers."""

from collections.abc import Iterator

from torch import Tensor

from nbtensor.common.stats import Sketch, Stats
from nbtensor.recording.graph import Op, Value
from nbtensor.recording.timeline import Recording

_STATS_SHAPE = (len(Stats._fields),)


def contradictions(recording: Recording) -> Iterator[str]:
    for op in recording.ops:
        yield from (f"op {op.index} {problem}" for problem in _of_op(op))
    for value in recording.values:
        yield from (f"value {value.index} {problem}" for problem in _of_value(value, len(recording.passes)))
    if [step.op for step in recording.steps if step.phase == "forward"] != recording.ops:
        yield "its forward steps are not its ops"
    for step in recording.steps:
        if step.phase == "backward" and step.pass_index not in range(len(recording.passes)):
            yield f"a backward step belongs to pass {step.pass_index}, which is not there"
    positions = [run.position for run in recording.passes] + [event.position for event in recording.events]
    if max(positions, default=0) > len(recording.steps):
        yield "a pass or an event lies past the end of its timeline"


def _of_op(op: Op) -> Iterator[str]:
    if any(value.op is not op for value in op.outputs):
        yield "lists a result that it did not make"
    if not op.outputs and op.error is None:
        yield "has neither a result nor an error"
    if any(value.op and value.op.index >= op.index for value in op.inputs):
        yield "uses a value before it is made"
    if max(op.differentiable, default=-1) >= len(op.inputs):
        yield "differentiates an input that it does not have"


def _of_value(value: Value, passes: int) -> Iterator[str]:
    if value.previous and value.previous.index >= value.index:
        yield "comes before its previous state"
    if value.next and value.next.index <= value.index:
        yield "comes after its next state"
    if value.data is not None and value.data.dtype != value.dtype:
        yield f"is declared as {value.dtype}, but stored as {value.data.dtype}"
    if max(value.gradients, default=-1) >= passes:
        yield "has a gradient from a pass that is not there"
    kept: list[Tensor | Sketch | None] = [value.kept, value.tangent, value.computed]
    for gradient in value.gradients.values():
        kept.append(gradient.kept)
        for part in gradient.contributions:
            kept.append(part.kept)
            if max(part.positions, default=-1) >= len(part.op.inputs):
                yield f"has a contribution through an input that op {part.op.index} does not have"
    for item in kept:
        if item is not None and item.shape != value.shape:
            yield f"is declared with shape {list(value.shape)}, but holds numbers of shape {list(item.shape)}"
        if isinstance(item, Sketch) and (item.numbers.shape != _STATS_SHAPE or item.thumbnail.dim() != 2):
            yield "has a sketch of the wrong shape"

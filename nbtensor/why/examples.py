"""Each example's share: the flow out of the last values that have a batch axis.

Batch norm mixes the examples, so an earlier cut would not give each example's own loss.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from nbtensor.axes import Axes
from nbtensor.axes.batches import batch_parts
from nbtensor.recording import Recording, Value, lookup
from nbtensor.recording.index import index_of
from nbtensor.replay.errors import ReplayError, describe_action
from nbtensor.why.results import Batch, Examples, Flows


@dataclass(frozen=True, slots=True)
class BatchAxis:
    """Where a value has its examples: in row-major order, it is `outer` runs of `size` examples."""

    identity: int
    outer: int
    size: int

    def sum_by_example(self, elements: Tensor) -> Tensor:
        if not elements.numel():
            return elements.new_zeros(self.size)
        return elements.reshape(self.outer, self.size, -1).sum((0, 2))


class BatchAxes:
    """A selection from a batch, as in `losses[mask]`, is no batch: its flow counts where it came from.

    It is one after all if more flow joins it, as from a layer that is applied to it.
    """

    def __init__(self, recording: Recording, axes: Axes, sources: Iterable[Value]) -> None:
        parts = {value: batch_parts(axes, value) for value in recording.values}
        moving = lookup.downstream(recording, sources)
        #: By identity, in the order that the tape met them.
        self.batches: dict[int, Batch] = {}
        selected, joined = set[int](), set[int]()
        for value, found in parts.items():
            inputs = [v for v in value.op.inputs if v.dtype.is_floating_point] if value.op else []
            has_batch = [bool(parts[v]) and v.kind != "parameter" for v in inputs if v in moving]
            for part in found:
                self.batches.setdefault(part.identity, Batch(value.index, part.axis, part.size))
                is_new = not any(other.identity == part.identity for v in inputs for other in parts[v])
                if not all(has_batch):
                    joined.add(part.identity)
                elif is_new and has_batch:
                    selected.add(part.identity)
        selected -= joined
        self.by_value = {
            value.index: BatchAxis(part.identity, value.shape[: part.axis].numel() * part.outer, part.size)
            for value, found in parts.items()
            for part in found[:1]
            if part.identity not in selected
        }


def _refuse_stacked(recording: Recording, batch: Batch) -> None:
    """Rows of one tensor that each get a pass share their batch axis, so their examples would be merged."""
    value = recording.values[batch.value]
    users = (op for op in index_of(recording).users[value] if op.name in ("unbind", "getitem", "select"))
    rows = [row for op in users for row in op.outputs if batch.axis and row.shape == value.shape[1:]]
    if 1 < len(rows) <= len(recording.passes):
        raise ReplayError(
            f"The micro-batches are rows of {value.name}, so the tape cannot tell their examples apart. Ask "
            f"about one with pass_index, or make them with {value.name}.flatten(0, 1).chunk({len(rows)})."
        )


def examples_of(recording: Recording, flows: Flows, axes: BatchAxes) -> Examples:
    shares: dict[int, Tensor] = {}
    for found in flows.passes.values():
        #: The values that have a batch axis, or lead to one that has.
        before: set[int] = set()
        for value, edges in reversed(found.uses.items()):
            axis = axes.by_value.get(value)
            onward = {edge for edge in edges if not before.isdisjoint(found.targets[edge])}
            if axis or onward:
                before.add(value)
            for edge in edges:
                is_stop = edge[1] in found.stops
                if axis and (is_stop or edge not in onward):
                    own = found.by_example.get(edge, torch.zeros(axis.size, device="cpu")).cpu()
                    shares[axis.identity] = own + shares.get(axis.identity, 0)
                elif edge[1] is not None and is_stop and edge in onward and found.edges[edge]:
                    raise ReplayError(
                        f"The flow from {recording.values[value].name} cannot be split by example. It meets "
                        f"them in {describe_action(recording.ops[edge[1]])}, whose backward torch cannot "
                        "differentiate, or is not linear. Ask about the parameters before or after that op."
                    )
    order = [identity for identity in axes.batches if identity in shares]
    if len(flows.passes) > 1:
        for identity in order:
            _refuse_stacked(recording, axes.batches[identity])
    joined = torch.cat([shares[identity] for identity in order]) if order else torch.zeros(0, device="cpu")
    rest = flows.total - float(joined.double().sum())
    return Examples(joined, [axes.batches[identity] for identity in order], rest)

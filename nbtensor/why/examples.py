"""Each example's share: the flow out of the last values that have a batch axis.

Batch norm mixes the examples, so an earlier cut would not give each example's own loss.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from nbtensor.axes import Axes
from nbtensor.axes.batches import batch_parts
from nbtensor.recording import Op, Recording, Value, lookup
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
    """A selection from a batch, as in `losses[mask]`, is no batch: its flow counts where it came from."""

    def __init__(self, recording: Recording, axes: Axes, sources: Iterable[Value]) -> None:
        self.by_value: dict[int, BatchAxis] = {}
        #: By identity, in the order that the tape met them.
        self.batches: dict[int, Batch] = {}
        moving = lookup.downstream(recording, sources)
        found: dict[Value, set[int]] = {}
        selections: set[int] = set()
        for value in recording.values:
            parts = batch_parts(axes, value)
            found[value] = {part.identity for part in parts}
            for part in parts:
                if part.identity not in self.batches:
                    self.batches[part.identity] = Batch(value.index, part.axis, part.size)
                if value.op and _selects(value.op, part.identity, found, moving):
                    selections.add(part.identity)
            if parts and parts[0].identity not in selections:
                outer = value.shape[: parts[0].axis].numel() * parts[0].outer
                self.by_value[value.index] = BatchAxis(parts[0].identity, outer, parts[0].size)


def _selects(op: Op, identity: int, found: dict[Value, set[int]], moving: set[Value]) -> bool:
    """Whether the op makes this batch out of another, which carries flow."""
    floating = [value for value in op.inputs if value.dtype.is_floating_point and value in found]
    if any(identity in found[value] for value in floating):
        return False
    return any(found[value] for value in floating if value in moving and value.kind != "parameter")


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
    joined = torch.cat([shares[identity] for identity in order]) if order else torch.zeros(0, device="cpu")
    rest = flows.total - float(joined.double().sum())
    return Examples(joined, [axes.batches[identity] for identity in order], rest)

"""Multiplies tangents by contributions, and adds the flows up by edge, value, element and example."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from nbtensor.recording import Op
from nbtensor.recording.op_facts import is_recomputed
from nbtensor.replay.errors import describe_action
from nbtensor.why.examples import BatchAxis
from nbtensor.why.graph import Graph
from nbtensor.why.results import Flows, PassFlows
from nbtensor.why.tangents import Sweep, products

#: How many elements' flows are kept. Those of any other value take another sweep.
_MAX_ELEMENTS = 2**22


class FlowBuilder:
    """With `wanted`, it keeps the elements of that value only."""

    def __init__(self, total: float, batch_axes: Mapping[int, BatchAxis], wanted: int | None = None) -> None:
        self.flows = Flows(total)
        self._batch_axes, self._wanted = batch_axes, wanted
        self._room = _MAX_ELEMENTS
        self._without_elements: set[int] = set()

    def add(self, graph: Graph, sweep: Sweep) -> None:
        flows = self.flows
        found = flows.passes[graph.run.index] = structure_of(graph)
        found.stops = sweep.stops
        for edge, contribution in sweep.contributions:
            value = edge[0]
            if (tangent := sweep.tangents.get(value)) is None:
                continue
            elements = products(tangent, contribution)
            flow = float(elements.sum())
            if math.isnan(flow) and math.isfinite(flows.total):
                # An infinite slope, at an element that the direction does not move or the loss does not use.
                elements = elements.nan_to_num(0, math.inf, -math.inf)
                flow = float(elements.sum())
            found.edges[edge] += flow
            if (axis := self._batch_axes.get(value)) is not None:
                found.by_example[edge] = axis.sum_by_example(elements) + found.by_example.get(edge, 0)
            self._keep(graph.states[value], elements)
        self._note_unknown(graph, found)
        for edge, flow in found.edges.items():
            flows.edges[edge] = flows.edges.get(edge, 0) + flow
            for state in graph.states[edge[0]]:
                if state == edge[0] or graph.run.index in graph.values[state].gradients:
                    flows.values[state] = flows.values.get(state, 0) + flow

    def finish(self) -> Flows:
        flows = self.flows
        flows.values = {value: flow for value, flow in flows.values.items() if value not in flows.unknown}
        flows.edges = {edge: flow for edge, flow in flows.edges.items() if edge[0] not in flows.unknown}
        flows.elements = {value: kept for value, kept in flows.elements.items() if value in flows.values}
        return flows

    def _keep(self, states: list[int], elements: Tensor) -> None:
        kept = self.flows.elements
        for state in states:
            if state in kept:
                kept[state] = kept[state] + elements
            elif state == self._wanted:
                kept[state] = elements
            elif (
                self._wanted is None
                and elements.numel() <= self._room
                and state not in self._without_elements
            ):
                kept[state] = elements
                self._room -= elements.numel()
            else:
                self._without_elements.add(state)

    def _note_unknown(self, graph: Graph, found: PassFlows) -> None:
        ops, after = graph.values[0].recording.ops, dict[int, int]()
        for value, edges in found.uses.items():
            for edge in edges:
                if (stop := edge[1] if edge[1] in found.stops else after.get(value)) is not None:
                    after.update(dict.fromkeys(found.targets[edge], stop))
        for value, stop in after.items():
            for state in graph.states[value]:
                self.flows.unknown[state] = f"It comes after {describe_stop(ops[stop])}"
        marked = {state for states in graph.states.values() for state in states}
        for inner in graph.values:
            if inner.op and inner.index not in marked and graph.run.index in inner.gradients:
                if is_recomputed(inner.op):
                    reason = "It is inside a reentrant checkpoint. Give that use_reentrant=False."
                    self.flows.unknown[inner.index] = reason
                elif inner.op.kind == "derivative":
                    reason = "It is inside a backward pass. Ask about the gradient that the pass returned."
                    self.flows.unknown[inner.index] = reason


def structure_of(graph: Graph) -> PassFlows:
    """The values and edges between the sources and the roots, with no flow yet."""
    found = PassFlows([graph.value_at[slot] for slot in graph.source_slots.values()])
    for slot in filter(graph.carries_flow, graph.root_slots):
        found.targets[graph.value_at[slot], None] = []
    for links in graph.links.values():
        for link in links:
            found.targets[link.edge] = sorted({*found.targets.get(link.edge, ()), *link.targets})
    found.edges = dict.fromkeys(found.targets, 0.0)
    place = {node: at for at, node in enumerate(reversed(graph.nodes))}
    for slot in sorted(filter(graph.carries_flow, graph.value_at), key=lambda slot: place.get(slot[0], -1)):
        found.uses[graph.value_at[slot]] = []
    for edge in found.edges:
        found.uses[edge[0]].append(edge)
    return found


def describe_stop(op: Op) -> str:
    return (
        f"{describe_action(op)}, whose backward torch cannot differentiate, "
        "or is not linear in the gradient that it is given."
    )


def zeros_like_flows(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=torch.promote_types(dtype, torch.float32).to_real(), device=device)

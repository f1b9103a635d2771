"""Autograd's graph in a replay, with the recorded values marked on it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from nbtensor.autodiff.fused import Grads
from nbtensor.capture import AccumulateGrad, muted, nodes_below
from nbtensor.recording import Op, Pass, Value
from nbtensor.replay.observer import ReplayObserver, Root
from nbtensor.replay.rerun import ProgramStart
from nbtensor.why.question import Source
from nbtensor.why.results import Edge

#: A node, and the number of one of its op's results.
Slot = tuple[Any, int]

#: The key, in a node's metadata, of the values that each of its results is.
_VALUES = "nbtensor values"
#: Python frees nodes recursively, but defers deeply nested tuples. Every so many nodes, the edges go in one.
_MAX_FREE_DEPTH = 97


class GraphObserver(ReplayObserver):
    """Calls `visit` with the graph of each pass that reached a source, while that graph is whole."""

    def __init__(
        self, program: ProgramStart, sources: Sequence[Source], visit: Callable[["Graph"], None]
    ) -> None:
        self._program, self._sources, self._visit = program, sources, visit
        #: By `id`, each leaf and its states. Other tensors are not held, so that a used graph is freed.
        self._leaves: dict[int, tuple[Tensor, list[int]]] = {}

    def around_op(self, op: Op) -> AbstractContextManager[None]:
        if op.autocast is not None:  # ops that shared one cast of a weight would share one edge to it
            torch.clear_autocast_cache()
        return nullcontext()

    def on_value(self, value: Value, tensor: Tensor) -> None:
        if (node := tensor.grad_fn) is not None:
            marks: Any = node.metadata
            marks.setdefault(_VALUES, {}).setdefault(tensor.output_nr, []).append(value.index)
            if not value.index % _MAX_FREE_DEPTH:
                marks["nbtensor"] = node.next_functions
        elif value.requires_grad or value.gradients or value.kind != "result":
            self._leaves.setdefault(id(tensor), (tensor, []))[1].append(value.index)

    def before_pass(self, run: Pass, roots: list[Root]) -> bool:
        if any(run.index in source.states for source in self._sources):
            with muted():
                self._visit(Graph(self._program.recording.values, run, roots, self._sources, self._marks))
        return self._program.uses_gradients and run is not self._program.actions[-1]

    def _marks(self, node: Any) -> dict[int, list[int]]:
        if isinstance(node, AccumulateGrad):
            found = self._leaves.get(id(node.variable))
            return {0: found[1]} if found else {}
        return node.metadata.get(_VALUES, {})  # type: ignore[no-any-return]


@dataclass(frozen=True, slots=True)
class Link:
    """One of a node's `next_functions` that ends at a value."""

    position: int
    edge: Edge
    #: The values, made by the edge's op, from which the gradient comes.
    targets: list[int]


class Graph:
    """The part of one pass's graph that lies between the sources and the roots."""

    def __init__(
        self,
        values: list[Value],
        run: Pass,
        roots: list[Root],
        sources: Sequence[Source],
        marks: Callable[[Any], dict[int, list[int]]],
    ) -> None:
        self.values, self.run = values, run
        self.roots = [
            Root(value, tensor, torch.ones_like(tensor) if seed is None else seed.detach())
            for value, tensor, seed in roots
            if tensor.requires_grad
        ]
        self.root_slots: list[Slot] = [get_gradient_edge(root.tensor)[:2] for root in self.roots]
        nodes = _from_the_roots(nodes_below([GradientEdge(*slot) for slot in self.root_slots]))
        states = {(node, at): found for node in nodes for at, found in marks(node).items()}
        #: The value that each slot is. A write that autograd does not see gives a slot several states.
        self.value_at = {slot: self._known_state(found) for slot, found in states.items()}
        self.states = {self.value_at[slot]: found for slot, found in states.items()}
        slot_of = {state: slot for slot, found in states.items() for state in found}
        #: By the source's place in the question, for those that the graph leads to.
        self.source_slots = {
            place: slot_of[state]
            for place, source in enumerate(sources)
            for state in source.states.get(run.index, ())
            if state in slot_of
        }
        self._ends = set(self.source_slots.values())
        self._between: set[Any] = set()
        for node in reversed(nodes):
            if any(map(self.carries_flow, node.next_functions)):
                self._between.add(node)
        #: Each node comes before those that it sends gradients to.
        self.nodes = [node for node in nodes if node in self._between]
        self.links: dict[Any, list[Link]] = {}
        self.op_of: dict[Any, int | None] = {}
        self._link()

    def carries_flow(self, slot: Slot) -> bool:
        return slot in self._ends or slot[0] in self._between

    def gradients(self, is_open: Callable[[Edge, list[int]], bool] | None = None) -> dict[int, Tensor]:
        """The sources' gradients by their places: all of them, or what comes along open edges."""
        seeds: list[Tensor | None] = [root.seed for root in self.roots]
        with ExitStack() as hooks:
            if is_open is not None:
                edges = [(self.value_at[slot], None) for slot in self.root_slots]
                seeds = [seed if is_open(edge, []) else None for seed, edge in zip(seeds, edges, strict=True)]
                for node, links in self.links.items():
                    if closed := {link.position for link in links if not is_open(link.edge, link.targets)}:
                        hooks.callback(node.register_hook(partial(_close, closed)).remove)
            return self.backward(seeds, create_graph=False)

    def backward(self, seeds: Sequence[Tensor | None], create_graph: bool) -> dict[int, Tensor]:
        pairs = [(root.tensor, s) for root, s in zip(self.roots, seeds, strict=True) if s is not None]
        if not pairs or not self.source_slots:
            return {}
        ends: Any = [GradientEdge(*slot) for slot in self.source_slots.values()]
        tensors, given = zip(*pairs, strict=True)
        grads: Grads = torch.autograd.grad(tensors, ends, given, True, create_graph, allow_unused=True)
        return {at: grad for at, grad in zip(self.source_slots, grads, strict=True) if grad is not None}

    @contextmanager
    def hooked(
        self, before: Callable[[Any, Grads], Grads], after: Callable[[Any, Grads, Grads], Grads]
    ) -> Iterator[None]:
        with ExitStack() as hooks:
            for node in self.nodes:
                hooks.callback(node.register_prehook(partial(before, node)).remove)
                hooks.callback(node.register_hook(partial(after, node)).remove)
            yield

    def _known_state(self, states: list[int]) -> int:
        return next((at for at in states if self.run.index in self.values[at].gradients), states[0])

    def _link(self) -> None:
        """An op may have several nodes, so follow each value down through those that are no value's."""
        above: dict[Any, set[int]] = defaultdict(set)
        for slot in self.root_slots:
            above[slot[0]].add(self.value_at[slot])
        for node in self.nodes:
            targets = sorted(above[node])
            op = self.values[targets[-1]].op
            self.op_of[node] = op_index = op.index if op else None
            links = self.links[node] = []
            for position, slot in enumerate(node.next_functions):
                if slot not in self.value_at:
                    above[slot[0]] |= above[node]
                elif self.carries_flow(slot):
                    above[slot[0]].add(self.value_at[slot])
                    links.append(Link(position, (self.value_at[slot], op_index), targets))


def _close(positions: set[int], sent: Grads, given: Grads) -> Grads:
    return tuple(None if position in positions else grad for position, grad in enumerate(sent))


def _from_the_roots(nodes: list[Any]) -> list[Any]:
    """In an order in which autograd could run them."""
    waiting = Counter(below for node in nodes for below, _ in node.next_functions)
    ordered = [node for node in nodes if not waiting[node]]
    for node in ordered:
        for below, _ in node.next_functions:
            waiting[below] -= 1
            if below is not None and not waiting[below]:
                ordered.append(below)
    return ordered

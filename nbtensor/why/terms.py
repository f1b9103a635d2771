"""The terms of a loss, and the gradient that each gives by itself."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from nbtensor.common.elements import dense
from nbtensor.recording import Op, Recording, Value
from nbtensor.recording.op_facts import MOVES, base_name, differentiable, is_linear, named
from nbtensor.why.graph import Graph
from nbtensor.why.question import Question
from nbtensor.why.results import Edge, LossTerm, TermGradients
from nbtensor.why.tangents import products

_SUMS = named("add sub subtract rsub stack")
_WEIGHTS = named("mul div neg")
_REDUCTIONS = named("sum mean")


def find_terms(recording: Recording, question: Question) -> list[LossTerm]:
    """A term that several passes have, under one name from one line, is one term."""
    terms: dict[object, LossTerm] = {}
    for at in question.passes:
        run, seen = recording.passes[at], Counter[object]()
        sources = {state for source in question.sources for state in source.states.get(at, ())}
        splitter, by_value = _Splitter(at, sources), dict[Value, list[Edge]]()
        for root in dict.fromkeys([root for root, _ in run.request.seeds] if run.request else run.roots):
            for value, edge in splitter.terms(root):
                by_value.setdefault(value, []).append(edge)
        for value, edges in by_value.items():
            source = value.op and value.op.source
            seen[place := (value.name, source and (source.file, source.line))] += 1
            term = terms.setdefault((place, seen[place]), LossTerm(value.name, value.index))
            term.value, term.edges[at] = value.index, list(dict.fromkeys(edges))
    return list(terms.values())


class _Splitter:
    def __init__(self, pass_index: int, sources: set[int]) -> None:
        self._pass, self._sources = pass_index, sources

    def terms(self, root: Value) -> Iterator[tuple[Value, Edge]]:
        """Each term's variable, and the edge by which it enters the loss. It loops: a sum may be long."""
        pending: list[tuple[Value, Edge, set[str] | None]] = [(root, (root.index, None), None)]
        while pending:
            value, edge, sums = pending.pop()
            chain = self._chain(value)
            names = {link.name for link in chain if _has_variable(link)}
            op = self._maker(chain[-1])
            # A sum with a variable of its own is one term, unless it is the running total, as in `loss += x`.
            if op is not None and self._is_sum(op) and (sums is None or not names or names & sums):
                parts = reversed(dict.fromkeys(op.inputs[at] for at in sorted(op.differentiable)))
                pending += [(part, (part.index, op.index), names | (sums or set())) for part in parts]
            else:
                yield self._variable(value), edge

    def _maker(self, value: Value) -> Op | None:
        """The op that made a value, if nothing but the one use has a part in its gradient."""
        gradient, op = value.gradients.get(self._pass), value.op
        is_root = value in value.recording.passes[self._pass].roots
        if value.index in self._sources or (gradient and len(gradient.contributions) + is_root > 1):
            return None
        return op if op and op.kind == "torch" and not op.overridden and op.differentiable else None

    def _chain(self, value: Value, reductions: bool = True) -> list[Value]:
        """The value, and those under it from which it differs by a constant weight or a reduction."""
        chain = [value]
        while (op := self._maker(chain[-1])) and len(op.differentiable) == 1 and is_linear(op):
            name, (below,) = base_name(op), differentiable(op)
            keeps_all = name in _WEIGHTS | _SUMS | MOVES and below.shape.numel() == chain[-1].shape.numel()
            if not (keeps_all or (reductions and name in _REDUCTIONS)):
                break
            # Only a constant is added, as in `pred - y`. That is a running total's start, if it is a scalar.
            if name in _SUMS and below.shape.numel() != 1:
                break
            chain.append(below)
        return chain

    def _is_sum(self, op: Op) -> bool:
        """A sum of tensors counts only if each is a result with a variable, unlike a layer and its bias."""
        parts = differentiable(op)
        if base_name(op) not in _SUMS or len(parts) < 2:
            return False
        return all(part.shape.numel() == 1 for part in parts) or all(map(self._is_named_result, parts))

    def _is_named_result(self, value: Value) -> bool:
        pending = [value]
        while pending:
            chain = self._chain(pending.pop(), reductions=False)
            if not any(_has_variable(link) and link.kind == "result" for link in chain):
                op = self._maker(chain[-1])
                if op is None or base_name(op) not in _SUMS or len(op.differentiable) < 2:
                    return False
                pending += differentiable(op)
        return True

    def _variable(self, value: Value) -> Value:
        chain = self._chain(value, reductions=False)
        variables = [link for link in chain if _has_variable(link) and link.kind == "result"]
        return (variables or chain)[-1]


def _has_variable(value: Value) -> bool:
    """Other values go by their expressions."""
    return value.name.isidentifier()


class TermPasses:
    """Runs a backward pass for each term, in which the edges of the others are closed."""

    def __init__(self, terms: list[LossTerm], sources: int) -> None:
        self._terms = terms
        self._gradients: list[dict[int, Tensor]] = [{} for _ in terms]
        self._connected = torch.zeros(sources, len(terms), dtype=torch.bool, device="cpu")

    def visit(self, graph: Graph) -> None:
        at = graph.run.index
        every = {edge for term in self._terms for edge in term.edges.get(at, ())}
        below = _sources_below(graph)
        for place, (term, sums) in enumerate(zip(self._terms, self._gradients, strict=True)):
            if not (reached := {s for value, _ in term.edges.get(at, ()) for s in below.get(value, ())}):
                continue
            self._connected[sorted(reached), place] = True
            closed = every.difference(term.edges[at])
            for source, grad in graph.gradients(lambda edge, _, c=closed: edge not in c).items():  # type: ignore[misc]
                sums[source] = dense(grad) + sums[source] if source in sums else dense(grad)

    def result(self, direction: list[Tensor]) -> TermGradients:
        count = len(self._terms)
        dots = torch.zeros(len(direction), count, count, dtype=torch.float64, device="cpu")
        for source in range(len(direction)):
            having = [place for place, sums in enumerate(self._gradients) if source in sums]
            for a, b in combinations_with_replacement(having, 2):
                first, second = self._gradients[a][source], self._gradients[b][source]
                dots[source, a, b] = dots[source, b, a] = _dot(first, second)
        return TermGradients(dots, self._connected, [along(direction, sums) for sums in self._gradients])


def along(direction: list[Tensor], gradients: dict[int, Tensor]) -> float:
    return sum((float(products(direction[at], grad).sum()) for at, grad in gradients.items()), 0.0)


def _dot(first: Tensor, second: Tensor) -> float:
    """Each is scaled to a largest element of 1, since the squares of a tiny gradient would underflow."""
    scales = [(float(tensor.abs().max()) if tensor.numel() else 0) or 1 for tensor in (first, second)]
    return float(products(first / scales[0], second / scales[1]).sum()) * scales[0] * scales[1]


def _sources_below(graph: Graph) -> dict[int, set[int]]:
    """For each value, the places of the sources that lead to it."""
    below = {graph.value_at[slot]: {place} for place, slot in graph.source_slots.items()}
    for node in reversed(graph.nodes):
        for link in graph.links[node]:
            for target in link.targets:
                below.setdefault(target, set()).update(below.get(link.edge[0], ()))
    return below

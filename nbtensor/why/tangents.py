"""The tangent of every value, and the contribution along every edge, from two backward passes.

A backward pass is linear in its seed. So the derivative of direction · gradient by a value's own gradient is
that value's tangent. Unlike torch's forward mode, this follows the very backward that the program ran, be it
a custom or an overridden one.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nbtensor.autodiff.fused import Grads, is_fused, unfused_gradients
from nbtensor.common.elements import dense
from nbtensor.why.graph import Graph
from nbtensor.why.results import Edge


@dataclass(frozen=True, slots=True)
class Sweep:
    #: By value. One that the direction does not move may have none.
    tangents: dict[int, Tensor]
    contributions: list[tuple[Edge, Tensor]]
    #: By the source's place in the question.
    gradients: dict[int, Tensor]
    #: The ops that the direction was not pushed through.
    stops: set[int]


def sweep(graph: Graph, direction: list[Tensor], is_finite: bool) -> Sweep:
    """Nearly every graph takes one attempt. A further one goes round the ops that the last found at fault."""
    stops: set[int] = set()
    plain: set[type] = set()
    tests_all = False
    while True:
        attempt = _Attempt(graph, stops, plain, tests_all)
        try:
            found = attempt.run(direction, is_finite)
        except RuntimeError:
            if attempt.running is not None and type(attempt.running) not in plain:
                plain.add(type(attempt.running))
            elif not tests_all:
                tests_all = True
            elif attempt.failed <= stops:
                raise
        else:
            if attempt.failed <= stops:
                return found
        stops |= attempt.failed


def products(tangent: Tensor, gradient: Tensor) -> Tensor:
    """The flow of each element, in at least single precision."""
    wide = torch.promote_types(gradient.dtype, torch.float32)
    tangent, gradient = dense(tangent).to(wide), dense(gradient).to(wide)
    return (tangent.conj() * gradient).real if wide.is_complex else tangent * gradient


class _Attempt:
    """Nodes of the `plain` types raise if they are asked to build a graph, as one that uses NumPy does."""

    def __init__(self, graph: Graph, stops: set[int], plain: set[type], tests_all: bool) -> None:
        self._graph, self._stops, self._plain, self._tests_all = graph, stops, plain, tests_all
        #: Each value's gradient, as a tensor of its own in the graph of the backward pass.
        self._totals: dict[int, Tensor] = {}
        self._contributions: list[tuple[Edge, Tensor]] = []
        self.running: Any = None
        #: The ops whose backward turned out not to be linear, or not differentiable.
        self.failed: set[int] = set()

    def run(self, direction: list[Tensor], is_finite: bool) -> Sweep:
        graph = self._graph
        for slot, root in zip(graph.root_slots, graph.roots, strict=True):
            if graph.carries_flow(slot) and root.seed is not None:
                self._contributions.append(((graph.value_at[slot], None), root.seed))
        with graph.hooked(self._before, self._after):
            grads = graph.backward([root.seed for root in graph.roots], create_graph=True)
        tangents = {graph.value_at[slot]: direction[place] for place, slot in graph.source_slots.items()}
        moving = [place for place, grad in grads.items() if grad.requires_grad]
        if moving and self._totals and self.failed <= self._stops:
            for total in self._totals.values() if is_finite else ():
                total.register_hook(_without_nan)
            found = torch.autograd.grad(
                [grads[place].to_dense() for place in moving],
                list(self._totals.values()),
                [direction[place] for place in moving],
                retain_graph=True,
                allow_unused=True,
            )
            tangents |= {value: t for value, t in zip(self._totals, found, strict=True) if t is not None}
        gradients = {place: grad.detach() for place, grad in grads.items()}
        return Sweep(tangents, self._contributions, gradients, self._stops)

    def _before(self, node: Any, given: Grads) -> Grads:
        """`add` sends one tensor to both its inputs, so each gets an alias with a tangent of its own."""
        self.running = node
        aliases = [None if grad is None else _alias(grad) for grad in given]
        for at, alias in enumerate(aliases):
            if alias is not None and (value := self._graph.value_at.get((node, at))) is not None:
                self._totals[value] = alias
        if type(node) in self._plain:
            torch.set_grad_enabled(False)
        # The user's backward may write to the gradient that it is given.
        return tuple(grad.clone() if grad is not None and _is_python(node) else grad for grad in aliases)

    def _after(self, node: Any, sent: Grads, given: Grads) -> Grads:
        torch.set_grad_enabled(True)
        graph, op, self.running = self._graph, self._graph.op_of[node], None
        for link in graph.links[node]:
            if (grad := sent[link.position]) is not None:
                self._contributions.append((link.edge, grad.detach()))
        if op in self._stops:
            return tuple(None if grad is None else grad.detach() for grad in sent)
        if is_fused(node):
            sent = unfused_gradients(node, sent, given)
        if op is not None and (self._tests_all or _is_python(node) or type(node) in self._plain):
            needed = [
                g for g, slot in zip(sent, node.next_functions, strict=False) if graph.carries_flow(slot)
            ]
            if not _conserves_flow(needed, given):
                self.failed.add(op)
        return sent


def _is_python(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def _alias(grad: Tensor) -> Tensor:
    if not grad.requires_grad:
        return grad.detach().requires_grad_()
    return grad.view_as(grad) if grad.layout is torch.strided else grad.clone()


def _without_nan(tangent: Tensor | None) -> Tensor | None:
    """The gradient is finite, so a NaN here is a tangent of 0 times an infinite slope, as in √relu(x)."""
    if tangent is None or not tangent.sum().isnan():
        return None
    return tangent.nan_to_num(0, math.inf, -math.inf)


def _conserves_flow(sent: list[Tensor | None], given: Grads) -> bool:
    """Whether a tangent pushed through one node has the same flow after it as before."""
    parts = [grad.to_dense() for grad in sent if grad is not None]
    tangents = [part.detach().nan_to_num(0, 0, 0).sgn() for part in parts]
    before = sum(float(products(t, part.detach()).sum()) for t, part in zip(tangents, parts, strict=True))
    moving = [at for at, part in enumerate(parts) if part.requires_grad]
    totals = [grad for grad in given if grad is not None and grad.requires_grad]
    if not moving or not totals:
        return before == 0
    try:
        found = torch.autograd.grad(
            [parts[at] for at in moving], totals, [tangents[at] for at in moving], True, allow_unused=True
        )
    except RuntimeError:
        return False
    flows = [products(t, total.detach()) for t, total in zip(found, totals, strict=True) if t is not None]
    after, scale = sum(float(flow.sum()) for flow in flows), sum(float(flow.abs().sum()) for flow in flows)
    margin = max(torch.finfo(tensor.dtype).eps for tensor in (*parts, *totals)) ** 0.5
    return not abs(after - before) > margin * max(before, scale)

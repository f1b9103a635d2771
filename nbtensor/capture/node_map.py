"""Which of autograd's nodes each call made, and to which of the call's inputs they send their gradients."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from nbtensor.capture.engine import AccumulateGrad
from nbtensor.capture.gradient_hooks import GradientHooks
from nbtensor.capture.log import Edge, Node, OpCall, State
from nbtensor.capture.node_ages import NodeAges
from nbtensor.common.nests import leaves

#: A state, its tensor's `grad_fn`, and its `output_nr`.
Result = tuple[State, Any, int]
#: Gives the state of a leaf that a call's graph leads to.
LeafState = Callable[[OpCall, Tensor], State]
#: The edges that leave a call's own nodes, by the leaf or the edge that they lead to. Each has its node, its
#: index in that node's `next_functions`, and the state at its end.
Exits = dict[Edge | State, list[tuple[Node, int, State]]]

#: See `_limit_free_recursion`. It is a prime, so that it does not always meet the same op of a loop.
_MAX_FREE_DEPTH = 97


class NodeMap:
    """Holding a node would keep its saved tensors alive, so each node has our number in its `metadata`."""

    def __init__(self, nodes: list[Node], ages: NodeAges, hooks: GradientHooks) -> None:
        self.nodes, self._ages, self._hooks, self._key = nodes, ages, hooks, ages.key
        self.start, self.is_unseen, self.is_earlier = ages.start, ages.is_unseen, ages.is_earlier
        #: Whether the tape's graph leads on to nodes that were made before its block.
        self.has_outside_nodes = False

    def find(self, grad_fn: Any) -> Node | None:
        number = grad_fn.metadata.get(self._key)
        return None if number is None else self.nodes[number]

    def is_outside(self, grad_fn: Any) -> bool:
        """Whether this node is from before the tape, whose graph ends at it."""
        node = self.find(grad_fn)
        return node is not None and node.call is None

    def add_existing(self, state: State, grad_fn: Any, output: int) -> None:
        """Give a state the node that its tensor already has. If that is new to the tape, it is outside."""
        node = self.find(grad_fn) or self._add(grad_fn, None)
        self.has_outside_nodes |= node.call is None
        node.results.setdefault(output, state)
        state.edge = (node.number, output)

    def add_identity_node(self, call: OpCall, state: State, grad_fn: Any) -> None:
        """Have a state's gradient come through one more node, which passes it on unchanged."""
        node = self._add(grad_fn, call)
        node.results[0], state.edge = state, (node.number, 0)

    def claim(self, call: OpCall, results: list[Result], leaf_state: LeafState) -> Iterable[Any]:
        """Give `call` the nodes between its results and what is on the tape already. Hook and return them."""
        first = len(self.nodes)
        exits, new = self._walk(call, results, leaf_state)
        _match_inputs(call, exits, range(first, len(self.nodes)))
        self._hook(call, new)
        if call.function.kind == "torch":
            self._ages.note_recorded(new.values())
        return new.values()

    def claim_view(self, writer: OpCall, result: Result, leaf_state: LeafState) -> None:
        """Give `writer` the node that torch made afterwards for a view of the memory that it wrote to."""
        exits, new = self._walk(writer, [result], leaf_state)
        for edges in exits.values():
            _send_to_base(edges)
        self._hook(writer, new)

    def _walk(
        self, call: OpCall, results: list[Result], leaf_state: LeafState
    ) -> tuple[Exits, dict[Node, Any]]:
        """Follow `next_functions` from the results down to known states. Returns the new nodes too."""
        new: dict[Node, Any] = {}
        for state, grad_fn, output in results:
            if (node := self.find(grad_fn)) is None:
                new[node := self._add(grad_fn, call)] = grad_fn
            node.results.setdefault(output, state)
            state.edge = (node.number, output)

        # Depth first, so that a tensor that is passed twice is met in the order of the arguments.
        pending = [(node, enumerate(grad_fn.next_functions)) for node, grad_fn in reversed(new.items())]
        exits: Exits = {}
        while pending:
            node, edges = pending[-1]
            for slot, (grad_fn, output) in edges:
                if type(grad_fn) is AccumulateGrad:
                    state = leaf_state(call, leaf := grad_fn.variable)
                    if not leaf.is_cpu:
                        self._hooks.note_accumulator(grad_fn)
                    exits.setdefault(state, []).append((node, slot, state))
                elif grad_fn is None:
                    continue
                elif (below := self.find(grad_fn)) is None:
                    new[below := self._add(grad_fn, call)] = grad_fn
                    pending.append((below, enumerate(grad_fn.next_functions)))
                    break
                elif output in below.results:
                    exits.setdefault((below.number, output), []).append((node, slot, below.results[output]))
                elif below.call is not call:  # autocast's cached cast of a weight, which an earlier call made
                    node.links += (below.number,)
                    cast = [state for _, state, _ in below.uses]
                    call.differentiable += tuple(i for i, state in enumerate(call.inputs) if state in cast)
            else:
                pending.pop()
        return exits, new

    def _hook(self, call: OpCall, new: dict[Node, Any]) -> None:
        for node, grad_fn in new.items():
            if node.results or node.uses or node.links:  # the rest lie wholly inside the op
                self._hooks.add(grad_fn, node)
                if node.exposed and hasattr(grad_fn, "overriding_rule"):
                    call.overridden = True
                    if call.function.kind == "torch":
                        call.function = replace(call.function, call=grad_fn.overriding_rule.replay)

    def _add(self, grad_fn: Any, call: OpCall | None) -> Node:
        number = grad_fn.metadata[self._key] = len(self.nodes)
        self.nodes.append(node := Node(number, call, {}, []))
        if not number % _MAX_FREE_DEPTH:
            _limit_free_recursion(grad_fn)
        return node


def _limit_free_recursion(grad_fn: Any) -> None:
    """Prevents a segfault when a long graph is freed.

    Nodes that have Python wrappers are destroyed recursively, which overflows the C stack. CPython defers the
    freeing of deeply nested tuples and dicts, so putting some of the graph's edges in those bounds the depth.
    """
    grad_fn.metadata["nbtensor"] = grad_fn.next_functions


def _match_inputs(call: OpCall, exits: Exits, own: range) -> None:
    """Fill in `uses` on the call's nodes, and `call.differentiable`. `own` has the numbers of those nodes."""
    inputs: dict[Edge | State, tuple[int, ...]] = {}
    for position, state in enumerate(call.inputs):
        key = state.edge or state
        inputs[key] = (*inputs.get(key, ()), position)
    for end, edges in exits.items():
        positions = inputs.get(end)
        if positions is None:
            if isinstance(end, tuple) and end[0] in own:
                _send_to_base(edges)
                continue
            # The call reached a tensor that it was not given, as a TorchScript module does its parameters.
            positions = (len(call.inputs),)
            call.inputs.append(edges[0][2])
        call.differentiable += positions
        if len(positions) > 1 and len(edges) == len(positions) and _keeps_order(call, positions, own):
            for (node, slot, _), position in zip(edges, positions, strict=True):
                node.uses.append((slot, call.inputs[position], (position,)))
        else:
            for node, slot, _ in edges:
                node.uses.append((slot, call.inputs[positions[0]], positions))


def _send_to_base(edges: list[tuple[Node, int, State]]) -> None:
    """These gradients go from a view that the call wrote to, on to that view's base, which is no argument."""
    for node, slot, state in edges:
        node.uses.append((slot, state, ()))


def _keeps_order(call: OpCall, positions: tuple[int, ...], own: range) -> bool:
    """Whether the edges to a tensor that is passed twice come in the order of the arguments."""
    is_product = call.function.name in ("matmul", "linear") and positions == (0, 1)
    return (len(own) == 1 or is_product) and not (leaves(call.kwargs, State) or call.function.reflected)

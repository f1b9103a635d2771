"""What a run of the engine has still to do. An op's step is done only when all its nodes have run."""

from collections import Counter
from typing import Any

import torch

from nbtensor.capture import EnginePass, Node, NodeMap, OpCall, State, nodes_below, this_thread

_RENUMBERED = "nbtensor renumbered"


class Plan:
    """Made inside the run, as its first node of ours is about to start."""

    def __init__(self, node_map: NodeMap) -> None:
        coming = [
            node
            for grad_fn in torch._C._current_graph_task_execution_order()  # type: ignore[attr-defined]
            if (node := node_map.find(grad_fn)) and node.has_hook and _will_run(grad_fn)
        ]
        self.run: EnginePass | None = None
        self._coming = {node.number for node in coming}
        self._nodes_left: Counter[OpCall | None] = Counter(node.call for node in coming)
        #: How many nodes have yet to send each state a gradient.
        self.awaited: Counter[State] = Counter(state for node in coming for _, state, _ in node.uses)
        #: The states whose gradients have gone into their own nodes or, for leaves, to their destination.
        self.passed: set[State] = set()
        self._ready: list[State] = []
        self.steps = len({node.call for node in coming if node.results})

    def is_midway(self, call: OpCall | None) -> bool:
        return self._nodes_left[call] > 0

    def go_on(self) -> None:
        """The engine hands over a leaf's gradient as soon as it is whole, before any other node runs."""
        self.passed.update(self._ready)
        self._ready.clear()

    def ran(self, node: Node) -> None:
        self.passed.update(node.results.values())
        if node.number in self._coming:
            self._nodes_left[node.call] -= 1
            self.awaited.subtract(state for _, state, _ in node.uses)
            self._ready = [state for _, state, _ in node.uses if state.is_leaf and not self.awaited[state]]


def _will_run(grad_fn: Any) -> bool:
    return grad_fn is torch._C._current_autograd_node() or torch._C._will_engine_execute_node(grad_fn)


def keep_order(node_map: NodeMap, outputs: list[torch.Tensor]) -> None:
    """Make this thread's nodes the newest, as they would be if the program had run on its caller's.

    Each thread numbers its nodes from 0. The engine runs the highest first, and that order decides how
    a sum of three contributions is rounded.
    """
    if node_map.has_outside_nodes:
        for grad_fn in nodes_below(outputs, node_map.is_outside):
            node = node_map.find(grad_fn)
            if node and node.call and not grad_fn.metadata.get(_RENUMBERED):
                grad_fn.metadata[_RENUMBERED] = True
                grad_fn._set_sequence_nr(grad_fn._sequence_nr() + this_thread.inherited_nodes)

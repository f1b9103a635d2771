"""What a run of the engine has still to do. An op's step is done only when all its nodes have run."""

from collections import Counter
from typing import Any

import torch

from nbtensor.capture import EnginePass, Node, NodeMap, OpCall, State, nodes_below, this_thread

_RENUMBERED = "nbtensor renumbered"


class Plan:
    """Make it inside the pass, just before its first hooked node. Only there does torch tell the order."""

    def __init__(self, node_map: NodeMap) -> None:
        nodes = [
            node
            for grad_fn in torch._C._current_graph_task_execution_order()  # type: ignore[attr-defined]
            if (node := node_map.find(grad_fn)) and node.has_hook and _will_run(grad_fn)
        ]
        self.run: EnginePass | None = None
        self._numbers = {node.number for node in nodes}
        self._nodes_left: Counter[OpCall | None] = Counter(node.call for node in nodes)
        #: How many nodes have yet to send each state a gradient.
        self.awaited: Counter[State] = Counter(state for node in nodes for _, state, _ in node.uses)
        #: The states whose gradients have been used: by their node or, for a leaf, by `.grad` or the caller.
        self.passed: set[State] = set()
        self._complete_leaves: list[State] = []
        self.steps = len({node.call for node in nodes if node.results})

    def is_midway(self, call: OpCall | None) -> bool:
        return self._nodes_left[call] > 0

    def mark_leaves_passed(self) -> None:
        """Call this before each node. By then the engine has delivered every complete gradient of a leaf."""
        self.passed.update(self._complete_leaves)
        self._complete_leaves.clear()

    def mark_run(self, node: Node) -> None:
        self.passed.update(node.results.values())
        if node.number in self._numbers:
            self._nodes_left[node.call] -= 1
            self.awaited.subtract(state for _, state, _ in node.uses)
            leaves = (state for _, state, _ in node.uses if state.is_leaf)
            self._complete_leaves = [state for state in leaves if not self.awaited[state]]


def _will_run(grad_fn: Any) -> bool:
    return grad_fn is torch._C._current_autograd_node() or torch._C._will_engine_execute_node(grad_fn)


def renumber_nodes(node_map: NodeMap, outputs: list[torch.Tensor]) -> None:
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

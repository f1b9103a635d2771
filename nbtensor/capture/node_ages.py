"""Whether an autograd node that no recorded call made is from before the tape, or from its block."""

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from nbtensor.capture.engine import AccumulateGrad, nodes_below, this_thread

_keys = itertools.count()


class NodeAges:
    """Torch numbers nodes as it makes them, but each thread counts from 0, and no node names its thread.

    The block's thread is not the only one: with `create_graph`, a pass makes an accelerator's nodes on that
    device's thread. So the tape's hooks mark those nodes, and numbers decide only for the others.
    """

    def __init__(self) -> None:
        #: In a node's `metadata`: the tape's number for it, and the block in or after which it was marked.
        self.key = f"nbtensor {next(_keys)}"
        self._mark = f"{self.key} block"
        #: The thread of the latest block.
        self.thread: int | None = None
        self._blocks = 0
        self._has_marks = False
        # That thread's counts at the first `start` and the last.
        self._first = self._latest = 0
        #: The numbers that it gave to the nodes of recorded calls. No other node of that thread has them.
        self._taken: set[int] = set()

    def start(self) -> None:
        """Count only the nodes from here on as made in the block."""
        self._latest = torch._C._autograd._get_sequence_nr()
        if self.thread != threading.get_ident():
            self.thread, self._first, self._taken = threading.get_ident(), self._latest, set()
        self._blocks += 1

    def note_recorded(self, grad_fns: Iterable[Any]) -> None:
        """A torch function on this thread has just made these nodes."""
        if self.thread == threading.get_ident():
            self._taken.update([grad_fn._sequence_nr() for grad_fn in grad_fns])

    def note_gradients(self, grads: Iterable[Tensor | None]) -> None:
        """Mark the nodes that the running pass made for these gradients, unless their numbers will tell."""
        if self.thread != threading.get_ident():
            self._mark_new(grads, _is_in_running_pass)

    def note_returned(self, grads: Sequence[Tensor | None], given: list[Tensor]) -> None:
        """The same for what `autograd.grad` returned, since no hook sees inside a batched gradient."""
        if any(grad is not None and grad.requires_grad and not grad.is_cpu for grad in grads):
            self._mark_new(grads, set(nodes_below(given)).__contains__)

    def _mark_new(self, grads: Iterable[Tensor | None], is_given: Callable[[Any], bool]) -> None:
        def is_old(node: Any) -> bool:
            return self._is_known(node) or type(node) is AccumulateGrad or is_given(node)

        for node in nodes_below([grad for grad in grads if grad is not None], is_old):
            if not is_old(node):
                node.metadata[self._mark], self._has_marks = self._blocks, True

    def is_unseen(self, grad_fn: Any) -> bool:
        """Whether this node was made during the block by something that the recorder did not see."""
        if self.key in grad_fn.metadata:
            return False
        since = max(self._latest, this_thread.inherited_nodes)
        return self._is_numbered_since(grad_fn, since) or self._newest_mark(grad_fn) == self._blocks > 0

    def is_earlier(self, grad_fn: Any) -> bool:
        """Whether this node is from before the tape, which never used its tensor."""
        if (
            grad_fn is None
            or not self._blocks
            or self.key in grad_fn.metadata
            or type(grad_fn) is AccumulateGrad
        ):
            return False
        return not (self._is_numbered_since(grad_fn, self._first) or self._newest_mark(grad_fn))

    def _is_numbered_since(self, grad_fn: Any, since: int) -> bool:
        """Whether the block's thread may have made it, at that count or later."""
        now = torch._C._autograd._get_sequence_nr() if self.thread == threading.get_ident() else math.inf
        return since <= (number := grad_fn._sequence_nr()) < now and number not in self._taken

    def _newest_mark(self, grad_fn: Any) -> int:
        """A node is newer than those below it. No hook sees a pass's last ones, such as a sum in `.grad`."""
        if not self._has_marks:
            return 0
        below = nodes_below([GradientEdge(grad_fn, 0)], self._is_known)
        return max(int(node.metadata.get(self._mark, 0)) for node in below)

    def _is_known(self, node: Any) -> bool:
        return self.key in node.metadata or self._mark in node.metadata


def _is_in_running_pass(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # how torch answers for a leaf that `autograd.grad` was asked for
        return True

"""Keeps breakpoints working for an op that the tape has dropped, while backward can still reach it."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch

from nbtensor.capture import Grads, Node, OpCall
from nbtensor.common.torch_state import unobserved
from nbtensor.findings.nonfinite import severity
from nbtensor.recording import Op, Recording, Value


@dataclass(eq=False, slots=True)
class DroppedOp:
    #: Its name, source and shapes. It has no numbers, and refers to no other op.
    op: Op
    #: The `severity` of the gradient of its results, in the pass that last reached it.
    received: int = 0

    def makes_non_finite(self, is_first_node: bool, sent: Grads, given: Grads) -> bool:
        """Whether this node, which is one of the op's, sends on something worse than the op was given."""
        with unobserved(), torch.no_grad():
            if is_first_node:
                self.received = severity(given)
            made, self.received = (found := severity(sent)) > self.received, max(found, self.received)
        return made


class NodeWatch:
    """A hook on one of autograd's nodes. Only that node holds it, so it lives exactly as long."""

    __slots__ = "__weakref__", "_on_run", "call", "dropped", "handle", "is_first_node"

    def __init__(
        self, grad_fn: torch.autograd.graph.Node, node: Node, on_run: weakref.WeakMethod[Callable[..., None]]
    ) -> None:
        self.call: OpCall | None = node.call
        #: Set in place of `call`, once the tape that had the op is gone.
        self.dropped: DroppedOp | None = None
        #: Whether it is given the gradient of the op's result. An op may have more nodes below that one.
        self.is_first_node = bool(node.results)
        self._on_run = on_run
        self.handle = grad_fn.register_hook(self)

    def __call__(self, sent: Grads, given: Grads) -> None:
        if (on_run := self._on_run()) is not None:
            on_run(self, sent, given)


def is_dropped(op: Op) -> bool:
    """Whether this is the `op` of a `DroppedOp`, which has no place on any tape."""
    return op.index < 0


def detach_from_tape(watches: Iterable[NodeWatch]) -> None:
    """Give each watch an op of its own, so that a graph which is still alive keeps no tape alive."""
    nowhere, ops = Recording(), dict[OpCall, DroppedOp]()

    def bare(value: Value) -> Value:
        form = value.name, value.kind, value.shape, value.dtype, value.device
        return Value(nowhere, -1, *form, None, value.requires_grad)

    for watch in watches:
        call, watch.call = watch.call, None
        if call is not None and (op := call.op) is not None:
            if call not in ops:
                inputs, outputs = list(map(bare, op.inputs)), list(map(bare, op.outputs))
                op = replace(op, index=-1, args=(), kwargs={}, inputs=inputs, outputs=outputs)
                ops[call] = DroppedOp(replace(op, group=None, saved=(), random_state=None, call=None))
            watch.dropped = ops[call]

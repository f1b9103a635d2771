"""One recorder of a live session, which records from some call of the program on, and how full it is."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakSet

from nbtensor.capture import Recorder
from nbtensor.stepping.dropped_ops import NodeWatch

#: The `max_ops` of each recorder. It must never stop by itself, or the breakpoints would stop with it.
NO_LIMIT = sys.maxsize
#: Makes such a recorder, and the block that starts and stops it.
NewBlock = Callable[[], tuple[Recorder, AbstractContextManager[Any]]]

#: The share of a span that must await backward for it to count. The nodes of `total += loss` never run.
_MUCH = 1 / 8


class Usage:
    """How much of one limit, on ops or on bytes, a recorder has used, and how much it usually takes."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        #: What the last turn took, from the end of one backward pass to the end of the next.
        self.per_turn = 0
        #: What the second largest op took. The largest may have copied a data set, which happens only once.
        self.per_op = 0
        self.per_pass = 0
        self._largest_op = self._before_turn = 0

    @property
    def room(self) -> int:
        return self.limit - self.used

    def update(self, used: int, was_backward: bool) -> None:
        """Call this after each torch call."""
        taken, self.used = used - self.used, used
        if was_backward:
            self.per_pass = max(self.per_pass, taken)
        elif taken > self.per_op:
            self.per_op, self._largest_op = sorted((taken, self._largest_op))

    def end_turn(self) -> None:
        self.per_turn, self._before_turn = self.used - self._before_turn, self.used


class Span:
    def __init__(self, new_block: NewBlock, max_ops: int, at_turn_end: bool = False) -> None:
        self.recorder, self.block = new_block()
        self.began_at_turn_end = at_turn_end
        self.turns = 0
        #: The nodes that were made while this was the newest span, are alive, and have not been run.
        self.awaiting: WeakSet[NodeWatch] = WeakSet()
        #: How many of the modules that are running now were called before it began.
        self.inherited_modules = 0
        self.ops, self._bytes = Usage(max_ops), Usage(self.recorder.calls.copier.budget.bytes_left)
        # With no bytes allowed, dropping old steps would not give the new ones their numbers.
        self.usages = (self.ops, self._bytes) if self._bytes.limit > 0 else (self.ops,)

    def measure(self, was_backward: bool) -> None:
        calls = self.recorder.calls
        self.ops.update(calls.op_count, was_backward)
        self._bytes.update(self._bytes.limit - calls.copier.budget.bytes_left, was_backward)

    def end_turn(self) -> None:
        self.turns += 1
        for usage in self.usages:
            usage.end_turn()

    def is_full(self, for_backward: bool = False) -> bool:
        """Whether the next op, or backward pass, may not fit."""
        return any(u.room < (u.per_pass if for_backward else max(u.per_op, 1)) for u in self.usages)

    @property
    def is_in_long_turn(self) -> bool:
        """Whether much of it awaits backward, so that the program itself holds as many nodes."""
        return len(self.awaiting) > self.ops.used * _MUCH

    @property
    def has_graph_to_run(self) -> bool:
        """As `is_in_long_turn`, but not counting ops that have no backward, such as an optimiser's."""
        return len(self.awaiting) > len(self.recorder.node_map.nodes) * _MUCH

    @property
    def share_used(self) -> float:
        return max(usage.used / usage.limit for usage in self.usages)

    @property
    def has_sketches(self) -> bool:
        return self.recorder.calls.copier.budget.exceeded

"""A call that has a pattern, and its nodes. They are spelled out only when somebody needs them."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from msgspec import Struct
from torch import Tensor

from nbtensor.capture.frames import Stack
from nbtensor.capture.log import Call, Node, Scope, State
from nbtensor.capture.nests import swap
from nbtensor.capture.patterns import Blank, Pattern

_SPELLING = threading.RLock()  # a widget may read from another thread


class Brief(Struct, eq=False):
    pattern: Pattern
    #: Its inputs, then its outputs.
    states: list[State]
    floats: Sequence[float]
    #: The number of its first node.
    first: int
    stack: Stack
    scope: Scope | None
    seconds: float
    random_state: Tensor | None
    _call: Call | None = None

    @property
    def call(self) -> Call:
        with _SPELLING:
            self._call = self._call or self._spell_out()
        return self._call

    def node(self, number: int) -> Node:
        call, part, states = self.call, self.pattern.parts[number - self.first], self.states
        count = len(states) - len(self.pattern.outputs)
        results = {output: states[count + i] for output, i in zip(part.outputs, part.results, strict=True)}
        pairs = zip(part.slots, part.places, strict=True)
        uses = [(slot, states[at[0]], at if at[0] < count else ()) for slot, at in pairs]
        return Node(number, call, results, uses, is_heard=bool(results or uses))

    def _spell_out(self) -> Call:
        pattern, states = self.pattern, self.states
        fillings = {Blank.TENSOR: iter(states), Blank.FLOAT: iter(self.floats)}
        args, kwargs = swap(pattern.arguments, Blank, lambda blank: next(fillings[blank]))
        inputs, outputs = states[: -len(pattern.outputs)], states[-len(pattern.outputs) :]
        call = Call(
            pattern.function, args, kwargs, inputs, self.stack, self.scope, pattern.grad_enabled, outputs
        )
        call.result = tuple(outputs) if pattern.returns_tuple else outputs[0]
        call.differentiable, call.timing = pattern.differentiable, self.seconds
        call.random_state = self.random_state
        call.saved = tuple(
            (name, None if at is None else states[at], shape, dtype)
            for name, at, shape, dtype in pattern.saved
        )
        return call


class Nodes:
    """A tape's nodes, by number."""

    def __init__(self) -> None:
        #: A brief stands in for each of its nodes until that is asked for.
        self.entries: list[Node | Brief] = []

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, number: int) -> Node:
        with _SPELLING:
            entry = self.entries[number]
            if isinstance(entry, Brief):
                entry = self.entries[number] = entry.node(number)
        return entry

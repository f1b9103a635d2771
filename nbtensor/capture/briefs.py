"""A call that has a pattern, and its nodes. They are spelled out only when somebody needs them."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any

from nbtensor.capture.frames import Stack
from nbtensor.capture.log import Call, Node, Scope, State
from nbtensor.capture.nests import leaves
from nbtensor.capture.patterns import Part, Pattern

_SPELLING = threading.Lock()  # a widget may read from another thread


@dataclass(eq=False, slots=True)
class Brief:
    pattern: Pattern
    args: list[Any]
    result: State | tuple[State, ...]
    stack: Stack
    scope: Scope | None
    seconds: float
    _call: Call | None = None

    @property
    def call(self) -> Call:
        with _SPELLING:
            self._call = self._call or self._spell_out()
        return self._call

    def _spell_out(self) -> Call:
        pattern = self.pattern
        args = tuple(reversed(self.args) if pattern.function.reflected else self.args)
        inputs, outputs = leaves(args, State), leaves(self.result, State)
        call = Call(pattern.function, args, {}, inputs, self.stack, self.scope, pattern.grad_enabled, outputs)
        call.result, call.differentiable, call.timing = self.result, pattern.differentiable, self.seconds
        storages = {None: 0} | dict(enumerate(state.storage for state in inputs + outputs))
        call.saved = tuple((name, storages[at], shape, dtype) for name, at, shape, dtype in pattern.saved)
        return call


class BriefNode(Node):
    """Most of its fields are filled in when one of them is first read."""

    __slots__ = ("brief", "part")

    def __init__(self, brief: Brief, part: Part) -> None:
        self.brief = brief
        self.part = part
        self.exposed = False

    def __getattr__(self, name: str) -> Any:
        call, part = self.brief.call, self.part
        self.results = {output: call.outputs[i] for output, i in zip(part.outputs, part.results, strict=True)}
        states, inputs = call.inputs + call.outputs, len(call.inputs)
        pairs = zip(part.slots, part.positions, strict=True)
        self.uses = [(slot, states[i], (i,) if i < inputs else ()) for slot, i in pairs]
        self.call, self.links, self.is_heard = call, (), bool(part.outputs or part.slots)
        return object.__getattribute__(self, name)

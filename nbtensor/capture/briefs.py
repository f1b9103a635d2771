"""A short way to log the commonest calls, where bookkeeping would cost many times what the op does.

The first call of a kind takes the long way through the ledger. If it turns out to be simple, its
pattern serves the later ones, whose `Call` and `Node` are spelled out only when somebody needs them.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any

import torch

from nbtensor.capture.frames import Stack
from nbtensor.capture.functions import Function
from nbtensor.capture.log import Call, Node, Scope, State

_SPELLING = threading.Lock()  # a widget may read from another thread


@dataclass(frozen=True, slots=True)
class Pattern:
    """Of a call with no keywords and no nests, that makes one tensor and at most one autograd node."""

    function: Function
    grad_enabled: bool
    node_type: type
    #: Each slot of the node that leads to an input, and that input's position.
    uses: tuple[tuple[int, int], ...]
    #: Each thing that the node saves: its position among the inputs and the output, or a number's dtype.
    saved: tuple[tuple[str, int | torch.dtype], ...]


def pattern_of(call: Call, node: Node | None, grad_fn: Any) -> Pattern | None:
    """What a call that the ledger has entered shares with all that have such arguments, if it is simple."""
    function, states = call.function, [*call.inputs, *call.outputs]
    given = [arg for arg in call.args if type(arg) is State]
    if call.outputs != [call.result] or given != call.inputs or call.result.previous is not None:
        return None
    if grad_fn is None:
        return Pattern(function, call.grad_enabled, type(None), (), ())
    # A composite function may hand its arguments to another op in any order, depending on their shapes.
    if node is None or node.links or not grad_fn.name().lower().startswith(f"{function.name}backward"):
        return None
    if any(len(positions) != 1 for _, _, positions in node.uses):
        return None
    saved: list[tuple[str, int | torch.dtype]] = []
    for name, storage, shape, dtype in call.saved:
        found = [i for i, state in enumerate(states) if state.storage == storage]
        if len(found) == 1 and states[found[0]].shape_and_dtype == (shape, dtype):
            saved.append((name, found[0]))
        elif not found and not shape and name in ("self", "other") and len(given) < len(call.args):
            saved.append((name, dtype))
        else:
            return None
    uses = tuple((slot, positions[0]) for slot, _, positions in node.uses)
    return Pattern(function, call.grad_enabled, type(grad_fn), uses, tuple(saved))


class Brief(Node):
    """A call and its node in one. The fields of the node are filled in when one is first read."""

    __slots__ = ("args", "pattern", "result", "scope", "seconds", "stack")

    def __init__(
        self,
        pattern: Pattern,
        args: list[Any],
        result: State,
        stack: Stack,
        scope: Scope | None,
        seconds: float,
    ) -> None:
        self.pattern, self.args, self.result = pattern, args, result
        self.stack, self.scope, self.seconds = stack, scope, seconds
        self.exposed = False

    def __getattr__(self, name: str) -> Any:
        with _SPELLING:
            try:
                object.__getattribute__(self, "call")
            except AttributeError:
                self._spell_out()
        return object.__getattribute__(self, name)

    def _spell_out(self) -> None:
        pattern, result = self.pattern, self.result
        function = pattern.function
        args = tuple(reversed(self.args) if function.reflected else self.args)
        inputs = [arg for arg in args if type(arg) is State]
        call = Call(
            function, args, {}, inputs, self.stack, self.scope, pattern.grad_enabled, [result], result
        )
        call.differentiable = tuple(position for _, position in pattern.uses)
        call.saved = tuple((name, *_saved(what, [*inputs, result])) for name, what in pattern.saved)
        call.timing = self.seconds
        self.uses = [(slot, inputs[position], (position,)) for slot, position in pattern.uses]
        self.results, self.links, self.is_heard, self.call = {0: result}, (), True, call


def _saved(what: int | torch.dtype, states: list[State]) -> tuple[int, torch.Size, torch.dtype]:
    if isinstance(what, torch.dtype):
        return 0, torch.Size(), what
    return states[what].storage, *states[what].shape_and_dtype

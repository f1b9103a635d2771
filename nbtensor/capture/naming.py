"""Gives each value the best name that the user's code has for it."""

import ast
from enum import IntEnum
from typing import Any

from nbtensor.capture.frames import Stack
from nbtensor.capture.log import Call, Derived, Named, Returned, State
from nbtensor.capture.syntax import Places
from nbtensor.capture.targets import Path, Targets, hands_result_on, spell_out
from nbtensor.recording import Recording, Value


class Rank(IntEnum):
    """A name gives way only to one of a higher rank."""

    OP = 0
    MODULE = 1
    CONTRIBUTION = 2
    EXPRESSION = 3
    GUESS = 4
    VARIABLE = 5
    PATH = 6


class Namer:
    def __init__(self, recording: Recording, places: Places) -> None:
        self._names, self._places = recording.names, places
        self._targets = Targets()
        self._ranks: dict[Value, Rank] = {}
        self._guessed: set[str] = set()
        #: The latest result of torch's own Python code. If nothing follows it there, it is what the
        #: user's call returned, as with `loss = distribution.log_prob(x)`.
        self._candidate: tuple[Any, Path, Stack] | None = None

    def new(self, value: Value, state: State) -> None:
        previous, hint = value.previous, state.hint
        if isinstance(hint, State):
            hint = f"{hint.value.name}.grad" if hint.value else "grad"
        if hint is not None:
            self._give(value, hint, Rank.PATH if state.kind else Rank.VARIABLE)
        elif previous is not None:
            value.name, rank = previous.name, self._ranks.get(previous, Rank.OP)
            if rank >= Rank.GUESS:
                self._give(value, previous.name, rank)

    def call(self, call: Call) -> None:
        self._settle(call.stack)
        for name, state in spell_out(f"{call.function.name}(…)", call.result):
            self._give(getattr(state, "value", None), name, Rank.OP)
        if call.result is not None or call.function.name != "setitem":
            self._deliver(call.result, call.stack, first=True)
        if call.function.kind != "torch":
            self.settle()
        for state in call.outputs:
            if state.value is not None and not state.value.name:
                self._give(state.value, f"{call.function.name}(…)", Rank.OP)

    def returned(self, entry: Returned) -> None:
        self._settle(entry.stack)
        if entry.scope is not None:
            for name, state in spell_out(f"{entry.scope.name}(…)", entry.result):
                self._give(getattr(state, "value", None), name, Rank.MODULE)
        self._deliver(entry.result, entry.stack, first=True)

    def derived(self, entry: Derived, value: Value) -> None:
        roots = [root.value.name for root in entry.run.roots if root.value]
        top, bottom = roots[0] if len(roots) == 1 else "loss", entry.of.value.name if entry.of.value else "x"
        name = f"∂{_wrapped(top)}/∂{_wrapped(bottom)}"
        if entry.through is None:
            self._give(value, name, Rank.EXPRESSION)
        else:
            self._give(value, f"{name} via {entry.through.function.name}", Rank.CONTRIBUTION)

    def named(self, entry: Named) -> None:
        self.settle()
        value = entry.state.value
        if entry.kind is not None:
            entry.state.hint, entry.state.kind = entry.name, entry.kind
            while value is not None:
                value.kind = entry.kind
                self._give(value, entry.name, Rank.PATH)
                value = value.previous
        elif value is not None:
            # A function that the block called may have given this name to a newer value of its own.
            holder = self._names.get(entry.name)
            keep = holder is not None and holder.index > value.index and entry.name not in self._guessed
            self._give(value, entry.name, Rank.VARIABLE)
            if keep and holder is not None:
                self._names[entry.name] = holder

    def settle(self) -> None:
        if self._candidate is not None:
            (result, path, stack), self._candidate = self._candidate, None
            self._deliver(result, ((*stack[0][:2], True), *stack[1:]), path=path, rank=Rank.GUESS)

    def _settle(self, stack: Stack) -> None:
        if self._candidate is not None:
            waiting = self._candidate[2]
            if [site[:2] for site in stack[-len(waiting) :]] == [site[:2] for site in waiting]:
                self._candidate = None
            self.settle()

    def _deliver(
        self, result: Any, stack: Stack, first: bool = False, path: Path = (), rank: Rank = Rank.VARIABLE
    ) -> None:
        """Follow a result out through the user's `return`s to the variable that gets it."""
        for depth, (code, instruction, direct) in enumerate(stack):
            place = self._places.find(code, instruction)
            if not direct:
                self._candidate = result, path, stack[depth:]
                return
            if place.node is None or not ((first and depth == 0) or hands_result_on(place)):
                return
            if depth == 0 and not path and isinstance(place.node, ast.expr):
                text = place.source.expression
                for name, state in spell_out(_wrapped(text) if isinstance(result, tuple) else text, result):
                    self._give(getattr(state, "value", None), name, Rank.EXPRESSION)
            names, returned = self._targets.follow(place, result, path)
            for name, state in names:
                self._give(getattr(state, "value", None), name, rank)
            if returned is None:
                return
            path = returned

    def _give(self, value: Value | None, name: str, rank: Rank) -> None:
        if not isinstance(value, Value):
            return
        better = rank > self._ranks.get(value, -1)
        if better:
            value.name, self._ranks[value] = name, rank
        if better or rank >= Rank.EXPRESSION:
            self._names[name] = value
            (self._guessed.add if rank == Rank.GUESS else self._guessed.discard)(name)


def _wrapped(name: str) -> str:
    return name if name.endswith(")") or " " not in name else f"({name})"

"""Gives each value the best name that the user's code has for it."""

import ast
from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import cache
from operator import methodcaller
from typing import Any

from nbtensor.capture.log import GradientOf, Named, OpCall, Returned, State
from nbtensor.common.file_names import in_library
from nbtensor.names.frames import Stack
from nbtensor.names.operands import OriginalName
from nbtensor.names.syntax import Places
from nbtensor.names.targets import Path, Targets, name_parts, returns_result
from nbtensor.recording import Recording, Value

_in_library = cache(in_library)


class Rank(IntEnum):
    """A name gives way only to one of a higher rank."""

    OP = 0  # add(…)
    MODULE = 1  # model.fc(…)
    CONTRIBUTION = 2  # ∂loss/∂x via mul
    EXPRESSION = 3  # w * x
    GUESS = 4  # a variable, given to the last op inside a call of torch's own Python code
    LIBRARY = 5  # a variable of an installed package
    VARIABLE = 6
    PATH = 7  # model.fc.weight


class Namer:
    def __init__(self, recording: Recording, places: Places) -> None:
        self._names, self._places = recording.names, places
        self._targets = Targets()
        self._ranks: dict[Value, Rank] = {}
        #: Names that `named` may give to an older value: guesses, and the block's own variables.
        self._replaceable: set[str] = set()
        #: The latest result of torch's own Python code. If nothing follows it there, it is what the
        #: user's call returned, as with `loss = distribution.log_prob(x)`.
        self._candidate: tuple[Any, Path, Stack] | None = None
        #: Whether the latest op is known not to be the last of the user's call.
        self._followed = False
        #: What undoes `guess`. Each is passed the namer, since a cycle would keep a dropped tape alive.
        self._undo: list[Callable[[Namer], object]] | None = None

    def new(self, value: Value, state: State) -> None:
        previous, hint = value.previous, state.hint
        if isinstance(hint, State):
            hint = f"{hint.value.name}.grad" if hint.value else "grad"
        if hint is not None:
            self._give(value, str(hint), Rank.PATH if state.kind else Rank.VARIABLE)
            if isinstance(hint, OriginalName):
                self._give(value, hint.alias, Rank.VARIABLE)
        elif previous is not None:
            value.name, rank = previous.name, self._ranks.get(previous, Rank.OP)
            if rank >= Rank.GUESS:
                self._give(value, previous.name, rank)

    def call(self, call: OpCall) -> None:
        self._confirm_unless_continued(call.stack)
        self._followed = call.scope is not None and call.scope.followed
        name = f"{call.function.name}(…)"
        self._give_all(name_parts(name, call.result), Rank.OP)
        self._assign(call.result, call.stack, call.function.name)
        if call.function.kind != "torch":
            self._confirm()
        for state in call.outputs:
            if state.value is not None and not state.value.name:
                self._give(state.value, name, Rank.OP)

    def returned(self, entry: Returned) -> None:
        self._confirm_unless_continued(entry.stack)
        if entry.scope is not None:
            self._give_all(name_parts(f"{entry.scope.name}(…)", entry.result), Rank.MODULE)
        self._assign(entry.result, entry.stack, entry.scope.name if entry.scope else "call")

    def gradient_of(self, entry: GradientOf, value: Value) -> None:
        roots = [root.value.name for root in entry.run.roots if root.value]
        top, bottom = roots[0] if len(roots) == 1 else "loss", entry.of.value.name if entry.of.value else "x"
        name = f"∂{_wrapped(top)}/∂{_wrapped(bottom)}"
        if entry.through is None:
            self._give(value, name, Rank.EXPRESSION)
        else:
            self._give(value, f"{name} via {entry.through.function.name}", Rank.CONTRIBUTION)

    def named(self, entry: Named) -> None:
        self._confirm()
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
            keep = holder is not None and holder.index > value.index and entry.name not in self._replaceable
            self._give(value, entry.name, Rank.VARIABLE)
            if keep and holder is not None:
                self._names[entry.name] = holder
            else:
                self._replaceable.add(entry.name)

    def guess(self) -> None:
        """Provisionally name the last op's result, for a read in the middle of the block.

        In `y = dist.log_prob(x)` only the last op is `y`, and more may come. Call `take_back` before building
        further entries.
        """
        if self._candidate is not None and not self._followed:
            candidate, targets = self._candidate, self._targets
            self._targets, self._undo = targets.copy(), [lambda namer: setattr(namer, "_targets", targets)]
            self._confirm()
            self._undo.append(lambda namer: setattr(namer, "_candidate", candidate))

    def take_back(self) -> None:
        undo, self._undo = self._undo or [], None
        for action in reversed(undo):
            action(self)

    def _restore(
        self, value: Value, own: str, rank: Rank, name: str, holder: Value | None, replaceable: bool
    ) -> None:
        value.name, self._ranks[value] = own, rank
        self._names.pop(name, None) if holder is None else self._names.update({name: holder})
        (self._replaceable.add if replaceable else self._replaceable.discard)(name)

    def _confirm(self) -> None:
        """Name the candidate after the variable to which the user's call is assigned."""
        if self._candidate is not None:
            (result, path, stack), self._candidate = self._candidate, None
            self._assign(result, ((*stack[0][:2], True), *stack[1:]), path=path, rank=Rank.GUESS)

    def _confirm_unless_continued(self, stack: Stack) -> None:
        """A later op from the same call of the user's shows that the candidate was not that call's result."""
        if self._candidate is not None:
            waiting = self._candidate[2]
            if [site[:2] for site in stack[-len(waiting) :]] == [site[:2] for site in waiting]:
                self._candidate = None
            self._confirm()

    def _assign(
        self, result: Any, stack: Stack, maker: str = "", path: Path = (), rank: Rank = Rank.VARIABLE
    ) -> None:
        """Follow a result out through the user's `return`s to the variable that gets it.

        `maker` is the op or module that the innermost site called, if that is where `result` is from.
        """
        for depth, (code, instruction, direct) in enumerate(stack):
            place = self._places.find(code, instruction)
            builtin = place.builtin
            if not direct or (maker and builtin == "sum" != maker):
                self._candidate = result, path, stack[depth:]
                return
            summed = builtin == "sum" and rank == Rank.GUESS and depth == 0
            own = builtin in (None, maker) if maker else summed or returns_result(place)
            if place.node is None or not own:
                return
            if depth == 0 and not path and isinstance(place.node, ast.expr) and not _is_target(place.node):
                text = place.source.expression
                self._give_all(
                    name_parts(_wrapped(text) if isinstance(result, tuple) else text, result), Rank.EXPRESSION
                )
            names, returned = self._targets.follow(place, result, path)
            self._give_all(names, min(rank, Rank.LIBRARY) if _in_library(code.co_filename) else rank)
            if depth == len(stack) - 1:
                self._replaceable.update(name for name, _ in names)
            if returned is None:
                return
            (result, path), maker = returned, ""

    def _give_all(self, names: Iterable[tuple[str, Any]], rank: Rank) -> None:
        for name, state in names:
            if isinstance(state, State) and state.value is not None:
                self._give(state.value, name, rank)

    def _give(self, value: Value, name: str, rank: Rank) -> None:
        if self._undo is not None:
            before = value.name, self._ranks.get(value, Rank.OP), name, self._names.get(name)
            self._undo.append(methodcaller("_restore", value, *before, name in self._replaceable))
        better = rank > self._ranks.get(value, -1)
        if better:
            value.name, self._ranks[value] = name, rank
        if better or rank >= Rank.EXPRESSION:
            self._names[name] = value
            (self._replaceable.add if rank == Rank.GUESS else self._replaceable.discard)(name)


def _is_target(node: ast.expr) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _wrapped(name: str) -> str:
    return name if name.endswith(")") or " " not in name else f"({name})"

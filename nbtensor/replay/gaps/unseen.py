"""Whether code that the tape did not record made something of a tensor, and gave that to a later op.

That is code between two blocks or on another thread, a hook, or the inside of a custom function.
"""

import ast
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from nbtensor.recording import Op, Pass, Recording, Value
from nbtensor.recording.index import index_of
from nbtensor.recording.off_tape import Hook
from nbtensor.recording.op_facts import named, runs_users_code
from nbtensor.replay.errors import describe_action
from nbtensor.replay.gaps import hooks
from nbtensor.replay.gaps.between import between_blocks
from nbtensor.replay.gaps.code import Code, Function, called_name, last_name
from nbtensor.replay.gaps.conditions import decides_alike
from nbtensor.replay.gaps.flow import Flow
from nbtensor.replay.gaps.namespace import hooks_of
from nbtensor.replay.gaps.reads import GRADIENT, Read, Reads
from nbtensor.replay.gaps.stores import filled, stores, uses
from nbtensor.replay.gaps.threads import handoffs

#: Calls that give the tensor itself if it needs no conversion.
_CONVERSIONS = named("to cpu cuda float double half long contiguous")


class Work(NamedTuple):
    """One piece of code that ran unseen."""

    node: ast.AST
    where: str
    #: Where its results come into the rest of the program.
    origins: set[ast.AST]
    #: The positions at which it may have run, in order. None if at any.
    positions: list[int] | None = None


class Unseen:
    def __init__(self, recording: Recording, code: Code) -> None:
        self._recording, self._code, self._index = recording, code, index_of(recording)
        between = between_blocks(recording, code)
        self._reads = Reads(recording, code, between)
        self._readers: dict[Read, list[Work]] = defaultdict(list)
        for work, read in (*self._between_blocks(between), *self._on_threads()):
            for key in read:
                self._readers[key].append(work)
        self._inside = {site: self._left_by(site, functions) for site, functions in code.inside.items()}
        self._kept = {hook: hooks.origins(code, hook) for hook in hooks_of(recording)}
        works = (work.origins for found in self._readers.values() for work in found)
        origins = set[ast.AST]().union(*works, *self._inside.values(), *self._kept.values())
        self._reaches = Flow(code, origins, recording.names).reaches if origins else {}
        self._readers = {
            key: found
            for key, works in self._readers.items()
            if (found := [work for work in works if not work.origins.isdisjoint(self._reaches)])
        }

    @cached_property
    def exposed(self) -> set[Value]:
        """The values for which `against_value` may have a reason."""
        values = self._recording.values if self._readers else ()
        found = {value for value in values if not self._reads.of_value(value).isdisjoint(self._readers)}
        for op in filter(runs_users_code, self._recording.ops):
            if self._way_back(self._left_by_op(op), 0):
                found.update(op.inputs)
        return found

    def against_value(self, value: Value, tensor: Tensor) -> Iterator[str]:
        """The tensor holds the value's new numbers."""
        users = self._index.users[value]
        made = self._index.position(value.op) if value.op else 0
        # What the code made of an input before the tape first used that is an input of its own.
        met = made or self._index.position(users[0] if users else None)
        for key in self._readers.keys() & self._reads.of_value(value):
            for work in self._readers[key]:
                if not (self._gives_back(work, value) or decides_alike(self._code, work.node, value, tensor)):
                    yield from self._against(work, value.name, made if work.positions is None else met)
        for op in filter(runs_users_code, users):
            yield from self._against_op(op, self._index.position(op))

    def against_pass(self, run: Pass) -> Iterator[str]:
        for work in self._readers.get(GRADIENT, ()):
            yield from self._against(work, "A gradient", run.position + 1)
        for op, position in self._index.steps("backward", run.index).items():
            if runs_users_code(op):
                yield from self._against_op(op, position)

    def way_back_from(self, hook: Hook, run: Pass) -> str | None:
        """Where what the hook kept in this pass may have affected the ops."""
        return self._way_back(self._kept[hook], run.position + 1)

    def _against(self, work: Work, name: str, since: int) -> Iterator[str]:
        positions = [since] if work.positions is None else work.positions
        first = bisect_left(positions, since)
        if first < len(positions) and (place := self._way_back(work.origins, positions[first])):
            yield (
                f"{name} may have been read {work.where}, by {self._code.describe(work.node)}, and would now "
                f"have other numbers. What the code made of the old ones may have gone into {place}."
            )

    def _against_op(self, op: Op, position: int) -> Iterator[str]:
        if place := self._way_back(self._left_by_op(op), position):
            yield (
                f"{describe_action(op)} leaves something in a variable outside it, and would now have other "
                f"numbers. What it made of the old ones may have gone into {place}."
            )

    def _left_by_op(self, op: Op) -> set[ast.AST]:
        site = self._code.find(op.source)
        return self._inside.get(site, set()) if site else set()

    def _way_back(self, origins: set[ast.AST], position: int) -> str | None:
        places = [place for last, place in filter(None, map(self._reaches.get, origins)) if last > position]
        return min(map(self._code.describe, places), default=None)

    def _gives_back(self, work: Work, value: Value) -> bool:
        """Whether it only assigns an input to one of its own variables, as `x = x.to(device)` does."""
        if value.op is not None or called_name(work.node) not in _CONVERSIONS:
            return False
        statement = next(node for node in self._code.around(work.node) if isinstance(node, ast.stmt))
        targets = (node for target in getattr(statement, "targets", ()) for node in ast.walk(target))
        return not self._reads.of_value(value).isdisjoint(Read(last_name(node)) for node in targets)

    def _between_blocks(self, nodes: dict[ast.AST, list[int]]) -> Iterator[tuple[Work, set[Read]]]:
        code = self._code
        holders = {outer for block in code.blocks for outer in code.around(block)}
        for node, positions in nodes.items():
            functions = code.functions_called(node) if isinstance(node, ast.Call) else []
            if holders.isdisjoint(code.with_callees(functions)):  # else its own lines are among the nodes
                read = self._reads.of_operands(node) | self._reads.of_functions(functions)
                origins = {node} | self._left_by(node, functions)
                yield Work(node, "between two blocks of the tape", origins, positions), read

    def _on_threads(self) -> Iterator[tuple[Work, set[Read]]]:
        reads = self._reads
        for call, given, functions, origins in handoffs(self._code, reads):
            read = reads.held(given) | reads.of_functions(functions)
            if any(last_name(node) == "grad" for argument in given for node in ast.walk(argument)):
                read.add(GRADIENT)
            yield Work(call, "on another thread", origins), read

    def _left_by(self, call: ast.AST, functions: list[Function]) -> set[ast.AST]:
        """Origins for what these functions leave behind. The tape sees an op write to its own inputs."""
        code = self._code
        args, keywords = getattr(call, "args", []), getattr(call, "keywords", [])
        given = (node for function in functions for node in filled(code, function, args, keywords))
        names = set(map(last_name, given)) - (self._recording.names.keys() if call in code.sites else set())
        return stores(code, functions) | uses(code, names, call)

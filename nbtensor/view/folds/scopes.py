"""Nests ops as the program did: in groups, in calls of helper functions and in the turns of loops.

A call stack does not tell one call from the next that the same expression makes, nor one turn from
the next. So those are first merged, and then cut wherever the code must have gone round again.
"""

import re
from collections.abc import Hashable
from dataclasses import replace
from itertools import groupby, takewhile
from typing import NamedTuple

from nbtensor.recording import Group, Op, Recording, Source
from nbtensor.view.folds.fold import Child, Fold, around, first_of, last_of
from nbtensor.view.folds.statements import Statement, callee, statements

_CALL = re.compile(r"[\w.]+\(.*\)", re.DOTALL)
_UNKNOWN = Statement(0)
_MIN_BOXED = 6


class _Location(NamedTuple):
    """Where in its parent's code a child began. If `expression` is set, it runs at most once in a turn."""

    statement: Statement
    expression: Hashable = None


class _Scope(NamedTuple):
    key: Hashable
    kind: str
    name: str
    type: str
    location: _Location
    group: Group | None = None
    file: str = ""


def nest(recording: Recording) -> Fold:
    """The tree of scopes. Each child of a "loop" is a "turn"."""
    paths = _Paths(recording)
    root = Fold("root", "", "", 0, len(recording.ops) - 1)
    locations: dict[Child, _Location] = {}
    stack: list[tuple[Hashable, Fold]] = [(None, root)]
    for op in recording.ops:
        path, locations[op] = paths.of(op)
        for level, scope in enumerate(path, 1):
            if level >= len(stack) or stack[level][0] != scope.key:
                fold = Fold(scope.kind, scope.name, scope.type, op.index, op.index)
                fold.group, fold.file, locations[fold] = scope.group, scope.file, scope.location
                stack[level - 1][1].children.append(fold)
                stack[level:] = [(scope.key, fold)]
            stack[level][1].last = op.index
        del stack[len(path) + 1 :]
        stack[-1][1].children.append(op)

    for fold in reversed(list(root.walk())):
        fold.children = [part for child in fold.children for part in _cut(child, locations)]
    for fold in list(root.walk()):
        runs = groupby(fold.children, _call_into_torch)
        fold.children = [part for call, run in runs for part in _boxed(call, list(run))]
    return root


def _call_into_torch(child: Child) -> Source | None:
    """The user's call that an op came from, unless that is a module's or the like, which has its box."""
    if (
        isinstance(child, Fold)
        or child.source is None
        or (child.group and child.group.source == child.source)
    ):
        return None
    return child.source


def _boxed(call: Source | None, run: list[Child]) -> list[Child]:
    """A fold for the ops of one call into torch, such as `clip_grad_norm_`, unless they are all one op."""
    if call is None or len(names := {child.name for child in run}) < 2:
        return run
    if len(run) < _MIN_BOXED and "Parameter" not in names:  # a constructor is boxed however short
        return run
    return [around(run, "helper", name)] if (name := callee(call.expression)) else run


def _cut(child: Child, locations: dict[Child, _Location]) -> list[Child]:
    """Split a helper's ops into its separate calls, or a loop's into its turns."""
    if isinstance(child, Op) or child.kind not in ("helper", "loop"):
        return [child]
    parts: list[Child]
    if child.kind == "helper":
        parts = [
            replace(child, first=first_of(call[0]), last=last_of(call[-1]), children=call)
            for call in _split_runs(child.children, locations)
        ]
    else:
        parts = _turns(child, locations)
    locations.update(dict.fromkeys(parts, locations[child]))
    return parts


def _turns(loop: Fold, locations: dict[Child, _Location]) -> list[Child]:
    """The loop, and beside it what its heading ran before the first turn or after the last."""

    def is_heading(child: Child) -> bool:
        return locations[child].statement.line == locations[loop].statement.line

    # In `for row in matrix.T`, torch takes all the rows at once.
    head = list(takewhile(is_heading, loop.children))
    body = loop.children[len(head) :]
    before = head if body and not any(map(is_heading, body)) else []
    turns = _split_runs(loop.children[len(before) :], locations)
    # A `while` tests its condition once more than it turns.
    after = turns.pop() if all(map(is_heading, turns[-1])) and not all(map(is_heading, turns[0])) else []
    return [*before, around([around(turn, "turn") for turn in turns], "loop"), *after]


def _split_runs(children: list[Child], locations: dict[Child, _Location]) -> list[list[Child]]:
    """Start a new run wherever the code must have started again: it went back, or repeated an expression."""
    runs: list[list[Child]] = [[]]
    seen: set[Hashable] = set()
    earlier = _UNKNOWN
    for child in children:
        statement, expression = locations[child]
        if (statement.once and expression in seen) or not statement.can_follow(earlier):
            runs.append([])
            seen.clear()
        if expression:
            seen.add(expression)
        runs[-1].append(child)
        earlier = statement
    return runs


class _Paths:
    def __init__(self, recording: Recording) -> None:
        self._files = recording.files
        self._statements: dict[str, dict[int, Statement]] = {}
        self._known: dict[Hashable, tuple[list[_Scope], _Location]] = {}

    def of(self, op: Op) -> tuple[list[_Scope], _Location]:
        """The scopes around an op, outermost first, and its place in the last of them."""
        key = (op.name, op.group, id(op.source), *map(id, op.callers))
        if key not in self._known:
            self._known[key] = self._find(op)
        return self._known[key]

    def _find(self, op: Op) -> tuple[list[_Scope], _Location]:
        groups: list[Group] = []
        group = op.group
        while group:
            groups.append(group)
            # A checkpoint's second run is a part of the backward pass, long after the model's call.
            group = None if group.kind == "recompute" else group.parent
        path: list[_Scope] = []
        functions: set[tuple[str, str]] = set()
        location = _Location(_UNKNOWN)
        recursing = False
        frames = [*reversed(op.callers), op.source] if op.source else []
        for depth, frame in enumerate(frames):
            # A recursive function is one fold, since a fold for each level could be a thousand deep.
            if recursing := recursing or (frame.file, frame.function) in functions:
                location = _Location(location.statement)
            else:
                functions.add((frame.file, frame.function))
                if depth:
                    name = _function_name(frame, frames[depth - 1])
                    path.append(_Scope((location, name), "helper", name, "", location, file=frame.file))
                statement = self._statement(frame)
                path += [_Scope(loop.line, "loop", "", "", _Location(loop)) for loop in statement.loops]
                location = _Location(statement, (frame.line, frame.column, frame.end_line, frame.end_column))
            while groups and groups[-1].source in (None, frame):
                path.append(_scope_of(groups.pop(), location))
                functions.clear()
                recursing = False
        path += [_scope_of(group, location) for group in reversed(groups)]
        alone = location.expression and op.source and not _runs_many(op.source, op.name)
        return path, _Location(location.statement, (location.expression, op.name) if alone else None)

    def _statement(self, source: Source) -> Statement:
        if source.file not in self._statements:
            self._statements[source.file] = statements("\n".join(self._files.get(source.file, ())))
        return self._statements[source.file].get(source.line, _UNKNOWN)


def _scope_of(group: Group, location: _Location) -> _Scope:
    # One call of `backward` can make many groups.
    location = location if group.kind == "module" else _Location(location.statement)
    return _Scope(group, group.kind, group.name, group.type, location, group)


def _function_name(frame: Source, caller: Source) -> str:
    """A constructor goes by its class, as the caller wrote it."""
    return (frame.function == "__init__" and callee(caller.expression)) or frame.function


def _runs_many(source: Source, name: str) -> bool:
    """Whether an expression may run this op many times, as `sum(tensors)` does `add`."""
    return bool(_CALL.fullmatch(source.expression)) and f"{name}(" not in source.expression

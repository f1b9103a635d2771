"""The code that ran between two of a tape's blocks."""

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple

from nbtensor.recording import Recording
from nbtensor.recording.off_tape import Entrance, Frame
from nbtensor.replay.gaps.code import Code, Function, Scope
from nbtensor.replay.gaps.namespace import cells_between


def between_blocks(recording: Recording, code: Code) -> dict[ast.AST, list[int]]:
    """Each node that may have run between two blocks, with the positions at which it may have, in order."""
    alike: dict[object, list[tuple[Entrance, Entrance]]] = defaultdict(list)
    for before, after in pairwise(recording.entrances):
        places = [tuple(frame[:2] for frame in entrance.frames) for entrance in (before, after)]
        alike[*places, before.cells, after.cells].append((before, after))
    found: dict[ast.AST, list[int]] = defaultdict(list)
    for pairs in alike.values():
        for node in set(_nodes_between(code, *pairs[0])):
            found[node] += [after.position for _, after in pairs]
    return {node: sorted(positions) for node, positions in found.items()}


def _nodes_between(code: Code, before: Entrance, after: Entrance) -> Iterator[ast.AST]:
    cells = cells_between(before, after)
    for module, file in code.modules.items():
        if file in cells:
            yield from _nodes_of(code, module)
    #: Whether the frames so far are the same calls in both stacks.
    is_same = before.cells == after.cells
    for left, entered in zip_longest(before.frames, after.frames):
        first, second = _place(code, left), _place(code, entered)
        later = {node for node in first.nodes if node.lineno >= first.lines.start}
        earlier = {node for node in second.nodes if node.lineno < second.lines.stop}
        is_same = is_same and first.scope is second.scope
        if is_same and first.lines == second.lines and not first.in_loop:
            continue
        yield from later & earlier if is_same else later | earlier
        is_same = False


class _Place(NamedTuple):
    scope: Scope | None = None
    nodes: Sequence[ast.expr | ast.stmt] = ()
    #: Those of the statement that is running or, if there is one, of the outermost loop around it.
    lines: range = range(0)
    in_loop: bool = False


def _place(code: Code, frame: Frame | None) -> _Place:
    module = next((module for module, file in code.modules.items() if frame and file == frame.file), None)
    if frame is None or module is None:
        return _Place()
    scope: Scope = module
    lines, in_loop = range(0), False
    for node in ast.walk(module):  # outermost first
        if isinstance(node, ast.stmt) and node.lineno <= frame.line <= (last := node.end_lineno or 0):
            if isinstance(node, Function):
                scope, in_loop = node, False
            elif not in_loop:
                lines, in_loop = range(node.lineno, last + 1), isinstance(node, ast.For | ast.While)
    return _Place(scope, list(_nodes_of(code, scope)), lines, in_loop)


def _nodes_of(code: Code, scope: Scope) -> Iterator[ast.expr | ast.stmt]:
    """Not those of a tape's block, or of a function that the scope defines."""
    pending = list(ast.iter_child_nodes(scope))
    while pending:
        node = pending.pop()
        if not (isinstance(node, Function | ast.ClassDef) or node in code.blocks or node in code.sites):
            pending += ast.iter_child_nodes(node)
            if isinstance(node, ast.expr | ast.stmt):
                yield node

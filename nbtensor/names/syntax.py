"""The syntax tree of the user's code, and the expression that an instruction came from."""

import ast
import builtins
import linecache
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from types import CodeType

from nbtensor.recording import Source

Syntax = ast.expr | ast.stmt


@dataclass(eq=False)
class File:
    lines: list[str]
    parents: dict[ast.AST, ast.AST] = field(default_factory=dict)
    #: Nodes by their end. Python reports that exactly, but moves the start of a chained method call.
    ends: dict[tuple[int | None, int | None], list[Syntax]] = field(default_factory=dict)
    assignments: list[ast.Assign] = field(default_factory=list)

    @cached_property
    def aliases(self) -> dict[str, list[str]]:
        """For each variable, the others that are assigned to it as they are: `w` for `h`, after `h = w`."""
        found: dict[str, list[str]] = {}
        for node in self.assignments:
            for target in node.targets:
                pairs = [(target, node.value)]
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    pairs = list(zip(target.elts, node.value.elts, strict=False))
                for left, right in pairs:
                    if isinstance(left, ast.Name) and isinstance(right, ast.Name):
                        found.setdefault(left.id, []).append(right.id)
        return found

    def column(self, line: int, offset: int) -> int:
        """Python counts columns in bytes of UTF-8."""
        return len(self.lines[line - 1].encode()[:offset].decode(errors="ignore"))

    def span(self, node: Syntax) -> tuple[int, int, int, int]:
        last = node.end_lineno or node.lineno
        start, end = self.column(node.lineno, node.col_offset), self.column(last, node.end_col_offset or 0)
        return node.lineno, start, last, end

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes that hold this one, innermost first."""
        while node in self.parents:
            yield (node := self.parents[node])

    def text(self, node: Syntax) -> str:
        """The expression as written, on one line."""
        if isinstance(node, ast.Name):
            return node.id
        first, start, last, end = self.span(node)
        return self.lines[first - 1][start:end] if first == last else ast.unparse(node)


@dataclass(frozen=True, slots=True)
class Place:
    """An instruction's place in its file. `node` is None where Python kept no source for it."""

    source: Source
    file: File
    node: Syntax | None
    #: The operands that are plain variables.
    variables: tuple[str, ...] = ()
    #: The variable that it calls, unless it is in a loop that may have taken that from a list.
    callee: str | None = None
    #: The Python builtin that it calls, if any.
    builtin: str | None = None


class _Code:
    """A code object, with its file's text as it was when a tape first met that code."""

    def __init__(self, code: CodeType) -> None:
        linecache.checkcache(code.co_filename)
        self.code, self.lines = code, linecache.getlines(code.co_filename)
        self.places: dict[int, Place] = {}

    @cached_property
    def _syntax(self) -> tuple[File, list[tuple[int | None, ...]]]:
        return _parse("".join(self.lines)), list(self.code.co_positions())

    def locate(self, instruction: int) -> Place:
        code, (file, positions) = self.code, self._syntax
        first, *rest = positions[instruction // 2]
        place = _place(file, code.co_filename, code.co_name, first or code.co_firstlineno, *rest)
        return self.places.setdefault(instruction, place)


class Places:
    """The code that one tape has met."""

    def __init__(self) -> None:
        self._codes: dict[int, _Code] = {}

    def remember(self, code: CodeType) -> _Code:
        """Keep the code's text now, so that an edit of its file does not change what the tape shows."""
        return self._codes.get(id(code)) or self._codes.setdefault(id(code), _Code(code))

    def find(self, code: CodeType, instruction: int) -> Place:
        known = self._codes.get(id(code)) or self.remember(code)
        return known.places.get(instruction) or known.locate(instruction)


def _place(file: File, name: str, function: str, line: int, *rest: int | None) -> Place:
    last, start, end = rest
    node = _node_at(file, line, start, last, end)
    if node is None:
        text = file.lines[line - 1] if line <= len(file.lines) else ""
        return Place(Source(name, line, text.strip(), 0, line, len(text), "", function), file, None)
    written = _header(node)
    line, column, end_line, end_column = file.span(written)
    text = textwrap.dedent("\n".join(file.lines[line - 1 : end_line])).rstrip()
    source = Source(name, line, text, column, end_line, end_column, file.text(written), function)
    operands = ast.iter_child_nodes(node)
    if isinstance(node, ast.Call):
        operands = iter(
            [getattr(node.func, "value", node), *node.args, *(word.value for word in node.keywords)]
        )
    variables = tuple(operand.id for operand in operands if isinstance(operand, ast.Name))
    looped = any(isinstance(outer, ast.For) for outer in file.around(node))
    callee = getattr(getattr(node, "func", None), "id", None)
    builtin = callee if callee and hasattr(builtins, callee) else None
    return Place(source, file, node, variables, None if looped else callee, builtin)


def _header(node: Syntax) -> Syntax:
    """Python may give a whole compound statement as the place of a call that its header makes."""
    match node:
        case ast.If(test=part) | ast.While(test=part) | ast.Match(subject=part):
            return part
        case ast.With(items=[ast.withitem(context_expr=part), *_]):
            return part
    return node


def _node_at(file: File, line: int | None, start: int | None, *end: int | None) -> Syntax | None:
    ending = file.ends.get((end[0], end[1]), [])
    exact = [node for node in ending if (node.lineno, node.col_offset) == (line, start)]
    chained = [node for node in ending if isinstance(node, ast.Call | ast.Attribute)]
    node = (exact or chained or [None])[-1]
    # Python 3.11 gives the whole loop as the place where it starts to iterate.
    if isinstance(node, ast.For):
        return node.iter
    if isinstance(node, ast.ListComp | ast.GeneratorExp | ast.SetComp | ast.DictComp):
        return node.generators[0].iter
    return node


@lru_cache(maxsize=64)
def _parse(text: str) -> File:
    file = File(text.removesuffix("\n").split("\n") if text else [])
    try:
        with warnings.catch_warnings(action="ignore"):  # the user saw them when the file was compiled
            tree = ast.parse(text)
    except (SyntaxError, ValueError):  # edited since it was imported
        return file
    for node in ast.walk(tree):
        file.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
        if isinstance(node, ast.expr | ast.stmt):
            file.ends.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
        if isinstance(node, ast.Assign):
            file.assignments.append(node)
    return file

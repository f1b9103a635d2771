"""Cuts a Python file down to some of its statements and the headers around them.

Each line that stays keeps its number, and the result still parses: `...` stands for what was cut.
"""

import ast
import tokenize
import warnings
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

#: A line, counted from 1, and a column, counted in characters from 0.
Position = tuple[int, int]

GAP = "..."
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class _Edit(NamedTuple):
    """Replaces the characters of one line from `start` up to `end`."""

    start: int
    end: int
    text: str


class ReducedCode:
    """`lines` has the statements that hold the `wanted` positions, without their comments.

    The lines in `whole` stay as they are. So does a `with` statement whose header holds one of `blocks`.
    """

    def __init__(
        self,
        lines: Sequence[str],
        wanted: Iterable[Position],
        blocks: Iterable[Position] = (),
        whole: Iterable[int] = (),
    ) -> None:
        self._original, self._whole = lines, set(whole)
        self._edits: dict[int, list[_Edit]] = defaultdict(list)
        self._wanted = self._in_file(wanted)
        module = _parse("\n".join(lines))
        if module is None:
            self._cut_by_line()
        else:
            self._whole.update(self._with_blocks(module, self._in_file(blocks)))
            self._wanted = self._in_file([*self._wanted, *((line, 0) for line in self._whole)])
            self._cut_body(module.body)
        self.lines = self._without_comments([self._edited(*pair) for pair in enumerate(lines, 1)])
        while self.lines and not self.lines[-1]:
            self.lines.pop()

    def column(self, line: int, column: int) -> int:
        """Where a character of the original line is now."""
        shift = 0
        for start, end, text in sorted(self._edits.get(line, ())):
            if start < column:
                shift += len(text) - (min(end, column) - start)
        return column + shift

    def keeps(self, position: Position) -> bool:
        line, column = position
        edits = self._edits.get(line, ())
        return 0 < line <= len(self.lines) and not any(edit.start <= column < edit.end for edit in edits)

    # What to cut.

    def _cut_body(self, body: list[ast.stmt]) -> None:
        kept = [statement for statement in body if self._holds(statement)]
        starts, kept_ids = {statement.lineno for statement in kept}, set(map(id, kept))
        # A statement before a `;` gets a gap of its own, which then stays on its line.
        for (is_kept, _), group in groupby(body, lambda one: (id(one) in kept_ids, one.end_lineno in starts)):
            run = list(group)
            if not is_kept:
                self._cut(self._start(run[0]), self._end(run[-1]))
                continue
            for statement in run:
                self._cut_inside(statement)

    def _cut_inside(self, node: Any) -> None:
        """`node` is a statement that stays, or an `except` or `case` of one."""
        if self._start(node)[0] in self._whole and self._end(node)[0] in self._whole:
            return
        bodies = [body for name in ("body", "orelse", "finalbody") if (body := getattr(node, name, None))]
        clauses = [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]
        inner = {id(part) for part in (*clauses, *(statement for body in bodies for statement in body))}
        header = [child for child in ast.iter_child_nodes(node) if id(child) not in inner]
        if not self._shows_strings(node, header):
            for part in header:
                self._cut_strings(part)
        for body in bodies:
            self._cut_body(body)
        for clause in clauses:
            self._cut_inside(clause)

    def _shows_strings(self, node: Any, header: list[ast.AST]) -> bool:
        """Whether a statement is wanted itself, or its header says when the wanted ones ran.

        The others stay only for structure: a `def`, a branch not taken, the text around a lambda.
        """
        if isinstance(node, _DEFINITIONS):
            return False
        if isinstance(node, ast.Match):
            return True
        if body := getattr(node, "body", None):
            return self._count(self._start(node), self._end(body[-1])) > 0
        in_lambdas = sum(self._holds(found.body) for part in header for found in _lambdas(part))
        return self._holds(node) > in_lambdas

    def _cut_strings(self, node: ast.AST) -> None:
        if isinstance(node, ast.pattern):
            self._cut(self._start(node), self._end(node), "_")
        elif isinstance(node, ast.Lambda) and self._holds(node.body):
            self._cut_strings(node.args)
        elif _is_string(node):
            self._cut(self._start(node), self._end(node))
        else:
            for child in ast.iter_child_nodes(node):
                self._cut_strings(child)

    def _cut_by_line(self) -> None:
        """In a text that does not parse, a wanted line stays up to any comment, unless it has a `;`."""
        wanted = {line for line, _ in self._wanted}
        for number, line in enumerate(self._original, 1):
            if number in wanted and number not in self._whole and ";" not in line:
                self._edits[number].append(_Edit(len(line.partition("#")[0]), len(line), ""))
            elif number not in self._whole:
                self._edits[number].append(_Edit(0, len(line), GAP))

    def _with_blocks(self, module: ast.Module, blocks: list[Position]) -> Iterator[int]:
        """The lines of the `with` statements whose headers hold these positions."""
        lines = [line for line, _ in blocks]
        pending: list[Any] = list(module.body)
        while pending:
            node = pending.pop()
            first, last = self._start(node)[0], self._end(node)[0]
            if bisect_left(lines, first) == bisect_left(lines, last + 1):
                continue
            if isinstance(node, ast.With | ast.AsyncWith) and any(
                self._start(node) <= block < self._start(node.body[0]) for block in blocks
            ):
                yield from range(first, last + 1)
            for name in ("body", "orelse", "finalbody", "handlers", "cases"):
                pending += getattr(node, name, ())

    # Positions.

    def _in_file(self, positions: Iterable[Position]) -> list[Position]:
        """In order, and moved out of the indentation, where one is put when Python kept no columns."""
        lines = self._original
        return sorted(
            {
                (line, max(column, len(lines[line - 1]) - len(lines[line - 1].lstrip())))
                for line, column in positions
                if 0 < line <= len(lines)
            }
        )

    def _count(self, start: Position, end: Position) -> int:
        return bisect_left(self._wanted, end) - bisect_left(self._wanted, start)

    def _holds(self, node: ast.AST) -> int:
        """How many wanted positions are inside it."""
        return self._count(self._start(node), self._end(node))

    def _start(self, node: Any) -> Position:
        if decorators := getattr(node, "decorator_list", None):
            line = decorators[0].lineno
            while line > 1 and not self._original[line - 1].lstrip().startswith("@"):
                line -= 1
            return line, max(self._original[line - 1].find("@"), 0)
        node = node.pattern if isinstance(node, ast.match_case) else node
        return self._position(node.lineno, node.col_offset)

    def _end(self, node: Any) -> Position:
        node = node.body[-1] if isinstance(node, ast.match_case) else node
        return self._position(node.end_lineno, node.end_col_offset)

    def _position(self, line: int, offset: int) -> Position:
        """Python counts columns in bytes of UTF-8."""
        return line, len(self._original[line - 1].encode()[:offset].decode(errors="ignore"))

    # The text.

    def _cut(self, start: Position, end: Position, text: str = GAP) -> None:
        (first, column), (last, end_column) = start, end
        if first == last:
            self._edits[first].append(_Edit(column, end_column, text))
            return
        rest = self._original[last - 1][end_column:]
        # Brackets join the gap to whatever follows it on its last line.
        goes_on = bool(rest.partition("#")[0].strip(" \t;"))
        self._edits[first].append(_Edit(column, len(self._original[first - 1]), "(" * goes_on + text))
        for line in range(first + 1, last):
            self._edits[line].append(_Edit(0, len(self._original[line - 1]), ""))
        self._edits[last].append(
            _Edit(0, end_column, ")") if goes_on else _Edit(0, end_column + len(rest), "")
        )

    def _edited(self, number: int, line: str) -> str:
        for start, end, text in sorted(self._edits.get(number, ()), reverse=True):
            line = line[:start] + text + line[end:]
        return line

    def _without_comments(self, lines: list[str]) -> list[str]:
        for number, column in _comments(lines, self._whole):
            lines[number - 1] = lines[number - 1][:column].rstrip()
        return lines


def without_strings(expression: str) -> str:
    """An expression with `...` for each string in it. Empty if the text is no expression."""
    module = _parse(expression)
    if module is None or len(module.body) != 1 or not isinstance(module.body[0], ast.Expr):
        return ""
    if not any(map(_is_string, ast.walk(module))):
        return expression
    return ast.unparse(_StringsToGaps().visit(ast.parse(ast.unparse(module))))


class _StringsToGaps(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        return ast.Constant(...) if _is_string(node) else self.generic_visit(node)


def _is_string(node: ast.AST) -> bool:
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)
    return is_text or type(node).__name__ in ("JoinedStr", "TemplateStr")


def _lambdas(node: ast.AST) -> Iterator[ast.Lambda]:
    """Those that are inside no other."""
    pending = [node]
    while pending:
        if isinstance(node := pending.pop(), ast.Lambda):
            yield node
        else:
            pending += ast.iter_child_nodes(node)


def _comments(lines: list[str], skipped: Collection[int]) -> list[Position]:
    found: list[Position] = []
    if any("#" in line for number, line in enumerate(lines, 1) if number not in skipped):
        # A text that does not parse has lost its comments already.
        with suppress(tokenize.TokenError, SyntaxError), warnings.catch_warnings(action="ignore"):
            for token in tokenize.generate_tokens((f"{line}\n" for line in lines).__next__):
                if token.type == tokenize.COMMENT and token.start[0] not in skipped:
                    found.append(token.start)
    return found


@lru_cache(maxsize=16)
def _parse(text: str) -> ast.Module | None:
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        return ast.parse(text)
    return None

"""Where each line of the user's code stands among its function's loops and branches."""

import ast
import re
import warnings
from functools import lru_cache
from typing import NamedTuple

_ITERATES = re.compile(r"\b(for|while|map)\b")
#: Calls that only pass on the items of their first argument.
_ITERATOR_WRAPPERS = ("enumerate", "zip", "iter", "next", "list", "tqdm")
_MAGIC = re.compile(r"^(?=[%!])", re.MULTILINE)


class Statement(NamedTuple):
    line: int
    #: The loops around it, outermost first. A loop's heading is inside, as it runs at every turn.
    loops: tuple["Statement", ...] = ()
    #: The line of each `if` around it, negated in its `else`.
    branches: frozenset[int] = frozenset()
    #: Whether each of its expressions is evaluated at most once.
    once: bool = False

    def can_follow(self, earlier: "Statement") -> bool:
        """Whether both can run in this order, in one turn of a loop or one call of a function."""
        return self.line >= earlier.line and not any(-branch in earlier.branches for branch in self.branches)


@lru_cache(maxsize=32)
def statements(text: str) -> dict[int, Statement]:
    """By line. There are none in a text that is not Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(_MAGIC.sub("#", text))
    except (SyntaxError, ValueError):
        return {}
    lines, found = text.split("\n"), {}
    pending: list[tuple[ast.AST, Statement]] = [(node, Statement(0)) for node in module.body]
    while pending:
        node, outer = pending.pop()
        if isinstance(node, ast.stmt):
            inner = getattr(node, "body", None)
            span = range(node.lineno, inner[0].lineno if inner else (node.end_lineno or node.lineno) + 1)
            once = not any(_ITERATES.search(lines[line - 1].partition("#")[0]) for line in span)
            outer = outer._replace(line=node.lineno, once=once)
            if isinstance(node, ast.For | ast.AsyncFor | ast.While):
                outer = outer._replace(loops=(*outer.loops, outer))
            found.update(dict.fromkeys(span, outer))
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            outer = Statement(0)
        for part, sign in (("body", 1), ("orelse", -1), ("handlers", 0), ("finalbody", 0), ("cases", 0)):
            branch = {sign * node.lineno} if isinstance(node, ast.If) else set()
            inside = outer._replace(branches=outer.branches | branch)
            pending += [(child, inside) for child in getattr(node, part, ())]
    return found


@lru_cache(maxsize=256)
def callee(expression: str) -> str:
    """The last name of what an expression calls or, in a loop's heading, takes its items from."""
    try:
        with warnings.catch_warnings(action="ignore"):
            node = ast.parse(expression, mode="eval").body
    except (SyntaxError, ValueError):
        return ""
    while isinstance(node, ast.Call) and getattr(node.func, "id", "") in _ITERATOR_WRAPPERS and node.args:
        node = node.args[0]
    node = node.func if isinstance(node, ast.Call) else node
    node = node.value if isinstance(node, ast.Subscript) else node
    return getattr(node, "attr", None) or getattr(node, "id", "")

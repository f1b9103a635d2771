"""A mark on a Python value says which expression of the source that value may depend on."""

import ast
from typing import NamedTuple


class Mark(NamedTuple):
    origin: ast.AST
    #: The index or key of the one item that depends on it, as in `return loss, correct.item()`. None if any.
    item: object = None


Marks = frozenset[Mark]
CLEAN: Marks = frozenset()


def at_item(marks: Marks, item: object = None) -> Marks:
    """The marks of a container that holds this value at `item`. With None, of anything made from it."""
    return frozenset(Mark(mark.origin, item) for mark in marks)


def of_item(marks: Marks, item: object) -> Marks:
    """The marks of one item of a container."""
    return frozenset(Mark(mark.origin) for mark in marks if item is None or mark.item in (None, item))


def literal_key(node: ast.expr | None) -> object:
    return node.value if isinstance(node, ast.Constant) else None

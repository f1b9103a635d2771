"""Which variables the user's code assigns a result to, read from its syntax."""

import ast
from collections import Counter
from collections.abc import Iterator
from typing import Any

from nbtensor.names.syntax import File, Place

#: Indices that lead from a tuple that the user wrote out to the result inside it.
Path = tuple[int, ...]
Names = list[tuple[str, Any]]

_DISPLAYS = (ast.Tuple, ast.List)
_COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp)


class Targets:
    """It counts each site's results, so that `a, b = (f(x) for x in xs)` names one after the other."""

    def __init__(self) -> None:
        self._turns: Counter[ast.AST] = Counter()

    def copy(self) -> "Targets":
        other = Targets()
        other._turns = self._turns.copy()
        return other

    def follow(self, place: Place, result: Any, path: Path) -> tuple[Names, tuple[Any, Path] | None]:
        """Climb from the expression to its statement, and give the names that parts of `result` get there.

        If the function returns it, also give the part that is returned, and its path in the returned value.
        """
        file = place.file
        node: ast.AST | None = place.node
        named: Names = []
        if isinstance(node, ast.AugAssign):
            return list(_bind(file, node.target, result, ())), None
        if isinstance(node, _DISPLAYS) and isinstance(node.ctx, ast.Store):  # `a, b = tensor` or `= map(…)`
            turn = () if isinstance(result, tuple) else (self._turn(node, node),)
            return list(_bind(file, node, result, turn)), None
        while node is not None:
            parent = file.parents.get(node)
            if isinstance(parent, ast.Return) or (isinstance(parent, ast.Lambda) and node is parent.body):
                return named, (result, path)
            if isinstance(parent, (ast.Assign, ast.AnnAssign)) and node is parent.value:
                for target in parent.targets if isinstance(parent, ast.Assign) else [parent.target]:
                    named += _bind(file, target, result, path)
                break
            several = isinstance(result, (tuple, list)) and not path
            if several and isinstance(parent, ast.For | ast.comprehension) and node is parent.iter:
                return [name for item in result for name in _bind(file, parent.target, item, ())], None
            if several and isinstance(parent, ast.Attribute | ast.Subscript) and node is parent.value:
                result = _picked(result, parent)
            elif isinstance(parent, ast.NamedExpr):
                named += _bind(file, parent.target, result, path)
            elif isinstance(parent, _DISPLAYS) and not any(isinstance(e, ast.Starred) for e in parent.elts):
                path = (parent.elts.index(node), *path)  # type: ignore[arg-type]
            elif isinstance(parent, _COMPREHENSIONS) and node is parent.elt:
                return named + self._unpacked(file, parent, result, path), None
            elif not _chooses(parent, node):
                break
            node = parent
        return named, None

    def _unpacked(self, file: File, loop: ast.expr, result: Any, path: Path) -> Names:
        """In `q, k, v = (f(part) for part in parts)`, each turn's result goes to the next name."""
        statement = file.parents.get(loop)
        if not isinstance(statement, ast.Assign) or not isinstance(target := statement.targets[0], _DISPLAYS):
            return []
        return list(_bind(file, target, result, (self._turn(loop, target), *path)))

    def _turn(self, site: ast.AST, target: ast.Tuple | ast.List) -> int:
        self._turns[site] += 1
        return (self._turns[site] - 1) % max(1, len(target.elts))


def _chooses(parent: ast.AST | None, node: ast.AST) -> bool:
    """Whether `parent`, having evaluated `node`, has that for its own value."""
    if isinstance(parent, ast.IfExp):
        return node is not parent.test
    return isinstance(parent, ast.BoolOp) and node is parent.values[-1]


def _picked(result: Any, choice: ast.Attribute | ast.Subscript) -> Any:
    """The part of a result that `.values` or `[0]` takes."""
    if isinstance(choice, ast.Attribute):
        return getattr(result, choice.attr, None)
    try:
        return result[ast.literal_eval(choice.slice)]
    except (ValueError, TypeError, IndexError):
        return None


def returns_result(place: Place) -> bool:
    """Whether the call here gives what the user's function returned. `sum(map(f, xs))` and a class do not."""
    if not isinstance(place.node, ast.Call):
        return True
    callee = place.node.func
    if place.builtin:
        return False
    name = callee.id if isinstance(callee, ast.Name) else getattr(callee, "attr", "")
    return not name[:1].isupper()


def _bind(file: File, target: ast.expr, result: Any, path: Path) -> Iterator[tuple[str, Any]]:
    # `out[i] = …` may write into a tensor, but `cache["h"] = …` cannot.
    keyed = isinstance(target, ast.Subscript) and isinstance(getattr(target.slice, "value", None), str)
    if isinstance(target, (ast.Name, ast.Attribute)) or keyed:
        if file.text(target) != "_":
            yield from name_parts(file.text(target) + "".join(f"[{index}]" for index in path), result)
    elif isinstance(target, _DISPLAYS):
        elements = target.elts
        star = next((i for i, e in enumerate(elements) if isinstance(e, ast.Starred)), len(elements))
        if path:
            if path[0] < star:
                yield from _bind(file, elements[path[0]], result, path[1:])
        elif isinstance(result, (tuple, list)) and len(result) >= len(elements) - 1:
            end = len(result) - (len(elements) - star - 1)
            items = [*result[:star], result[star:end], *result[end:]] if star < len(elements) else result
            for element, item in zip(elements, items, strict=False):
                yield from _bind(
                    file, element.value if isinstance(element, ast.Starred) else element, item, ()
                )


def name_parts(name: str, result: Any) -> Names:
    """A name for each part of a result: `parts[0]`, or `best.values`."""
    if not isinstance(result, (tuple, list, dict)):
        return [(name, result)]
    if isinstance(result, dict):
        parts = [(f"{name}[{key!r}]", item) for key, item in result.items()]
    elif fields := getattr(result, "__match_args__", ()):
        parts = [(f"{name}.{field}", item) for field, item in zip(fields, result, strict=False)]
    else:
        parts = [(f"{name}[{index}]", item) for index, item in enumerate(result)]
    return [named for part in parts for named in name_parts(*part)]

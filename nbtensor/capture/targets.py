"""Which variables the user's code assigns a result to, read from its syntax."""

import ast
import builtins
from collections import Counter
from collections.abc import Iterator
from typing import Any

from nbtensor.capture.syntax import File, Place

#: Indices that lead from a tuple that the user wrote out to the result inside it.
Path = tuple[int, ...]

_DISPLAYS = (ast.Tuple, ast.List)
_COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp)


class Targets:
    def __init__(self) -> None:
        self._turns: Counter[ast.AST] = Counter()

    def follow(self, place: Place, result: Any, path: Path) -> tuple[list[tuple[str, Any]], Path | None]:
        """The names that parts of `result` get here, and its path in what the function returns, if any."""
        file, node = place.file, place.node
        named: list[tuple[str, Any]] = []
        if isinstance(node, ast.AugAssign):
            return list(_bind(file, node.target, result, ())), None
        if isinstance(node, _DISPLAYS) and isinstance(node.ctx, ast.Store):  # `a, b = tensor`
            return list(_bind(file, node, result, ())), None
        while node is not None:
            parent = file.parents.get(node)
            if isinstance(parent, ast.Return) or (isinstance(parent, ast.Lambda) and node is parent.body):
                return named, path
            if isinstance(parent, ast.Assign | ast.AnnAssign) and node is parent.value:
                for target in parent.targets if isinstance(parent, ast.Assign) else [parent.target]:
                    named += _bind(file, target, result, path)
                break
            if isinstance(parent, ast.NamedExpr):
                named += _bind(file, parent.target, result, path)
            elif isinstance(parent, _DISPLAYS) and not any(isinstance(e, ast.Starred) for e in parent.elts):
                path = (parent.elts.index(node), *path)  # type: ignore[arg-type]
            elif isinstance(parent, _COMPREHENSIONS) and node is parent.elt:
                return named + self._unpacked(file, parent, result, path), None
            elif not isinstance(parent, ast.IfExp) or node is parent.test:
                break
            node = parent
        return named, None

    def _unpacked(self, file: File, loop: ast.expr, result: Any, path: Path) -> list[tuple[str, Any]]:
        """In `q, k, v = (f(part) for part in parts)`, each turn's result goes to the next name."""
        statement = file.parents.get(loop)
        if not isinstance(statement, ast.Assign) or not isinstance(target := statement.targets[0], _DISPLAYS):
            return []
        turn = self._turns[loop] % len(target.elts)
        self._turns[loop] += 1
        return list(_bind(file, target, result, (turn, *path)))


def hands_result_on(place: Place) -> bool:
    """False for `sum(map(f, xs))` or `Normal(mean, 1)`, which make something else of what they call."""
    if not isinstance(place.node, ast.Call):
        return True
    callee = place.node.func
    if isinstance(callee, ast.Name) and hasattr(builtins, callee.id):
        return False
    name = callee.id if isinstance(callee, ast.Name) else getattr(callee, "attr", "")
    return not name[:1].isupper()


def _bind(file: File, target: ast.expr, result: Any, path: Path) -> Iterator[tuple[str, Any]]:
    if isinstance(target, ast.Name | ast.Attribute):
        if file.text(target) != "_":
            yield from spell_out(file.text(target) + "".join(f"[{index}]" for index in path), result)
    elif isinstance(target, _DISPLAYS):
        elements = target.elts
        star = next((i for i, e in enumerate(elements) if isinstance(e, ast.Starred)), len(elements))
        if path:
            if path[0] < star:
                yield from _bind(file, elements[path[0]], result, path[1:])
        elif isinstance(result, tuple | list) and len(result) >= len(elements) - 1:
            end = len(result) - (len(elements) - star - 1)
            items = [*result[:star], result[star:end], *result[end:]] if star < len(elements) else result
            for element, item in zip(elements, items, strict=False):
                yield from _bind(
                    file, element.value if isinstance(element, ast.Starred) else element, item, ()
                )


def spell_out(name: str, result: Any) -> Iterator[tuple[str, Any]]:
    """A name for each part of a result: `parts[0]`, or `best.values`."""
    if isinstance(result, tuple | list):
        fields = getattr(result, "__match_args__", ())
        for index, item in enumerate(result):
            yield from spell_out(f"{name}.{fields[index]}" if fields else f"{name}[{index}]", item)
    elif isinstance(result, dict):
        for key, item in result.items():
            yield from spell_out(f"{name}[{key!r}]", item)
    else:
        yield name, result

"""Where a function that the tape did not record may leave its results, other than by returning them."""

import ast
from collections.abc import Iterable, Iterator, Sequence

from nbtensor.replay.gaps.code import (
    Code,
    Function,
    called_name,
    first_operand,
    last_name,
    parameters,
    passed_parameters,
    root_of,
)
from nbtensor.replay.gaps.flow import COLLECTS, REGISTERS
from nbtensor.replay.gaps.variables import SHARING

_Target = ast.Name | ast.Attribute | ast.Subscript


def stores(code: Code, functions: Iterable[Function]) -> set[ast.AST]:
    """Origins for a `Flow`: the writes to globals, closures and attributes by these and their callees."""
    found: set[ast.AST] = set()
    for function in code.with_callees(functions):
        if getattr(function, "name", "") == "__init__":
            continue
        found.update(node for node, target in _writes(code, function) if _is_outside(code, target, function))
        for call in (node for node in ast.walk(function) if isinstance(node, ast.Call)):
            for callee in code.functions_called(call):
                given = filled(code, callee, call.args, call.keywords)
                found |= uses(code, (last_name(n) for n in given if _is_outside(code, n, function)), call)
    return found


def filled(
    code: Code, function: Function, args: Sequence[ast.expr], keywords: Sequence[ast.keyword] = ()
) -> list[ast.expr]:
    """Those of a call's arguments that the function puts something into."""
    names = (parameter.arg for parameter in passed_parameters(code, function) if parameter.arg != "ctx")
    given = dict(zip(names, args, strict=False)) | {word.arg: word.value for word in keywords if word.arg}
    return [given[name] for name in written_names(code, function) & given.keys()]


def written_names(code: Code, function: Function) -> set[str]:
    return {last_name(root_of(target)) for _, target in _writes(code, function)}


def uses(code: Code, names: Iterable[str], but: ast.AST | None = None) -> set[ast.AST]:
    """The reads of these variables or attributes, except in this call, or to register a hook."""
    wanted = set(names) - {""}
    reads = (node for node in code.nodes if isinstance(node, ast.Name | ast.Attribute)) if wanted else ()
    return {
        node
        for node in reads
        if last_name(node) in wanted and isinstance(node.ctx, ast.Load)
        if not any(outer is but or called_name(outer) in REGISTERS for outer in code.around(node))
    }


def is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _writes(code: Code, function: Function) -> Iterator[tuple[ast.AST, ast.expr]]:
    """Each node that writes more than a constant or a count, with what it writes to."""
    for node in ast.walk(function):
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and _varies(node.value):
            for top in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for target in ast.walk(top):
                    if isinstance(target, _Target) and isinstance(target.ctx, ast.Store):
                        yield target, target
        elif isinstance(node, ast.Call) and (holder := first_operand(node)) is not None:
            name = called_name(node)
            # As in `torch.add(a, b)` and `torch.empty(3).uniform_()`, which write to nothing that existed.
            is_new = last_name(root_of(holder)) in ("torch", "np") and called_name(holder) not in SHARING
            is_write = (name in COLLECTS or is_in_place(name)) and not is_new
            if is_write and any(map(_varies, (*node.args, *node.keywords))):
                yield node, holder


def _varies(node: ast.AST | None) -> bool:
    return node is not None and any(isinstance(part, ast.Name) for part in ast.walk(node))


def _is_outside(code: Code, target: ast.AST, function: Function, seen: frozenset[str] = frozenset()) -> bool:
    """Whether the object outlives the call. What a function is passed is its caller's concern."""
    root = root_of(target)
    if not isinstance(root, ast.Name) or root.id in ("ctx", *seen):
        return False
    owner = code.owner(root.id, code.scope_of(root))
    if function not in code.around(owner):
        return True
    if isinstance(target, ast.Name) and isinstance(target.ctx, ast.Store):
        return False
    if isinstance(owner, Function) and root.id in (parameter.arg for parameter in parameters(owner)):
        is_attribute = isinstance(target, ast.Attribute) and target.attr not in ("data", "grad")
        return root.id in ("self", "cls") or is_attribute
    statements = (code.parents[binding] for binding in code.bindings_of(root))
    values = (statement.value for statement in statements if isinstance(statement, ast.Assign))
    shared = (value for value in values if not isinstance(value, ast.Call) or called_name(value) in SHARING)
    return any(_is_outside(code, value, function, seen | {root.id}) for value in shared)

"""Tells, from its source, a gradient hook that only looks from one that may change or pass on a gradient."""

import ast

from nbtensor.recording.off_tape import Hook
from nbtensor.replay.gaps.code import Code, Function, called_name, last_name, parameters, root_of
from nbtensor.replay.gaps.flow import COLLECTS, REGISTERS, REPORTS
from nbtensor.replay.gaps.stores import filled, is_in_place, stores, uses, written_names
from nbtensor.replay.gaps.variables import SHARING


def describe(hook: Hook) -> str:
    name = "lambda" if hook.name == "<lambda>" else hook.name
    return f"`{name}`" if hook.code is None else f"from line {hook.code.co_firstlineno} (`{name}`)"


def only_looks(code: Code, hook: Hook) -> bool:
    """Whether the hook surely returns None, and writes to no gradient."""
    if hook.code is None:
        return _is_known_to_return_none(hook.name)
    functions = code.functions_of([hook.code])
    is_none = all(_returns_none(code, function, frozenset()) for function in functions)
    held = {name for name, _ in hook.containers}
    return bool(functions) and is_none and not any(_may_write(f, held) for f in code.with_callees(functions))


def origins(code: Code, hook: Hook) -> set[ast.AST]:
    """Where what the hook keeps of a gradient comes into the rest of the program."""
    functions = code.functions_of([hook.code] if hook.code else [])
    written = {""}.union(*(written_names(code, function) for function in functions))
    held = (code.namespace.names.get(key, ()) for name, key in hook.containers if name in written)
    names = set[str]().union(*held)
    # The namespace has no local variables, so look for those where the hook was registered.
    calls = (node for node in code.nodes if isinstance(node, ast.Call) and called_name(node) in REGISTERS)
    for given in (argument for call in calls for argument in call.args):
        if isinstance(given, ast.Attribute) and given.attr == hook.name and not functions:
            names.add(last_name(given.value))
        elif isinstance(given, ast.Call) and called_name(given) == "partial" and given.args:
            for function in set(functions).intersection(code.functions_named(given.args[0])):
                names.update(map(last_name, filled(code, function, given.args[1:], given.keywords)))
    return stores(code, functions) | uses(code, names)


def _is_known_to_return_none(name: str) -> bool:
    return (name in COLLECTS and name != "setdefault") or (name != "log" and bool(REPORTS.fullmatch(name)))


def _returns_none(code: Code, function: Function, callers: frozenset[Function]) -> bool:
    def is_none(result: ast.expr) -> bool:
        if isinstance(result, ast.Call) and (callees := set(code.functions_called(result))):
            return all(_returns_none(code, callee, callers | {function}) for callee in callees - callers)
        return ast.unparse(result) == "None" or _is_known_to_return_none(called_name(result))

    if isinstance(function, ast.Lambda):
        return is_none(function.body)
    returns = (node for node in ast.walk(function) if isinstance(node, ast.Return))
    return all(is_none(node.value) for node in returns if node.value and code.scope_of(node) is function)


def _may_write(function: Function, containers: set[str]) -> bool:
    """To a gradient: one that it is given, or a `.grad`."""
    nodes = list(ast.walk(function))
    given = {parameter.arg for parameter in parameters(function)} - {"self"} - containers
    for node in nodes:
        if isinstance(node, ast.Assign | ast.For):
            value = node.value if isinstance(node, ast.Assign) else node.iter
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            is_shared = not isinstance(value, ast.Call) or called_name(value) in SHARING
            if is_shared and last_name(root_of(value)) in given:
                names = (name for target in targets for name in getattr(target, "elts", [target]))
                given.update(name.id for name in names if isinstance(name, ast.Name))
    written: list[ast.expr] = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    written += [n for n in nodes if isinstance(n, ast.Subscript | ast.Attribute) and type(n.ctx) is ast.Store]
    written += [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "out"]
    for target in written:
        is_labelled = isinstance(target, ast.Subscript) and _is_label(target.slice)
        is_attribute = isinstance(target, ast.Attribute) and target.attr != "data"
        if last_name(target) == "grad" and not isinstance(target, ast.Name):
            return True
        if last_name(root_of(target)) in given and not (is_labelled or is_attribute):
            return True
    return any(name == "step" or is_in_place(name) for name in map(called_name, nodes))


def _is_label(key: ast.expr) -> bool:
    """A tensor is not indexed by text."""
    return isinstance(key, ast.JoinedStr) or (isinstance(key, ast.Constant) and isinstance(key.value, str))

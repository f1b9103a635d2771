"""Tells, from its source, a gradient hook that only looks from one that may change the gradient."""

import ast

from nbtensor.recording import Value
from nbtensor.replay.gaps.code import Code, Function, called_name, first_operand, parameters
from nbtensor.replay.gaps.flow import COLLECTS, REPORTS

_ON_TENSORS = ("register_hook",)
_ON_NODES = ("register_prehook", "register_post_accumulate_grad_hook")
_ON_MODULES = ("register_full_backward_hook", "register_full_backward_pre_hook")


def registrations(code: Code) -> list[ast.Call]:
    calls = (node for node in code.nodes if isinstance(node, ast.Call))
    return [call for call in calls if called_name(call) in (*_ON_TENSORS, *_ON_NODES, *_ON_MODULES)]


def is_hooked(value: Value) -> bool:
    """Torch puts a `backward_hook` op around a module that has such hooks."""
    return value.hooked or (value.op is not None and value.op.name == "backward_hook")


def hooks_on(code: Code, value: Value, calls: list[ast.Call]) -> list[ast.Call]:
    """Those of the registrations that may be this value's: by its name, or else the nearest to the ops."""
    calls = [call for call in calls if called_name(call) in (_ON_TENSORS if value.hooked else _ON_MODULES)]
    near = [call for call in calls if _is_near(code, call)]
    own = [call for call in near if ast.unparse(first_operand(call) or call) == value.name]
    return own or near or calls


def on_nodes(code: Code, calls: list[ast.Call]) -> list[ast.Call]:
    """The registrations near the ops that put a hook on one of autograd's nodes."""
    near = (call for call in calls if _is_near(code, call))
    return [call for call in near if called_name(call) in _ON_NODES or "grad_fn" in ast.unparse(call.func)]


def only_looks(code: Code, registration: ast.Call) -> bool:
    """Whether the hook surely returns None, and writes to no gradient."""
    hook = next(iter(registration.args), None)
    if isinstance(hook, ast.Name):
        functions = code.bindings_of(hook)
    elif isinstance(hook, ast.Attribute):
        functions = [function for function in code.functions if getattr(function, "name", "") == hook.attr]
    else:
        functions = [hook] if hook else []
    if not functions:
        return _returns_none(getattr(hook, "id", None) or getattr(hook, "attr", ""))
    return all(isinstance(function, Function) and _only_looks(function) for function in functions)


def _is_near(code: Code, call: ast.Call) -> bool:
    """Whether it is in the block, or in a scope with ops and before the last of those."""
    scope = code.scope_of(call)
    lines = (getattr(site, "lineno", 0) for site in code.sites if code.scope_of(site) is scope)
    return code.is_taped(call) or any(line >= call.lineno for line in lines)


def _returns_none(name: str) -> bool:
    return (name in COLLECTS and name != "setdefault") or (name != "log" and bool(REPORTS.fullmatch(name)))


def _only_looks(function: Function) -> bool:
    nodes, given = list(ast.walk(function)), {parameter.arg for parameter in parameters(function)} - {"self"}
    results = [node.value for node in nodes if isinstance(node, ast.Return)]
    for result in [function.body] if isinstance(function, ast.Lambda) else filter(None, results):
        if ast.unparse(result) != "None" and not _returns_none(called_name(result)):
            return False
    written = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    written += [n for n in nodes if isinstance(n, ast.Subscript | ast.Attribute) and type(n.ctx) is ast.Store]
    names = (node for target in written for node in ast.walk(target) if isinstance(node, ast.Name))
    steps = any(called_name(node) == "step" for node in nodes)
    in_place = (name.endswith("_") and not name.endswith("__") for name in map(called_name, nodes))
    return not steps and not any(in_place) and not any(name.id in given for name in names)

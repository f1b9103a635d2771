"""Tells from its syntax that a line can run no op and no backward pass, so that no breakpoint holds there."""

import ast
import warnings

_BUILTINS = frozenset({"print", "range", "len", "int", "float", "str", "repr", "isinstance"})
#: The methods and attributes of a tensor that are no ops.
_METHODS = frozenset({"item", "tolist", "size"})
_ATTRIBUTES = _METHODS | {"grad", "shape", "dtype", "device", "requires_grad"}
#: Expressions that only name, hold or format others.
_PLAIN = ast.Name | ast.Constant | ast.Tuple | ast.List | ast.Dict | ast.JoinedStr | ast.FormattedValue


def runs_no_step(lines: list[str], line: int) -> bool:
    """False where the source does not tell, as for a call of the user's own function."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse("\n".join(lines))
    except (SyntaxError, ValueError):
        return False
    parts = (part for node in ast.walk(tree) for part in _parts_that_may_step(node))
    return bool(lines) and not any(part.lineno <= line <= (part.end_lineno or line) for part in parts)


def _parts_that_may_step(node: ast.AST) -> list[ast.expr | ast.stmt | ast.pattern]:
    match node:
        case ast.Call(func=ast.Name(id=name)) if name in _BUILTINS:
            return []
        case ast.Call(func=ast.Attribute(attr=name)) if name in _METHODS:
            return []
        case ast.Attribute(attr=name) if name in _ATTRIBUTES:
            return []
        case ast.For(iter=ast.Call(func=ast.Name(id="range"))):
            return []
        # To iterate over a tensor, or to unpack one, is an op.
        case ast.For(iter=iterated) | ast.AsyncFor(iter=iterated):
            return [iterated]
        case ast.Assign(targets=targets) if not all(isinstance(target, ast.Name) for target in targets):
            return [node]
        case ast.withitem(context_expr=manager):
            return [manager]
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return [*node.decorator_list]
        case ast.AugAssign() | ast.pattern() | ast.expr() if not isinstance(node, _PLAIN):
            return [node]
    return []

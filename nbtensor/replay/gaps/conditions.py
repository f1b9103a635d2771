"""A condition such as `if loss.item() < 0.01`, which needs only the number, so it can be asked again."""

import ast
import copy
import math
from collections.abc import Callable

from torch import Tensor

from nbtensor.recording import Value
from nbtensor.replay.gaps.code import Code, called_name

_ARITHMETIC = (ast.Compare, ast.BinOp, ast.UnaryOp, ast.BoolOp)
_FUNCTIONS = {"abs": abs, "math": math}


def decides_alike(code: Code, number: ast.AST | None, value: Value | None, tensor: Tensor) -> bool:
    """Whether this expression gave the value's number only to a condition, which has the same answer now."""
    old = value.data if value else None
    if number is None or old is None or tensor.numel() != 1 or old.numel() != 1:
        return False
    condition = _condition_on(code, number)
    return condition is not None and condition(tensor.item()) is condition(old.item()) is not None


def _condition_on(code: Code, number: ast.AST) -> Callable[[float], bool | None] | None:
    """The condition that this expression is in, as a function of it. That gives None where it would raise."""
    if called_name(number) not in ("item", "float"):
        return None
    tests = (n for n in code.around(number) if getattr(code.parents.get(n), "test", None) is n)
    test = next(tests, None)
    if not isinstance(test, ast.expr) or not _needs_only(test, number):
        return None
    tree = ast.Expression(copy.deepcopy(test, {id(number): ast.Name("number", ast.Load())}))
    compiled = compile(ast.fix_missing_locations(tree), "<condition>", "eval")

    def answer(number: float) -> bool | None:
        try:
            return bool(eval(compiled, {**_FUNCTIONS, "number": number}))
        except (ArithmeticError, ValueError, TypeError):
            return None

    return answer


def _needs_only(node: ast.AST, number: ast.AST) -> bool:
    if isinstance(node, ast.Call) and node is not number:
        is_known = ast.unparse(node.func) in ("abs", f"math.{called_name(node)}") and not node.keywords
        return is_known and all(_needs_only(argument, number) for argument in node.args)
    if isinstance(node, _ARITHMETIC):
        return all(_needs_only(n, number) for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr))
    return node is number or isinstance(node, ast.Constant)

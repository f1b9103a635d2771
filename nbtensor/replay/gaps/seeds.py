"""Whether a backward pass from outside the block brings the tape the same gradient for any numbers."""

import ast
from collections.abc import Collection

from nbtensor.recording import Pass
from nbtensor.recording.op_facts import named
from nbtensor.replay.gaps.code import Code, called_name, first_operand

_SUMS = named("sum mean flatten view reshape squeeze float double")
_FACTORIES = named("tensor ones zeros full eye arange linspace rand randn")
_FACTORIES_LIKE = named("ones_like zeros_like full_like rand_like randn_like")


def has_constant_seeds(code: Code, run: Pass, tensor_names: Collection[str]) -> bool:
    """The pass's call must differentiate sums and constant multiples of the tape's values."""
    call = code.find(run.source)
    if not isinstance(call, ast.Call) or called_name(call) not in ("backward", "grad", "gradient"):
        # With no call to read, accept only what a plain `loss.backward()` or `y.sum().backward()` gives.
        seeds = [root.gradients[run.index].total for root in run.roots if run.index in root.gradients]
        return all(seed is not None and bool((seed == 1).all()) for seed in seeds)
    receiver = first_operand(call)
    if called_name(call) == "backward" and receiver and not ast.unparse(receiver).endswith("autograd"):
        targets, given = [receiver], call.args[:1]
    else:
        targets, given = call.args[:1], call.args[1:2] if called_name(call) == "backward" else call.args[2:3]
    given += [word.value for word in call.keywords if word.arg != "inputs" and "grad" in (word.arg or "grad")]
    reader = _Reader(code, tensor_names)
    return bool(targets) and all(map(reader.is_linear, targets)) and all(map(reader.is_constant, given))


class _Reader:
    def __init__(self, code: Code, tensor_names: Collection[str]) -> None:
        self._code, self._tensor_names = code, tensor_names

    def is_linear(self, node: ast.expr | None) -> bool:
        if node in self._code.sites or self.is_constant(node):
            return True
        match node:
            case ast.Name(name):
                binding = self._binding(node)
                if binding is None or self._code.is_taped(binding):
                    return name in self._tensor_names
                made = self._assigned(binding)
                return made is not None and self.is_linear(made)
            case ast.BinOp(left, ast.Add() | ast.Sub(), right):
                return self.is_linear(left) and self.is_linear(right)
            case ast.BinOp(left, ast.Mult() | ast.Div() | ast.MatMult(), right) if self.is_constant(right):
                return self.is_linear(left)
            case ast.BinOp(left, ast.Mult() | ast.MatMult(), right):
                return self.is_constant(left) and self.is_linear(right)
            case ast.UnaryOp(ast.USub(), operand):
                return self.is_linear(operand)
            case ast.Subscript(value, key):
                return self.is_linear(value) and self.is_constant(key)
            case ast.Tuple(items) | ast.List(items):
                return all(map(self.is_linear, items))
            case ast.Call(ast.Attribute(value, name), arguments) if name in _SUMS:
                return all(map(self.is_linear, arguments if ast.unparse(value) == "torch" else [value]))
        return False

    def is_constant(self, node: ast.expr | None) -> bool:
        match node:
            case ast.Name(name):
                binding = None if name in self._tensor_names else self._binding(node)
                return binding is not None and self.is_constant(self._assigned(binding))
            case ast.Call(ast.Attribute(ast.Name("torch"), name), arguments):
                is_like = name in _FACTORIES_LIKE
                return (is_like or name in _FACTORIES) and all(map(self.is_constant, arguments[is_like:]))
            case ast.BinOp() | ast.UnaryOp() | ast.Tuple() | ast.List() | ast.Slice():
                return all(self.is_constant(n) for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr))
        return isinstance(node, ast.Constant)

    def _binding(self, name: ast.Name) -> ast.AST | None:
        """The last one on an earlier line."""
        lines = {getattr(node, "lineno", 0): node for node in self._code.bindings_of(name)}
        return lines.get(max((line for line in lines if line < name.lineno), default=0))

    def _assigned(self, binding: ast.AST) -> ast.expr | None:
        statement = self._code.parents[binding]
        return statement.value if isinstance(statement, ast.Assign) else None

"""Which of the tape's tensors an expression may read, judged by the names that the tape gave them."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from nbtensor.recording import Recording, Value
from nbtensor.recording.index import index_of
from nbtensor.recording.op_facts import named
from nbtensor.replay.gaps.code import Code, Function, called_name, first_operand, last_name, parameters
from nbtensor.replay.gaps.flow import COLLECTS

#: Calls that give or hold the very tensors that they are given.
_HOLDING = COLLECTS | named("""
    list tuple dict iter next reversed enumerate zip partial get pop items values
    parameters named_parameters buffers modules children
""")
#: Attributes and calls that tell nothing of a tensor's numbers.
_FORM = named("""
    shape dtype device ndim requires_grad is_leaf grad_fn size dim numel len isinstance type id
    zeros_like ones_like empty_like full_like rand_like randn_like new_zeros new_ones new_full
""")


class Read(NamedTuple):
    #: A variable, an attribute with a dot before it, or an expression that ran ops.
    of: str | ast.AST
    #: Whether a loop takes one item of it at each turn, as it does batches.
    by_turns: bool = False


GRADIENT = Read(".grad")


class Reads:
    """`unseen` are the nodes that ran off the tape. What those assign is no longer a tensor of the tape's."""

    def __init__(self, recording: Recording, code: Code, unseen: Collection[ast.AST]) -> None:
        self._code, self._unseen, self._first = code, unseen, index_of(recording).first_states
        #: By the first state of a tensor, its variables.
        self._variables: dict[Value, set[str]] = defaultdict(set)
        for name, value in recording.names.items():
            self._variables[self._first[value]].add(name)
        #: By the name of a variable or attribute, the expressions that are put into it.
        self._contents: dict[str, list[ast.expr]] = defaultdict(list)
        self._calls: dict[Function, list[ast.Call]] = defaultdict(list)
        for node in code.nodes:
            if isinstance(node, ast.Assign):
                for target in node.targets:
                    if isinstance(target, ast.Attribute | ast.Subscript):
                        self._contents[_key(target)].append(node.value)
            elif isinstance(node, ast.Call):
                if called_name(node) in COLLECTS and (holder := first_operand(node)):
                    self._contents[_key(holder)] += node.args
                for function in code.functions_called(node):
                    self._calls[function].append(node)

    def of_value(self, value: Value) -> set[Read]:
        """The reads that may get this value."""
        keys: set[str | ast.AST] = set()
        for name in value.name, *self._variables[self._first[value]]:
            if path := re.fullmatch(r"(\w+)(?:\.(\w+)|\[[^]]*\])*", name):
                keys |= {path[1], f".{path[2]}" if path[2] and value.kind != "parameter" else path[1]}
        keys |= {f".{name}" for name in self._code.namespace.holders if name in keys}
        if value.op is not None:
            keys.update(filter(None, map(self._code.find, (value.op.source, *value.op.callers))))
        turns = (False,) if value.kind == "input" else (False, True)
        return {Read(key, by_turns) for key in keys - {"self"} for by_turns in turns}

    def of_operands(self, node: ast.AST) -> set[Read]:
        """What the node itself computes with. There is nothing for one that only passes tensors on."""
        name, operands = called_name(node), list(ast.iter_child_nodes(node))
        match node:
            case ast.Attribute(_, "grad", ast.Load()):
                is_test = _is_identity_test(self._code.parents[node])
                return set() if is_test or _writes_constant(self._code, node) else {GRADIENT}
            case ast.Call(function, args, keywords) if name not in _HOLDING | _FORM and not _constructs(name):
                # A write to a tensor of the tape's own is noticed when the tape next uses it.
                is_write = name == "step" or (name.endswith("_") and isinstance(function, ast.Attribute))
                operands = [*args, *(word.value for word in keywords)]
                operands += [function.value] if isinstance(function, ast.Attribute) and not is_write else []
                operands += [function] if isinstance(function, ast.Name) else []
            case ast.AugAssign(_, _, value):
                operands = [value]
            case ast.Subscript(ast.Name() as value, key, ast.Load()):
                is_tensor = any(value.id in names for names in self._variables.values())
                operands = [value, key] if is_tensor else [key]
            case ast.Attribute(value, "T" | "mT" | "data", ast.Load()):
                operands = [value]
            case ast.BinOp() | ast.UnaryOp() | ast.JoinedStr() | ast.Compare() if not _is_identity_test(node):
                pass
            case _:
                return set()
        return self.held(operands)

    def of_functions(self, functions: Iterable[Function]) -> set[Read]:
        """What these functions, and their callees, take from globals, closures and attributes."""
        code, found = self._code, set[Read]()
        for function in code.with_callees(functions):
            for node in ast.walk(function):
                if last_name(code.parents[node]) in _FORM or called_name(code.parents[node]) in _FORM:
                    continue
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                    if function not in code.around(code.owner(node.id, code.scope_of(node))):
                        found |= self.held([node])
                elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                    found.add(Read(f".{node.attr}"))
        return found

    def held(self, nodes: Iterable[ast.AST]) -> set[Read]:
        """The tensors that these expressions are, or hold."""
        pending, found = [(node, False) for node in nodes], set[Read]()
        seen = set(pending)
        while pending:
            node, by_turns = pending.pop()
            if node in self._code.sites or node in self._code.callees:
                found.add(Read(node, by_turns))
                continue
            if isinstance(node, ast.Name) and not self._last_binding(node):
                found.add(Read(node.id, by_turns))
            elif isinstance(node, ast.Attribute) and node.attr not in _FORM | {"grad"}:
                found.add(Read(_key(node), by_turns))
            new = {(part, by_turns or is_item) for part, is_item in self._parts(node)} - seen
            seen |= new
            pending += new
        return found

    def passed(self, parameter: ast.arg) -> list[ast.expr]:
        """The arguments that may go to this parameter."""
        function = self._code.scope_of(parameter)
        assert isinstance(function, Function)
        names = [other.arg for other in parameters(function) if other.arg not in ("self", "cls")]
        found: list[ast.expr] = []
        for call in self._calls[function] if parameter.arg in names else ():
            at = names.index(parameter.arg)
            found += call.args[at:] if parameter is function.args.vararg else call.args[at : at + 1]
            found += [word.value for word in call.keywords if word.arg in (parameter.arg, None)]
        return found

    def _parts(self, node: ast.AST) -> Iterator[tuple[ast.AST, bool]]:
        """The expressions whose tensors it may hold, and whether it takes those by turns."""
        parts: Iterable[ast.AST] = ()
        match node:
            case ast.Name(name):
                last = self._last_binding(node)
                for binding in [last] if last else self._bindings(node):
                    yield from self._bound_to(binding)
                parts = self._contents.get(name, ())
            case ast.Attribute(value, name) if name not in _FORM | {"grad"}:
                parts = [value, *self._contents.get(_key(node), ())]
            case ast.Subscript(value, key):
                yield value, any(isinstance(part, ast.Name) for part in ast.walk(key))
            case ast.Call(function, args, keywords) if called_name(node) in _HOLDING:
                parts = [*args, *(word.value for word in keywords), getattr(function, "value", node)]
            case ast.Call():
                functions = self._code.functions_called(node)
                parts = [n for f in functions for n in ast.walk(f) if isinstance(n, ast.Return)]
            case ast.ListComp(item) | ast.GeneratorExp(item):
                parts = [item]
            case ast.Tuple() | ast.List() | ast.Dict() | ast.Starred() | ast.Return() | ast.FormattedValue():
                parts = ast.iter_child_nodes(node)
            case ast.IfExp(_, body, orelse):
                parts = [body, orelse]
        yield from ((part, False) for part in parts)

    def _bindings(self, name: ast.Name) -> list[ast.AST]:
        code = self._code
        return code.bindings_of(name) or code.global_bindings(name.id)

    def _bound_to(self, binding: ast.AST) -> Iterator[tuple[ast.AST, bool]]:
        if isinstance(binding, ast.arg):
            yield from ((argument, False) for argument in self.passed(binding))
            return
        holder = next(n for n in self._code.around(binding) if not isinstance(n, ast.expr))
        if isinstance(holder, ast.For | ast.comprehension):
            yield holder.iter, True
        elif isinstance(holder, ast.Assign):
            value, target = holder.value, self._code.parents[binding]
            is_paired = isinstance(value, ast.Tuple) and isinstance(target, ast.Tuple)
            pairs = dict(zip(target.elts, value.elts, strict=False)) if is_paired else {}  # type: ignore[attr-defined]
            yield pairs.get(binding, value), called_name(value) == "next"

    def _last_binding(self, name: ast.Name) -> ast.AST | None:
        """The one that surely gave the variable its value, if that was since the tape's block ended."""
        code = self._code
        around = list(code.around(name))
        scope = code.scope_of(name)
        blocks = [getattr(block, "lineno", 0) for block in code.blocks if code.scope_of(block) is scope]
        found = None
        for binding in sorted(code.bindings_of(name), key=lambda node: getattr(node, "lineno", 0)):
            holder = next(n for n in code.around(binding) if not isinstance(n, ast.expr))
            line = getattr(binding, "lineno", 0)
            if line > name.lineno or (holder in around and not isinstance(holder, ast.For)):
                continue
            is_sure = (holder if isinstance(holder, ast.For) else code.parents.get(holder)) in around
            is_since = binding in self._unseen and not any(line < block < name.lineno for block in blocks)
            found = binding if is_sure and is_since and isinstance(holder, ast.For | ast.Assign) else None
        return found


def _key(node: ast.AST) -> str:
    while isinstance(node, ast.Subscript):
        node = node.value
    return f".{node.attr}" if isinstance(node, ast.Attribute) else last_name(node)


def _constructs(name: str) -> bool:
    """A class, such as an optimiser's, is taken to hold its arguments."""
    return name[:1].isupper() and not name.endswith(("Tensor", "Parameter", "Variable"))


def _is_identity_test(node: ast.AST) -> bool:
    return isinstance(node, ast.Compare) and all(isinstance(op, ast.Is | ast.IsNot) for op in node.ops)


def _writes_constant(code: Code, node: ast.AST) -> bool:
    """As `w.grad.zero_()` does."""
    return any(called_name(outer) == "zero_" for outer in code.around(node))

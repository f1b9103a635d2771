"""The syntax trees of the program's files, and where in them the tape's ops ran."""

import ast
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from types import CodeType

from nbtensor.recording import Recording, Source
from nbtensor.recording.op_facts import runs_users_code
from nbtensor.replay.gaps.namespace import Namespace

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Scope = Function | ast.Module
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


class Code:
    """A position is a number of steps done, so an op comes after an event if its position is greater."""

    def __init__(self, recording: Recording, namespace: Namespace) -> None:
        self._files, self.namespace = namespace.files, namespace
        self.parents: dict[ast.AST, ast.AST] = {}
        self.modules: dict[ast.Module, str] = {}
        self.functions: list[Function] = []
        self.nodes: list[ast.expr | ast.stmt] = []
        #: By scope and name: the nodes that bind the variable, which are names and parameters.
        self.bindings: dict[Scope, dict[str, list[ast.AST]]] = defaultdict(dict)
        self._by_span: dict[tuple[object, ...], ast.AST] = {}
        self._by_line: dict[tuple[str, int, str], list[Function]] = defaultdict(list)
        self._constructors: dict[str, list[Function]] = defaultdict(list)
        self.methods: dict[str, list[Function]] = defaultdict(list)
        #: The functions of the files that are no part of the recording.
        self.elsewhere: set[Function] = set()
        for file, lines in self._files.items():
            count = len(self.functions)
            self._add_file(file, lines)
            self.elsewhere.update(() if file in recording.files else self.functions[count:])

        #: The expressions that handed something to torch, each with the last position at which it did.
        self.sites: dict[ast.AST, int] = {}
        #: The expressions that led to ops, each with the user's functions that it called for that.
        self.callees: dict[ast.AST, set[Function]] = defaultdict(set)
        #: The sites of custom ops, each with the user's functions that ran inside it or in its backward.
        self.inside: dict[ast.AST, list[Function]] = {}
        self._add_sites(recording)
        #: The nodes that are one of those two, or hold one.
        self.with_ops = {outer for node in (*self.sites, *self.callees) for outer in self.around(node)}
        entered = filter(None, map(self.find, recording.blocks))
        self.blocks = {next((n for n in self.around(at) if isinstance(n, ast.With)), at) for at in entered}
        #: The scopes that ran inside the tape's block. `Flow` adds those that made no op.
        self.taped: set[ast.AST] = set()
        places = {
            place for op in recording.ops if op.kind != "derivative" for place in (op.source, *op.callers)
        }
        places |= {event.source for event in recording.events if event.kind in ("escape", "pause")}
        places |= {printed.source for printed in recording.printed}
        for node in filter(None, map(self.find, places)):
            if not self.is_taped(node):
                self.taped.add(self.scope_of(node))

    def find(self, source: Source | None) -> ast.AST | None:
        """None where Python kept no source."""
        if source is None or not source.expression or source.end_line > len(self._files.get(source.file, ())):
            return None
        lines = self._files[source.file]
        start = len(lines[source.line - 1][: source.column].encode())
        end = len(lines[source.end_line - 1][: source.end_column].encode())
        return self._by_span.get((source.file, source.line, start, source.end_line, end))

    def describe(self, node: ast.AST) -> str:
        *_, module = self.around(node)
        assert isinstance(module, ast.Module)
        line = getattr(node, "lineno", 1)
        return f"line {line} (`{self._files[self.modules[module]][line - 1].strip()}`)"

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """The node, then those that hold it."""
        yield node
        while node in self.parents:
            yield (node := self.parents[node])

    def scope_of(self, node: ast.AST) -> Scope:
        return next(outer for outer in self.around(self.parents[node]) if isinstance(outer, Scope))

    def owner(self, name: str, scope: Scope) -> Scope:
        """The scope whose variable this name means there."""
        while not isinstance(scope, ast.Module) and name not in self.bindings[scope]:
            scope = self.scope_of(scope)
        return scope

    def bindings_of(self, name: ast.Name) -> list[ast.AST]:
        return self.bindings[self.owner(name.id, self.scope_of(name))].get(name.id, [])

    def global_bindings(self, name: str) -> list[ast.AST]:
        """In any of the files or cells."""
        return [node for module in self.modules for node in self.bindings[module].get(name, ())]

    def functions_of(self, codes: Iterable[CodeType]) -> list[Function]:
        """Lambdas on one line are not told apart. There is none where Python kept no source."""
        keys = ((code.co_filename, code.co_firstlineno, code.co_name) for code in codes)
        return list(dict.fromkeys(function for key in keys for function in self._by_line.get(key, ())))

    def functions_named(self, node: ast.AST) -> list[Function]:
        """The user's functions that may run if this expression is called."""
        if isinstance(node, ast.Attribute) and not self.is_own_module(node.value):
            return self.methods.get(node.attr, [])
        if not isinstance(node, ast.Name | ast.Attribute):
            return [node] if isinstance(node, ast.Lambda) else []
        name, bound = last_name(node), self.bindings_of(node) if isinstance(node, ast.Name) else []
        is_global = all(isinstance(self.scope_of(binding), ast.Module) for binding in bound)
        bound = bound or self.global_bindings(name)
        found = [n for n in bound if isinstance(n, Function)] + self._constructors.get(name, [])
        return found or self.functions_of(self.namespace.functions.get(name, ()) if is_global else ())

    def functions_called(self, call: ast.Call) -> list[Function]:
        if call in self.callees or call in self.sites:
            return list(self.callees.get(call, ()))
        return self.functions_named(call.func)

    def with_callees(self, functions: Iterable[Function]) -> list[Function]:
        """These functions, and all that they may call."""
        found = list(dict.fromkeys(functions))
        for function in found:  # it grows meanwhile
            for call in (node for node in ast.walk(function) if isinstance(node, ast.Call)):
                found += [callee for callee in self.functions_called(call) if callee not in found]
        return found

    def is_own_module(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id in self.namespace.modules

    def is_taped(self, node: ast.AST) -> bool:
        """Whether this code is in the tape's block, or in a function that was called from there."""
        for outer in self.around(node):
            if outer in self.blocks:
                return True
            if isinstance(outer, Scope) and outer is not node:
                return outer in self.taped
        return False

    def _add_file(self, file: str, lines: list[str]) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):  # the user saw them when the file was compiled
                module = ast.parse("\n".join(lines))
        except (SyntaxError, ValueError):
            return
        self.modules[module] = file
        borrowed: set[tuple[Scope, str]] = set()
        for node in ast.walk(module):
            self.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if isinstance(node, ast.expr | ast.stmt):
                self.nodes.append(node)
                self._by_span[file, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset] = node
            if isinstance(node, Function):
                self._add_function(file, node)
            if isinstance(node, ast.Global | ast.Nonlocal):
                borrowed.update((self.scope_of(node), name) for name in node.names)
            elif name := self._bound_name(node):
                self.bindings[self.scope_of(node)].setdefault(name, []).append(node)
        for scope, name in borrowed:
            if scope is not module:
                nodes = self.bindings[scope].pop(name, [])
                self.bindings[self.owner(name, scope)].setdefault(name, []).extend(nodes)

    def _add_function(self, file: str, function: Function) -> None:
        self.functions.append(function)
        name, holder = getattr(function, "name", "<lambda>"), self.parents[function]
        first = min(node.lineno for node in (function, *getattr(function, "decorator_list", ())))
        self._by_line[file, first, name].append(function)
        if isinstance(holder, ast.ClassDef) and name == "__init__":
            self._constructors[holder.name].append(function)
        elif isinstance(holder, ast.ClassDef):
            self.methods[name].append(function)

    def _bound_name(self, node: ast.AST) -> str | None:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            return node.id
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            return None if isinstance(self.parents[node], ast.ClassDef) else node.name
        return node.arg if isinstance(node, ast.arg) else None

    def _add_sites(self, recording: Recording) -> None:
        stacks = {
            (step.op.source, *step.op.callers): position
            for position, step in enumerate(recording.steps, 1)
            if step.phase == "forward" or runs_users_code(step.op)
        }
        for source, codes in self.namespace.inside.items():
            if (node := self.find(source)) is not None:
                self.inside[node] = self.functions_of(codes)
        for event in recording.events:
            if event.kind == "backward" or event.assigned is not None:
                stacks[event.source,] = max(stacks.get((event.source,), 0), event.position + 1)
        for stack, position in stacks.items():
            places = [(source, self.find(source)) for source in stack]
            # What is given to a function that has no source may reach any of its ops.
            sites = [places[0][1], *(outer for (_, inner), (_, outer) in pairwise(places) if inner is None)]
            for node in filter(None, sites):
                self.sites[node] = max(self.sites.get(node, 0), position)
            for (source, inner), (_, outer) in pairwise(places):
                if source and inner and outer and source.function not in _COMPREHENSIONS:
                    scope = self.scope_of(inner)
                    self.callees[outer].update([] if isinstance(scope, ast.Module) else [scope])


def passed_parameters(code: Code, function: Function) -> list[ast.arg]:
    """Those that a call's arguments go to: all but a method's first."""
    is_static = "staticmethod" in map(ast.unparse, getattr(function, "decorator_list", ()))
    return parameters(function)[isinstance(code.parents[function], ast.ClassDef) and not is_static :]


def called_name(node: ast.AST) -> str:
    """`f` for both `f(x)` and `a.f(x)`; empty for anything else."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "id", None) or getattr(function, "attr", "")


def last_name(node: ast.AST) -> str:
    """`a` for each of `a`, `b.a` and `b.a[0]`; empty for anything else."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return getattr(node, "id", None) or getattr(node, "attr", "")


def root_of(node: ast.AST) -> ast.AST:
    """`a` in `a.b[0].c()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Starred | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node


def first_operand(node: ast.AST) -> ast.expr | None:
    """`x` in each of `x.item()`, `float(x)` and `x.shape`."""
    if isinstance(node, ast.Call):
        return node.func.value if isinstance(node.func, ast.Attribute) else next(iter(node.args), None)
    return node.value if isinstance(node, ast.Attribute) else None


def parameters(function: Function) -> list[ast.arg]:
    """The positional ones come first."""
    given = function.args
    return [*given.posonlyargs, *given.args, *given.kwonlyargs, *filter(None, (given.vararg, given.kwarg))]

"""Follows what some expressions give through the user's source, to see whether it can affect the ops.

It runs no code, and takes every path to be possible. So it may find a way that the program never took.
"""

import ast
import builtins
import math
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from nbtensor.recording.op_facts import named
from nbtensor.replay.gaps.code import (
    Code,
    Function,
    Scope,
    called_name,
    first_operand,
    parameters,
    passed_parameters,
)
from nbtensor.replay.gaps.marks import CLEAN, Mark, Marks, at_item, literal_key, of_item
from nbtensor.replay.gaps.variables import Variables

#: The names of functions that only report their arguments.
REPORTS = re.compile(
    r"_?(p?print|log|display|show|plot|report|save|dump|write|info|debug|warn|warning|set_postfix"
    r"|set_description|add_scalars?|add_histogram)(_.*)?"
)
#: The methods by which a container takes something in.
COLLECTS = named("append appendleft extend insert add update setdefault put __setitem__")
#: The methods that add a gradient hook.
REGISTERS = named("""
    register_hook register_prehook register_post_accumulate_grad_hook
    register_full_backward_hook register_full_backward_pre_hook
""")
_SAVES = named("save savez savetxt dump")
_READS = re.compile(r"load|loadtxt|genfromtxt|read|readlines?|read_text|read_csv|getvalue")
_NUMERIC_MODULES = named("math np numpy statistics time")


class Flow:
    def __init__(self, code: Code, origins: Collection[ast.AST], tensor_names: Collection[str]) -> None:
        self._code, self._origins, self._tensor_names = code, origins, tensor_names
        #: For each origin that affects the ops: the last position at which it may, and where.
        self.reaches: dict[ast.AST, tuple[float, ast.AST]] = {}
        #: The origins that were written into an existing object, whose memory a tensor may share.
        self.stored: set[ast.AST] = set()
        self._variables = Variables(code)
        #: The marks of the conditions that decide whether the current statement runs.
        self._deciding = CLEAN
        #: The variables at each `break` and `continue` of the current loop.
        self._jumps: list[dict[str, Marks]] = []
        before = None
        while before != (before := (self._variables.revision, len(code.taped))):
            for scope in (*code.modules, *code.functions):
                self._scope(scope)

    def _scope(self, scope: Scope) -> None:
        variables = self._variables
        variables.scope, variables.local, self._deciding = scope, {}, variables.get("deciding", scope)
        for parameter in [] if isinstance(scope, ast.Module) else parameters(scope):
            variables.assign(parameter.arg, variables.get("given", parameter))
        if isinstance(scope, ast.Lambda):
            variables.add(self._value(scope.body), "returns", scope)
        else:
            self._run(scope.body)

    def _reach(self, marks: Marks, node: ast.AST, position: float = math.inf) -> None:
        for origin, _ in marks:
            if origin is not node and position > self.reaches.get(origin, (-1,))[0]:
                self.reaches[origin] = position, node

    def _visit(self, node: ast.AST, marks: Marks) -> Marks:
        """`marks` are those of the node's operands. Returns those of its result."""
        if node in self._code.sites:
            self._reach(marks, node, self._code.sites[node])
        if node in self._code.sites or node in self._code.callees:
            self._reach(self._deciding, node)
        return marks | {Mark(node)} if node in self._origins else marks

    @contextmanager
    def _decided_by(self, marks: Marks) -> Iterator[None]:
        before, self._deciding = self._deciding, self._deciding | at_item(marks)
        yield
        self._deciding = before

    # Statements.

    def _run(self, statements: Iterable[ast.stmt]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        variables = self._variables
        match node:
            case ast.Assign(targets, value):
                marks = self._value(value)
                for target in targets:
                    self._assign(target, marks)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self._value(value))
            case ast.AugAssign(target, _, value):
                marks = self._visit(node, self._mixed([value]) | self._mixed([target]))
                self._assign(target, marks)
            case ast.If(test, body, orelse):
                self._either(self._value(test), [body, orelse])
            case ast.Match(subject, cases):
                self._either(self._value(subject), [[], *(case.body for case in cases)])
            case ast.For() | ast.While():
                self._loop(node)
            case ast.Try(body, handlers, orelse, finalbody):
                self._either(CLEAN, [[], body])
                self._either(CLEAN, [orelse, *(handler.body for handler in handlers)])
                self._run(finalbody)
            case ast.With(items, body):
                for item in items:
                    marks = self._value(item.context_expr)
                    if item.optional_vars is not None:
                        self._assign(item.optional_vars, marks)
                self._run(body)
            case ast.Return(value):
                variables.add(
                    (self._value(value) if value else CLEAN) | self._deciding, "returns", variables.scope
                )
                self._skip(node, variables.scope)
            case ast.Break() | ast.Continue():
                self._jumps.append(dict(variables.local))
                self._skip(
                    node, next(n for n in self._code.around(node) if isinstance(n, ast.For | ast.While))
                )
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                variables.assign(node.name, self._define(node))
            case ast.ClassDef():  # an instance gives what `__call__`, `__getitem__` and the like return
                special = [
                    n
                    for n in node.body
                    if getattr(n, "name", "").startswith("__") and n not in self._code.with_ops
                ]
                variables.assign(node.name, CLEAN.union(*(variables.get("returns", n) for n in special)))
            case ast.Raise() | ast.Assert():
                pass  # they end the program, and change none of its numbers
            case _:
                self._mixed(ast.iter_child_nodes(node))
                self._run(child for child in ast.iter_child_nodes(node) if isinstance(child, ast.stmt))

    def _either(self, condition: Marks, bodies: list[list[ast.stmt]]) -> None:
        variables, start, ends = self._variables, self._variables.local, []
        with self._decided_by(condition):
            for body in bodies:
                variables.local = dict(start)
                self._run(body)
                ends.append(variables.local)
        for end in ends:
            variables.merge(end)

    def _loop(self, node: ast.For | ast.While) -> None:
        variables, outer_jumps, before = self._variables, self._jumps, None
        items = self._value(node.iter) if isinstance(node, ast.For) else CLEAN
        while before != variables.local:
            before, self._jumps = dict(variables.local), []
            with self._decided_by(items if isinstance(node, ast.For) else self._value(node.test)):
                if isinstance(node, ast.For):
                    self._assign(node.target, at_item(items))
                self._run(node.body)
            for path in before, *self._jumps:
                variables.merge(path)
        self._jumps = outer_jumps
        self._run(node.orelse)

    def _skip(self, jump: ast.stmt, left: ast.AST) -> None:
        """A jump decides whether the rest of a loop or function runs."""
        if left in self._code.with_ops and (self._code.is_taped(jump) or not isinstance(jump, ast.Return)):
            self._reach(self._deciding, jump)
        elif not isinstance(jump, ast.Return):
            for node in ast.walk(left) if self._deciding else ():
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    self._jumps.append({node.id: self._deciding})

    def _assign(self, target: ast.expr, marks: Marks) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            is_exact = not any(isinstance(item, ast.Starred) for item in target.elts)
            for index, item in enumerate(target.elts):
                self._assign(item, of_item(marks, index if is_exact else None))
        elif isinstance(target, ast.Starred):
            self._assign(target.value, marks)
        elif isinstance(target, ast.Name):
            self._variables.assign(target.id, self._visit(target, marks) | self._deciding)
        else:
            key = self._mixed([target.slice]) if isinstance(target, ast.Subscript) else CLEAN
            marks = self._visit(target, marks | key) | self._deciding
            self._variables.put_into(target, marks)
            if isinstance(target, ast.Subscript):
                self.stored.update(mark.origin for mark in marks)
        # A path that the program did not take may have given a tensor's variable other numbers.
        if self._deciding and self._code.is_taped(target):
            while isinstance(target, ast.Attribute | ast.Subscript):
                target = target.value
            if isinstance(target, ast.Name) and target.id in self._tensor_names:
                self._reach(self._deciding, target)

    # Expressions.

    def _mixed(self, nodes: Iterable[ast.AST]) -> Marks:
        """The marks of something that is computed from all of these."""
        return at_item(CLEAN.union(*(self._value(node) for node in nodes if isinstance(node, ast.expr))))

    def _value(self, node: ast.expr) -> Marks:
        marks = self._operands(node)
        for function in self._code.callees.get(node, ()):
            if not isinstance(node, ast.Call):  # an operator or an iterator of the user's
                self._give(function, at_item(marks))
            marks |= self._variables.get("returns", function)
        for function in self._code.inside.get(node, ()):
            marks |= self._variables.get("returns", function)
        return self._visit(node, marks)

    def _operands(self, node: ast.expr) -> Marks:
        variables = self._variables
        match node:
            case ast.Name(name):
                return variables.read(name)
            case ast.Attribute(value, name) if self._code.is_own_module(value):
                return self._value(value) | variables.read_global(name)
            case ast.Attribute(value, name):
                returned = (variables.get("returns", method) for method in self._code.methods.get(name, ()))
                return of_item(self._value(value), name).union(variables.attribute(node), *returned)
            case ast.Subscript(value, key):
                return of_item(self._value(value), literal_key(key)) | self._mixed([key])
            case ast.Tuple(items) if not any(isinstance(item, ast.Starred) for item in items):
                return CLEAN.union(*(at_item(self._value(item), at) for at, item in enumerate(items)))
            case ast.Dict(keys, values):
                pairs = zip(keys, values, strict=True)
                held = (at_item(self._value(value), literal_key(key)) for key, value in pairs)
                return self._mixed(filter(None, keys)).union(*held)
            case ast.Call():
                return self._call(node)
            case ast.Lambda():
                return self._define(node)
            case ast.NamedExpr(target, value):
                self._assign(target, marks := self._value(value))
                return marks
            case ast.IfExp(test, body, orelse):
                with self._decided_by(marks := self._mixed([test])):
                    return marks | self._value(body) | self._value(orelse)
            case ast.BoolOp(_, [first, *rest]):
                with self._decided_by(marks := self._mixed([first])):
                    return marks | self._mixed(rest)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return self._comprehension(node, node.generators)
            case ast.Yield() | ast.YieldFrom():
                marks = self._mixed(ast.iter_child_nodes(node)) | self._deciding
                variables.add(marks, "returns", variables.scope)
                return CLEAN
        return self._mixed(ast.iter_child_nodes(node))

    def _comprehension(self, node: ast.expr, loops: list[ast.comprehension]) -> Marks:
        marks, before = CLEAN, dict(self._variables.local)
        targets = [name.id for loop in loops for name in ast.walk(loop.target) if isinstance(name, ast.Name)]
        for loop in loops:
            marks |= self._mixed([loop.iter])
            self._assign(loop.target, marks)
            marks |= self._mixed(loop.ifs)
        with self._decided_by(marks):
            marks |= self._mixed(ast.iter_child_nodes(node))
        self._variables.local |= {name: before.get(name, CLEAN) for name in targets}
        return marks

    # Calls.

    def _call(self, node: ast.Call) -> Marks:
        code, variables, name = self._code, self._variables, called_name(node)
        receiver = node.func.value if isinstance(node.func, ast.Attribute) else None
        arguments = {
            argument: self._value(argument) for argument in (*node.args, *(k.value for k in node.keywords))
        }
        given = at_item(CLEAN.union(*arguments.values()))
        if receiver is None:
            callee = self._value(node.func)
        else:
            callee = self._mixed([receiver]) | variables.get("attribute", name)
        functions = code.functions_called(node)
        for function in functions:
            self._enter(node, function, arguments)
        if name in REGISTERS:
            return CLEAN
        given |= self._through_file(node, given)
        # A method of that name in another file may belong to another class.
        may_be_unknown = name in COLLECTS or (code.elsewhere.issuperset(functions) and name in code.methods)
        if functions and not (receiver and may_be_unknown):
            returned = CLEAN.union(*(variables.get("returns", function) for function in functions))
            return returned | (given | callee if node in code.sites else CLEAN)
        self._call_unknown(node, given | self._deciding)
        return (callee | given).union(*(variables.get("returns", function) for function in functions))

    def _through_file(self, call: ast.Call, given: Marks) -> Marks:
        """The marks of what the call reads from a file or buffer, which is known by its expression."""
        name, variables = called_name(call), self._variables
        targets = [word.value for word in call.keywords if word.arg in ("file", "f", "fp")]
        if name in ("write", "writelines", "writerow", "writerows"):
            targets += filter(None, [first_operand(call)])
        elif name in _SAVES:
            is_numpy = ast.unparse(call.func).startswith(("np.", "numpy."))
            targets += call.args[:1] if is_numpy else call.args[1:2]
        for target in targets:
            for file in variables.files_behind(target):
                variables.add(given | ({Mark(call)} if call in self._origins else CLEAN), "file", file)
        operands = [*call.args[:1], first_operand(call)] if _READS.fullmatch(name) else []
        files = (file for operand in filter(None, operands) for file in variables.files_behind(operand))
        return CLEAN.union(*(variables.get("file", file) for file in files))

    def _enter(self, call: ast.Call, function: Function, arguments: dict[ast.expr, Marks]) -> None:
        """Pass the arguments' marks in, and bring back those that the function puts into its arguments."""
        if self._code.is_taped(call):
            self._code.taped.add(function)
            self._variables.add(self._deciding, "deciding", function)
        own = passed_parameters(self._code, function)
        positional = [p for p in own if p in function.args.posonlyargs or p in function.args.args]
        is_exact = not any(isinstance(argument, ast.Starred) for argument in call.args)
        takers = dict(zip(call.args, positional, strict=False)) if is_exact else {}
        takers |= {word.value: p for word in call.keywords for p in own if p.arg == word.arg}
        for argument, marks in arguments.items():
            if (parameter := takers.get(argument)) is None:
                self._give(function, at_item(marks))
            else:
                self._variables.add(marks, "given", parameter)
                self._variables.put_into(argument, self._variables.get("put into", function, parameter.arg))

    def _give(self, function: Function, marks: Marks) -> None:
        for parameter in passed_parameters(self._code, function):
            self._variables.add(marks, "given", parameter)

    def _define(self, function: Function) -> Marks:
        """The marks of a function are those of its results."""
        self._give(function, self._mixed(filter(None, (*function.args.defaults, *function.args.kw_defaults))))
        return self._variables.get("returns", function)

    def _call_unknown(self, call: ast.Call, marks: Marks) -> None:
        """A function that has no source here may keep its arguments, or run ops on a path not taken."""
        code, name, holder = self._code, called_name(call), first_operand(call)
        if REPORTS.fullmatch(name):
            return
        is_method = isinstance(call.func, ast.Attribute)
        is_numeric = is_method and getattr(holder, "id", "") in _NUMERIC_MODULES
        is_plain = name in COLLECTS or name in ("format", "item") if is_method else hasattr(builtins, name)
        if self._deciding and not (is_numeric or is_plain) and code.is_taped(call):
            self._reach(self._deciding, call)
        if call in self._origins and (name == "step" or name in COLLECTS or name.endswith("_")):
            marks |= {Mark(call)}
        if name == "step" and code.sites:  # a scheduler writes to an optimiser that it was given earlier
            for origin, _ in marks:
                self.reaches.setdefault(origin, (max(code.sites.values()), call))
        written = [word.value for word in call.keywords if word.arg == "out"]
        if name in COLLECTS or isinstance(code.parents[call], ast.Expr | ast.Lambda):
            written += call.args[:1] if is_numeric else filter(None, [holder])
        for target in written:
            self._variables.put_into(target, marks)
            if name not in COLLECTS:
                self.stored.update(mark.origin for mark in marks)

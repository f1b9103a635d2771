"""The marks on each of the program's variables and attributes, as `Flow` walks through the source."""

import ast
from collections import defaultdict
from collections.abc import Hashable

from nbtensor.recording.op_facts import named
from nbtensor.replay.gaps.code import Code, Scope, called_name, first_operand
from nbtensor.replay.gaps.marks import CLEAN, Marks, at_item, literal_key
from nbtensor.replay.gaps.namespace import ITSELF

_SAME_MEMORY = named("numpy detach cpu view reshape from_numpy from_dlpack as_tensor asarray")
#: Calls whose result is, or holds, a part of their operand and not a copy.
SHARING = _SAME_MEMORY | named("get setdefault items values parameters modules children enumerate zip")


class Variables:
    """The current scope's variables are followed statement by statement, so an assignment clears marks.

    All else goes into tables that only grow. An attribute is known by its name alone, whatever its object.
    """

    scope: Scope

    def __init__(self, code: Code) -> None:
        self._code = code
        self.local: dict[str, Marks] = {}
        self._tables: dict[Hashable, Marks] = {}
        #: Counts the additions to the tables.
        self.revision = 0
        self._classes = {node.name for node in code.nodes if isinstance(node, ast.ClassDef)}
        #: The attributes that the user's classes assign. Any other may be read by library code.
        self._own_attributes = {
            node.attr
            for node in code.nodes
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if self._is_own(node.value)
        }
        #: By scope and name, the expressions that may be the same object as that variable, or hold it.
        self._aliases: dict[tuple[Scope, str], set[ast.expr]] = defaultdict(set)
        for node in code.nodes:
            if isinstance(node, ast.Assign):
                for target in node.targets:
                    self._add_alias(target, node.value)
            elif isinstance(node, ast.For):
                self._add_alias(node.target, node.iter)
            elif isinstance(node, ast.With):
                for item in node.items:
                    if item.optional_vars is not None and called_name(item.context_expr) == "open":
                        self._add_alias(item.optional_vars, item.context_expr)

    def get(self, *key: Hashable) -> Marks:
        return self._tables.get(key, CLEAN)

    def add(self, marks: Marks, *key: Hashable) -> None:
        if not marks <= self.get(*key):
            self._tables[key] = self.get(*key) | marks
            self.revision += 1

    def read(self, name: str) -> Marks:
        owner = self._code.owner(name, self.scope)
        is_global = isinstance(owner, ast.Module)
        marks = self.get("from elsewhere", None if is_global else owner, name)
        if owner is self.scope and name in self.local:
            return marks | self.local[name]
        # A notebook's cells share their globals.
        owners = self._code.modules if is_global else [owner]
        return marks.union(*(self.get("ever", other, name) for other in owners if other is not self.scope))

    def read_global(self, name: str) -> Marks:
        assigned = (self.get("ever", module, name) for module in self._code.modules)
        return self.get("from elsewhere", None, name).union(*assigned)

    def attribute(self, node: ast.Attribute) -> Marks:
        return self.get("attribute", _attribute_key(node))

    def files_behind(self, node: ast.expr) -> set[str]:
        """The expression or, for a file that the code opened, that of its path."""
        name = getattr(node, "id", "")
        nodes = [node, *self._aliases.get((self._code.owner(name, self.scope), name), ())]
        calls = (call for call in nodes if isinstance(call, ast.Call) and called_name(call) == "open")
        opened = (path for call in calls for path in call.args[:1])
        return set(map(ast.unparse, opened)) or {ast.unparse(node)}

    def assign(self, name: str, marks: Marks) -> None:
        owner = self._code.owner(name, self.scope)
        if owner is self.scope:
            self.local[name] = marks
            self.add(marks, "ever", owner, name)
        else:
            self.add(marks, "from elsewhere", None if isinstance(owner, ast.Module) else owner, name)

    def merge(self, other: dict[str, Marks]) -> None:
        """Join another path through the scope to this one."""
        self.local = self.local | {name: marks | self.local.get(name, CLEAN) for name, marks in other.items()}

    def put_into(self, target: ast.expr | None, marks: Marks, seen: frozenset[str] = frozenset()) -> None:
        """The object that `target` gives now holds something with these marks."""
        if not marks or target is None:
            return
        if isinstance(target, ast.Subscript) and called_name(target.value) == "globals":
            self.add(marks, "from elsewhere", None, literal_key(target.slice))
        elif isinstance(target, ast.Subscript):
            self.put_into(target.value, at_item(marks, literal_key(target.slice)), seen)
        elif isinstance(target, ast.Attribute) and self._code.is_own_module(target.value):
            self.add(marks, "from elsewhere", None, target.attr)
            self._put_into_holders(target.attr, marks)
        elif isinstance(target, ast.Attribute):
            self.add(marks, "attribute", _attribute_key(target))
            self._put_into_holders(target.attr, marks)
            if target.attr not in self._own_attributes:
                self.put_into(target.value, at_item(marks, target.attr), seen)
        elif called_name(target) in SHARING:
            self.put_into(_shared_operand(target), at_item(marks), seen)
        elif isinstance(target, ast.Name) and not _is_self(target) and target.id not in seen:
            name, owner = target.id, self._code.owner(target.id, self.scope)
            self.assign(name, self.read(name) | marks)
            self.add(marks, "put into", owner, name)
            if isinstance(owner, ast.Module):
                self._put_into_holders(name, marks)
            for alias in self._aliases.get((owner, name), ()):
                self.put_into(alias, marks if isinstance(alias, ast.Name) else at_item(marks), seen | {name})

    def _put_into_holders(self, name: str, marks: Marks) -> None:
        """The program's globals show which other variables and attributes lead to the same object."""
        for holder, item in self._code.namespace.holders.get(name, ()):
            held = marks if item is ITSELF else at_item(marks, item)
            self.add(held, "from elsewhere", None, holder)
            self.add(held, "attribute", holder)

    def _is_own(self, node: ast.expr) -> bool:
        return _is_self(node) or getattr(node, "id", None) in self._classes

    def _add_alias(self, target: ast.expr, value: ast.expr) -> None:
        scope = self._code.scope_of(target)
        for node in target.elts if isinstance(target, ast.Tuple) else [target]:
            if isinstance(node, ast.Name):
                self._aliases[self._code.owner(node.id, scope), node.id].add(value)
        shared: ast.expr | None = value
        while shared is not None and called_name(shared) in _SAME_MEMORY:
            shared = _shared_operand(shared)
        if isinstance(shared, ast.Name) and isinstance(target, ast.Name | ast.Attribute):
            self._aliases[self._code.owner(shared.id, scope), shared.id].add(target)


def _shared_operand(call: ast.expr) -> ast.expr | None:
    if isinstance(call, ast.Call) and called_name(call) in (
        "from_numpy",
        "from_dlpack",
        "as_tensor",
        "asarray",
    ):
        return next(iter(call.args), None)
    return first_operand(call)


def _attribute_key(node: ast.Attribute) -> str:
    """What a custom function keeps for its backward often has the name of a module's attribute."""
    return f"ctx.{node.attr}" if getattr(node.value, "id", "") == "ctx" else node.attr


def _is_self(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) and node.id in ("self", "cls")

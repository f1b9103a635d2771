"""Finds the user's code that ran no op, and the objects that variables share, from the program's globals.

Such code is on no stack that the tape saw, but may still pass a number on to an op. The search waits for the
first replay, so that recording does not pay for it. It runs none of the user's code.
"""

import gc
import linecache
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise, repeat
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from nbtensor.common.torch_state import custom_op_named
from nbtensor.names.off_tape import CELLS, CONTAINERS, is_own_file, notebook_of
from nbtensor.recording import Op, Pass, Recording, Source, Value
from nbtensor.recording.off_tape import Entrance, Hook
from nbtensor.recording.op_facts import runs_users_code

#: In place of an item's key, where a name leads to the object itself.
ITSELF = object()
#: How many containers deep to search, and how many of a container's items stand for the rest.
_MAX_DEPTH, _MAX_ITEMS = 4, 256
_CALLED_BY_TORCH = ("forward", "backward", "setup_context", "jvp", "__call__")
_MODULE_TABLES = frozenset(vars(nn.Module())) - {"_modules"}

_own_classes: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


class Namespace:
    """An object goes by the nearest variable or attribute that holds it."""

    def __init__(self, recording: Recording) -> None:
        #: The lines of the recording's files, and of those that they lead to.
        self.files = {printed.source.file: printed.lines for printed in recording.printed} | recording.files
        #: By a global's name, the user's functions that it holds.
        self.functions: dict[str, list[CodeType]] = defaultdict(list)
        #: The globals that hold one of the user's own modules.
        self.modules: set[str] = set()
        #: By the `id` of a container or another object that can be written to, its names.
        self.names: dict[int, set[str]] = defaultdict(set)
        #: By the source of a custom op, the user's functions that it runs.
        self.inside: dict[Source | None, list[CodeType]] = defaultdict(list)
        self._held_by: dict[int, set[tuple[str, object]]] = defaultdict(set)
        self._pending: list[tuple[Any, str, object, int]] = []
        self._seen: set[tuple[object, ...]] = set()
        self._add_roots(recording)
        while self._pending:
            self._search(*self._pending.pop())
        #: By name, the other names that lead to the same object, each with the key of the item that does.
        self.holders: dict[str, set[tuple[str, object]]] = defaultdict(set)
        for key, names in self.names.items():
            for name in names:
                self.holders[name] |= {holder for holder in self._held_by[key] if holder[0] != name}

    def _add_roots(self, recording: Recording) -> None:
        for entrance in recording.entrances:
            for frame in entrance.frames:
                if self._is_new(frame.file, id(frame.namespace)):
                    self._add_globals(frame.namespace, _words(self._add_file(frame.file)))
        for before, after in pairwise(recording.entrances):
            for file, lines in cells_between(before, after).items():
                self.files[file] = lines
                self._add_globals(notebook_of(after.frames), _words(lines))
        for hook in hooks_of(recording):
            if hook.code is not None and self._is_new(hook.code.co_filename, hook.code):
                self._add_file(hook.code.co_filename)
                self._add_globals(hook.namespace or {}, _mentions(hook.code))
        for op in filter(runs_users_code, recording.ops):
            if self._is_new(op.source, op.function):
                for function in _functions_inside(op):
                    self.inside[op.source].append(function.__code__)
                    self._pending.append((function, "", None, 1))

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _add_file(self, file: str) -> list[str]:
        if file not in self.files:
            self.files[file] = [line.rstrip("\r\n") for line in linecache.getlines(file)]
        return self.files[file]

    def _add_globals(self, namespace: dict[str, Any], words: frozenset[str]) -> None:
        """Only the variables that the code mentions count, and likewise only those of a module."""
        for name in words.intersection(list(namespace)):
            if not issubclass(type(item := namespace.get(name)), ModuleType):
                self._pending.append((item, name, ITSELF, 0))
            elif _is_own_module(item) and self._is_new(id(item), name, words):
                self.modules.add(name)
                self._add_globals(vars(item), words)

    def _search(self, item: Any, name: str, key: object, depth: int) -> None:
        kind = type(item)
        if depth > _MAX_DEPTH or (not gc.is_tracked(item) and kind is not dict) or issubclass(kind, Tensor):
            return
        if not self._is_new(id(item), name, key):
            return
        if kind is FunctionType:
            self._search_function(item, name, depth)
        elif issubclass(kind, type):
            members = (pair for base in item.__mro__ if _is_own_class(base) for pair in vars(base).items())
            self._add_attributes(members)
        elif issubclass(kind, (*CONTAINERS, tuple)):
            self._note(item, name, key)
            pairs = dict.items(item) if issubclass(kind, dict) else zip(repeat(None), gc.get_referents(item))
            for at, part in list(islice(pairs, _MAX_ITEMS)):
                own_key = at if type(at) in (str, int) else None
                self._pending.append((part, name, own_key if key is ITSELF else key, depth + 1))
        elif _is_own_class(kind) or issubclass(kind, nn.Module | SimpleNamespace):
            self._note(item, name, key)
            self._pending.append((kind, "", None, 0))
            if kind.__dictoffset__:
                self._add_attributes(object.__getattribute__(item, "__dict__").items())
        elif callable(item) or kind is property:  # a method or a wrapper
            held = (part for part in gc.get_referents(item) if type(part) is FunctionType)
            self._pending += [(part, name, key, depth + 1) for part in held]
            if kind is MethodType:
                self._pending.append((item.__self__, "", None, depth + 1))

    def _search_function(self, function: FunctionType, name: str, depth: int) -> None:
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        held = [(part, free) for free, cell in cells for part in gc.get_referents(cell)]
        if not is_own_file(code.co_filename):  # it may wrap one of the user's
            self._pending += [(part, name, None, depth + 1) for part, _ in held if type(part) is FunctionType]
            return
        self.functions[name].append(code)
        self._add_file(code.co_filename)
        self._add_globals(function.__globals__, _mentions(code))
        self._pending += [(part, free, ITSELF, 0) for part, free in held]

    def _add_attributes(self, attributes: Iterable[tuple[str, Any]]) -> None:
        for name, item in list(attributes):
            if name == "_modules":
                self._pending += [(child, "", None, 0) for child in item.values()]
            elif name not in _MODULE_TABLES and (callable(item) or not name.startswith("__")):
                self._pending.append((item, name, ITSELF, 0))

    def _note(self, item: Any, name: str, key: object) -> None:
        if name and not issubclass(type(item), tuple | nn.Module):
            self._held_by[id(item)].add((name, key))
            if key is ITSELF:
                self.names[id(item)].add(name)


def hooks_of(recording: Recording) -> set[Hook]:
    parts: list[Value | Pass] = [*recording.values, *recording.passes]
    return {hook for part in parts for hook in part.hooks}


def cells_between(before: Entrance, after: Entrance) -> dict[str, list[str]]:
    """The notebook's cells that ran after one entrance's cell and before the other's, each under a name."""
    cells = notebook_of(after.frames).get(CELLS, []) if before.cells else []
    numbers = range(before.cells, min(after.cells - 1, len(cells)))
    return {f"In [{number}]": cells[number].splitlines() for number in numbers}


def _functions_inside(op: Op) -> Iterator[FunctionType]:
    """Those of its class, or that it was given, as a checkpoint is."""
    custom = custom_op_named("::".join(op.function.removeprefix("torch.ops.").split(".")[:2]))
    level: list[Any] = [op.call, *op.args, *op.kwargs.values(), custom]
    seen: set[int] = set()
    for _ in range(2 * _MAX_DEPTH):
        below: list[Any] = []
        for item in level:
            kind = type(item)
            if id(item) in seen or issubclass(kind, Tensor | ModuleType | Value):
                continue
            seen.add(id(item))
            if kind is FunctionType and is_own_file(item.__code__.co_filename):
                yield item
            elif kind is FunctionType:
                below += gc.get_referents(*item.__closure__ or ())
            elif issubclass(kind, type):
                own = [vars(base) for base in item.__mro__ if _is_own_class(base)]
                below += [members.get(name) for members in own for name in _CALLED_BY_TORCH]
            elif issubclass(kind, nn.Module):
                below += map(type, item.modules())
            elif callable(item) or kind in (dict, tuple, classmethod):
                below += gc.get_referents(item)[:_MAX_ITEMS]
        level = below


def _mentions(code: CodeType) -> frozenset[str]:
    inner = (_mentions(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(*inner)


def _words(lines: list[str]) -> frozenset[str]:
    return frozenset(re.findall(r"[^\W\d]\w*", "\n".join(lines)))


def _is_own_module(module: Any) -> bool:
    file = vars(module).get("__file__")
    return is_own_file(file) if isinstance(file, str) else vars(module).get("__name__") == "__main__"


def _is_own_class(kind: type) -> bool:
    """Its module may be gone, as after `runpy` or `exec`, so the files of its methods count too."""
    if kind not in _own_classes:
        module = sys.modules.get(kind.__module__)
        members = [m.__func__ if type(m) in (staticmethod, classmethod) else m for m in vars(kind).values()]
        files = (member.__code__.co_filename for member in members if type(member) is FunctionType)
        has_own_method = any(is_own_file(file) and file != "<string>" for file in files)
        _own_classes[kind] = has_own_method or (module is not None and _is_own_module(module))
    return _own_classes[kind]

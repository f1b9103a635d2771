"""The user's expression for a tensor or module from outside the block. No code of theirs is run."""

import ast
import inspect
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any, TypeGuard

from torch import Tensor, nn

from nbtensor.names.frames import calling_frames, is_users, user_caller, variables
from nbtensor.names.syntax import File, Places

#: A frame's local and global variables.
Namespaces = tuple[dict[str, Any], dict[str, Any]]

_UNKNOWN = object()
#: A longer list is not searched, since a whole data set may be passed to every call of a loop.
_MAX_LIST_LENGTH = 1024


class OriginalName(str):
    """The name that a tensor had first. The call that used it knew it as `alias`, which finds it too."""

    alias: str


class Operands:
    """Names the arguments of the call that the program is now making."""

    __slots__ = ("_block", "_known", "_places", "_unknown")

    def __init__(self, block: FrameType | None, places: Places) -> None:
        self._block, self._places = block, places
        self._known: dict[int, str] | None = None

    def name(self, tensor: Tensor) -> str:
        if self._known is None:
            found = []
            if (frame := user_caller(self._block)) is not None:
                local = variables(frame)
                for name in self._places.find(frame.f_code, frame.f_lasti).variables:
                    if (local if name in local else frame.f_globals).get(name) is tensor:
                        return self._original(name, tensor, frame, local)
                found = list(_frame_operands(frame, local, self._places))
            self._known = {
                id(operand): text for text, operand in reversed(found) if isinstance(operand, Tensor)
            }
            self._unknown = [text for text, operand in found if operand is _UNKNOWN]
        if (known := self._known.get(id(tensor))) is not None:
            frame = user_caller(self._block) if known.isidentifier() else None
            return self._original(known, tensor, frame, variables(frame)) if frame else known
        variable = self._variable(tensor) if len(self._unknown) != 1 else None
        if variable is None and self._unknown:
            return self._unknown.pop(0) if len(self._unknown) > 1 else self._unknown[0]
        return variable or "tensor"

    def _original(self, name: str, tensor: Tensor, frame: FrameType, local: dict[str, Any]) -> str:
        """Follow a variable back through assignments like `h = w`, and out through calls that passed it."""
        best = self._unaliased(name, tensor, frame, local)
        caller: FrameType | None = frame
        is_passed = _is_argument(best, frame)
        while is_passed and (caller := user_caller(self._block, caller)) is not None:
            local = variables(caller)
            texts = [text for text, found in _frame_operands(caller, local, self._places) if found is tensor]
            # `params[0]` says less than the argument's own name. A decorator passes on `args[0]`.
            if plain := next((text for text in texts if "[" not in text), None):
                best = self._unaliased(plain, tensor, caller, local)
                is_passed = _is_argument(best, caller)
            else:
                is_passed = any(_is_argument(text.partition("[")[0], caller) for text in texts)
        if best == name:
            return name
        original = OriginalName(best)
        original.alias = name
        return original

    def _unaliased(self, name: str, tensor: Tensor, frame: FrameType, local: dict[str, Any]) -> str:
        aliases, chain = self._places.find(frame.f_code, frame.f_lasti).file.aliases, [name]
        for later in chain:
            for earlier in aliases.get(later, ()):
                if earlier not in chain and local.get(earlier, frame.f_globals.get(earlier)) is tensor:
                    chain.append(earlier)
        return chain[-1]

    def _variable(self, tensor: Tensor) -> str | None:
        """Any caller's variable that holds the tensor, which finds an optimiser's state in torch's frames."""
        for frame in sorted(calling_frames(self._block), key=lambda frame: not is_users(frame)):
            for name, variable in variables(frame).items():
                if variable is tensor and name not in ("self", "input") and not name.startswith("_"):
                    return name
        return None


def _is_argument(name: str, frame: FrameType) -> bool:
    code = frame.f_code
    starred = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    return name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


def name_model(module: nn.Module, block: FrameType | None, places: Places) -> tuple[nn.Module, str]:
    """The outermost module in the callers' frames that holds this one, and its variable or else its class."""
    frame = None
    while (frame := user_caller(block, frame)) is not None:
        local = variables(frame)
        owner = local.get("self")
        if _holds(owner, module):
            module = owner
            continue
        place = places.find(frame.f_code, frame.f_lasti)
        if place.callee and (local if place.callee in local else frame.f_globals).get(place.callee) is module:
            return module, place.callee
        # In `for layer in layers`, prefer `layers[0]` to `layer`, which would name every module alike.
        for text, operand in _frame_operands(frame, local, places, with_loops=True):
            if _holds(operand, module) and not text.startswith("args["):  # a decorator's `*args`
                return operand, text
    return module, type(module).__name__


def _holds(owner: Any, module: nn.Module) -> TypeGuard[nn.Module]:
    return owner is module or (isinstance(owner, nn.Module) and id(module) in map(id, owner.modules()))


def _frame_operands(
    frame: FrameType, local: dict[str, Any], places: Places, with_loops: bool = False
) -> Iterator[tuple[str, Any]]:
    """The text and value of each operand of the expression that the frame is running."""
    place = places.find(frame.f_code, frame.f_lasti)
    if place.node is not None:
        scope = local, frame.f_globals
        for outer in place.file.around(place.node) if with_loops else ():
            if isinstance(outer, ast.For):
                yield from _operands(outer.iter, place.file, scope, whole=True)
        yield from _operands(place.node, place.file, scope, whole=True)


def _operands(node: ast.AST, file: File, scope: Namespaces, whole: bool = False) -> Iterator[tuple[str, Any]]:
    if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)):
        text, value = _evaluate(node, file, scope)
        if isinstance(value, nn.Module) and not isinstance(node, ast.Name):  # `model` in `model.blocks[1]`
            yield from (found for found in _operands(node.value, file, scope) if _holds(found[1], value))
        if value is _UNKNOWN and whole:  # `x.T` or `x[i]`, which is the op itself
            for child in ast.iter_child_nodes(node):
                yield from _operands(child, file, scope)
        else:
            yield from _items(text, value)
    elif isinstance(node, ast.Call) and whole:
        if isinstance(node.func, ast.Attribute):
            yield from _operands(node.func.value, file, scope)
        for child in node.func, *node.args, *node.keywords:
            for text, value in _operands(child, file, scope):
                if child is not node.func or value is not _UNKNOWN:
                    yield text, value
    elif isinstance(node, (ast.Call, ast.ListComp)):
        yield file.text(node), _UNKNOWN
    elif whole or not isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Lambda)):
        for child in ast.iter_child_nodes(node):
            yield from _operands(child, file, scope, whole and child is getattr(node, "target", None))


def _items(text: str, value: Any, depth: int = 2) -> Iterator[tuple[str, Any]]:
    yield text, value
    if depth and isinstance(value, (list, tuple, dict)):
        if len(value) > _MAX_LIST_LENGTH:
            yield f"{text}[…]", _UNKNOWN
            return
        for key, item in dict.items(value) if isinstance(value, dict) else enumerate(value):
            if isinstance(item, (Tensor, nn.Module, list, tuple, dict)) and isinstance(key, (int, str)):
                yield from _items(f"{text}[{key!r}]", item, depth - 1)


def _evaluate(node: ast.expr, file: File, scope: Namespaces) -> tuple[str, Any]:
    if isinstance(node, ast.Name):
        local, outer = scope
        return node.id, (local if node.id in local else outer).get(node.id, _UNKNOWN)
    if isinstance(node, ast.Constant):
        return file.text(node), node.value
    if isinstance(node, ast.Attribute):
        text, owner = _evaluate(node.value, file, scope)
        return f"{text}.{node.attr}", _attribute(owner, node.attr)
    if isinstance(node, ast.Subscript):
        (text, owner), (key_text, key) = (_evaluate(part, file, scope) for part in (node.value, node.slice))
        if isinstance(key, (int, str)) and (item := _item(owner, key)) is not _UNKNOWN:
            # `weights[i]` would give every turn of a loop the same name.
            return f"{text}[{key_text if isinstance(node.slice, ast.Constant) else repr(key)}]", item
    return file.text(node), _UNKNOWN


def _attribute(owner: Any, name: str) -> Any:
    if owner is _UNKNOWN:
        return _UNKNOWN
    if type(owner) is ModuleType:
        return vars(owner).get(name, _UNKNOWN)
    if isinstance(owner, nn.Module):
        for members in owner._parameters, owner._buffers, owner._modules:
            if name in members:
                return members[name]
    if isinstance(owner, tuple) and name in getattr(type(owner), "_fields", ()):
        return getattr(owner, name)
    value = inspect.getattr_static(owner, name, _UNKNOWN)
    return _UNKNOWN if inspect.isdatadescriptor(value) else value


def _item(owner: Any, key: int | str) -> Any:
    if isinstance(owner, nn.Module):
        return _attribute(owner, str(key))
    if isinstance(owner, dict):
        return dict.get(owner, key, _UNKNOWN)
    if isinstance(owner, (list, tuple)) and isinstance(key, int) and -len(owner) <= key < len(owner):
        return owner[key]
    return _UNKNOWN

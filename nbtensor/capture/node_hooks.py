"""A light way to hook a node. Making torch's own table and handle takes as long as a small op."""

from types import MethodType
from typing import Any
from weakref import ref

from torch.autograd.function import _HookMixin

# Torch's handles count from 0.
_KEY = -1


class _Table(dict[int, Any]):
    """A node's hooks. Unlike a plain `dict` it takes the weak reference that a later hook's handle needs."""

    __slots__ = ("__weakref__",)


class Handles(list[Any]):
    """Their hooks go when the list does. That of a light hook is a weak reference to its table."""

    def __del__(self) -> None:
        for handle in self:
            if type(handle) is not ref:
                handle.remove()
            elif (table := handle()) is not None:
                table.pop(_KEY, None)


def lighten(_: object) -> Any:
    """Stands in for the function that a node calls to register a hook. Ours are those bound to a number."""

    def register(table: Any, hook: Any) -> Any:
        if table is None and type(hook) is MethodType and type(hook.__self__) is int:
            table = _Table()
            table[_KEY] = hook
            return table, ref(table)
        return _HookMixin._register_hook(table, hook)

    return staticmethod(register)

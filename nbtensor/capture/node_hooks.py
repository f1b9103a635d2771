"""A light way to hook a node. Making torch's own table and handle takes as long as a small op."""

import weakref
from types import MethodType
from typing import Any

from torch.autograd.function import _HookMixin

# Torch's handles count from 0.
_KEY = -1


class _Table(dict[int, Any]):
    """A node's hooks. Unlike a plain `dict` it takes the weak reference that a later hook's handle needs."""

    __slots__ = ("__weakref__",)


class _Handle(weakref.ref[_Table]):
    __slots__ = ()

    def remove(self) -> None:
        if (table := self()) is not None:
            table.pop(_KEY, None)


class Handles(list[Any]):
    """Their hooks go when the list does."""

    def __del__(self) -> None:
        for handle in self:
            handle.remove()


def lighten(_: object) -> Any:
    """Stands in for the function that a node calls to register a hook. Ours are those bound to a number."""

    def register(table: Any, hook: Any) -> Any:
        if table is None and type(hook) is MethodType and type(hook.__self__) is int:
            table = _Table()
            table[_KEY] = hook
            return table, _Handle(table)
        return _HookMixin._register_hook(table, hook)

    return staticmethod(register)

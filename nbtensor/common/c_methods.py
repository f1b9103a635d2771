"""Patches a class method that is written in C, so that an alias made earlier is patched too.

After `square = Square.apply`, no attribute of a class leads to `square`. But it shares one entry of its
type's method table with every other alias, and Python reads the C function from there at each call.
"""

import ctypes
import os
from collections.abc import Callable
from ctypes import PYFUNCTYPE, c_char_p, c_int, c_void_p, py_object, pythonapi
from types import BuiltinMethodType
from typing import Any

from nbtensor.common.patching import Patch

# From Python's stable ABI: METH_VARARGS | METH_KEYWORDS | METH_CLASS, and Py_tp_descr_get.
_CLASS_METHOD_WITH_KEYWORDS = 0x13
_GET_SLOT = 54

#: Takes the class, the arguments and the keyword arguments.
ClassMethod = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class _PyMethodDef(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", c_int))


class _TableEntry:
    """Holds an entry's C function as an ordinary attribute, which `Patches` can replace and restore."""

    def __init__(self, entry: _PyMethodDef) -> None:
        vars(self).update(entry=entry, function=entry.function)

    def __setattr__(self, name: str, address: int) -> None:
        setattr(vars(self)["entry"], name, address)
        vars(self)[name] = address


def class_method_patches(method: Any, replace: Callable[[ClassMethod], ClassMethod]) -> list[Patch]:
    """Patches that send each call of `method`, on any subclass, to `replace(original)`.

    The class must have a metaclass written in Python. The list is empty if the method is not laid out as
    expected.

    The table needs a C function, and a ctypes callback cannot raise. So it gets the one by which Python calls
    a `__get__`. That takes the same three arguments, and hands them to the `__get__` of the metaclass.
    """
    entry = _entry_of(method)
    if entry is None:
        return []
    original = PYFUNCTYPE(py_object, py_object, py_object, py_object)(entry.function)

    def call_original(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        return original(py_object(cls), py_object(args), py_object(kwargs) if kwargs else py_object())

    replacement = replace(call_original)

    def get(cls: Any, args: Any, kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        if isinstance(kwargs, type):  # a true `__get__`: the class is being read as another's attribute
            return cls
        return replacement(cls, args, kwargs or {})

    slot_of = PYFUNCTYPE(c_void_p, py_object, c_int)(("PyType_GetSlot", pythonapi))
    calls_get = slot_of(type("Descriptor", (), {"__get__": get}), _GET_SLOT)
    return [
        (type(method.__self__), "__get__", lambda _: get),
        (_TableEntry(entry), "function", lambda _: calls_get),
    ]


def _entry_of(method: Any) -> _PyMethodDef | None:
    if type(method) is not BuiltinMethodType:
        return None
    # The entry's address is the first field after the object's header.
    entry = ctypes.POINTER(_PyMethodDef).from_address(id(method) + object.__basicsize__).contents
    function = PYFUNCTYPE(c_void_p, py_object)(("PyCFunction_GetFunction", pythonapi))(method)
    expected = entry.function == function and entry.flags == _CLASS_METHOD_WITH_KEYWORDS
    return entry if expected and _is_writable(entry) else None


def _is_writable(entry: _PyMethodDef) -> bool:
    """Have the system write the same bytes back. It reports read-only memory, where our write would crash."""
    read, write = os.pipe()
    with open(read, "rb", buffering=0) as source, open(write, "wb", buffering=0) as sink:
        sink.write(bytes(entry))
        try:
            source.readinto(entry)
        except OSError:
            return False
    return True

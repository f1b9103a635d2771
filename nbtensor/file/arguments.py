"""An op's arguments as JSON, and back."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbtensor.file.constants import constant_name, constant_named
from nbtensor.file.schema import Argument, Compound, Constant, Reference
from nbtensor.file.tensors import TensorTable
from nbtensor.recording.graph import Value

_MAX_DEPTH = 32


class Unsaved:
    """A placeholder for an argument that could not be saved. Its subclass has that argument's class name."""


@lru_cache(maxsize=256)
def _unsaved(name: str) -> Unsaved:
    placeholder: Unsaved = type(name, (Unsaved,), {})()
    return placeholder


_COMPOUNDS: dict[str, Callable[[list[Any]], Any]] = {
    "list": list,
    "tuple": tuple,
    "size": torch.Size,
    "dict": lambda items: dict(zip(items[::2], items[1::2], strict=True)),
    "slice": lambda items: slice(*items),
    "range": lambda items: range(*items),
    "complex": lambda items: complex(*items),
}
_CONSTANTS: dict[str, Callable[[str], Any]] = {
    "float": float,
    "ellipsis": lambda _: ...,
    "dtype": lambda text: constant_named(torch.dtype, text),
    "layout": lambda text: constant_named(torch.layout, text),
    "memory_format": lambda text: constant_named(torch.memory_format, text),
    "device": torch.device,
    "object": _unsaved,
}


def encode(argument: Any, tensors: TensorTable) -> Argument:
    def each(*items: Any) -> list[Argument]:
        return [encode(item, tensors) for item in items]

    match argument:
        case Value():
            return Reference("value", argument.index)
        case None | bool():
            return argument
        case int():
            return int(argument)
        case float():
            return float(argument) if math.isfinite(argument) else Constant("float", str(float(argument)))
        case str():
            return str.__str__(argument)
        case complex():
            return Compound("complex", each(argument.real, argument.imag))
        case list():
            return Compound("list", each(*argument))
        case tuple():
            return Compound("size" if isinstance(argument, torch.Size) else "tuple", each(*argument))
        case dict():
            return Compound("dict", each(*(part for pair in argument.items() for part in pair)))
        case slice():
            return Compound("slice", each(argument.start, argument.stop, argument.step))
        case range():
            return Compound("range", each(argument.start, argument.stop, argument.step))
        case torch.dtype() | torch.device() | torch.layout() | torch.memory_format():
            return Constant(type(argument).__name__, constant_name(argument))  # type: ignore[arg-type]
        case Tensor() if not argument.is_meta:
            return Reference("tensor", tensors.add(argument))
        case np.ndarray() | np.generic() if argument.dtype.char in "?bBhHiIlLqQefdFD":
            index = tensors.add(torch.from_numpy(np.array(argument, dtype=argument.dtype.str[1:])))
            return Reference("numpy-array" if isinstance(argument, np.ndarray) else "numpy-scalar", index)
    return Constant("ellipsis") if argument is ... else Constant("object", type(argument).__name__)


def decode(argument: Argument, values: Sequence[Value], tensors: Sequence[Tensor], depth: int = 0) -> Any:
    if depth > _MAX_DEPTH:
        raise ValueError(f"an argument is nested more than {_MAX_DEPTH} deep")
    match argument:
        case Reference("value", index):
            return values[index]
        case Reference("tensor", index):
            return tensors[index]
        case Reference(to, index):
            return tensors[index].numpy()[() if to == "numpy-scalar" else ...]
        case Constant(kind, text):
            return _CONSTANTS[kind](text)
        case Compound(kind, items):
            return _COMPOUNDS[kind]([decode(item, values, tensors, depth + 1) for item in items])
    return argument

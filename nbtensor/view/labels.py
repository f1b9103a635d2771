"""The labels of an op's node."""

import inspect
from functools import cache
from typing import Any

import torch

from nbtensor.common.words import shorten
from nbtensor.recording import Op, Value
from nbtensor.recording.op_facts import named
from nbtensor.recording.turns import turn_name

_SYMBOLS = {"add": "+", "sub": "−", "mul": "×", "div": "÷", "pow": "**", "matmul": "@"}
_SYMBOLS |= {"gt": ">", "ge": "≥", "lt": "<", "le": "≤", "eq": "==", "ne": "≠"}
_SYMBOLS |= {"add_": "+=", "sub_": "−=", "mul_": "×=", "div_": "÷="}
#: Arguments that say where a result lives, which the inspector shows anyway.
_HIDDEN_KEYWORDS = {"requires_grad", "device", "out", "_stacklevel"}
#: Their second argument is a dimension. Left bare on a card, it would read as one more of the numbers.
_TAKE_DIM = named("""
    softmax log_softmax logsumexp sum mean std var prod cumsum cumprod max min amax amin argmax argmin
    cat stack unbind squeeze unsqueeze
""")
_MAX_ITEMS = 8


def op_labels(op: Op) -> tuple[str, str]:
    """What the op does, and its constants. Arithmetic has them in place: `1 - x` is "1 −"."""
    if op.kind == "torch" and op.name in _SYMBOLS and len(op.args) == 2 and not op.kwargs:
        left, right = ("" if isinstance(arg, Value) else _constant(arg) for arg in op.args)
        return f"{left} {_SYMBOLS[op.name]} {right}".strip(), ""
    indexing = op.name in ("getitem", "setitem", "__getitem__", "__setitem__") and len(op.args) > 1
    if indexing:
        index = op.args[1] if isinstance(op.args[1], tuple) else (op.args[1],)
        assigned = "".join(f" = {_constant(arg)}" for arg in op.args[2:] if not isinstance(arg, Value))
        return op.name, shorten(f"[{', '.join(map(_constant, index))}]{assigned}")
    shown = [_constant(arg) for arg in op.args[:_MAX_ITEMS] if _is_constant(arg)]
    if op.kind == "torch" and op.name in _TAKE_DIM and len(op.args) == 2 and type(op.args[1]) is int:
        shown[-1] = f"dim={shown[-1]}"
    return op.name, shorten(", ".join(shown + _keywords(op, constants_only=True)))


def call_text(op: Op, most: int = 160) -> str:
    arguments = [_constant(arg) for arg in op.args[:_MAX_ITEMS]] + ["…"] * (len(op.args) > _MAX_ITEMS)
    return shorten(f"{op.name}({', '.join(arguments + _keywords(op, constants_only=False))})", most)


def _keywords(op: Op, *, constants_only: bool) -> list[str]:
    defaults = _defaults(op.name) if op.function.startswith("torch.nn.functional.") else frozenset()
    written = (
        f"{name}={_constant(arg)}"
        for name, arg in op.kwargs.items()
        if name not in _HIDDEN_KEYWORDS and (_is_constant(arg) or not constants_only)
    )
    return [text for text in written if text not in defaults]


@cache
def _defaults(name: str) -> frozenset[str]:
    """The functions of torch.nn.functional pass every default on to a tape, as if the user had written it."""
    function = getattr(torch.nn.functional, name, None)
    parameters = inspect.signature(function).parameters.values() if inspect.isfunction(function) else ()
    return frozenset(f"{parameter.name}={_constant(parameter.default)}" for parameter in parameters)


def _is_constant(argument: Any) -> bool:
    if isinstance(argument, list | tuple):
        return not any(isinstance(item, Value) for item in argument)
    return argument is not None and not isinstance(argument, Value)


def _constant(argument: Any, depth: int = 0) -> str:
    match argument:
        case Value():
            return turn_name(argument)
        case float():
            return f"{argument:.6g}"
        case slice():
            parts = [argument.start, argument.stop, *([] if argument.step is None else [argument.step])]
            return ":".join("" if part is None else _constant(part) for part in parts)
        case list() | tuple():
            items = [_constant(item, depth + 1) for item in argument[: _MAX_ITEMS if depth < 2 else 0]]
            inner = ", ".join(items + ["…"] * (len(argument) > len(items)))
            return f"[{inner}]" if isinstance(argument, list) else f"({inner})"
        case torch.dtype() | torch.device() | torch.layout() | torch.memory_format():
            return str(argument).removeprefix("torch.")
        case None | int() | complex() | str():
            return shorten(repr(argument), 40)
    # Any other object's repr is the user's code, which displaying a tape must not run.
    return "..." if argument is Ellipsis else type(argument).__name__

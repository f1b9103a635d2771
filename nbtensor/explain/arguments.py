"""Matches a recorded call to a rule's parameters."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbtensor.common.nests import leaves, map_leaves
from nbtensor.explain.registry import Rule
from nbtensor.recording import Op, Value

#: Other keywords that torch accepts for a rule's parameter.
SYNONYMS = {
    "x": ("input", "self", "tensor", "x1", "input1", "A"),
    "other": ("x2", "input2"),
    "left": ("input", "mat1", "batch1", "mat"),
    "right": ("other", "mat2", "batch2", "vec", "vec2", "tensor"),
    "dim": ("axis",),
    "keepdim": ("keepdims",),
}

#: Keywords that make no difference to a derivative.
IGNORED = {"inplace", "dtype", "memory_format", "_stacklevel"}

_AFFINE = "weight bias running_mean running_var"
#: Functions that share a name, and so a rule, with one that takes its arguments in another order.
ORDERS = {
    "torch.Tensor.where": "x condition other",
    "torch.embedding": "weight x padding_idx scale_grad_by_freq sparse",
    "torch.batch_norm": f"x {_AFFINE} training momentum eps cudnn_enabled",
    "torch.instance_norm": f"x {_AFFINE} use_input_stats momentum eps cudnn_enabled",
}


@dataclass(frozen=True, slots=True)
class Slot:
    """One use of a value as an argument. `x * x` has two."""

    position: int
    value: Value


def bind(rule: Rule, op: Op) -> dict[str, Any] | None:
    """Return each parameter's argument, with slots for tensors, or None if the call does not fit."""
    args, kwargs = _with_slots(op)
    if op.function in ORDERS and rule.built_in:
        args, kwargs = (), dict(zip(ORDERS[op.function].split(), args, strict=False)) | kwargs
    parameters = rule.call_signature.parameters
    for name, synonyms in SYNONYMS.items():
        for synonym in synonyms:
            if name in parameters and synonym in kwargs and synonym not in parameters:
                kwargs[name] = kwargs.pop(synonym)
    kwargs = {
        key: item
        for key, item in kwargs.items()
        if key in parameters or not (item is None or (key in IGNORED and op.kind == "torch"))
    }
    try:
        bound = rule.call_signature.bind(*args, **kwargs)
    except TypeError:
        return None
    bound.apply_defaults()
    return dict(bound.arguments)


def call(function: Callable[..., Any], signature: inspect.Signature, arguments: dict[str, Any]) -> Any:
    """Call `function` with those of `arguments` that it names."""
    bound = signature.bind_partial()
    bound.arguments.update({name: arguments[name] for name in signature.parameters})
    return function(*bound.args, **bound.kwargs)


def count_given(op: Op) -> int:
    """How many of `op.inputs` were arguments. The rest, such as the base of a written view, were not."""
    return len(leaves((op.args, op.kwargs), Value))


def _with_slots(op: Op) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The op's `args` and `kwargs`, with each value replaced by the slot for that use of it."""
    free: dict[Value, list[int]] = {}
    for position in reversed(range(len(op.inputs))):
        free.setdefault(op.inputs[position], []).append(position)

    def slot(value: Value) -> Slot:
        return Slot(free[value].pop() if free.get(value) else -1, value)

    return map_leaves(op.args, Value, slot), map_leaves(op.kwargs, Value, slot)

"""Finds the value that a name or a tensor stands for."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches

from torch import Tensor

from nbtensor.recording.graph import Op, Value
from nbtensor.recording.timeline import Recording


def by_name(recording: Recording, name: str) -> Value:
    """A parameter is also found by its path without the model's own name."""
    names = recording.names
    value = names.get(name)
    if value is None:
        owned = (v for v in reversed(names.values()) if v.kind in ("parameter", "buffer"))
        value = next((v for v in owned if v.name.partition(".")[2] == name), None)
    if value is None:
        advice = _advice(recording, get_close_matches(name, names, n=3, cutoff=0.5))
        raise KeyError(f"No value named {name!r} is on the tape. {advice}")
    return newest(recording, value)


def names_like(recording: Recording, tensor: Tensor) -> str:
    """A sentence that names the values which somebody who asks for this tensor may have meant."""
    shape = None if tensor.is_nested else tensor.shape
    return _advice(recording, [name for name, value in recording.names.items() if value.shape == shape])


def _advice(recording: Recording, nearest: list[str]) -> str:
    names = (nearest or list(recording.names))[-3:]
    return f"Nearest names: {', '.join(map(repr, names))}." if names else "The tape is empty."


def newest(recording: Recording, value: Value) -> Value:
    """The tensor's newest state, except that a parameter's is the newest that a forward pass used.

    After an optimiser's step, that is the state that has the gradient.
    """
    while value.next is not None:
        value = value.next
    if value.previous is None or value.kind not in ("parameter", "leaf"):
        return value
    states = set(_history(value))
    for op in reversed(recording.ops):
        for position, used in enumerate(op.inputs):
            if used in states and (position in op.differentiable or _is_inference(op)):
                return used
    return value


def _is_inference(op: Op) -> bool:
    return bool(op.module) and all(
        output.previous is None or output.kind != "parameter" for output in op.outputs
    )


def downstream(recording: Recording, starts: Iterable[Value]) -> set[Value]:
    """Every state of these tensors, and each value that autograd connects to one of them."""
    reached = {state for start in starts for state in _history(start)}
    for op in recording.ops:
        if any(op.inputs[position] in reached for position in op.differentiable):
            reached.update(op.outputs)
    return reached


def _history(value: Value | None) -> Iterator[Value]:
    while value is not None:
        yield value
        value = value.previous


def has_only_shapes(recording: Recording) -> bool:
    """Whether a tape has no numbers at all, as a traced one has not."""
    return bool(recording.values) and all(value.kept is None for value in recording.values)


def why_missing(value: Value, traced: bool) -> str:
    """Why a tape lacks a value's numbers, or its gradient's. `traced` is what `has_only_shapes` says."""
    return "no data" if traced or value.device.type == "meta" else "not kept"

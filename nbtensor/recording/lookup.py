"""Finds the value that a name, a tensor or a module's path stands for."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches

from torch import Tensor, nn

from nbtensor.common.elements import is_inexact
from nbtensor.recording.graph import Group, Op, Value
from nbtensor.recording.op_facts import enclosing
from nbtensor.recording.timeline import Recording
from nbtensor.recording.turns import by_turn_name


def by_name(recording: Recording, name: str) -> Value:
    """The newest value with this name, or else the main output of the module with this path."""
    if value := by_turn_name(recording, name):
        return value
    found = full_name(recording, name)
    if found in recording.names:
        return newest(recording, recording.names[found])
    return module_outputs(recording, [found])[-1]


def all_by_name(recording: Recording, name: str) -> list[Value]:
    if value := by_turn_name(recording, name):
        return [value]
    found = full_name(recording, name)
    if found not in recording.names:
        return module_outputs(recording, [found])
    last = by_name(recording, found)
    return [value for value in recording.values if value.name == found or value is last]


def full_name(recording: Recording, name: str) -> str:
    """A key of `recording.names`, or a module's path. A path may be shortened to any tail that is unique.

    Without only the model's own name, a parameter is that of the newest model that has it.
    """
    names, paths = recording.names, module_calls(recording)
    if name in names or name in paths:
        return name
    owned = [path for path, value in names.items() if value.kind in ("parameter", "buffer")]
    if found := [path for path in owned if path.partition(".")[2] == name]:
        return found[-1]
    found = [path for path in paths if path.partition(".")[2] == name]
    found = found or [path for path in (*paths, *owned) if path.endswith(f".{name}")]
    if len(found) > 1:
        listed = ", ".join(map(repr, found[:3])) + ", …" * (len(found) > 3)
        raise KeyError(f"{len(found)} paths end in {name!r}: {listed}. Give more of the one that you mean.")
    if not found:
        advice = _advice(recording, get_close_matches(name, [*names, *paths], n=3, cutoff=0.5))
        raise KeyError(f"No value named {name!r} is on the tape. {advice}")
    return found[0]


def paths_of(recording: Recording, module: nn.Module) -> list[str]:
    """The paths by which the tape knows a module. Never an empty list."""
    if not (paths := recording.find_module(module)):
        cause = "A loaded tape knows modules only by path." if recording.loaded else "The block never ran it."
        raise KeyError(f"This {type(module).__name__} is not on the tape. {cause}")
    return paths


def module_calls(recording: Recording) -> dict[str, list[Group]]:
    """By path, the calls of each module that the tape knows. One that was never called has none."""
    return recording.cached(_module_calls)


def _module_calls(recording: Recording) -> dict[str, list[Group]]:
    calls: dict[str, list[Group]] = {path: [] for path in recording.modules}
    for group in recording.groups:
        if group.kind == "module":
            calls.setdefault(group.name, []).append(group)
    return calls


def module_outputs(recording: Recording, paths: list[str]) -> list[Value]:
    """The main output of each call of the module that goes by these paths, in order. Never an empty list."""
    calls = [group for path in dict.fromkeys(paths) for group in module_calls(recording).get(path, ())]
    calls.sort(key=lambda group: group.index)
    if not (outputs := list(filter(None, map(main_output, calls)))):
        cause = "returned no tensor" if calls else "ran no op of its own in the block"
        raise KeyError(f"The module {paths[0]!r} {cause}, so it has no output on the tape.")
    return outputs


def main_output(group: Group) -> Value | None:
    """What a module's call is for: the logits, and not the loss, the cache or an input that it hands back."""

    def rank(value: Value) -> tuple[bool, ...]:
        is_own = value.op is not None and group in enclosing(value.op)
        return is_own, is_inexact(value.dtype), value.requires_grad, bool(value.shape)

    return max(group.outputs, key=rank, default=None)


def states(value: Value) -> list[Value]:
    """Every state of this value's tensor, in order."""
    while value.next is not None:
        value = value.next
    return list(_history(value))[::-1]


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
    return bool(recording.values) and all(v.kept is None and not v.uninitialised for v in recording.values)


def shows_axis_names(recording: Recording) -> bool:
    """False for a tape of scalars and vectors, whose axes need no names to be told apart, unless given."""
    return bool(recording.declarations) or recording.cached(_has_matrices)


def _has_matrices(recording: Recording) -> bool:
    return any(len(value.shape) > 1 for value in recording.values)


def why_missing(value: Value, traced: bool) -> str:
    """Why a tape lacks a value's numbers, or its gradient's. `traced` is what `has_only_shapes` says."""
    return "no data" if traced or value.device.type == "meta" else "not kept"

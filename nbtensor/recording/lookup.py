"""Finds the value that a name or a tensor stands for."""

from difflib import get_close_matches

from nbtensor.recording.graph import Op, Value
from nbtensor.recording.timeline import Recording


def by_name(recording: Recording, name: str) -> Value:
    """A parameter also answers to its path without the model's own name."""
    names = recording.names
    value = names.get(name)
    if value is None:
        owned = (v for v in reversed(names.values()) if v.kind in ("parameter", "buffer"))
        value = next((v for v in owned if v.name.partition(".")[2] == name), None)
    if value is None:
        nearest = get_close_matches(name, names, n=3, cutoff=0.5) or list(names)[-3:]
        advice = f"Nearest names: {', '.join(map(repr, nearest))}." if nearest else "The tape is empty."
        raise KeyError(f"No value named {name!r} is on the tape. {advice}")
    return newest(recording, value)


def newest(recording: Recording, value: Value) -> Value:
    """The tensor's newest state, except that a parameter's is the newest that a forward pass used.

    After an optimiser's step, that is the state that has the gradient.
    """
    while value.next is not None:
        value = value.next
    if value.previous is None or value.kind not in ("parameter", "leaf"):
        return value
    states = set()
    state: Value | None = value
    while state is not None:
        states.add(state)
        state = state.previous
    for op in reversed(recording.ops):
        for position, used in enumerate(op.inputs):
            if used in states and (position in op.differentiable or _is_inference(op)):
                return used
    return value


def _is_inference(op: Op) -> bool:
    return bool(op.module) and all(
        output.previous is None or output.kind != "parameter" for output in op.outputs
    )

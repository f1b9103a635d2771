"""Whether the viewer may offer to replay a recording on other numbers, and which it may change."""

from collections.abc import Container

from nbtensor.common.words import shorten
from nbtensor.recording import Recording, Value


def why_no_replay(recording: Recording) -> str | None:
    if recording.loaded:
        return "Trying other numbers needs the original program, and this tape was loaded from a file."
    for value in recording.values:
        if value.op is None and value.previous is None and (value.data is None or value.data.is_meta):
            name = shorten(value.name)
            return (
                f"This tape has no numbers for {name}, so it cannot be replayed here. "
                "Record on real tensors, with a max_bytes that has room for them."
            )
    return None


def changeable(recording: Recording, shown: Container[Value]) -> list[int]:
    """What the program starts from: tensors from outside, leaves, and tensors made out of nothing.

    One that is made in the block counts from its first use, since its initialisation would undo a change.
    """
    firsts: dict[Value, Value] = {}
    for value in recording.values:
        firsts[value] = firsts[value.previous] if value.previous else value
    starts: dict[Value, Value] = {}
    for op in recording.ops:
        for value in op.inputs:
            first = firsts[value]
            is_initialised = op.name == "Parameter" or (value.next is not None and value.next.op is op)
            if first.op is None:
                starts[first] = first
            elif not is_initialised and (value.kind != "result" or not first.op.inputs):
                starts.setdefault(first, value)
    return [
        value.index
        for first, value in starts.items()
        if value in shown and first.origin is None and first.grad_of is None
    ]

"""Whether the viewer may offer to replay a recording on other numbers, and which it may change."""

from collections.abc import Iterable

from nbtensor.common.words import shorten
from nbtensor.recording import Recording, Value
from nbtensor.recording.index import index_of, starting_state


def why_no_replay(recording: Recording) -> str | None:
    if recording.loaded:
        return "Trying other numbers needs the original program, and this tape was loaded from a file."
    if recording.is_cut:
        return "Recording stopped at max_ops, so a replay would lack the rest of the program. Raise max_ops."
    for value in recording.values:
        if 0 < value.uninitialised == value.shape.numel():  # a replay starts it as zeros
            continue
        if value.op is None and value.previous is None and (value.data is None or value.data.is_meta):
            name = shorten(value.name)
            return (
                f"This tape has no numbers for {name}, so it cannot be replayed here. "
                "Record on real tensors, with a max_bytes that has room for them."
            )
    return None


def changeable(recording: Recording, shown: Iterable[Value]) -> list[int]:
    """What the program starts from: tensors from outside, leaves, and tensors made out of nothing.

    Each is given by the state that `what_if` would change, in the order of their first use.
    """
    index = index_of(recording)
    starts: dict[Value, tuple[int, int, int]] = {}
    for value in sorted(shown, key=lambda value: value.index):
        first = index.first_states[value]
        is_computed = value.kind == "result" and first.op is not None and bool(first.op.inputs)
        if is_computed or first.origin is not None or first.grad_of is not None:
            continue
        # An op that initialises a tensor made in the block is no use of it.
        writer = value.next and value.next.op
        uses = (
            op for op in index.users[value] if not first.op or (op is not writer and op.name != "Parameter")
        )
        if (op := next(uses, None)) and starting_state(value) is value:
            starts.setdefault(first, (op.index, op.inputs.index(value), value.index))
    return [value for _, _, value in sorted(starts.values())]

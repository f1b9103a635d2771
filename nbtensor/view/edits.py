"""Where a live session changed a number. `extension/src/viewer/live/session.ts` describes each field."""

from nbtensor.recording import Recording, Value
from nbtensor.view.schema import Edit

_MAX_EDITS = 500


def edits(recording: Recording) -> list[Edit]:
    found = []
    for value in recording.values:
        if value.edited:
            found.append(_edit(value, None))
        for index, gradient in value.gradients.items():
            if gradient.edited:
                found.append(_edit(value, index))
    return found[-_MAX_EDITS:]


def _edit(value: Value, pass_index: int | None) -> Edit:
    """`op` finds the fold that hides a value: the op that made it or, for a leaf, the last to reach it."""
    parts = [] if pass_index is None else value.gradients[pass_index].contributions
    op = value.op or (parts[-1].op if parts else None)
    return {"value": value.index, "pass": pass_index, "op": op.index if op else None}

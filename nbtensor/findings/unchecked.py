"""What a tape gives no means to check, although it is whole."""

from nbtensor.findings.context import Context
from nbtensor.findings.updates import updates_of

#: How the note begins on a monitor's kept step whose replay gave other numbers than the run had.
NOT_THE_RUN = "This tape differs from the run. "
_NO_STEP = (
    "No optimiser stepped in the block, so it was not checked whether the parameters move, "
    "nor how gradients are cleared and clipped."
)
_NO_BACKWARD = "No backward pass ran in the block, so no gradient was checked."
_LIVE = (
    "A live session may pause inside a training step, so optimisers, precision and modes were not checked."
)
_OLD_FILE = "This file does not have its modules' modes or its learning rates, so those were not checked."


def unchecked(context: Context) -> list[str]:
    notes = [note for note in context.recording.notes if note.startswith(NOT_THE_RUN)]
    return notes + _missing_parts(context)


def _missing_parts(context: Context) -> list[str]:
    """A sentence for each part of a training step that the tape lacks. A program with no model gets none."""
    recording = context.recording
    if recording.is_cut or not any(member.trainable for member in recording.modules.values()):
        return []
    if recording.program is not None:
        return [_LIVE]
    updates = updates_of(context)
    if not context.backward_calls:
        return [_NO_BACKWARD]
    if not updates.steps and not updates.moved_by_hand:
        return [_NO_STEP]
    is_old = any(event.kind == "module" and event.training is None for event in recording.events)
    return [_OLD_FILE] * is_old

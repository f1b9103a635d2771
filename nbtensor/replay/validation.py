"""What a replay cannot reproduce, found by replaying with no change and comparing with the recording."""

import math

from nbtensor.common.stats import norm
from nbtensor.recording import Recording, Value
from nbtensor.recording.op_facts import operands
from nbtensor.replay.agreement import agree
from nbtensor.replay.errors import NO_HOOKS, ReplayError, describe_action, describe_line
from nbtensor.replay.program import Program

_MAX_OF_A_KIND = 5


def validate(program: Program, replayed: Recording) -> list[str]:
    """Raises if the replay is not what was recorded. Returns notes for every replay of the program."""
    recording = program.recording
    edited = [v for v in recording.values if v.edited or any(g.edited for g in v.gradients.values())]
    undefined = _made_from_unwritten(recording, replayed)
    mismatches = _mismatched_values(recording, replayed, undefined)
    # A replay leaves live edits out, and has zeros for unwritten memory, so those are meant to differ.
    if not edited and not undefined:
        _check_gradients(program, replayed)
        if first := min(mismatches, key=lambda value: value.index, default=None):
            raise ReplayError(
                f"{first.name} held other numbers than the tape's ops and backward passes put there: "
                "a hook, or code outside the block, had a part in it. A replay cannot redo that."
            )
    kinds = (
        (f"The live edit of {value.name} is left out of this replay." for value in edited),
        (
            f"The error on {describe_line(failure.source)} had a cause that is not on the tape. "
            "It is shown as recorded."
            for failure in (*recording.ops, *recording.passes)
            if failure in program.unreproduced_errors
        ),
    )
    return [note for kind in kinds for note in _at_most_a_few(list(dict.fromkeys(kind)))]


def _at_most_a_few(notes: list[str]) -> list[str]:
    more = len(notes) - _MAX_OF_A_KIND
    return notes if more <= 1 else [*notes[:_MAX_OF_A_KIND], f"The same goes for {more} more."]


def _made_from_unwritten(recording: Recording, replayed: Recording) -> set[Value]:
    """The results that differ because the program computed with memory that nothing had written."""
    return {
        value
        for value, found in zip(recording.values, replayed.values, strict=False)
        if value.op is not None and not value.uninitialised
        if any(given.uninitialised for given in operands(value.op)) and not agree(value.kept, found.kept)
    }


def _mismatched_values(recording: Recording, replayed: Recording, undefined: set[Value]) -> set[Value]:
    """The values that came out differently. Raises if an op is the cause, and not one of its inputs."""
    mismatches = set(undefined)
    for value, found in zip(recording.values, replayed.values, strict=False):
        if value.uninitialised or value in undefined or agree(value.kept, found.kept):
            continue
        op = value.op
        if op is not None and op.kind != "derivative" and not value.edited and value.origin is None:
            # A tensor that the op writes to may share memory with any earlier mismatch.
            causes = mismatches if value.previous else mismatches.intersection(op.inputs)
            if not causes:
                raise ReplayError(
                    f"{describe_action(op)} gives other numbers than it did, on the same inputs. It depends "
                    "on something that is not on the tape, such as a variable that has changed since, "
                    "or another random generator."
                )
        mismatches.add(value)
    return mismatches


def _check_gradients(program: Program, replayed: Recording) -> None:
    """Raises at the first gradient that differs, since the rest follow from it."""
    for run in program.recording.passes:
        reached = [] if run in program.unreproduced_errors else program.index.reached(run.index)
        # A gradient that should be zero is all rounding, which a GPU does not repeat.
        sizes = (norm(value.gradients[run.index].kept) for value in reached if value.device.type != "cpu")
        scale = max((size for size in sizes if size is not None and size < math.inf), default=0)
        for value in reversed(reached):
            recorded, found = (
                value.gradients[run.index],
                replayed.values[value.index].gradients.get(run.index),
            )
            if (
                recorded.kept is None
                or recorded.partial
                or (found and agree(recorded.kept, found.kept, scale))
            ):
                continue
            if value.hooked:
                raise ReplayError(f"The hook on {value.name} changed its gradient, {NO_HOOKS}")
            raise ReplayError(
                f"The recorded gradient of {value.name}, in the pass on {describe_line(run.source)}, is "
                "not what the tape's ops give: a hook, a use outside the block or the state of a custom "
                "backward had a part in it. A replay cannot redo that."
            )

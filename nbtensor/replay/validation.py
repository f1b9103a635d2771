"""What a replay cannot reproduce, found by replaying with no change and comparing with the recording."""

from collections.abc import Iterator

import torch
from torch import Tensor

from nbtensor.common.elements import is_inexact
from nbtensor.recording import Recording, Value
from nbtensor.replay.errors import ReplayError, describe_action, describe_line
from nbtensor.replay.program import Program

_MAX_OF_A_KIND = 5
_ESCAPES = {"item": "a Python number", "numpy": "an array", "tolist": "a list"}


def validation_notes(program: Program, replayed: Recording) -> list[str]:
    """Notes for every replay of the program. Raises if an op does not give what it gave before."""
    recording = program.recording
    edited = [v for v in recording.values if v.edited or any(g.edited for g in v.gradients.values())]
    hooked = [value for value in recording.values if value.hooked and value.gradients]
    mismatches = _mismatched_values(recording, replayed)
    without_op = [value for value in recording.values if value in mismatches and value.op is None]
    kinds = (
        _escapes(recording),
        (f"The live edit of {value.name} is left out of this replay." for value in edited),
        (
            f"The hook on {value.name} is not replayed, so the gradients are those without it."
            for value in hooked
        ),
        () if edited else _mismatched_gradients(program, replayed, mismatches),
        (
            f"{value.name} held more than the tape's backward passes put there. That is not replayed."
            for value in ([] if edited or hooked else without_op[:1])
        ),
        (
            f"{value.name} was written to out of the tape's sight, "
            "so from there on it holds the recorded numbers."
            for value in sorted(program.written_unseen, key=lambda value: value.index)
        ),
        (
            f"Whatever stop_recording on {describe_line(event.source)} left off the tape replays as recorded."
            for event in recording.events
            if event.kind == "pause"
        ),
        _outside_passes(recording),
        (
            f"The error on {describe_line(failure.source)} had a cause that is not on the tape. "
            "It is shown as recorded."
            for failure in (*recording.ops, *recording.passes)
            if failure in program.unreproduced_errors
        ),
    )
    return [note for kind in kinds for note in _at_most_a_few(list(dict.fromkeys(kind)))]


def shape_notes(recording: Recording, replayed: Recording) -> list[str]:
    """Warns of the first shape that has changed, since the tape does not see `len(x)` or `x.shape`."""
    for value, found in zip(recording.values, replayed.values, strict=False):
        if value.shape != found.shape and value.op is not None:
            line = describe_line(value.op.source)
            return [
                f"{value.name}, on {line}, now has shape {tuple(found.shape)} instead of "
                f"{tuple(value.shape)}. Any size that the code read with len or .shape replays as recorded."
            ]
    return []


def _at_most_a_few(notes: list[str]) -> list[str]:
    more = len(notes) - _MAX_OF_A_KIND
    return notes if more <= 1 else [*notes[:_MAX_OF_A_KIND], f"The same goes for {more} more."]


def _escapes(recording: Recording) -> Iterator[str]:
    lines = {
        (event.source and (event.source.file, event.source.line)): event
        for event in reversed(recording.events)
        if event.kind == "escape" and event.detail in _ESCAPES
    }
    for event in reversed(lines.values()):
        name = event.value.name if event.value else "A tensor"
        yield (
            f"{name} left torch as {_ESCAPES[event.detail]} ({event.detail}) "
            f"on {describe_line(event.source)}. Whatever the code made of that replays as recorded."
        )


def _outside_passes(recording: Recording) -> Iterator[str]:
    for run in recording.passes:
        for root in run.roots if run.request is None else ():
            seed = root.gradients[run.index].total if run.index in root.gradients else None
            if seed is not None and not (seed.numel() == 1 and bool(seed == 1)):
                yield (
                    f"The backward pass on {describe_line(run.source)} began outside the block. "
                    f"The gradient that it brought to {root.name} replays as recorded."
                )


def _mismatched_values(recording: Recording, replayed: Recording) -> set[Value]:
    """The values that came out differently. Raises if an op is the cause, and not one of its inputs."""
    mismatches: set[Value] = set()
    for value, found in zip(recording.values, replayed.values, strict=False):
        if _agree(value.data, found.data):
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


def _mismatched_gradients(program: Program, replayed: Recording, mismatches: set[Value]) -> Iterator[str]:
    """Notes the first gradient that differs in each pass, since the rest follow from it."""
    for run in program.recording.passes:
        for value in reversed(program.index.reached(run.index)):
            found = replayed.values[value.index].gradients.get(run.index)
            total = value.gradients[run.index].total
            if total is None or (found is not None and _agree(total, found.total)):
                continue
            if not value.hooked:
                yield (
                    f"The recorded gradient of {value.name}, in the pass on {describe_line(run.source)}, is "
                    "not what the tape's ops give: a hook, a use outside the block or the state of a custom "
                    "backward had a part in it. That part is not replayed."
                )
            if mismatches:  # later passes then start from other numbers
                return
            break


def _agree(recorded: Tensor | None, found: Tensor | None) -> bool:
    """Equal but for rounding, which varies between runs on a GPU. True if either was not kept."""
    if recorded is None or found is None:
        return True
    if (recorded.shape, recorded.dtype) != (found.shape, found.dtype):
        return False
    recorded, found = recorded.to_dense(), found.to_dense()
    if torch.equal(recorded, found):
        return True
    if not is_inexact(recorded.dtype):
        return False
    wide = torch.promote_types(recorded.dtype, torch.float32) if recorded.itemsize > 1 else torch.float32
    margin = torch.finfo(recorded.dtype).eps ** (2 / 3)
    recorded, found = recorded.to(wide), found.to(wide)
    scale = float(recorded.abs().nan_to_num(0, 0, 0).max())
    return torch.allclose(recorded, found, 0, margin * scale, equal_nan=True)

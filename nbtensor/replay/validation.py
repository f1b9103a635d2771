"""What a replay cannot reproduce, found by replaying with no change and comparing with the recording."""

from collections.abc import Iterator

import torch
from torch import Tensor

from nbtensor.recording import Op, Pass, Recording, Value
from nbtensor.replay.errors import ReplayError, line_of, op_at
from nbtensor.replay.program import Program

_MAX_OF_A_KIND = 5
_ESCAPES = {"item": "a Python number", "numpy": "an array", "tolist": "a list"}


def caveats(program: Program, again: Recording) -> list[str]:
    """Notes for every replay of the program. Raises if an op does not give what it gave before."""
    recording = program.recording
    edited = [v for v in recording.values if v.edited or any(g.edited for g in v.gradients.values())]
    hooked = [value for value in recording.values if value.hooked and value.gradients]
    strays = _stray_values(recording, again)
    kinds = (
        _escapes(recording),
        (f"The live edit of {value.name} is left out of this replay." for value in edited),
        (
            f"The hook on {value.name} is not replayed, so the gradients are those without it."
            for value in hooked
        ),
        () if edited else _stray_gradients(program, again, strays),
        () if edited or hooked else _changed_gradients(strays),
        (
            f"{value.name} was written to out of the tape's sight, "
            "so from there on it holds the recorded numbers."
            for value in sorted(program.written_unseen, key=lambda value: value.index)
        ),
        (
            f"Whatever stop_recording on {line_of(event.source)} left off the tape replays as recorded."
            for event in recording.events
            if event.kind == "pause"
        ),
        _outside_passes(recording),
        (
            f"The error on {line_of(failure.source)} had a cause that is not on the tape. "
            "It is shown as recorded."
            for failure in (*recording.ops, *recording.passes)
            if failure in program.accidents
        ),
    )
    return [note for kind in kinds for note in _few(list(dict.fromkeys(kind)))]


def shape_notes(recording: Recording, again: Recording) -> list[str]:
    """The tape does not see `len(x)` or `x.shape`."""
    for value, found in zip(recording.values, again.values, strict=False):
        if value.shape != found.shape and value.op is not None:
            return [
                f"{value.name}, on {line_of(value.op.source)}, now has shape {tuple(found.shape)} instead of "
                f"{tuple(value.shape)}. Any size that the code read with len or .shape replays as recorded."
            ]
    return []


def _few(notes: list[str]) -> list[str]:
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
            f"{name} left torch as {_ESCAPES[event.detail]} ({event.detail}) on {line_of(event.source)}. "
            "Whatever the code made of that replays as recorded."
        )


def _outside_passes(recording: Recording) -> Iterator[str]:
    for run in recording.passes:
        for root in run.roots if run.request is None else ():
            seed = root.gradients[run.index].total if run.index in root.gradients else None
            if seed is not None and not (seed.numel() == 1 and bool(seed == 1)):
                yield (
                    f"The backward pass on {line_of(run.source)} began outside the block. "
                    f"The gradient that it brought to {root.name} replays as recorded."
                )


def _stray_values(recording: Recording, again: Recording) -> dict[Value, None]:
    strays: dict[Value, None] = {}
    for value, found in zip(recording.values, again.values, strict=False):
        if agree(value.data, found.data):
            continue
        op = value.op
        if op is not None and _is_to_blame(op, value, strays):
            raise ReplayError(
                f"{op_at(op)} gives other numbers than it did, on the same inputs. It depends on "
                "something that is not on the tape, such as a variable that has changed since, "
                "or another random generator."
            )
        strays[value] = None
    return strays


def _is_to_blame(op: Op, value: Value, strays: dict[Value, None]) -> bool:
    if op.kind == "derivative" or value.edited or value.origin is not None:
        return False
    # What an op writes to may be stray already, through memory that it shares.
    return not strays or (value.previous is None and not any(given in strays for given in op.inputs))


def _changed_gradients(strays: dict[Value, None]) -> Iterator[str]:
    for value in strays:
        if value.op is None:
            yield f"{value.name} held more than the tape's backward passes put there. That is not replayed."
            return


def _stray_gradients(program: Program, again: Recording, strays: dict[Value, None]) -> Iterator[str]:
    """Only the first in each pass says anything: the rest follow from it."""
    for run in program.recording.passes:
        for value in reversed(program.reached[run.index]):
            found = again.values[value.index].gradients.get(run.index)
            total = value.gradients[run.index].total
            if total is not None and (found is None or not agree(total, found.total)):
                if not value.hooked:
                    yield _stray_gradient(run, value)
                break
        else:
            continue
        if strays:  # later passes then start from other numbers
            return


def _stray_gradient(run: Pass, value: Value) -> str:
    return (
        f"The recorded gradient of {value.name}, in the pass on {line_of(run.source)}, is not what the "
        "tape's ops give: a hook, a use outside the block or the state of a custom backward had a part in "
        "it. That part is not replayed."
    )


def agree(recorded: Tensor | None, found: Tensor | None) -> bool:
    """Equal but for rounding, which a GPU's sums do not repeat. Numbers that were not kept agree with any."""
    if recorded is None or found is None:
        return True
    if (recorded.shape, recorded.dtype) != (found.shape, found.dtype):
        return False
    recorded, found = recorded.to_dense(), found.to_dense()
    if torch.equal(recorded, found):
        return True
    if not (recorded.is_floating_point() or recorded.is_complex()):
        return False
    wide = torch.promote_types(recorded.dtype, torch.float32) if recorded.itemsize > 1 else torch.float32
    margin = torch.finfo(recorded.dtype).eps ** (2 / 3)
    recorded, found = recorded.to(wide), found.to(wide)
    scale = float(recorded.abs().nan_to_num(0, 0, 0).max())
    return torch.allclose(recorded, found, 0, margin * scale, equal_nan=True)

"""The tape that `what_if` returns."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from nbtensor.api.tape import Tape
from nbtensor.recording import Recording, Value
from nbtensor.replay.errors import ReplayError
from nbtensor.replay.program import Program, starting_state
from nbtensor.replay.scenario import Scenario

__all__ = ["ReplayError", "ReplayedTape", "scenario_of", "what_if"]

# Each with the size of the recording that it was made from, since a tape may still grow.
_programs: WeakKeyDictionary[Recording, tuple[tuple[int, ...], Program]] = WeakKeyDictionary()


class ReplayedTape(Tape):
    """The user's tensors stand for their counterparts here."""

    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario.recording)
        self._scenario = scenario

    def _value_of(self, tensor: Tensor) -> Value | None:
        value = self._scenario.lookup(tensor)
        return value and self._recording.values[value.index]


def what_if(tape: Tape, changes: Mapping[Any, Any]) -> Tape:
    if not isinstance(changes, Mapping):
        raise TypeError(
            f'changes must be a dict from names or tensors to new values, such as {{"x": 3.0}}, '
            f"not {type(changes).__name__}."
        )
    wanted: dict[Value, Any] = {}
    for key, numbers in changes.items():
        value = _value_for(tape, key)
        if value in wanted:
            raise ValueError(f"changes gives {value.name} two new values.")
        wanted[value] = numbers
    return ReplayedTape(scenario_of(tape).changed(wanted))


def scenario_of(tape: Tape) -> Scenario:
    """The tape as it is now, ready to be changed. It is prepared once, and again only if the tape grows."""
    if isinstance(tape, ReplayedTape):
        return tape._scenario
    recording = tape._read()
    if recording.loaded:
        raise ReplayError("A replay needs the original program, and this tape was loaded from a file.")
    parts = recording.steps, recording.values, recording.events, recording.passes, recording.names
    size = tuple(len(part) for part in parts)
    if recording not in _programs or _programs[recording][0] != size:
        _programs[recording] = size, Program(recording)
    program = _programs[recording][1]

    def lookup(tensor: Tensor) -> Value | None:
        value, values = tape._value_of(tensor), program.recording.values
        while value is not None and value.index >= len(values):
            value = value.previous
        return values[value.index] if value is not None and value.recording is recording else None

    return Scenario(program, lookup, {})


def _value_for(tape: Tape, key: Any) -> Value:
    if not isinstance(key, Value):
        return starting_state(tape[key])
    values = tape._read().values
    if values[key.index : key.index + 1] != [key]:
        raise ValueError(f"changes names {key!r}, which is from another tape.")
    return key

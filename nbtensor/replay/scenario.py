"""A recording with some of its numbers changed: what `what_if` and the viewer's what-if controls compute."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nbtensor.common.torch_state import unobserved
from nbtensor.recording import Recording, Value
from nbtensor.recording.op_facts import is_recomputed
from nbtensor.recording.release import release
from nbtensor.replay.errors import ReplayError
from nbtensor.replay.gaps.guards import Guards
from nbtensor.replay.inputs import Changes, convert_change
from nbtensor.replay.interpreter import Interpreter
from nbtensor.replay.observer import ValueReader
from nbtensor.replay.program import Program
from nbtensor.replay.recorder import ReplayRecorder
from nbtensor.replay.result import ResultBuilder
from nbtensor.replay.tensors import Lookup
from nbtensor.replay.validation import validate


class Scenario:
    """A program and some changes to it. It is immutable: `changed` and `descended` return new ones.

    Wherever a method takes a `Value`, only its index counts. It may be from the tape or from any
    scenario's `recording`. `nbtensor.api.tape.scenario_of(tape)` gives a tape's scenario.
    """

    def __init__(self, program: Program, find_value: Lookup, changes: Changes) -> None:
        self._program, self.find_value, self._changes = program, find_value, changes

    @property
    def changes(self) -> dict[int, Tensor]:
        """The new numbers, by the index of their value."""
        return {value.index: numbers for value, numbers in self._changes.items()}

    @cached_property
    def recording(self) -> Recording:
        """The replay, with the original's ops, values, steps and passes at the same indices.

        Raises `ReplayError` if the tape does not tell what the program would do with these numbers.
        """
        program = self._validated_program()
        recording = self._replay(self._changes)
        recording.notes += program.notes
        return recording

    def changed(self, changes: Mapping[Value, Any]) -> Scenario:
        """With these new numbers too: each a number, a list, an array or a tensor. Nothing runs yet."""
        with unobserved():
            added = {self._replaceable(v): _new_numbers(v, given) for v, given in changes.items()}
        return Scenario(self._program, self.find_value, {**self._changes, **added})

    @property
    def output(self) -> Value | None:
        """The real scalar that the newest backward pass began at, if it began at just one.

        Like `leaves`, it is a value of the recording as it was made.
        """
        passes = self._program.recording.passes
        roots = passes[-1].roots if passes else []
        is_scalar = len(roots) == 1 and roots[0].shape.numel() == 1 and roots[0].dtype.is_floating_point
        return roots[0] if is_scalar else None

    @property
    def loss(self) -> float | None:
        """The number that `output` has in this scenario."""
        output = self.output
        numbers = self.recording.values[output.index].data if output else None
        with unobserved():
            return None if numbers is None else float(numbers)

    @property
    def leaves(self) -> list[Value]:
        """The leaves and parameters that the newest pass gave a gradient: those that `descended` moves."""
        reached = self._program.index.reached(len(self._program.recording.passes) - 1)
        return [v for v in reached if v.kind in ("leaf", "parameter") and not is_recomputed(v.op)]

    def slope(self, value: Value) -> float | None:
        """The derivative of `output` by a scalar here, for the tangent line of a `sweep`.

        The pass's seed is divided out. None where the newest pass did not reach the value.
        """
        output, index = self.output, len(self.recording.passes) - 1
        found = [self.recording.values[v.index].gradients.get(index) for v in (value, output) if v]
        with unobserved():
            totals = [float(g.total) for g in found if g and g.total is not None and g.total.numel() == 1]
        return totals[0] / totals[1] if len(totals) == 2 and totals[1] else None

    def sweep(self, value: Value, numbers: Iterable[float]) -> list[float | None]:
        """`output` for each of these numbers in place of `value`, which each one fills.

        There is None where the replay is refused, or the output is not finite. No gradients are computed
        unless ops use them, so that a point costs far less than a `recording`.
        """
        if (output := self.output) is None:
            raise ValueError("There is no output to plot: the newest backward pass must begin at one scalar.")
        interpreter = Interpreter(self._validated_program(), self.find_value)
        points: list[float | None] = []
        for number in numbers:
            changes, reader = self.changed({value: number})._changes, ValueReader(output)
            try:
                interpreter.run(changes, reader)
            except ReplayError:
                points.append(None)
                continue
            with unobserved():
                point = math.nan if reader.numbers is None else float(reader.numbers)
            points.append(point if math.isfinite(point) else None)
        return points

    def descended(self, learning_rate: float) -> Scenario:
        """After one step of gradient descent on `leaves`. Read its `loss`, `changes` and `recording`."""
        if not math.isfinite(learning_rate):
            raise ValueError(f"The learning rate must be a finite number, not {learning_rate}.")
        if not self.leaves:
            raise ReplayError("There is nothing to descend on: no backward pass has reached a leaf.")
        first, moved = self._program.first, set(self.leaves)
        trained = {first[v] for v in self._program.recording.values if v.gradients and v not in moved}
        if updated := next((leaf for leaf in self.leaves if first[leaf] in trained), None):
            raise ReplayError(
                f"This program updates {updated.name} itself between its backward passes. "
                "To descend by hand, record one forward and one backward pass."
            )
        index, steps = len(self.recording.passes) - 1, {}
        with unobserved():
            for leaf in self.leaves:
                value = self.recording.values[leaf.index]
                grad = value.gradients[index].total if index in value.gradients else None
                if value.data is None or grad is None:
                    raise ReplayError(f"The tape did not keep {leaf.name} and its gradient. Raise max_bytes.")
                steps[leaf] = value.data - learning_rate * grad.to_dense()
        return self.changed(steps)

    def _replaceable(self, value: Value) -> Value:
        values = self._program.recording.values
        if value.index >= len(values):
            raise ValueError(f"{value.name} came onto the tape after this replay was made.")
        own = values[value.index]
        if own not in self._program.replaceable:
            raise ReplayError(f"{own.name} is made inside a backward pass, where a replay cannot replace it.")
        return own

    def _validated_program(self) -> Program:
        program = self._program
        with program.lock:
            if program.recording.is_cut:
                raise ReplayError(
                    "Recording stopped at max_ops, so a replay would lack the rest of the program. "
                    "Record again with a larger max_ops."
                )
            if not program.validated:
                unchanged = self._replay({})
                with unobserved():
                    program.notes = validate(program, unchanged)
                program.guards = Guards(
                    program.recording, program.written_unseen, bool(program.added_to_grad)
                )
                # A recording has cycles, so Python would keep it and its tensors until a full collection.
                temporary = weakref.ref(unchanged)
                del unchanged
                release(temporary)
        return program

    def _replay(self, changes: Changes) -> Recording:
        recorder = ReplayRecorder(self._program)
        Interpreter(self._program, self.find_value).run(changes, recorder)
        with unobserved():
            result = ResultBuilder(self._program, recorder, changes).build()
        temporary = weakref.ref(recorder.read())  # freed now, or it would keep the result's tensors alive
        del recorder
        release(temporary)
        return result


@torch.inference_mode(False)
def _new_numbers(value: Value, given: Any) -> Tensor:
    return convert_change(f"The new value of {value.name}", given, value, value.device).clone()

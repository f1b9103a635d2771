"""When things appear. A position on the timeline is a number of steps done: 0 is the start."""

from typing import Any

from nbtensor.recording import Op, Recording, Step, Value


class Clock:
    """The position at which each step of a recording has just been done."""

    def __init__(self, recording: Recording) -> None:
        self.end = len(recording.steps)
        self._positions: dict[tuple[str, int, int | None], int] = {}
        self._starts: dict[tuple[str, int | None], int] = {}
        for position, step in enumerate(recording.steps, 1):
            pass_index = step.pass_index if step.phase == "backward" else None
            self._positions.setdefault((step.phase, step.op.index, pass_index), position)
            self._starts.setdefault((step.phase, pass_index), position)

    def forward(self, op: Op) -> int:
        return self._positions.get(("forward", op.index, None), self.end)

    def backward(self, op: Op | None, pass_index: int) -> int:
        """When a pass went through `op` or, if it did not, when it began."""
        found = op and self._positions.get(("backward", op.index, pass_index))
        return found or self.pass_start(pass_index)

    def pass_start(self, pass_index: int) -> int:
        # A pass that starts at a leaf, or fails at once, has no steps.
        return self._starts.get(("backward", pass_index), self.end)

    def tangent(self, value: Value) -> int:
        found = value.op and self._positions.get(("tangent", value.op.index, None))
        return found or self._starts.get(("tangent", None), self.end)


def runs(steps: list[Step]) -> list[list[Any]]:
    """The steps as `[phase, pass, first op, count, stride]`, since most just count up or down."""
    found: list[list[Any]] = []
    for step in steps:
        if found and found[-1][:2] == [step.phase, step.pass_index]:
            run = found[-1]
            if run[3] == 1:
                run[4] = step.op.index - run[2]
            if step.op.index == run[2] + run[3] * run[4]:
                run[3] += 1
                continue
        found.append([step.phase, step.pass_index, step.op.index, 1, 1])
    return found

"""Look-ups that several analyses need. Each is built on first use, once for each revision of a recording."""

from collections import defaultdict
from functools import cached_property

from nbtensor.recording.graph import Contribution, Op, Value
from nbtensor.recording.timeline import Phase, Recording


class RecordingIndex:
    """Get one from `index_of`. A position on the timeline is a number of steps done, so 0 is the start."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    @cached_property
    def first_states(self) -> dict[Value, Value]:
        """For each value, the first state of its tensor. That state stands for the tensor as a whole."""
        first: dict[Value, Value] = {}
        for value in self._recording.values:
            first[value] = first.get(value.previous, value) if value.previous else value
        return first

    @cached_property
    def users(self) -> dict[Value, list[Op]]:
        """The ops that have each value among their inputs, in order. An unused value has an empty list."""
        users: dict[Value, list[Op]] = {value: [] for value in self._recording.values}
        for op in self._recording.ops:
            for value in op.inputs:
                found = users[value]
                if not found or found[-1] is not op:
                    found.append(op)
        return users

    def reached(self, pass_index: int) -> list[Value]:
        """The values to which a pass gave a gradient."""
        return self._reached.get(pass_index, [])

    def sent(self, op: Op, pass_index: int) -> list[tuple[Value, Contribution]]:
        """What an op's backward contributed in a pass, and to which values."""
        return self._sent.get((op, pass_index), [])

    def steps(self, phase: Phase, pass_index: int | None = None) -> dict[Op, int]:
        """The ops of a phase, or of one backward pass, in order, each with the position after its step."""
        return self._steps.get((phase, pass_index), {})

    def position(self, op: Op | None, phase: Phase = "forward", pass_index: int | None = None) -> int:
        """The position after the op's step or, if it has none, after the first step of that phase or pass.

        A pass that starts at a leaf, or fails at once, has no steps. It gets the end of the timeline.
        """
        steps = self.steps(phase, pass_index)
        return (op and steps.get(op)) or next(iter(steps.values()), len(self._recording.steps))

    @cached_property
    def _reached(self) -> dict[int, list[Value]]:
        reached = defaultdict(list)
        for value in self._recording.values:
            for pass_index in value.gradients:
                reached[pass_index].append(value)
        return reached

    @cached_property
    def _sent(self) -> dict[tuple[Op, int], list[tuple[Value, Contribution]]]:
        sent = defaultdict(list)
        for value in self._recording.values:
            for pass_index, gradient in value.gradients.items():
                for part in gradient.contributions:
                    sent[part.op, pass_index].append((value, part))
        return sent

    @cached_property
    def _steps(self) -> dict[tuple[Phase, int | None], dict[Op, int]]:
        steps: dict[tuple[Phase, int | None], dict[Op, int]] = defaultdict(dict)
        for position, step in enumerate(self._recording.steps, 1):
            steps[step.phase, step.pass_index][step.op] = position
        return steps


def index_of(recording: Recording) -> RecordingIndex:
    return recording.cached(RecordingIndex)


def starting_state(value: Value) -> Value:
    """The state of this value's tensor to which a what-if change applies.

    For a tensor from outside the block, that is its first. For a leaf made in the block, it is the first
    that is used as one, since its initialisation would undo the change. A result is changed as it is.
    """
    index = index_of(value.recording)
    first = index.first_states[value]
    if first.op is None:
        return first if first.origin is None else value
    if first.kind == "result" and value.kind == "result":
        return value
    state: Value | None = first
    while state is not None and state is not value:
        if any(_uses_as_leaf(op, state) for op in index.users[state]):
            return state
        state = state.next
    return value


def _uses_as_leaf(op: Op, state: Value) -> bool:
    """Whether autograd follows the op back to this state, or a module reads it."""
    is_written = state.next is not None and state.next.op is op and state.kind != "buffer"
    return any(op.inputs[at] is state for at in op.differentiable) or bool(op.module and not is_written)

"""Runs the start of a recording again as it was, to get back a graph that autograd has freed."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nbtensor.common.stats import Sketch
from nbtensor.common.torch_state import unobserved
from nbtensor.recording import Op, Pass, Recording, Value
from nbtensor.recording.index import index_of
from nbtensor.replay.agreement import holds
from nbtensor.replay.errors import ReplayError
from nbtensor.replay.interpreter import Interpreter
from nbtensor.replay.observer import ReplayObserver
from nbtensor.replay.program import Action, ForwardMode, Program, values_of
from nbtensor.replay.tensors import Lookup

_CHECKPOINT = "torch.utils.checkpoint.CheckpointFunction"


@dataclass(frozen=True, slots=True)
class Origin:
    """What a rerun needs of a tape."""

    recording: Recording
    find_value: Lookup
    #: Gives the user's tensors that are still alive, each with its newest value.
    live_tensors: Callable[[], Iterable[tuple[Tensor, Value]]]
    #: On the tape of a what-if, the new numbers by the index of their value.
    changes: Mapping[int, Tensor]

    def check_replayable(self, question: str) -> None:
        if self.recording.loaded:
            raise ReplayError(
                f"{question} runs the recorded ops again, and this tape was loaded from a file, which does "
                "not have the program. Ask the tape that recorded it."
            )
        if self.recording.is_cut:
            raise ReplayError(
                f"{question} runs the recorded ops again, but recording stopped at max_ops. "
                "Record again with a larger max_ops."
            )


class ProgramStart(Program):
    """The actions up to one of the passes. It needs none of the inputs that only later actions use.

    Unless the program `uses_gradients`, it has no passes but those named.
    """

    def __init__(self, recording: Recording, passes: Iterable[int]) -> None:
        self._passes = set(passes)
        super().__init__(recording)
        used = {self.first[value] for action in self.actions for value in values_of(action)}
        self.values = [value for value in self.recording.values if self.first[value] in used]

    def _schedule(self) -> Iterator[Action]:
        actions = [action for action in super()._schedule() if not isinstance(action, ForwardMode)]
        del actions[actions.index(self.recording.passes[max(self._passes)]) + 1 :]
        #: Whether an action takes a gradient, from `.grad` or `autograd.grad`, so that passes must run.
        self.uses_gradients = any(value.origin for action in actions for value in values_of(action))
        for action in actions:
            is_named = isinstance(action, Pass) and action.index in self._passes
            if self.uses_gradients or isinstance(action, Op) or is_named:
                yield action


class Rerun:
    """Nothing is changed, so nothing that the program did off the tape can be out of date."""

    def __init__(self, origin: Origin, program: ProgramStart) -> None:
        self._origin, self.program = origin, program

    def run(self, observer: ReplayObserver) -> None:
        with unobserved():
            changes = self._numbers_not_from_ops()
        Interpreter(self.program, self._find_value).run(changes, observer)

    def _find_value(self, tensor: Tensor) -> Value | None:
        value, values = self._origin.find_value(tensor), self.program.recording.values
        while value is not None and value.index >= len(values):
            value = value.previous
        return value and values[value.index]

    def _numbers_not_from_ops(self) -> dict[Value, Tensor]:
        """A what-if's changes, a live session's edits, and the inputs of which the tape has only a sketch.

        The user's own tensor stands in for such an input, if it still has the sketch's numbers.
        """
        origin, values = self._origin, self.program.values
        numbers = {value: origin.changes[value.index] for value in values if value.index in origin.changes}
        numbers |= {value: value.data for value in values if value.edited and value.data is not None}
        sketched = {
            value.index: value
            for value in values
            if isinstance(value.kept, Sketch) and value.op is None and value.previous is None
        }
        for tensor, newest in origin.live_tensors() if sketched else ():
            value = sketched.get(index_of(newest.recording).first_states[newest].index)
            if value is not None and value not in numbers and holds(tensor, value.kept):
                numbers[value] = tensor.detach()
        return numbers


def is_reentrant_checkpoint(op: Op) -> bool:
    return op.function == _CHECKPOINT and op.error is None


def inline_checkpoint(op: Op) -> None:
    """Have a reentrant checkpoint build its function's graph at once, and not inside a backward pass."""
    op.call = _call_function
    op.differentiable = frozenset(at for at, value in enumerate(op.inputs) if value.requires_grad)


def _call_function(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    return function(*args)

"""What a replay reports as it runs. The interpreter keeps no results, so each use of it is an observer."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from torch import Tensor

from nbtensor.recording import Op, Pass, Value


class Root(NamedTuple):
    """Where a pass starts. A seed of None stands for 1."""

    value: Value
    tensor: Tensor
    seed: Tensor | None


class ReplayObserver:
    """Every hook does nothing by default. Ops, passes and values are those of the program's recording."""

    #: Whether to go on, after the last op and branch, to the backward passes that follow.
    needs_final_passes = True

    def around_run(self) -> AbstractContextManager[None]:
        """Entered once the caller's modes are off and the inputs are made."""
        return nullcontext()

    def around_op(self, op: Op) -> AbstractContextManager[None]:
        return nullcontext()

    def around_pass(self, run: Pass) -> AbstractContextManager[None]:
        return nullcontext()

    def before_pass(self, run: Pass, roots: list[Root]) -> bool:
        """The graph is whole, and the pass is about to start from these roots. Return False to skip it."""
        return True

    def paused(self) -> AbstractContextManager[None]:
        """Entered for the replay's own writes to its tensors, which are no part of the program."""
        return nullcontext()

    def on_value(self, value: Value, tensor: Tensor) -> None:
        """The tensor holds the value's numbers now. Later ops may write to it. Torch functions are off."""

    def on_error(self, action: Op | Pass, message: str) -> None:
        """An op or pass that raised when it was recorded has raised again."""

    def on_forward_mode(self, tensor_of: Callable[[Value], Tensor]) -> None:
        """The program computed its tangents at this point."""


class ValueReader(ReplayObserver):
    """Copies one value's numbers. The final passes run only if it has not got them by then."""

    def __init__(self, value: Value) -> None:
        self._value = value
        self.numbers: Tensor | None = None

    def on_value(self, value: Value, tensor: Tensor) -> None:
        if value is self._value:
            self.numbers, self.needs_final_passes = tensor.detach().clone(), False

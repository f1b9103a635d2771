"""The live tensors of one replay, and how each recorded value comes by its own."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from heapq import heappop, heappush
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from nbtensor.capture import State
from nbtensor.common.torch_state import torch_function_off
from nbtensor.recording import Event, Op, Value
from nbtensor.replay.errors import ReplayError, line_of
from nbtensor.replay.inputs import make_inputs, numbers_of
from nbtensor.replay.program import Program
from nbtensor.replay.recorder import ReplayRecorder

#: The recorded value for a tensor of the user's; None for any other tensor.
Lookup = Callable[[Tensor], Value | None]


class ReplayTensors:
    """One tensor plays every state of a recorded tensor, so that torch itself does the aliasing."""

    def __init__(
        self, program: Program, changes: Mapping[Value, Tensor], witness: ReplayRecorder | None
    ) -> None:
        self.program, self.changes, self.witness = program, changes, witness
        self.tensors = make_inputs(program.recording.values, changes)
        #: The values that the replay has come to, each with what the witness saw of it.
        self.seen: dict[Value, State | None] = {}
        #: Where autograd takes up each value that has a tangent.
        self.edges: dict[Value, GradientEdge] = {}
        #: What autograd has returned, by the identity of a read of `.grad`, or by pass and position.
        self.handed: dict[object, Tensor | None] = {}
        #: Tensors whose `.grad` can no longer hold anything from before the tape.
        self.cleared: set[Value] = set()
        self._postponed: list[int] = []

    def find(self, value: Value) -> Tensor | None:
        return self.tensors.get(self.program.first[value])

    def has(self, value: Value) -> bool:
        return value.origin is not None or self.find(value) is not None

    def inputs_of(self, op: Op) -> list[Tensor]:
        """An op's graph may also end at a value that only a backward pass has ever held."""
        return [self.get(value) for value in op.inputs if self.has(value)]

    def bind(self, value: Value, tensor: Tensor) -> None:
        self.tensors[self.program.first[value]] = tensor

    def get(self, value: Value) -> Tensor:
        """The tensor for a value that is about to be used."""
        if value not in self.seen:
            with torch_function_off(), torch.no_grad():
                self._arrive(value)
            self.settle(value)
        return self.tensors[self.program.first[value]]

    def settle(self, value: Value) -> None:
        """The value's tensor now holds its numbers."""
        tensor = self.tensors[self.program.first[value]]
        with torch_function_off():
            require_grad(tensor, value.requires_grad)
            if self.program.first[value] in self.program.retained and tensor.requires_grad:
                tensor.retain_grad()
            if value.tangent is not None and tensor.requires_grad and self.witness:
                self.edges[value] = get_gradient_edge(tensor)
        self.seen[value] = self.witness.see(tensor) if self.witness else None

    def postpone(self, value: Value) -> None:
        """The tape met this alias's new state only later, and the moment decides where its gradients go."""
        heappush(self._postponed, value.index)

    def catch_up(self, index: int) -> None:
        while self._postponed and self._postponed[0] < index:
            self.get(self.program.recording.values[heappop(self._postponed)])

    def unseen(self) -> AbstractContextManager[Any]:
        return self.witness.looking_away() if self.witness else nullcontext()

    def overwrite(self, tensor: Tensor, numbers: Tensor) -> None:
        """Behind autograd's back, and for every tensor that shares the memory."""
        with self.unseen():
            if (
                _form(tensor) == _form(numbers)
                and tensor.layout is torch.strided
                and 0 not in tensor.stride()
            ):
                tensor.data.copy_(numbers)
            else:
                tensor.data = numbers.clone()

    def _arrive(self, value: Value) -> None:
        if value.origin is not None:
            self._take_gradient(value, value.origin)
        elif (tensor := self.find(value)) is None:
            source = value.op.source if value.op else None
            raise ReplayError(
                f"{value.name} was made inside a backward pass, on {line_of(source)}, and used later."
            )
        elif value.op is None and value.previous is not None:
            self._unexplained(value, tensor)
        if value in self.changes and (value.previous or value.origin):
            tensor = self.tensors[self.program.first[value]]
            self.overwrite(tensor, fitted(value, self.changes, tensor.shape))

    def _unexplained(self, value: Value, tensor: Tensor) -> None:
        """No op made this state. A backward pass adding to a `.grad` does so here too; NumPy does not."""
        program = self.program
        is_gradient = value.grad_of is not None or program.first[value].origin is not None
        if not program.rehearsed and not is_gradient and not _holds(tensor, value.data):
            program.written_unseen.add(value)
        if value in program.written_unseen:
            self.overwrite(tensor, numbers_of(value, self.changes))

    def _take_gradient(self, value: Value, origin: Event | tuple[int, int]) -> None:
        known = self.find(value)
        grad = self._read_grad(value, origin, known) if isinstance(origin, Event) else self.handed.get(origin)
        if grad is None:  # it is a gradient for a tensor that is not on the tape
            source = (
                origin.source
                if isinstance(origin, Event)
                else self.program.recording.passes[origin[0]].source
            )
            raise ReplayError(
                f"{value.name}, from {line_of(source)}, is a gradient of something that is not on the tape."
            )
        if known is None:
            self.bind(value, grad)
        elif known is not grad:
            self.overwrite(known, grad)

    def _read_grad(self, value: Value, read: Event, known: Tensor | None) -> Tensor | None:
        program = self.program
        if read.value is None or (owner := self.find(read.value)) is None:
            return numbers_of(value, self.changes).clone()
        first = program.first[read.value]
        inherited = first not in self.cleared
        self.cleared.add(first)
        grad = self.handed.get(id(read))
        if grad is None and (grad := owner.grad) is None:
            owner.grad = grad = numbers_of(value, self.changes).clone() if known is None else known
            return grad
        # The tape has no copy of what `.grad` held as it began. It is the part that no pass added.
        if not program.rehearsed and inherited and not read.value.hooked and not _holds(grad, value.data):
            program.accumulated[value] = grad.clone()
        if value in program.accumulated:
            self.overwrite(grad, numbers_of(value, {}) + (grad - program.accumulated[value]))
        if known is not None and known is not grad and owner.grad is grad:
            self.overwrite(known, grad)
            owner.grad = grad = known
        return grad


def require_grad(tensor: Tensor, wanted: bool) -> None:
    """The tape does not record the flag's changes, only what came of them."""
    if tensor.requires_grad != wanted and not (tensor._base is not None and tensor._base.requires_grad):
        smooth = tensor.is_floating_point() or tensor.is_complex()
        if smooth and tensor.is_leaf:
            tensor.requires_grad_(wanted)


def fitted(value: Value, changes: Mapping[Value, Tensor], shape: torch.Size) -> Tensor:
    """The new numbers for a value whose shape may depend on the other changes."""
    numbers = changes[value]
    if numbers.shape != shape:
        raise ReplayError(
            f"{value.name} now has shape {tuple(shape)}, but its new value has shape {tuple(numbers.shape)}."
        )
    return numbers


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout


def _holds(tensor: Tensor, numbers: Tensor | None) -> bool:
    if numbers is None:
        return True
    return _form(tensor) == _form(numbers) and torch.allclose(
        tensor.to_dense(), numbers.to_dense(), 0, 0, True
    )

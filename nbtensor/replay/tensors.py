"""The live tensors of one replay, and how each recorded value gets its numbers."""

import weakref
from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from typing import Any

import torch
from torch import Tensor

from nbtensor.common.elements import is_inexact
from nbtensor.common.torch_state import base_of, torch_function_off
from nbtensor.recording import Event, Op, Value
from nbtensor.replay.agreement import holds
from nbtensor.replay.errors import ReplayError, describe_line, naming_failure
from nbtensor.replay.inputs import Changes, make_inputs, numbers_of
from nbtensor.replay.observer import ReplayObserver
from nbtensor.replay.program import Program
from nbtensor.sandbox.isolation import ReplaySubstitution

#: The recorded value for a tensor of the user's; None for any other tensor.
Lookup = Callable[[Tensor], Value | None]


class ReplayTensors:
    """One live tensor goes through all the states of a recorded one, so torch keeps its views in step."""

    def __init__(self, program: Program, changes: Changes, lookup: Lookup, observer: ReplayObserver) -> None:
        self.program, self.changes, self.observer = program, changes, observer
        #: By the first state of the recorded tensor.
        self._live = make_inputs(program.values, changes)
        #: The values that their tensors hold, or have held.
        self.ready: set[Value] = set()
        #: Whether any numbers so far are other than the recorded ones.
        self.has_changed = any(value.op is None and _differs(value, changes) for value in changes)
        #: The gradients that the program got: by the `id` of a read of `.grad`, or by pass and position.
        self.returned_grads: dict[object, Tensor | None] = {}
        #: Tensors whose `.grad` was read or set already, so that nothing from before the tape is missing.
        self._grad_used: set[Value] = set()
        self._postponed: list[int] = []
        # Weak, since autograd's nodes will hold the mode, and the collector sees no cycle through a node.
        weak_self = weakref.proxy(self)
        #: The mode for the user's own functions, which may capture the original tensors.
        self.substitution = ReplaySubstitution(lambda t: weak_self.find(v) if (v := lookup(t)) else None)

    def __getitem__(self, value: Value) -> Tensor:
        """The value's tensor, in whichever state that is now."""
        return self._live[self.program.first[value]]

    def __setitem__(self, value: Value, tensor: Tensor) -> None:
        self._live[self.program.first[value]] = tensor

    def find(self, value: Value) -> Tensor | None:
        return self._live.get(self.program.first[value])

    def has(self, value: Value) -> bool:
        return value.origin is not None or self.find(value) is not None

    def drop(self, first_states: Iterable[Value]) -> None:
        for value in first_states:
            self._live.pop(value, None)

    def get(self, value: Value) -> Tensor:
        """The tensor for a value that is about to be used."""
        if value not in self.ready:
            with torch_function_off(), torch.no_grad():
                self._materialize(value)
            self.mark_ready(value)
        return self[value]

    def inputs_of(self, op: Op) -> list[Tensor]:
        """It skips an input that exists only inside a backward pass, at which the op's graph may end."""
        return [self.get(value) for value in op.inputs if self.has(value)]

    def mark_ready(self, value: Value) -> None:
        tensor = self[value]
        with torch_function_off():
            set_requires_grad(tensor, value.requires_grad)
            if self.program.first[value] in self.program.retained and tensor.requires_grad:
                tensor.retain_grad()
            self.ready.add(value)
            self.has_changed |= value.edited or (value in self.changes and _differs(value, self.changes))
            if self.has_changed and self.program.guards is not None:
                self.program.guards.check_value(value, tensor, self.changes)
            self.observer.on_value(value, tensor)

    def postpone(self, value: Value) -> None:
        """Report an alias's new state only when the tape met it, since that decides its gradients."""
        heappush(self._postponed, value.index)

    def catch_up(self, index: int) -> None:
        while self._postponed and self._postponed[0] < index:
            self.get(self.program.recording.values[heappop(self._postponed)])

    def finish(self) -> None:
        """Report the values that no action has used."""
        values = self.program.recording.values
        self.catch_up(len(values))
        for value in values:
            if value.op is None and self.find(value) is not None:
                self.get(value)

    def use_grad(self, event: Event) -> None:
        """Read or assign `.grad`, as the program did."""
        if event.value is None or self.find(event.value) is None:
            return
        owner, assigned = self.get(event.value), self.get(event.assigned) if event.assigned else None
        with torch_function_off(), naming_failure(f"The use of .grad on {describe_line(event.source)}"):
            if event.kind == "grad-read":
                self.returned_grads[id(event)] = owner.grad
            else:
                owner.grad = assigned
                self._grad_used.add(self.program.first[event.value])

    def overwrite(self, tensor: Tensor, numbers: Tensor) -> None:
        """Write through `.data`, which autograd does not see. In place if possible, so that views change."""
        with self.observer.paused():
            is_writable = tensor.layout is torch.strided and 0 not in tensor.stride()
            if is_writable and _form(tensor) == _form(numbers):
                tensor.data.copy_(numbers)
            else:
                tensor.data = numbers.clone()

    def new_numbers(self, value: Value) -> Tensor:
        """The change for a value. Other changes may have given its tensor a shape that it does not fit."""
        shape, given = tuple(self[value].shape), tuple(self.changes[value].shape)
        if given != shape:
            raise ReplayError(f"{value.name} now has shape {shape}, but its new value has shape {given}.")
        return self.changes[value]

    def _materialize(self, value: Value) -> None:
        if value.origin is not None:
            self._bind_gradient(value, value.origin)
        elif (tensor := self.find(value)) is None:
            line = describe_line(value.op.source if value.op else None)
            raise ReplayError(f"{value.name} was made inside a backward pass, on {line}, and used later.")
        elif value.op is None and value.previous is not None:
            self._repeat_unseen_write(value, tensor)
        if value in self.changes and (value.previous or value.origin):
            self.overwrite(self[value], self.new_numbers(value))

    def _repeat_unseen_write(self, value: Value, tensor: Tensor) -> None:
        """No op made this state. A pass that added to a `.grad` is replayed; a write by NumPy is not."""
        program = self.program
        is_gradient = value.grad_of is not None or program.first[value].origin is not None
        if (
            not program.validated
            and not is_gradient
            and not value.uninitialised
            and not holds(tensor, value.kept)
        ):
            program.written_unseen.add(value)
        if value in program.written_unseen:
            self.overwrite(tensor, numbers_of(value, self.changes))

    def _bind_gradient(self, value: Value, origin: Event | tuple[int, int]) -> None:
        """The program got this value from `.grad` or `autograd.grad`, so take it from the replayed pass."""
        known = self.find(value)
        if isinstance(origin, Event):
            grad, source = self._read_grad(value, origin, known), origin.source
        else:
            grad, source = self.returned_grads.get(origin), self.program.recording.passes[origin[0]].source
        if grad is None:
            line = describe_line(source)
            raise ReplayError(
                f"{value.name}, from {line}, is a gradient of something that is not on the tape."
            )
        if known is None:
            self[value] = grad
        elif known is not grad:
            self.overwrite(known, grad)

    def _read_grad(self, value: Value, read: Event, known: Tensor | None) -> Tensor | None:
        program = self.program
        if read.value is None or (owner := self.find(read.value)) is None:
            return numbers_of(value, self.changes).clone()
        is_first_use = program.first[read.value] not in self._grad_used
        self._grad_used.add(program.first[read.value])
        grad = self.returned_grads.get(id(read))
        if grad is None and (grad := owner.grad) is None:  # all of it is from before the tape
            owner.grad = grad = numbers_of(value, self.changes).clone() if known is None else known
            return grad
        # The tape has no copy of what `.grad` held before it began. That is the recorded gradient, less what
        # the passes add on the recorded numbers.
        if not program.validated and is_first_use and not read.value.hooked and not holds(grad, value.kept):
            program.added_to_grad[value] = grad.clone()
        if value in program.added_to_grad:
            self.overwrite(grad, numbers_of(value, {}) + (grad - program.added_to_grad[value]))
        if known is not None and known is not grad and owner.grad is grad:
            self.overwrite(known, grad)
            owner.grad = grad = known
        return grad


def set_requires_grad(tensor: Tensor, wanted: bool) -> None:
    """Set the flag where torch allows that. `requires_grad_()` is not an op, so no action replays it."""
    if tensor.requires_grad != wanted:
        base = base_of(tensor)
        if (base is None or not base.requires_grad) and is_inexact(tensor.dtype) and tensor.is_leaf:
            tensor.requires_grad_(wanted)


def _differs(value: Value, changes: Changes) -> bool:
    return value.data is None or not holds(changes[value], value.data)


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout

"""A call log that is cheap to write and has enough to run its calls again. It has no results or gradients."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from nbtensor.capture.call_log import CallLog
from nbtensor.capture.log import OpCall, State
from nbtensor.capture.tracker import is_parameter
from nbtensor.common.torch_state import storage_of
from nbtensor.copies.copier import Copier, ViewBase
from nbtensor.copies.copy import Copy, LargeCopy, Pick, as_kept
from nbtensor.names.operands import Operands
from nbtensor.names.syntax import Places
from nbtensor.step_log.hook_edits import HookEdits


class _NoCopies(Copier):
    """Keeps nothing unasked. `real` makes the copies that are needed."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__(max_bytes)
        self.real = Copier(max_bytes)

    def keep(self, tensor: Tensor, base: ViewBase | None = None) -> Copy:
        return None

    def clone(self, tensor: Tensor) -> Tensor | None:
        return self.real.clone(tensor)


def views(*tensors: Tensor) -> list[Tensor]:
    """Logged in place of a function that passes its tensors on unchanged, so as to run hooks."""
    return [tensor.view_as(tensor) for tensor in tensors]


class LightLog(CallLog):
    """Copies only what no logged call made, and hooks no node.

    A parameter is not even copied, but held, until something is about to write to it.
    """

    def __init__(self, places: Places, max_bytes: int, holds_parameters: bool) -> None:
        copier = _NoCopies(max_bytes)
        super().__init__(deque(), places, copier)
        self._real, self.holds_parameters = copier.real, holds_parameters
        #: By storage, the states that stand for a parameter as it is now.
        self.held: dict[int, list[tuple[State, Tensor]]] = {}
        #: Whether any logged call has added to autograd's graph, and whether a backward pass has run.
        self.has_graph = self.has_pass = False
        self._met: set[State] = set()
        self.hook_edits = HookEdits(copier.clone)

    @property
    def is_over_budget(self) -> bool:
        return self._real.budget.exceeded

    def bytes_left(self) -> int:
        """What would be left of `max_bytes` if the held parameters were copied too."""
        return self._real.budget.bytes_left - sum(t.nbytes for held in self.held.values() for _, t in held)

    def state_of(self, tensor: Tensor, operands: Operands | None = None, pick: Pick | None = None) -> State:
        state = super().state_of(tensor, operands, pick)
        if state not in self._met:
            self._met.add(state)
            self.hook_edits.watch_tensor(tensor, state)
            if is_parameter(tensor) and self.holds_parameters and state.storage:
                self.held.setdefault(state.storage, []).append((state, tensor))
            elif not (state.origin and self.has_pass) and not state.uninitialised:  # a pass makes that again
                state.copy = self._real.keep(tensor)
        return state

    def add_op(self, call: OpCall, tensors: list[Tensor], made: list[Tensor]) -> None:
        self._met.update(call.outputs)
        if call.grad_enabled and any(tensor.requires_grad and not tensor.is_leaf for tensor in made):
            self.has_graph = True
            if call.function.call is views:
                self.hook_edits.watch_node(next(t.grad_fn for t in made if t.grad_fn), call.outputs)
            # A tensor that the call wrote to may require grad only because of that.
            written = {state.previous for state in call.outputs}
            call.differentiable = tuple(
                position
                for position, (tensor, state) in enumerate(zip(tensors, call.inputs, strict=False))
                if (state if state in written else tensor).requires_grad
            )
        elif not tensors and not made[0].is_cpu and call.kwargs.get("device") is None:
            call.kwargs["device"] = made[0].device  # a replay has no default device
        for state, tensor in zip(call.outputs, made, strict=True):
            state.is_leaf = state.requires_grad and tensor.is_leaf
        self.op_count += 1
        self.log.append(call)

    def copy_now(self, tensor: Tensor) -> None:
        """Copy a result after all, to check a replay against it, or to notice a write by NumPy."""
        if (state := self.tracker.known_state(tensor)) is not None and state.copy is None:
            state.copy = self._real.keep(tensor)

    def before_writes(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            for state, parameter in self.held.pop(storage_of(tensor), ()):
                copy = self._real.keep(parameter)
                if isinstance(state.copy, LargeCopy):
                    state.copy.set(as_kept(copy))
                else:
                    state.copy = copy

    def after_unlogged_writes(self, tensors: Iterable[Tensor]) -> None:
        """Have each count as changed, so that it is copied at its next use."""
        for tensor in tensors:
            if (tracked := self.tracker.find(tensor)) is not None:
                tracked.version = -1

    def lend_parameters(self) -> None:
        """Give each held state its parameter's own memory, for a replay that is about to copy it."""
        for held in self.held.values():
            for state, parameter in held:
                state.copy = state.copy or LargeCopy(parameter.data)

    def _add_outside_node(self, tensor: Tensor, state: Any) -> None:
        """A result from before the log is an input like any other."""

"""Replaces a gradient that has not been passed on, as a hook on its tensor would."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nbtensor.capture import GradientEdited, Grads, Node, Recorder, State, hooks_of
from nbtensor.common.torch_state import torch_function_off
from nbtensor.stepping.value_edits import Change


@dataclass(slots=True)
class _Pending:
    change: Change
    #: The table of the tensor's hooks, if the tensor is alive and in this state. Else its node is used.
    hooks: dict[Any, Any] | None


class GradientEdits:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.pending: dict[State, _Pending] = {}
        #: Leaves that the step in progress has added to already: `.grad` before, and what it added.
        self._landed: dict[State, tuple[Tensor, Tensor | None, Tensor]] = {}
        self._watching: list[dict[Any, Any]] = []

    def add(self, state: State, change: Change) -> None:
        if state in self._landed:
            return self._amend(state, change)
        if (earlier := self.pending.get(state)) is not None:
            earlier.change = partial(_both, earlier.change, change)
            return None
        tensor = self._recorder.tracker.tensor_in(state)
        hooks = None if tensor is None else hooks_of(tensor)
        if hooks is not None:
            hooks[state] = _Hook(partial(self._apply, state))
        self.pending[state] = _Pending(change, hooks)
        return None

    def has_landed(self, state: State) -> bool:
        return state in self._landed

    def before(self, node: Node, grads: Grads) -> Grads | None:
        """The gradients that a node is to be given, if any of them is edited."""
        edited = {
            output: self._apply(state, grad)
            for output, state in node.results.items()
            if state in self.pending and (grad := grads[output]) is not None
        }
        return tuple(edited.get(output, grad) for output, grad in enumerate(grads)) if edited else None

    def watch_leaves(self, node: Node) -> None:
        """`linear` has added to its bias's `.grad` by the time that its weight's gradient is known."""
        below = torch._C._current_autograd_node().next_functions
        for slot, state, _ in node.uses:
            leaf = getattr(below[slot][0], "variable", None)
            if leaf is not None:
                self._watching.append(hooks := hooks_of(leaf))
                hooks[self] = _Hook(partial(self._land, state, leaf))

    def end_step(self) -> None:
        for hooks in self._watching:
            hooks.pop(self, None)
        self._watching.clear()
        self._landed.clear()

    def clear(self) -> None:
        self.end_step()
        for state, pending in self.pending.items():
            (pending.hooks or {}).pop(state, None)
        self.pending.clear()

    def _apply(self, state: State, grad: Tensor) -> Tensor:
        pending = self.pending.pop(state)
        (pending.hooks or {}).pop(state, None)
        return self._changed(state, pending.change, grad)

    def _land(self, state: State, leaf: Tensor, grad: Tensor) -> Tensor:
        self._landed[state] = leaf, None if leaf.grad is None else leaf.grad.clone(), grad.detach().clone()
        return grad

    def _amend(self, state: State, change: Change) -> None:
        leaf, before, grad = self._landed[state]
        new = self._changed(state, change, grad)
        self._landed[state] = leaf, before, new
        assert leaf.grad is not None
        with torch.no_grad():
            leaf.grad.copy_(new if before is None else before + new)

    def _changed(self, state: State, change: Change, grad: Tensor) -> Tensor:
        new = change(grad.to_dense())
        if (active := self._recorder.hooks.current()) is not None:
            self._recorder.calls.log.append(
                GradientEdited(active.run, state, self._recorder.calls.copier.clone(new))
            )
        return new.to_sparse(grad.sparse_dim()) if grad.is_sparse else new


class _Hook:
    """Another cell's backward pass through the same tensor must not use up the edit."""

    __torch_unserializable__ = True
    is_ours = True

    def __init__(self, apply: Callable[[Tensor], Tensor]) -> None:
        self._apply, self._thread = apply, threading.get_ident()

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if grad is None or threading.get_ident() != self._thread:
            return None
        with torch_function_off():
            return self._apply(grad)


def _both(first: Change, second: Change, grad: Tensor) -> Tensor:
    return second(first(grad))

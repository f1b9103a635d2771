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
    #: The tensor's table of hooks. None if it was freed or written to: then its node's pre-hook edits.
    hooks: dict[Any, Any] | None


class GradientEdits:
    def __init__(self, recorder: Recorder, on_edit: Callable[[], None]) -> None:
        self._recorder, self._on_edit = recorder, on_edit
        self.pending: dict[State, _Pending] = {}
        #: For each leaf whose `.grad` this step has added to: the leaf, its old `.grad`, and what was added.
        self._accumulated: dict[State, tuple[Tensor, Tensor | None, Tensor]] = {}
        self._watched_hooks: list[dict[Any, Any]] = []

    def add(self, state: State, change: Change) -> None:
        if state in self._accumulated:
            return self._edit_accumulated(state, change)
        if (earlier := self.pending.get(state)) is not None:
            earlier.change = partial(_compose, earlier.change, change)
            return None
        tensor = self._recorder.tracker.tensor_in(state)
        hooks = None if tensor is None else hooks_of(tensor)
        if hooks is not None:
            hooks[state] = _Hook(partial(self._apply, state))
        self.pending[state] = _Pending(change, hooks)
        return None

    def move_to(self, recorder: Recorder) -> None:
        """Go on with another recorder. An edit that is still waiting stays, if its tensor is alive."""
        waiting = [(self._recorder.tracker.tensor_in(state), edit) for state, edit in self.pending.items()]
        self.clear()
        self._recorder = recorder
        for tensor, edit in waiting:
            if tensor is not None:
                with torch_function_off():
                    self.add(recorder.state_of(tensor), edit.change)

    def has_accumulated(self, state: State) -> bool:
        return state in self._accumulated

    def before_node(self, node: Node, grads: Grads) -> Grads | None:
        """The gradients that a node is to be given, if any of them is edited."""
        edited = {
            output: self._apply(state, grad)
            for output, state in node.results.items()
            if state in self.pending and (grad := grads[output]) is not None
        }
        return tuple(edited.get(output, grad) for output, grad in enumerate(grads)) if edited else None

    def watch_leaves(self, node: Node) -> None:
        """Save the `.grad` of each leaf below this node, so that an edit can still replace what is added.

        `linear` has several nodes, and has added to its bias's `.grad` before its step is complete.
        """
        below = torch._C._current_autograd_node().next_functions
        for slot, state, _ in node.uses:
            leaf = getattr(below[slot][0], "variable", None)
            if leaf is not None:
                self._watched_hooks.append(hooks := hooks_of(leaf))
                hooks[self] = _Hook(partial(self._note_accumulation, state, leaf))

    def end_step(self) -> None:
        for hooks in self._watched_hooks:
            hooks.pop(self, None)
        self._watched_hooks.clear()
        self._accumulated.clear()

    def clear(self) -> None:
        self.end_step()
        for state, pending in self.pending.items():
            (pending.hooks or {}).pop(state, None)
        self.pending.clear()

    def _apply(self, state: State, grad: Tensor) -> Tensor:
        pending = self.pending.pop(state)
        (pending.hooks or {}).pop(state, None)
        return self._changed(state, pending.change, grad)

    def _note_accumulation(self, state: State, leaf: Tensor, grad: Tensor) -> Tensor:
        before = None if leaf.grad is None else leaf.grad.clone()
        self._accumulated[state] = leaf, before, grad.detach().clone()
        return grad

    def _edit_accumulated(self, state: State, change: Change) -> None:
        leaf, before, grad = self._accumulated[state]
        new = self._changed(state, change, grad)
        self._accumulated[state] = leaf, before, new
        assert leaf.grad is not None
        with torch.no_grad():
            leaf.grad.copy_(new if before is None else before + new)

    def _changed(self, state: State, change: Change, grad: Tensor) -> Tensor:
        new = change(grad.to_dense())
        self._on_edit()
        if (active := self._recorder.hooks.current()) is not None:
            calls = self._recorder.calls
            calls.log.append(GradientEdited(active.run, state, calls.copier.clone(new)))
        return new.to_sparse(grad.sparse_dim()) if grad.is_sparse else new


class _Hook:
    """A tensor hook that acts only on the program's thread. Otherwise another cell's pass would use it up."""

    __torch_unserializable__ = True
    is_ours = True

    def __init__(self, apply: Callable[[Tensor], Tensor]) -> None:
        self._apply, self._thread = apply, threading.get_ident()

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if grad is None or threading.get_ident() != self._thread:
            return None
        with torch_function_off():
            return self._apply(grad)


def _compose(first: Change, second: Change, grad: Tensor) -> Tensor:
    return second(first(grad))

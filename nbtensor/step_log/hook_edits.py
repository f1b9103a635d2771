"""Copies the gradients that the program's hooks change, so that a replay has them without running a hook."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nbtensor.capture.log import State
from nbtensor.common.interrupts import context_manager
from nbtensor.common.torch_state import unobserved, version_of

#: Gives None for a gradient that there is no room for.
Copy = Callable[[Tensor], Tensor | None]


@dataclass(slots=True)
class _Table:
    """One of torch's tables of hooks: a tensor's, or that of the node around a module with backward hooks."""

    hooks: weakref.ref[Any]
    #: The tensor's state, or those of the node's results.
    states: Sequence[State]
    is_nodes: bool
    #: By pass, for each time that the hooks ran: what they made of the gradients that they changed.
    edits: dict[int, list[dict[State, Tensor | None]]] = field(default_factory=dict)


class HookEdits:
    def __init__(self, copy: Copy) -> None:
        self._copy = copy
        #: Those that a pass may still reach, by the `id` of torch's table.
        self._alive: dict[int, _Table] = {}
        self._tables: dict[State, list[_Table]] = {}
        self._passes = 0

    @property
    def states(self) -> list[State]:
        return list(self._tables)

    def watch_tensor(self, tensor: Tensor, state: State) -> None:
        self._watch(tensor._backward_hooks, [state], is_nodes=False)

    def watch_node(self, node: Any, results: Sequence[State]) -> None:
        """For a node that passes each result's gradient on to one input."""
        with node.register_hook(print) as handle:  # only a handle leads to a node's table
            self._watch(handle.hooks_dict_ref(), results, is_nodes=True)

    def _watch(self, hooks: Any, states: Sequence[State], is_nodes: bool) -> None:
        known = self._alive.get(id(hooks))
        if hooks is not None and (known is None or known.hooks() is not hooks):
            self._alive[id(hooks)] = table = _Table(weakref.ref(hooks), states, is_nodes)
            for state in states:
                self._tables.setdefault(state, []).append(table)

    @context_manager
    def around_pass(self) -> Iterator[None]:
        wrapped: list[tuple[Any, Any, _Watched]] = []
        index, self._passes = self._passes, self._passes + 1
        try:
            for address, table in list(self._alive.items()):
                if (hooks := table.hooks()) is None:
                    del self._alive[address]
                    continue
                users = [(key, hook) for key, hook in hooks.items() if not hasattr(hook, "is_ours")]
                for place, (key, hook) in enumerate(users):
                    wrapped.append(
                        (hooks, key, watched := _Watched(hook, table, index, place == 0, self._copy))
                    )
                    hooks[key] = watched
            yield
        finally:
            for hooks, key, watched in wrapped:
                if hooks.get(key) is watched:  # a hook may remove itself
                    hooks[key] = watched.hook

    def repeat(self, state: State, tensor: Tensor, begun: list[int]) -> None:
        """Hook a replay's tensor, so that its gradients change as those of `state` did.

        The replay adds the index of each pass to `begun` as it begins.
        """
        for table in self._tables.get(state, ()):
            edits = {index: [run.get(state) for run in reversed(runs)] for index, runs in table.edits.items()}
            if tensor.requires_grad and any(edit is not None for left in edits.values() for edit in left):
                _hook(tensor, table.is_nodes, edits, begun)


@dataclass(slots=True)
class _Watched:
    """Stands in for one hook during one pass."""

    hook: Callable[..., Any]
    table: _Table
    pass_index: int
    is_first: bool
    copy: Copy

    def __call__(self, *args: Any) -> Any:
        __tracebackhide__ = True
        table = self.table
        runs = table.edits.setdefault(self.pass_index, [])
        if self.is_first or not runs:
            runs.append({})
        given = args[0] if table.is_nodes else args
        with unobserved():
            versions = [None if grad is None else version_of(grad) for grad in given]
        result = self.hook(*args)
        results = given if result is None else result if table.is_nodes else [result]
        with unobserved():
            for state, old, version, new in zip(table.states, given, versions, results, strict=False):
                if old is not None and (new is not old or version_of(old) != version):
                    runs[-1][state] = self.copy(new if isinstance(new, Tensor) else torch.zeros_like(old))
        return result


def _hook(tensor: Tensor, on_node: bool, edits: dict[int, list[Tensor | None]], begun: list[int]) -> None:
    def edited(grad: Tensor) -> Tensor:
        with unobserved():
            edit = left.pop() if (left := edits.get(begun[-1])) else None
            return grad if edit is None else edit.clone()

    if on_node and tensor.grad_fn is not None:
        tensor.grad_fn.register_hook(lambda sent, _: (edited(sent[0]),))
    else:
        tensor.register_hook(edited)

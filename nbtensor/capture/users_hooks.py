"""Whether anybody but a tape has hooked the graph. A hook can write to a tensor and leave no trace of it."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from nbtensor.capture.log import EnginePass
from nbtensor.names.off_tape import describe_hooks, hooks_on

#: How many of the process's `RemovableHandle`s are those of tapes.
_own_handles = 0


class OwnHooks:
    """A tape's hooks on nodes. They are removed when this is freed, which is when the tape is."""

    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []
        self._others_at_start = RemovableHandle.next_id - _own_handles

    def add(self, handle: RemovableHandle) -> None:
        global _own_handles
        _own_handles += 1
        self._handles.append(handle)

    def others_were_added(self) -> bool:
        """Whether anybody else has registered a hook of any kind since the tape was made."""
        return RemovableHandle.next_id - _own_handles != self._others_at_start

    def __del__(self) -> None:
        for handle in self._handles:
            handle.remove()


class LateHooks:
    """What the program hooks past `max_ops`. Nothing leads from a node to the hooks on its tensor."""

    CALLS = frozenset({"register_hook", "retain_grad"})

    def __init__(self) -> None:
        #: Both by `id`. A table of hooks lives as long as its node, which may outlive the tensor.
        self.tables = WeakValueDictionary[int, Any]()
        self.retaining = WeakValueDictionary[int, Tensor]()

    def add(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one of `CALLS`."""
        __tracebackhide__ = True
        result, tensor = func(*args, **kwargs), args[0]
        if result is not None:
            table = result.hooks_dict_ref()
            self.tables[id(table)] = table
        elif tensor.retains_grad:
            self.retaining[id(tensor)] = tensor
        return result


def has_users_hook(tensor: Tensor | None) -> bool:
    hooks = getattr(tensor, "_backward_hooks", None)
    return not all(hasattr(hook, "is_ours") for hook in hooks.values()) if hooks else False


def anybody_has_hooked() -> bool:
    """Whether anybody but a tape has ever registered a hook in this process."""
    return RemovableHandle.next_id != _own_handles


def hooks_of_node(node: Any) -> list[Any]:
    """Torch shows a node's table of hooks only through the handle of a new one."""
    global _own_handles
    found: list[Any] = []
    for handle in node.register_prehook(print), node.register_hook(print):
        _own_handles += 1
        found += (hook for key, hook in handle.hooks_dict_ref().items() if key != handle.id)
        handle.remove()
    return found


def note_users_hooks(run: EnginePass, tensor: Tensor | None) -> None:
    """Add to the pass the user's hooks on the running node, and on this tensor."""
    node = torch._C._current_autograd_node()
    found = describe_hooks(hooks_of_node(node) if node else ()) + (() if tensor is None else hooks_on(tensor))
    run.hooks.update(dict.fromkeys(found))

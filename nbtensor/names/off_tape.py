"""Notes where the code is that a tape cannot see: gradient hooks, and the callers of its block."""

import gc
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache, partial
from types import FrameType, FunctionType, MethodType
from typing import Any

from torch import Tensor
from torch.nn.modules.module import _WrappedHook
from torch.utils.hooks import BackwardHook

from nbtensor.common.file_names import in_library
from nbtensor.names.frames import is_ours, is_users_file
from nbtensor.recording.off_tape import Entrance, Frame, Hook

#: IPython's list of the cells that have run, among a notebook's globals.
CELLS = "_ih"
CONTAINERS = (list, dict, set, deque)


@cache
def is_own_file(file: str) -> bool:
    return is_users_file(file) and not in_library(file)


def entrance(block: FrameType) -> Entrance:
    frames: list[Frame] = []
    frame: FrameType | None = block
    while frame is not None:
        if is_own_file(file := frame.f_code.co_filename):
            frames.append(Frame(file, frame.f_lineno, frame.f_globals))
        frame = frame.f_back
    return Entrance(tuple(reversed(frames)), len(notebook_of(frames).get(CELLS, ())))


def notebook_of(frames: Iterable[Frame]) -> dict[str, Any]:
    """The globals of the notebook that they run in. Empty outside one."""
    return next((frame.namespace for frame in frames if type(frame.namespace.get(CELLS)) is list), {})


def hooks_on(tensor: Tensor) -> tuple[Hook, ...]:
    """Call it with torch functions off."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    if not before and not after:
        return ()
    return describe_hooks(hook for table in (before, after) if table for hook in list(table.values()))


def describe_hooks(hooks: Iterable[Any]) -> tuple[Hook, ...]:
    """The functions that these call, without torch's wrappers, and without nbtensor's own."""
    return tuple(found for hook in hooks if not hasattr(type(hook), "is_ours") for found in _unwrap(hook))


def _unwrap(hook: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None) -> Iterator[Hook]:
    """`args` and `kwargs` are those that the wrappers give it."""
    if isinstance(hook, partial):
        yield from _unwrap(hook.func, hook.args + args, hook.keywords | (kwargs or {}))
    elif isinstance(hook, _WrappedHook):
        yield from _unwrap(hook.hook)
    elif isinstance(hook, MethodType):
        yield from _unwrap(hook.__func__, (hook.__self__, *args), kwargs)
    elif isinstance(call := type(hook).__call__, FunctionType):
        yield from _unwrap(call, (hook, *args), kwargs)
    elif not isinstance(hook, FunctionType):
        name = getattr(hook, "__name__", type(hook).__name__)
        yield Hook(name, None, _containers({"": getattr(hook, "__self__", None)}))
    elif hook.__code__.co_qualname.startswith(f"{BackwardHook.__name__}."):
        for owner in gc.get_referents(*hook.__closure__ or ()):
            if isinstance(owner, BackwardHook):
                yield from describe_hooks((*owner.user_hooks, *owner.user_pre_hooks))
    elif not is_ours(code := hook.__code__):
        cells = zip(code.co_freevars, hook.__closure__ or (), strict=True)
        held = {name: item for name, cell in cells for item in gc.get_referents(cell)}
        held |= dict(zip(code.co_varnames, args, strict=False)) | (kwargs or {})
        yield Hook(code.co_name, code, _containers(held), hook.__globals__)


def _containers(held: dict[str, Any]) -> tuple[tuple[str, int], ...]:
    return tuple((name, id(item)) for name, item in held.items() if issubclass(type(item), CONTAINERS))

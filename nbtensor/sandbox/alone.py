"""Keeps a replay in the middle of a training step from calling on other processes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import distributed
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard
from torch.utils._python_dispatch import TorchDispatchMode

_OFF_WHEN_UNOBSERVED = (
    "Python",
    "PythonTLSSnapshot",
    "FuncTorchDynamicLayerFrontMode",
    "FuncTorchDynamicLayerBackMode",
)


class _NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError(f"it calls {func.__name__}, which would wait for the other ranks")
        return func(*args, **(kwargs or {}))


@contextmanager
def alone() -> Iterator[None]:
    """A collective raises. This also undoes `unobserved`, under which no dispatch mode would see one."""
    with ExitStack() as stack:
        for key in _OFF_WHEN_UNOBSERVED:
            stack.enter_context(_SetExcludeDispatchKeyGuard(getattr(DispatchKey, key), False))
        if distributed.is_available() and distributed.is_initialized():
            stack.enter_context(_NoCollectives())
        yield

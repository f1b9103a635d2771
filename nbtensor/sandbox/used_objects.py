"""Reports each module, optimiser, scheduler and scaler that a thread uses, before it can be changed."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbtensor.common.interrupts import context_manager
from nbtensor.common.patching import Patches

_STATEFUL = (nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler)


class _Listeners(threading.local):
    active: tuple[Callable[[object], None], ...] = ()


_listeners = _Listeners()


def _reporting(owner: Any, name: str, original: Any) -> Any:
    def method(self: object, /, *args: Any) -> Any:
        __tracebackhide__ = True
        for listener in _listeners.active:
            listener(self)
        return original(self, *args) if original else getattr(super(owner, self), name)(*args)

    return method


# Reads count too, since `self.cache.append(x)` changes an attribute without setting it.
_patches = Patches(
    [
        (owner, name, partial(_reporting, owner, name))
        for owner in _STATEFUL
        for name in ("__getattribute__", "__setattr__", "__delattr__")
    ]
)


@context_manager
def reporting_uses(listener: Callable[[object], None]) -> Iterator[None]:
    """Call `listener` with the object whenever this thread gets, sets or deletes an attribute of one."""
    with ExitStack() as undo:
        undo.callback(_patches.release, undo)
        _patches.acquire(undo)
        undo.callback(setattr, _listeners, "active", _listeners.active)
        _listeners.active += (listener,)
        yield

"""Turns `requires_grad` on for as long as any tape watches a tensor."""

import threading
from collections.abc import Iterable

from torch import Tensor

from nbtensor.common.interrupts import c_context
from nbtensor.common.torch_state import torch_function_off

# By `id`, who watches each tensor whose `requires_grad` we turned on. They may end in any order.
_watchers: dict[int, set[object]] = {}
_lock = threading.RLock()
_locked = c_context(lambda: _lock)


class Watched:
    """A set of tensors, which require grad while its tape records, and while it is entered."""

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}
        self._held: list[Tensor] = []
        self._is_recording = False
        self._depth = 0

    def add(self, tensors: Iterable[Tensor]) -> None:
        new = {id(tensor): tensor for tensor in tensors if id(tensor) not in self.tensors}
        self.tensors |= new
        if self._is_recording or self._depth:
            self._hold(new.values())

    def set_recording(self, is_recording: bool) -> None:
        self._is_recording = is_recording
        self._update()

    def __enter__(self) -> None:
        self._depth += 1
        self._update()

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        self._update()

    def _update(self) -> None:
        if not (self._is_recording or self._depth):
            self._release()
        elif self.tensors and not self._held:
            self._hold(self.tensors.values())

    def _hold(self, tensors: Iterable[Tensor]) -> None:
        with _locked(), torch_function_off():
            for tensor in tensors:
                if id(tensor) in _watchers or not tensor.requires_grad:
                    self._held.append(tensor)
                    _watchers.setdefault(id(tensor), set()).add(self)
                    tensor.requires_grad_()

    def _release(self) -> None:
        """If an interrupt stops this halfway, another call finishes it."""
        while self._held:
            with _locked(), torch_function_off():
                tensor = self._held[-1]
                _watchers.get(id(tensor), set()).discard(self)
                if not _watchers.get(id(tensor)):
                    _watchers.pop(id(tensor), None)
                    if tensor.is_leaf:
                        tensor.requires_grad_(False)
                self._held.pop()


def is_variable(tensor: Tensor) -> bool:
    """Whether this is a leaf that requires grad by itself, with no tape watching it."""
    with torch_function_off():
        return tensor.requires_grad and tensor.is_leaf and id(tensor) not in _watchers

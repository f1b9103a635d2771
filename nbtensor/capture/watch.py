"""Turns `requires_grad` on for as long as any tape watches a tensor."""

import threading
from collections import Counter
from collections.abc import Iterable

from torch import Tensor

from nbtensor.common.torch_state import torch_function_off

# By `id`, how many tapes watch each tensor whose `requires_grad` we turned on. They may end in any order.
_holds: Counter[int] = Counter()
_lock = threading.Lock()


class Watched:
    """A set of tensors, which require grad while it is entered. It may be entered several times over."""

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}
        self._held: list[Tensor] = []
        self._depth = 0

    def add(self, tensors: Iterable[Tensor]) -> None:
        new = {id(tensor): tensor for tensor in tensors if id(tensor) not in self.tensors}
        self.tensors |= new
        if self._depth:
            self._hold(new.values())

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1 and self.tensors:
            self._hold(self.tensors.values())

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        while self._held and not self._depth:
            with _lock, torch_function_off():
                tensor = self._held.pop()
                _holds[id(tensor)] -= 1
                if not _holds[id(tensor)]:
                    del _holds[id(tensor)]
                    if tensor.is_leaf:
                        tensor.requires_grad_(False)

    def _hold(self, tensors: Iterable[Tensor]) -> None:
        with _lock, torch_function_off():
            for tensor in tensors:
                if id(tensor) in _holds or not tensor.requires_grad:
                    tensor.requires_grad_()
                    _holds[id(tensor)] += 1
                    self._held.append(tensor)


def is_variable(tensor: Tensor) -> bool:
    """Whether this is a leaf that requires grad by itself, with no tape watching it."""
    with torch_function_off():
        return tensor.requires_grad and tensor.is_leaf and id(tensor) not in _holds

"""What `torch.empty` leaves in memory differs from run to run, and is no difference between programs."""

import torch
from torch import Tensor

from nbtensor.recording import Kept, Value
from nbtensor.recording.uninitialised import leaves_uninitialised


class Leftovers:
    """It must be given the pairs of values in the order in which they were made."""

    def __init__(self) -> None:
        #: For each of the first tape's values that may hold leftovers, the pair that it began as.
        self._starts: dict[Value, tuple[Value, Value]] = {}

    def without(self, a: Value, b: Value) -> tuple[Kept, Kept] | None:
        """Their numbers, made alike where neither program has written. None if there is nothing more."""
        if a.previous in self._starts:
            unwritten = _unwritten(a, b, *self._starts[a.previous])
            if unwritten is not None and a.data is not None and b.data is not None and unwritten.any():
                self._starts[a] = self._starts[a.previous]
                return _blank(a.data, unwritten), _blank(b.data, unwritten)
        elif a.op is not None and (leaves_uninitialised(a.op) or self._shows_leftovers(a)):
            self._starts[a] = a, b
            return None
        return a.kept, b.kept

    def _shows_leftovers(self, view: Value) -> bool:
        """The view's other elements have been compared in its base."""
        bases = view.op.inputs if view.op and view.storage and view.previous is None else []
        return any(base in self._starts and base.storage == view.storage for base in bases)


def _unwritten(a: Value, b: Value, start_a: Value, start_b: Value) -> Tensor | None:
    masks = []
    for now, then in (a.data, start_a.data), (b.data, start_b.data):
        if now is None or then is None or now.shape != then.shape or now.layout is not torch.strided:
            return None
        masks.append(((now == then) | (now.isnan() & then.isnan())).cpu())
    return masks[0] & masks[1]


def _blank(numbers: Tensor, where: Tensor) -> Tensor:
    return torch.where(where.to(numbers.device), numbers.new_zeros(()), numbers)

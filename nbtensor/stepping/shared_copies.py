"""Keeps all the recorders of a session within one `max_bytes`.

They record the same calls, so a large tensor is cloned once for all of them. Where more room is needed even
so, the oldest copies that the newest recorder lacks are evicted: their recorders are about to be dropped.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from torch import Tensor

from nbtensor.common.torch_state import storage_of
from nbtensor.copies.budget import Budget
from nbtensor.copies.copier import Copier
from nbtensor.copies.copy import LargeCopy, is_current


@dataclass(eq=False, slots=True)
class _Clone:
    """One block of memory, and each recorder's copy that is made of it."""

    nbytes: int
    copies: dict[Budget, LargeCopy]


class SharedCopies:
    def __init__(self) -> None:
        #: Each recorder's, oldest first.
        self._budgets: list[Budget] = []
        self._limit = self._used = 0
        #: Oldest first.
        self._clones: OrderedDict[_Clone, None] = OrderedDict()
        #: The newest clone of what was at each place in the program's memory.
        self._by_place: dict[Hashable, _Clone] = {}

    def add(self, copier: Copier) -> None:
        self._budgets.append(copier.budget)
        self._limit = copier.budget.bytes_left
        copier.share = self._share

    def remove(self, copier: Copier) -> None:
        self._budgets.remove(copier.budget)
        copier.share = None
        for clone in self._clones:
            clone.copies.pop(copier.budget, None)
        self._clones = OrderedDict((clone, None) for clone in self._clones if clone.copies)
        self._by_place = {place: clone for place, clone in self._by_place.items() if clone.copies}
        self._used = sum(clone.nbytes for clone in self._clones)

    def _share(self, copier: Copier, copy: LargeCopy, tensor: Tensor, nbytes: int) -> bool:
        """Fill the copy with another recorder's clone of this tensor, or else with a new one."""
        budget, storage = copier.budget, storage_of(tensor)
        place = storage and (storage, tensor.storage_offset(), tensor.stride())
        clone = self._by_place.get(place) if place else None
        if clone is not None and budget not in clone.copies:
            for other in clone.copies.values():
                if isinstance(other.kept, Tensor) and is_current(other, tensor):
                    copy.set(other.kept)
                    clone.copies[budget] = copy
                    self._clones.move_to_end(clone)
                    return budget.afford(copy, nbytes)
        if len(self._budgets) > 1 and not self._make_room(nbytes):
            budget.exceeded = True
            return False
        self._by_place[place] = clone = _Clone(nbytes, {budget: copy})
        self._clones[clone] = None
        self._used += nbytes
        return copier.clone_into(copy, tensor)

    def _make_room(self, nbytes: int) -> bool:
        newest, evicted = self._budgets[-1], []
        for clone in self._clones:
            if self._used + nbytes <= self._limit:
                break
            # A budget may have evicted its copy itself, to make room for a leaf's gradient.
            held = [(budget, copy) for budget, copy in clone.copies.items() if copy.nbytes]
            if all(budget is not newest and budget.can_evict(copy) for budget, copy in held):
                for budget, copy in held:
                    budget.evict(copy)
                self._used -= clone.nbytes
                evicted.append(clone)
        for clone in evicted:
            clone.copies.clear()
            del self._clones[clone]
        return self._used + nbytes <= self._limit

"""Shares `max_bytes` out. Copies are kept in the order they come, but leaves' gradients have first claim."""

from collections import Counter, OrderedDict
from collections.abc import Hashable

from torch import Tensor

from nbtensor.copies.copy import LargeCopy
from nbtensor.copies.small import SMALL_BYTES

#: Up to so many bytes are left to small tensors, so that they seldom take a tape past its budget.
_MAX_RESERVED = 1 << 24


class Budget:
    def __init__(self, max_bytes: int) -> None:
        self.bytes_left = max_bytes - min(max_bytes // 64, _MAX_RESERVED)
        #: Whether any tensor has only a sketch for want of room.
        self.exceeded = False
        #: The copies that may be evicted, from the last to the first, and the sum of their sizes.
        self._evictable: OrderedDict[LargeCopy, None] = OrderedDict()
        self._evictable_bytes = 0
        self._views: dict[LargeCopy, list[LargeCopy]] = {}
        #: By leaf, oldest first: the newest pass that reached it, and the copies of its gradient there.
        self._claims: dict[Hashable, tuple[object, list[LargeCopy]]] = {}
        #: How many claims there are on each copy. Leaves may share a gradient.
        self._claim_counts: Counter[LargeCopy] = Counter()

    def afford(self, copy: LargeCopy, nbytes: int) -> bool:
        """Give the copy so many bytes, if they are left."""
        if nbytes > SMALL_BYTES and nbytes > self.bytes_left:
            self.exceeded = True
            return False
        self.bytes_left -= nbytes
        copy.nbytes = nbytes
        self._allow_eviction(copy)
        return True

    def add_view(self, view: LargeCopy, base: LargeCopy) -> None:
        """A view of a copy costs nothing, and is evicted with that copy."""
        view.base = base.base or base
        self._views.setdefault(view.base, []).append(view)

    def evict_last(self, copy: LargeCopy) -> None:
        """For an input of the block. A replay can compute the results again, but not without the inputs."""
        if copy in self._evictable:
            self._evictable.move_to_end(copy, last=False)

    def make_room(self, nbytes: int, run: object) -> None:
        """Evict the newest copies until so many bytes are left, if that can be done at all.

        Gradients of leaves go last, the oldest first, and never those of the pass `run`.
        """
        while nbytes > self.bytes_left + self._evictable_bytes:
            leaf = next(iter(self._claims), None)
            if leaf is None or self._claims[leaf][0] is run:
                return
            self._drop_claim(leaf)
        while nbytes > self.bytes_left:
            copy = next(reversed(self._evictable))
            self.bytes_left += copy.nbytes
            self.evict(copy)

    def can_evict(self, copy: LargeCopy) -> bool:
        return copy in self._evictable

    def evict(self, copy: LargeCopy) -> None:
        """Keep only a sketch of it. This does not add to `bytes_left`."""
        del self._evictable[copy]
        self._evictable_bytes -= copy.nbytes
        self.exceeded, copy.nbytes = True, 0
        for evicted in (copy, *self._views.pop(copy, ())):
            if isinstance(evicted.kept, Tensor) and evicted.kept.nbytes > SMALL_BYTES:
                evicted.set_sketch(evicted.kept)
            elif isinstance(evicted.kept, Tensor):
                evicted.set(evicted.kept.clone())
            evicted.base = None

    def renew_claim(self, leaf: Hashable, run: object) -> None:
        """A pass has reached this leaf, so its gradient from an earlier pass is the next to be evicted."""
        if leaf in self._claims and self._claims[leaf][0] is not run:
            self._drop_claim(leaf)

    def claim(self, leaf: Hashable, run: object, copy: LargeCopy) -> None:
        """Keep this copy of a leaf's gradient, whatever else must go."""
        owner = copy.base or copy
        self._claims.setdefault(leaf, (run, []))[1].append(owner)
        self._claim_counts[owner] += 1
        if owner in self._evictable:
            del self._evictable[owner]
            self._evictable_bytes -= owner.nbytes

    def _drop_claim(self, leaf: Hashable) -> None:
        for copy in self._claims.pop(leaf)[1]:
            self._claim_counts[copy] -= 1
            if not self._claim_counts[copy]:
                del self._claim_counts[copy]
                self._allow_eviction(copy)

    def _allow_eviction(self, copy: LargeCopy) -> None:
        if copy.nbytes > SMALL_BYTES and copy not in self._evictable:
            self._evictable[copy] = None
            self._evictable_bytes += copy.nbytes

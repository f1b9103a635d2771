"""Tells the objects that a run has made from those that existed before it, without searching the heap."""

import gc
from collections.abc import Iterable, Iterator
from typing import Any

from nbtensor.common.collector import collector_paused
from nbtensor.common.interrupts import context_manager

#: Past so many, the young objects are collected, so that the next look-up does not list them again.
_MAX_YOUNG = 100


class NewObjects:
    """Only tensors that existed before a run may be substituted.

    Autograd and `from_numpy` also make tensors that no mode sees, and copying those would lose writes. The
    two sorts look alike, but Python's garbage collector keeps each new object in its youngest generation
    until the next collection. So empty that generation at the start, and note what is in it before each
    collection. The cost grows with the objects that the run makes, and not with the rest.
    """

    def __init__(self) -> None:
        self._is_watching = False
        #: It does no harm that some of these are dead: no object from before the run can have their `id`.
        self._new: set[int] = set()
        #: Held, so that no new object takes the `id` of one.
        self._old: dict[int, object] = {}

    @context_manager
    def watching(self, counted_as_new: Iterable[object] = ()) -> Iterator[None]:
        # With automatic collections on, another thread could start one just after a tensor is made here.
        with collector_paused():
            gc.collect(1)
            # The generation is empty now, unless a collection was under way, or this Python has only one.
            self._old = {id(item): item for item in gc.get_objects(0)}
            self._new = set(map(id, counted_as_new))
            for key in self._new:
                self._old.pop(key, None)
            try:
                self._is_watching = True
                gc.callbacks.append(self._before_collection)
                yield
            finally:
                self._is_watching, self._old, self._new = False, {}, set()
                if self._before_collection in gc.callbacks:
                    gc.callbacks.remove(self._before_collection)

    def existed(self, item: object) -> bool:
        """Whether a run is being watched, and the object is older than it."""
        key = id(item)
        if key in self._old:
            return True
        if key in self._new or not self._is_watching:
            return False
        if self._note_young() > _MAX_YOUNG:
            gc.collect(0)
        if key not in self._new:
            self._old[key] = item
        return key in self._old

    def _before_collection(self, phase: str, _: dict[str, Any]) -> None:
        if phase == "start":
            self._note_young()

    def _note_young(self) -> int:
        young = gc.get_objects(0)
        self._new.update(map(id, young))
        return len(young)

"""Replaces attributes of torch for as long as somebody needs them replaced."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nbtensor.common.interrupts import c_context

#: A class or module, the name of its attribute, and a function from that attribute to its replacement.
Patch = tuple[Any, str, Callable[[Any], Any]]


class Patches:
    """Patches are process-wide: the first user applies them, and the last undoes them.

    If an interrupt stops either method halfway, calling `release` puts that right.
    """

    def __init__(self, patches: Sequence[Patch]) -> None:
        self._patches = patches
        lock = threading.RLock()
        self.locked = c_context(lambda: lock)
        self.users: set[object] = set()
        #: Called when the last user leaves. Add to it before any other process-wide change. Each must be safe
        #: to call twice.
        self.undo: list[Callable[[], object]] = []

    def acquire(self, user: object) -> None:
        with self.locked():
            self.users.add(user)
            if not self.undo:
                for owner, name, make in self._patches:
                    self.keep(owner, name)
                    setattr(owner, name, make(vars(owner).get(name)))

    def keep(self, owner: Any, name: str) -> None:
        """Have the last user restore this attribute to what it is now."""
        if name in vars(owner):
            self.undo.append(partial(setattr, owner, name, vars(owner)[name]))
        else:
            self.undo.append(partial(_inherit, owner, name))

    def release(self, user: object) -> None:
        with self.locked():
            self.users.discard(user)
            while self.undo and not self.users:
                self.undo[-1]()
                self.undo.pop()


def _inherit(owner: Any, name: str) -> None:
    if name in vars(owner):
        delattr(owner, name)

"""Replaces attributes of torch for as long as somebody needs them replaced."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

#: A class or module, the name of its attribute, and a function from that attribute to its replacement.
Patch = tuple[Any, str, Callable[[Any], Any]]


class Patches:
    """Patches are process-wide, so their users are counted: the first applies them, the last undoes them."""

    def __init__(self, patches: Sequence[Patch]) -> None:
        self._patches = patches
        self.lock = threading.RLock()
        self.users = 0
        #: Closed when the last user releases the patches. Add any other process-wide change to it.
        self.undo = ExitStack()

    def acquire(self) -> None:
        with self.lock:
            self.users += 1
            if self.users > 1:
                return
            for owner, name, make in self._patches:
                original = vars(owner).get(name)
                if name in vars(owner):
                    self.undo.callback(setattr, owner, name, original)
                else:  # it is inherited
                    self.undo.callback(delattr, owner, name)
                setattr(owner, name, make(original))

    def release(self) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                self.undo.close()

"""A run of ops that can be drawn as one node."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias
from weakref import ref

from nbtensor.recording import Group, Op


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Fold:
    """`kind` is a group's kind, or one of these.

    A "helper" is a call of one of the user's functions. A "repeat" has `count` children that are
    alike, and any that is no fold already is wrapped in a "turn". A "range" is any other run.
    """

    kind: str
    name: str
    type: str
    first: int
    last: int
    children: list[Child] = field(default_factory=list)
    #: Weak, since a cycle here would keep the ops of a dropped tape alive.
    _parent: ref[Fold] | None = None
    level: int = 0
    count: int = 0
    #: Whether a repeat shows only its open turns, with a range on either side.
    abridged: bool = False
    #: If this repeat is all that a module contains, it replaces that module's fold. This is its class.
    module: str = ""
    #: Which of its parent's repeats this is, or begins with, from 1.
    turn: int = 0
    #: The call of a module or the like that it stands for.
    group: Group | None = None
    #: Where a helper's function is defined.
    file: str = ""
    #: Whether it only builds the model, or keeps a trainer's records. It starts folded, and shows no value.
    bookkeeping: bool = False

    @property
    def parent(self) -> Fold | None:
        return None if self._parent is None else self._parent()

    def put_under(self, parent: Fold) -> None:
        self._parent, self.level = ref(parent), parent.level + 1

    @property
    def id(self) -> str:
        return f"fold{self.first}-{self.level}"

    @property
    def size(self) -> int:
        return self.last - self.first + 1

    @property
    def folds(self) -> list[Fold]:
        return [child for child in self.children if isinstance(child, Fold)]

    def walk(self) -> Iterator[Fold]:
        """This fold and all inside it, outermost first."""
        queue = deque([self])
        while queue:
            fold = queue.popleft()
            yield fold
            queue.extend(fold.folds)


Child: TypeAlias = Fold | Op


def first_of(child: Child) -> int:
    return child.first if isinstance(child, Fold) else child.index


def last_of(child: Child) -> int:
    return child.last if isinstance(child, Fold) else child.index


def around(children: list[Child], kind: str, name: str = "", type: str = "") -> Fold:
    return Fold(kind, name, type, first_of(children[0]), last_of(children[-1]), children)

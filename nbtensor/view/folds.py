"""The tree in which a recording's ops fold away, and how much of it a scene holds.

A fold is one of the recording's groups, or a range of a run too long to draw. A scene holds the
contents of only so many folds. The others are sealed: they are single nodes until someone asks.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from nbtensor.recording import Group, Op

#: A fold with more children than this is cut into ranges of ten, until `_MOST_RANGES` are left.
MOST_CHILDREN = 120
_MOST_RANGES = 30
#: How many nodes a scene holds unasked, and at most.
_BUDGET, _LIMIT = 250, 600
#: How many nodes and boxes fit across a notebook, and how many may take the place of a picture of one box.
_FIRST_PICTURE, _INSTEAD_OF_ONE_BOX = 8, 30


@dataclass(eq=False, repr=False)
class Fold:
    kind: str
    name: str
    type: str
    first: int
    last: int
    children: list[Fold | Op] = field(default_factory=list)
    parent: Fold | None = None
    level: int = 0

    @property
    def id(self) -> str:
        return f"fold{self.first}-{self.level}"

    @property
    def size(self) -> int:
        return self.last - self.first + 1

    @property
    def folds(self) -> list[Fold]:
        return [child for child in self.children if isinstance(child, Fold)]

    @property
    def cost(self) -> int:
        """About how many nodes opening it adds: its children, and the leaves that they use."""
        ops = (child for child in self.children if isinstance(child, Op))
        leaves = {value for op in ops for value in op.inputs if value.op is None}
        return len(self.children) + min(len(leaves), MOST_CHILDREN)

    def walk(self) -> Iterator[Fold]:
        """This fold and all inside it, outermost first."""
        queue = deque([self])
        while queue:
            fold = queue.popleft()
            yield fold
            queue.extend(fold.folds)


def fold_tree(ops: list[Op]) -> Fold:
    chains = {group: _chain(group) for group in {op.group for op in ops}}
    sizes = Counter(group for op in ops for group in chains[op.group])
    root = Fold("root", "", "", 0, len(ops) - 1)
    stack: list[tuple[Group | None, Fold]] = [(None, root)]
    for op in ops:
        boxed = [group for group in chains[op.group] if sizes[group] > 1 or group.kind != "module"]
        for level, group in enumerate(boxed, 1):
            if level >= len(stack) or stack[level][0] is not group:
                fold = Fold(group.kind, group.name, group.type, op.index, op.index)
                stack[level - 1][1].children.append(fold)
                stack[level:] = [(group, fold)]
            stack[level][1].last = op.index
        del stack[len(boxed) + 1 :]
        stack[-1][1].children.append(op)
    for fold in root.walk():
        if len(fold.children) > MOST_CHILDREN:
            while len(fold.children) > _MOST_RANGES:
                fold.children = [_range(fold.children[i : i + 10]) for i in range(0, len(fold.children), 10)]
        for child in fold.folds:
            child.parent, child.level = fold, fold.level + 1
    return root


def _chain(group: Group | None) -> list[Group]:
    chain = []
    while group is not None:
        chain.append(group)
        group = group.parent
    return chain[::-1]


def _range(children: list[Fold | Op]) -> Fold | Op:
    head, tail = children[0], children[-1]
    if head is tail:
        return head
    first = head.first if isinstance(head, Fold) else head.index
    last = tail.last if isinstance(tail, Fold) else tail.index
    return Fold("range", f"ops {first + 1}–{last + 1}", "", first, last, children)


def open_by_default(root: Fold) -> list[Fold]:
    """As many whole levels as keep the first picture small. Optimiser steps and ranges stay shut."""
    opened: list[Fold] = []
    level, size = [root], len(root.children)
    while level := [f for parent in level for f in parent.folds if f.kind not in ("optimizer", "range")]:
        grown = size + sum(len(fold.children) for fold in level)
        one_box = len(level) == 1 and (not opened or level[0].size > opened[-1].size / 2)
        if grown > (_INSTEAD_OF_ONE_BOX if one_box else _FIRST_PICTURE):
            break
        opened += level
        size = grown
    return opened


def open_to_depth(root: Fold, depth: int) -> list[Fold]:
    return [fold for fold in root.walk() if 0 < fold.level <= depth]


def unsealed(root: Fold, wanted: Collection[Fold]) -> set[Fold]:
    """The folds whose contents a scene holds: those `wanted`, then others while there is room."""
    held, size = {root}, root.cost
    for candidates, room in ((wanted, _LIMIT), (root.walk(), _BUDGET)):
        for fold in candidates:
            if fold not in held and fold.parent in held and size + (cost := fold.cost) <= room:
                held.add(fold)
                size += cost
    return held

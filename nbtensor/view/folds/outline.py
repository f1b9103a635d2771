"""A recording's folds, and which of them one scene holds. A fold whose inside it lacks is called sealed."""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterator
from dataclasses import replace

from nbtensor.recording import Op, Recording
from nbtensor.view.folds import ranges
from nbtensor.view.folds.first_picture import MAX_NODES, FirstPicture
from nbtensor.view.folds.fold import Child, Fold, around, first_of
from nbtensor.view.folds.leaves import Leaves, drawn_for
from nbtensor.view.folds.repeats import tidy
from nbtensor.view.folds.scopes import nest

#: A tape of so few ops has its loops written out, if their leaves fit too.
_SMALL = 24
_MAX_SHARED_LEAVES = 8
_MAX_CHILDREN, _MAX_RANGES = 60, 12
_ADDRESS = re.compile(r"op(?P<op>\d+)|fold(?P<inside>\d+)-(?P<level>\d+)(#(?P<turn>\d+))?")


class FoldTree:
    """All the folds of a recording, and those that are open to begin with. It never changes."""

    def __init__(self, recording: Recording) -> None:
        self.root = root = nest(recording)
        ops: list[Child] = [*recording.ops]
        small = len(ops) <= _SMALL and Leaves(recording, root, MAX_NODES).nodes(ops) <= MAX_NODES
        tidy(root, fold_repeats=not small)
        self.leaves = Leaves(recording, root, MAX_NODES if small else _MAX_SHARED_LEAVES)
        self.first_open = FirstPicture(recording.ops, root, self.leaves, small=small).opened[1:]
        for fold in root.walk():
            if len(fold.children) > _MAX_CHILDREN and not fold.count:
                fold.children = ranges.by_position(fold.children, _MAX_RANGES)
            for child in fold.folds:
                child.parent, child.level = fold, fold.level + 1


class Outline:
    """The tree with `depth` levels open, or with the folds at the addresses in `opened`.

    "fold7-2" is the fold around op 7 at level 2, and so a fold's id is an address. "fold7-2#5" is that
    repeat's fifth turn, and "op7" is every fold around op 7.
    """

    def __init__(self, tree: FoldTree, depth: int | None, opened: Collection[str] | None) -> None:
        # It has a copy of the tree, since each outline groups the turns of a repeat in its own way.
        copies = {fold: replace(fold) for fold in tree.root.walk()}
        for fold in copies.values():
            fold.parent = fold.parent and copies[fold.parent]
            fold.children = [copies[child] if isinstance(child, Fold) else child for child in fold.children]
        self.root, self.leaves = copies[tree.root], tree.leaves
        if opened is not None:
            wanted = [fold for address in opened for fold in self._at(address)]
        elif depth is not None:
            wanted = [
                fold for fold in copies.values() if 0 < fold.level <= depth and not _is_later_turn(fold)
            ]
        else:
            wanted = [copies[fold] for fold in tree.first_open]
        #: Outermost first.
        self.wanted = sorted(set(wanted), key=lambda fold: (fold.level, fold.first))
        self._show_turns()

    def held(self, spare: int, most: int) -> set[Fold]:
        """Those whose contents a scene holds: the wanted up to `most` nodes, then others up to `spare`."""
        held, size = {self.root}, _cost(self.root)
        unasked = (fold for fold in self.root.walk() if not _is_turns(fold))
        for candidates, room in ((self.wanted, most), (unasked, spare)):
            for fold in candidates:
                if fold not in held and fold.parent in held and size + (cost := _cost(fold)) <= room:
                    held.add(fold)
                    size += cost
        return held

    def is_in_view(self, fold: Fold, held: set[Fold]) -> bool:
        """Whether the box around a fold is open."""
        return fold.parent is self.root or (fold.parent in held and fold.parent in self.wanted)

    def _at(self, address: str) -> list[Fold]:
        found = _ADDRESS.fullmatch(address)
        if not found:
            raise ValueError(f"{address!r} is not the address of a fold")
        chain = list(self._around(int(found["op"] or found["inside"])))
        if found["op"]:
            return chain
        folds = chain[int(found["level"]) - 1 :][:1]
        if found["turn"]:
            return [turn for fold in folds for turn in fold.folds if turn.turn == int(found["turn"])]
        return folds

    def _around(self, op: int) -> Iterator[Fold]:
        inside: Child = self.root
        while isinstance(inside, Fold) and op <= inside.last:
            inside = inside.children[bisect_right(inside.children, op, key=first_of) - 1]
            if isinstance(inside, Fold):
                yield inside

    def _show_turns(self) -> None:
        """Leaves each long repeat with its wanted turns, or else its first, and ranges of the others."""
        wanted = set(self.wanted)
        for repeat in [fold for fold in self.root.walk() if fold.abridged]:
            turns, start = repeat.folds, 0
            shown = [turn for turn in turns if turn in wanted]
            if not shown:
                shown = turns[:1]
                self.wanted += shown
            repeat.children = []
            for turn in shown:
                repeat.children += [*_turns(turns[start : turn.turn - 1], repeat), turn]
                start = turn.turn
            repeat.children += _turns(turns[start:], repeat)
        self.wanted.sort(key=lambda fold: fold.level)


def _turns(turns: list[Fold], repeat: Fold) -> list[Fold]:
    """A range that shares its id with its first turn, so that opening it opens that."""
    if len(turns) < 2:
        return turns
    first, last = turns[0], turns[-1]
    name = f"turns {first.turn}–{last.turn}"
    if first.kind == last.kind == "module" and first.name != last.name:
        name = f"{first.name} … {last.name.rpartition('.')[2]}"
    fold = around([*turns], "range", name, f"× {len(turns)}")
    fold.parent, fold.level, fold.turn = repeat, first.level, first.turn
    for turn in turns:
        turn.parent = fold
    return [fold]


def _is_turns(fold: Fold) -> bool:
    return fold.kind == "range" and fold.turn > 0


def _is_later_turn(fold: Fold) -> bool:
    return fold.turn > 1 and fold.parent is not None and fold.parent.abridged


def _cost(fold: Fold) -> int:
    """About how many nodes opening it adds: its children, and the leaves that they use."""
    ops = (child for child in fold.children if isinstance(child, Op))
    return len(fold.children) + len({value for op in ops for value in drawn_for(op)})

"""A recording's folds, and which of them one scene holds. A fold whose inside it lacks is called sealed."""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterator
from itertools import filterfalse

from nbtensor.recording import Op, Recording
from nbtensor.view.folds import ranges
from nbtensor.view.folds.bookkeeping import fold_bookkeeping
from nbtensor.view.folds.first_picture import MAX_NODES, FirstPicture
from nbtensor.view.folds.fold import Child, Fold, around, first_of
from nbtensor.view.folds.leaves import Leaves, drawn_for
from nbtensor.view.folds.repeats import simplify
from nbtensor.view.folds.scopes import nest
from nbtensor.view.sources import library_files

#: A tape of so few ops has its loops written out, if their leaves fit too.
_SMALL = 24
_MAX_SHARED_LEAVES = 8
_MAX_CHILDREN, _MAX_RANGES = 60, 12
_ADDRESS = re.compile(r"op(?P<op>\d+)|fold(?P<inside>\d+)-(?P<level>\d+)(#(?P<turn>\d+))?")


class FoldTree:
    """All the folds of a recording, and those that are open to begin with. It never changes."""

    def __init__(self, recording: Recording) -> None:
        self.root = root = nest(recording)
        fold_bookkeeping(root, recording.ops, library_files(recording))
        ops: list[Child] = [*recording.ops]
        small = len(ops) <= _SMALL and Leaves(recording, root, MAX_NODES).nodes(ops) <= MAX_NODES
        simplify(root, fold_repeats=not small)
        self.leaves = Leaves(recording, root, MAX_NODES if small else _MAX_SHARED_LEAVES)
        self.first_open = FirstPicture(recording.ops, root, self.leaves, small=small).opened[1:]
        #: The long repeats, of which a scene shows only some turns.
        self.abridged: list[Fold] = []
        for fold in root.walk():
            if len(fold.children) > _MAX_CHILDREN and not fold.count:
                fold.children = ranges.by_position(fold.children, _MAX_RANGES)
            self.abridged += [fold] * fold.abridged
            for child in fold.folds:
                child.put_under(fold)


class Outline:
    """The tree with `depth` levels open, or with the folds at the addresses in `opened`.

    "fold7-2" is the fold around op 7 at level 2, and so a fold's id is an address. "fold7-2#5" is that
    repeat's fifth turn, and "op7" is every fold around op 7.
    """

    def __init__(self, tree: FoldTree, depth: int | None, opened: Collection[str] | None) -> None:
        self.root, self.leaves = tree.root, tree.leaves
        if opened is not None:
            wanted = {fold for address in opened for fold in self._at(address)}
        elif depth is not None:
            wanted = {
                fold for fold in tree.root.walk() if 0 < fold.level <= depth and not _is_later_turn(fold)
            }
        else:
            wanted = set(tree.first_open)
        #: For each long repeat, its wanted turns, or else its first, with ranges of the others between them.
        self._turns: dict[Fold, list[Child]] = {}
        for repeat in tree.abridged:
            turns = repeat.folds
            shown = [turn for turn in turns if turn in wanted] or turns[:1]
            wanted.update(shown)
            self._turns[repeat] = list(_with_ranges(repeat, turns, shown))
        #: Outermost first.
        self.wanted = dict.fromkeys(sorted(wanted, key=lambda fold: (fold.level, fold.first)))

    def children(self, fold: Fold) -> list[Child]:
        return self._turns.get(fold, fold.children)

    def held(self, spare: int, limit: int) -> set[Fold]:
        """The folds whose contents a scene holds: wanted ones up to `limit` nodes, then others to `spare`."""
        held, size = {self.root}, self._cost(self.root)

        def others() -> Iterator[Fold]:
            queue = [self.root]
            for outer in queue:
                folds = [child for child in self.children(outer) if isinstance(child, Fold)]
                yield from filterfalse(_is_range_of_turns, folds)
                queue += [fold for fold in folds if fold in held]

        for candidates, room in ((iter(self.wanted), limit), (others(), spare)):
            for fold in candidates:
                if fold not in held and fold.parent in held and size + (cost := self._cost(fold)) <= room:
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

    def _cost(self, fold: Fold) -> int:
        """About how many nodes opening it adds: its children, and the leaves that they use."""
        children = self.children(fold)
        return len(children) + len({v for op in children if isinstance(op, Op) for v in drawn_for(op)})


def _with_ranges(repeat: Fold, turns: list[Fold], shown: list[Fold]) -> Iterator[Fold]:
    start = 0
    for turn in shown:
        yield from (*_range_of(turns[start : turn.turn - 1], repeat), turn)
        start = turn.turn
    yield from _range_of(turns[start:], repeat)


def _range_of(turns: list[Fold], repeat: Fold) -> list[Fold]:
    """The range shares its id with its first turn, so that opening it opens that turn."""
    if len(turns) < 2:
        return turns
    first, last = turns[0], turns[-1]
    name = f"turns {first.turn}–{last.turn}"
    if first.kind == last.kind == "module" and first.name != last.name:
        name = f"{first.name} … {last.name.rpartition('.')[2]}"
    fold = around([*turns], "range", name, f"× {len(turns)}")
    fold.put_under(repeat)
    fold.turn = first.turn
    return [fold]


def _is_range_of_turns(fold: Fold) -> bool:
    return fold.kind == "range" and fold.turn > 0


def _is_later_turn(fold: Fold) -> bool:
    return fold.turn > 1 and fold.parent is not None and fold.parent.abridged

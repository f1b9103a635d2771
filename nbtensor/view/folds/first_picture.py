"""Which folds are open to begin with: as many as fit across a notebook and can still be read."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import product

from nbtensor.recording import Op
from nbtensor.view.folds import ranges
from nbtensor.view.folds.bookkeeping import OpCount, is_model_op
from nbtensor.view.folds.fold import Child, Fold, first_of, last_of
from nbtensor.view.folds.leaves import Leaves

MAX_NODES = 30
#: How many cards fit across a notebook, after the inputs.
_MAX_COLUMNS = 6
#: Groups beside the main one are opened while there are no more cards and boxes than this.
_FEW_CARDS = 8
#: Ways to merge a row of children into ranges, starting with the one that hides least.
_MERGES: tuple[Callable[[list[Child]], list[Child]], ...] = (
    list,
    ranges.by_layer,
    ranges.by_variable,
    lambda children: ranges.by_position(children, _MAX_COLUMNS),
)


class FirstPicture:
    """Opens the fold that holds most of the model, at each level, and merges the rest into ranges."""

    def __init__(self, ops: list[Op], root: Fold, leaves: Leaves, *, small: bool) -> None:
        self._ops, self._leaves, self._small = ops, leaves, small
        self._size = OpCount(ops, is_model_op if any(map(is_model_op, ops)) else lambda _: True)
        self.opened = [root]
        self._make_room(root)
        while (main := self._main_part(self.opened[-1])) and not main.count and self._make_room(main):
            self.opened.append(main)
        if main and main.count:
            self._narrow(main)
            self._open_repeat(main)
        while self._open_level():
            pass

    def _main_part(self, fold: Fold) -> Fold | None:
        parts = [
            part for part in fold.folds if (_opens_by_default(part) or part.count) and not _is_rerun(part)
        ]
        main = next((part for part in parts if 2 * self._size(part) > self._size(fold)), None)
        if main is None and any(part.bookkeeping for part in fold.folds):  # the block builds a model
            modules = [part for part in parts if part.kind == "module"]
            return modules[0] if len(modules) == 1 else None
        return main

    def _cards(self, *more: Fold) -> list[Child]:
        """In order. The second turn of a long repeat stands for the range of all the later ones."""
        opened = {*self.opened, *more}
        rows = (fold.children[: 2 if fold.abridged else None] for fold in opened)
        return sorted((child for row in rows for child in row if child not in opened), key=first_of)

    def _fits(self, *more: Fold) -> bool:
        return self._leaves.nodes(self._cards(*more)) <= MAX_NODES

    def _columns(self, *more: Fold) -> int:
        """How many cards lie on the longest path."""
        cards = self._cards(*more)
        starts = list(map(first_of, cards))
        lengths: list[int] = []
        for card, start in zip(cards, starts, strict=True):
            used = {v.op.index for op in self._ops[start : last_of(card) + 1] for v in op.inputs if v.op}
            before = (lengths[bisect_right(starts, index) - 1] for index in used if index < start)
            lengths.append(1 + max(before, default=0))
        return max(lengths, default=0)

    def _make_room(self, fold: Fold) -> bool:
        """Merges a fold's children until the picture fits with it open, and says whether it does."""
        written = fold.children
        for merge in _MERGES:
            fold.children = merge(written)
            if self._fits(fold):
                return True
        fold.children = ranges.by_position(written, 2) if fold.kind == "root" else written
        return False

    def _narrow(self, main: Fold) -> None:
        """Merges the cards before and after the main repeat, until the picture fits across a notebook."""
        nested = list(zip(self.opened, [*self.opened[1:], main], strict=True))
        for side, merge in (("before", ranges.as_one), ("after", ranges.by_layer), ("after", ranges.as_one)):
            for fold, inner in reversed(nested):
                if self._columns() <= _MAX_COLUMNS and len(self._cards()) <= _FEW_CARDS:
                    return
                at = fold.children.index(inner)
                part = slice(at) if side == "before" else slice(at + 1, None)
                fold.children[part] = merge(fold.children[part])

    def _open_repeat(self, repeat: Fold) -> None:
        """Opens a loop's first turn if it fits. A stack of modules has a telling name, so they stay shut."""
        first = repeat.folds[0]
        if first.kind != "turn":
            self._open_if_room([repeat, first] if repeat.abridged else [repeat], _MAX_COLUMNS)
            return
        was_abridged, written = repeat.abridged, first.children
        for merge, abridged in product(_MERGES[:-1], (was_abridged, True)):
            first.children, repeat.abridged = merge(written), abridged
            if self._open_if_room([repeat, first], _MAX_COLUMNS + 1):
                return
        first.children, repeat.abridged = written, was_abridged

    def _open_if_room(self, folds: list[Fold], columns: int) -> bool:
        if has_room := self._fits(*folds) and self._columns(*folds) <= columns:
            self.opened += folds
        return has_room

    def _open_level(self) -> bool:
        level = [card for card in self._cards() if isinstance(card, Fold) and _opens_by_default(card)]
        if self._small and (helpers := [fold for fold in level if fold.kind == "helper"]):
            return self._open_if_room(helpers, MAX_NODES)
        is_sparse = len(self._cards(*level)) + len(self.opened) - 1 + len(level) <= _FEW_CARDS
        return bool(level) and is_sparse and self._open_if_room(level, _FEW_CARDS)


def _opens_by_default(fold: Fold) -> bool:
    return fold.kind not in ("optimizer", "range", "repeat", "function") and not (
        fold.turn or fold.bookkeeping
    )


def _is_rerun(fold: Fold) -> bool:
    return (fold.folds[0] if fold.count else fold).kind == "recompute"

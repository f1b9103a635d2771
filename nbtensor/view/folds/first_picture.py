"""Which folds are open to begin with: as many as tell the tape's story across a notebook."""

from nbtensor.recording import Op
from nbtensor.view.folds import ranges
from nbtensor.view.folds.fold import Child, Fold
from nbtensor.view.folds.leaves import Leaves

MOST_NODES = 30
#: A repeat of more turns shows only those that are open, with a range on either side.
MOST_LISTED = 12
#: How many cards fit across a notebook.
_ACROSS = 8
#: How many ranges a row is cut into when nothing else makes it fit.
_RANGES = 6


def first_picture(root: Fold, leaves: Leaves, *, small: bool) -> list[Fold]:
    """Goes down through whatever holds most of the ops, and gathers the rest into ranges to make room."""
    opened = [root]
    if not small:
        _make_room(opened, leaves)
    while main := _main_part(opened[-1], small):
        if main.kind == "repeat":
            more = [main, main.folds[0]] if main.count > MOST_LISTED else [main]
            cards = _cards([*opened, *more])
            if len(cards) > _ACROSS + 1 or leaves.nodes(cards) > MOST_NODES:
                break
            opened += more
        elif _make_room([*opened, main], leaves):
            opened.append(main)
        else:
            break
    while level := [card for card in _cards(opened) if isinstance(card, Fold) and _opens_unasked(card)]:
        helpers = [fold for fold in level if fold.kind == "helper"] if small else []
        grown = [*opened, *(helpers or level)]
        too_wide = not helpers and len(_cards(grown)) + len(grown) - 1 > _ACROSS
        if too_wide or leaves.nodes(_cards(grown)) > MOST_NODES:
            break
        opened = grown
    return opened[1:]


def _opens_unasked(fold: Fold) -> bool:
    return fold.kind not in ("optimizer", "range", "repeat", "function") and not fold.turn


def _main_part(fold: Fold, small: bool) -> Fold | None:
    if fold.kind == "turn" or (fold.turn and not small):
        return None
    parts = (part for part in fold.folds if _opens_unasked(part) or part.kind == "repeat")
    return next((part for part in parts if 2 * part.size > fold.size), None)


def _cards(opened: list[Fold]) -> list[Child]:
    """The second turn of a long repeat stands for the range of all the later ones."""
    is_open = set(opened)
    rows = (fold.children[: 2 if fold.count > MOST_LISTED else None] for fold in opened)
    return [child for row in rows for child in row if child not in is_open]


def _make_room(opened: list[Fold], leaves: Leaves) -> bool:
    """Gathers children of the last of these folds until the picture fits, and says whether it does."""
    fold = opened[-1]
    written = fold.children
    if len(_cards(opened)) > _ACROSS + 2 and any(part.kind in ("module", "repeat") for part in fold.folds):
        fold.children = ranges.between(written, lambda child: _is_landmark(child, fold))
    for shorter in (fold.children, ranges.by_variable(written), ranges.by_position(written, _RANGES)):
        fold.children = shorter
        if leaves.nodes(_cards(opened)) <= MOST_NODES:
            return True
    fold.children = ranges.by_position(written, 2) if fold.kind == "root" else written
    return False


def _is_landmark(child: Child, parent: Fold) -> bool:
    """A layer with parameters, anything sizeable, and the tape's last op, which is usually its loss."""
    if isinstance(child, Op):
        is_last = parent.kind == "root" and child is parent.children[-1]
        return is_last or any(value.kind == "parameter" for value in child.inputs)
    return child.kind != "helper" or 4 * child.size > parent.size or child is parent.children[-1]

"""The room that cards and lanes take in the grid, and the boxes around them. y grows downward."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby

#: The space inside a box: above its contents, and on the other three sides.
BOX_HEADER, BOX_PADDING = 34, 13


@dataclass(frozen=True)
class Slot:
    """The room of a card or a lane: how far it reaches above and below `y`, and the margin that it needs."""

    y: float
    above: float
    below: float
    clearance: float
    columns: range
    boxes: tuple[str, ...]

    def blocked_range(self, clearance: float) -> tuple[float, float]:
        """The range of y in which a lane with this clearance would come too near."""
        room = self.clearance + clearance
        return self.y - self.above - room, self.y + self.below + room


@dataclass(frozen=True)
class Extent:
    columns: range
    top: float
    bottom: float


def overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


def boxes_around(slots: Iterable[Slot]) -> dict[str, Extent]:
    """Outer boxes come before those inside them."""
    boxes: dict[str, Extent] = {}
    for slot in slots:
        for depth, fold in enumerate(slot.boxes):
            levels = len(slot.boxes) - depth
            top = slot.y - slot.above - BOX_HEADER * levels
            bottom = slot.y + slot.below + BOX_PADDING * levels
            box = boxes.get(fold, Extent(slot.columns, top, bottom))
            start, stop = min(box.columns.start, slot.columns.start), max(box.columns.stop, slot.columns.stop)
            boxes[fold] = Extent(range(start, stop), min(box.top, top), max(box.bottom, bottom))
    return boxes


def compact_upward(slots: Iterable[Slot], boxes: Mapping[str, range]) -> dict[float, float]:
    """Maps each y from Graphviz to the least that it can move to. Slots with equal y move together."""
    moved: dict[float, float] = {}
    #: By the boxes that something is in, then by column: how far down that is filled.
    filled_to: dict[tuple[str, ...], dict[int, float]] = {}
    y = 0.0
    for old_y, group in groupby(sorted(slots, key=lambda slot: slot.y), lambda slot: slot.y):
        level = [
            (slot, depth, _columns(slot, depth, boxes))
            for slot in group
            for depth in range(len(slot.boxes) + 1)
        ]
        for slot, depth, columns in level:
            # Only the first slot in a box must clear what lies above that box, and leave room for its header.
            unopened = [slot.boxes[: inner + 1] not in filled_to for inner in range(depth, len(slot.boxes))]
            if all(unopened):
                filled = filled_to.get(slot.boxes[:depth], {})
                if above := [filled[column] for column in columns if column in filled]:
                    y = max(y, max(above) + slot.clearance + slot.above + BOX_HEADER * len(unopened))
        for slot, depth, columns in level:
            filled, bottom = filled_to.setdefault(slot.boxes[:depth], {}), y + slot.below + slot.clearance
            bottom += BOX_PADDING * (len(slot.boxes) - depth)
            filled.update({column: max(filled.get(column, bottom), bottom) for column in columns})
        moved[old_y] = y
    return moved


def _columns(slot: Slot, depth: int, boxes: Mapping[str, range]) -> range:
    """The columns that a slot blocks in its box at this depth: its own, or those of an inner box."""
    return boxes[slot.boxes[depth]] if depth < len(slot.boxes) else slot.columns

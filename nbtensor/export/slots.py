"""What takes up room in the strip: how high each thing can be, and the boxes around them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby

#: Inside a box: above its contents, and on the other sides.
BOX_HEADER, BOX_PADDING = 34, 13


@dataclass(frozen=True)
class Slot:
    """A card or a lane: how far it reaches above and below its height, and how far others keep off."""

    height: float
    above: float
    below: float
    clearance: float
    columns: range
    boxes: tuple[str, ...]

    def claim(self, clearance: float) -> tuple[float, float]:
        """The heights at which something flat, with a clearance of its own, may not be."""
        room = self.clearance + clearance
        return self.height - self.above - room, self.height + self.below + room


@dataclass(frozen=True)
class Extent:
    columns: range
    top: float
    bottom: float

    def meets(self, columns: range) -> bool:
        return overlap(self.columns, columns)


def overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


def boxes_around(occupants: Iterable[Slot]) -> dict[str, Extent]:
    """Outer boxes come before those inside them."""
    boxes: dict[str, Extent] = {}
    for one in occupants:
        for depth, fold in enumerate(one.boxes):
            levels = len(one.boxes) - depth
            top = one.height - one.above - BOX_HEADER * levels
            bottom = one.height + one.below + BOX_PADDING * levels
            box = boxes.get(fold, Extent(one.columns, top, bottom))
            columns = range(
                min(box.columns.start, one.columns.start), max(box.columns.stop, one.columns.stop)
            )
            boxes[fold] = Extent(columns, min(box.top, top), max(box.bottom, bottom))
    return boxes


def raised(occupants: Iterable[Slot], boxes: Mapping[str, range]) -> dict[float, float]:
    """For each of Graphviz's heights, the highest that it can move to. What was level stays level."""
    heights: dict[float, float] = {}
    #: By the boxes that something is in, then by column: how far down that is filled.
    floors: dict[tuple[str, ...], dict[int, float]] = {}
    y = 0.0
    for height, group in groupby(sorted(occupants, key=lambda one: one.height), lambda one: one.height):
        level = [
            (one, depth, _columns(one, depth, boxes)) for one in group for depth in range(len(one.boxes) + 1)
        ]
        for one, depth, columns in level:
            # The first thing in a box has brought that box's top with it.
            unopened = [one.boxes[: inner + 1] not in floors for inner in range(depth, len(one.boxes))]
            if all(unopened):
                floor = floors.get(one.boxes[:depth], {})
                lowest = max((floor[column] for column in columns if column in floor), default=None)
                y = (
                    y
                    if lowest is None
                    else max(y, lowest + one.clearance + one.above + BOX_HEADER * len(unopened))
                )
        for one, depth, columns in level:
            floor, bottom = floors.setdefault(one.boxes[:depth], {}), y + one.below + one.clearance
            bottom += BOX_PADDING * (len(one.boxes) - depth)
            floor.update({column: max(floor.get(column, bottom), bottom) for column in columns})
        heights[height] = y
    return heights


def _columns(one: Slot, depth: int, boxes: Mapping[str, range]) -> range:
    """What it takes up among the contents of its box at this depth: its own columns, or an inner box's."""
    return boxes[one.boxes[depth]] if depth < len(one.boxes) else one.columns

"""The curve of a link, and where links meet their cards."""

from __future__ import annotations

import math
from collections import defaultdict

from nbtensor.export.card_content import CardContent
from nbtensor.export.grid import Grid
from nbtensor.export.picture import Card, Link
from nbtensor.export.shapes import Point

ARROW, SPREAD = 7, 16
_CORNER = 10


def ends_of(grid: Grid, contents: dict[Card, CardContent]) -> dict[Link, list[float]]:
    """Each link's y at its source, in its lane, and at its target. The ends at one card are spread out."""
    ends: dict[Link, list[float]] = {}
    sides: defaultdict[tuple[Card, int], list[Link]] = defaultdict(list)
    for link in grid.links:
        sides[link.source, 0].append(link)
        sides[link.target, 2].append(link)
        ends[link] = [grid.y_of(link.source), math.nan, grid.y_of(link.target)]
    for (card, side), links in sides.items():
        links.sort(key=lambda link: grid.y_of(link if side or link in grid.slots else link.target))
        gap = min(SPREAD, (contents[card].height - 24) / max(len(links) - 1, 1))
        for index, link in enumerate(links):
            ends[link][side] += (index - (len(links) - 1) / 2) * gap
    for link, ys in ends.items():
        start, _, end = ys
        lane = grid.y_of(link)
        # Spreading one end would tilt a level link, so move the other end too if no link shares that side.
        if lane == grid.y_of(link.source) == grid.y_of(link.target) and abs(start - end) <= SPREAD:
            start = end if len(sides[link.source, 0]) == 1 else start
            end = start if len(sides[link.target, 2]) == 1 else end
        near = [y for y in (start, end) if abs(y - lane) <= SPREAD / 2]
        ys[:] = start, near[0] if near else lane if link in grid.slots else start, end
    return ends


class Route:
    """Cubic pieces from a link's source to its target. It is straight at either end, for an arrow."""

    def __init__(self, start: Point) -> None:
        self.points = [start]
        #: Where a contribution is written, and whether the route is nearly level there.
        self.middle, self.is_level = start, False
        #: Whether it is the lower of several into one card, so that its label goes below it.
        self.is_lower = False
        self.is_upward = False

    @classmethod
    def upward(cls, start: Point, end: Point) -> Route:
        route = cls(start)
        route.line_to(end)
        route.middle, route.is_upward = ((start[0] + end[0]) / 2, (start[1] + end[1]) / 2), True
        return route

    def line_to(self, to: Point) -> None:
        self.points += self.points[-1], to, to

    def curve_to(self, left: float, right: float, to: float) -> None:
        """Move to y = `to` in an S-curve that starts at x = `left` and ends at x = `right`."""
        y, centre = self.points[-1][1], (left + right) / 2
        if y != to:
            self.line_to((left, y))
            self.points += (centre, y), (centre, to), (right, to)
        self.middle, self.is_level = (centre, (y + to) / 2), abs(to - y) < 28

    def u_turn(self, x: float, to: float) -> None:
        """Go level as far as `x`, down to y = `to`, and start back the other way."""
        start, y = self.points[-1]
        corner = x - math.copysign(_CORNER, x - start)
        self.line_to((corner, y))
        self.points += (x, y), (x, y), (x, y + _CORNER)
        self.line_to((x, to - _CORNER))
        self.points += (x, to), (x, to), (corner, to)

    def arrow(self, reverse: bool) -> tuple[list[Point], list[Point]]:
        """The line, and the head that points at the target, or else at the source."""
        points = self.points[::-1] if reverse else self.points
        (x0, y0), (x, y) = points[-4], points[-1]
        length = math.hypot(x - x0, y - y0) or 1
        dx, dy = (x - x0) / length, (y - y0) / length
        x, y, wing = x - dx * (ARROW + 2), y - dy * (ARROW + 2), ARROW / 2
        head = [
            (x + dx * ARROW, y + dy * ARROW),
            (x + dy * wing, y - dx * wing),
            (x - dy * wing, y + dx * wing),
        ]
        return [*points[:-2], (x, y), (x, y)], head

"""Where everything is on the page. A strip too long for a slide is broken into lines, as text is."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

from nbtensor.export.card_content import STACK_OFFSET, CardContent
from nbtensor.export.grid import HANGING_DROP, Grid
from nbtensor.export.picture import Card, Link, Picture
from nbtensor.export.routes import ARROW, SPREAD, Route, ends_of
from nbtensor.export.shapes import Area
from nbtensor.export.slots import BOX_PADDING, Extent, boxes_around, overlap
from nbtensor.export.text_metrics import PILL, preview_text, width_of

MARGIN, CAPTION_HEIGHT = 24, 36
#: Room for any caption.
_MIN_WIDTH = 520
_GAP, _HANGING_GAP, _OVERHANG, _GUTTER, _LANE, _BREAK = 50, 8, 4, 22, 7, 26
#: A longer picture is broken into the number of lines at which it appears largest on a slide or a page.
_MAX_LINE_LENGTH, _MAX_PAGE_LINE, SLIDE_ASPECT = 1500, 650, 16 / 9
#: A wide space has room for lines of this many times its width over its height.
_LINE_PER_ASPECT = 350
#: One line is easier to follow, so it stays unless breaking makes the picture this many times larger.
_MIN_GAIN, _MIN_PAGE_GAIN = 1.4, 1.15
#: A stretch of y that nothing on a line uses is shortened to this.
_MAX_EMPTY = 28
#: So many numbers of lines are laid out and compared.
_TRIES = 3


@dataclass
class Line:
    """Some columns of the strip, and how far they are moved."""

    columns: range
    dx: float
    #: The y in the strip at which each filled stretch starts, from the highest, and how far it is moved.
    shifts: list[tuple[float, float]]
    left: float
    right: float
    bottom: float
    #: The links that go on to the next line, from the highest.
    leaving: list[Link]

    def y(self, in_strip: float) -> float:
        at = bisect_right(self.shifts, (in_strip + 1, math.inf))
        return in_strip + self.shifts[max(at - 1, 0)][1]


class Layout:
    def __init__(
        self, picture: Picture, contents: dict[Card, CardContent], page: float | None = None
    ) -> None:
        """`page` is the width over the height of the space that it is for, if that is not a whole slide."""
        self._contents, self._grid = contents, Grid(picture, contents)
        self._ends = ends_of(self._grid, contents)
        self._measure_columns(picture)
        self._lines = self._best_lines(page)
        self._starts = [line.columns.start for line in self._lines]
        self.cards: dict[Card, Area] = {}
        for card in self._grid.column:
            self._place(card)
        self._depths = {fold: depth for card in picture.cards for depth, fold in enumerate(card.boxes)}
        #: A box has a piece on each line that it reaches.
        self.boxes = [piece for line in self._lines for piece in self._box_pieces(line)]
        self.routes = {link: self._route(link) for link in self._grid.links}
        for card in self._grid.column:
            self._route_up(
                [link for link in picture.links if link.source.under is card] if card.hanging else []
            )
        rights = (line.right + _LANE * len(line.leaving) for line in self._lines)
        self.width = math.ceil(max([_MIN_WIDTH, *rights]) + MARGIN)
        self.height = math.ceil((self._lines[-1].bottom if self._lines else CAPTION_HEIGHT) + MARGIN + 6)

    def _measure_columns(self, picture: Picture) -> None:
        """Finds each column's left and right. The gaps leave room for boxes' sides and for contributions."""
        grid, previews = self._grid, picture.scene["glances"]
        #: How far each box reaches past its first column and its last.
        self._insets: defaultdict[str, list[float]] = defaultdict(lambda: [0, 0])
        before, after = [0.0] * len(grid.columns), [0.0] * len(grid.columns)
        gaps = [float(_GAP)] * len(grid.columns)
        for card, column in grid.column.items():
            for side, room in enumerate((before, after)):
                flush = [f for f in card.boxes if grid.boxes[f][-side] == column]
                for depth, fold in enumerate(reversed(flush), 1):
                    self._insets[fold][side] = max(self._insets[fold][side], depth * BOX_PADDING)
                room[column] = max(room[column], len(flush) * BOX_PADDING)
        for link in grid.links:
            start, lane, end = self._ends[link]
            first, last = grid.column[link.source] + 1, grid.column[link.target]
            texts = (preview_text(previews[flow["glance"]]) for flow in link.flows if "glance" in flow)
            gaps[last] = max([gaps[last], *(width_of(text or "", PILL) + 22 for text in texts)])
            for column, rise in (first, lane - start), (last, end - lane):
                gaps[column] = max(gaps[column], min(_GAP + abs(rise) / 6, 2 * _GAP))
        self._lefts, self._rights, self._before, self._after = [], [], before, after
        x = 0.0
        for column, cards in enumerate(grid.columns):
            self._lefts.append(x + before[column] + gaps[column] * bool(column))
            self._rights.append(self._lefts[-1] + max(map(self._width, cards)))
            x = self._rights[-1] + after[column]

    def _width(self, card: Card) -> float:
        return max(self._contents[card].width, self._hanging_width(card) - 2 * _OVERHANG)

    def _hanging_width(self, card: Card) -> float:
        return sum(self._contents[small].width + _HANGING_GAP for small in card.hanging) - _HANGING_GAP

    def _best_lines(self, page: float | None) -> list[Line]:
        count, aspect = len(self._grid.columns), page or SLIDE_ASPECT
        if not count:
            return []

        def size(lines: int, width: float, height: float) -> float:
            return max(width, height * aspect) * (1 if lines == 1 else _MIN_PAGE_GAIN if page else _MIN_GAIN)

        length, filled = self._rights[-1], self._filled(range(count))
        longest = max(_MAX_PAGE_LINE, _LINE_PER_ASPECT * page) if page else _MAX_LINE_LENGTH
        fewest_columns = 2 if page else 3
        choices = range(1, max(1, min(math.ceil(length / longest), count // fewest_columns)) + 1)
        # The guess takes each line to be as high as the whole strip. Most are lower, so more may be better.
        height = filled[-1][1] - filled[0][0] + _GUTTER
        guess = min(choices, key=lambda n: size(n, length / n, n * height))
        tried = (self._place_lines(self._breaks(n)) for n in choices[guess - 1 :][:_TRIES])
        return min(tried, key=lambda one: size(len(one), max(line.right for line in one), one[-1].bottom))

    def _breaks(self, lines: int) -> list[range]:
        """The columns of each line. Lines are about equally long, and end where few links and boxes cross."""
        grid, count, length = self._grid, len(self._grid.columns), self._rights[-1]
        changes = [0] * (count + 1)
        spans = [(grid.column[link.source], grid.column[link.target]) for link in grid.links]
        for first, last in [*spans, *((box[0], box[-1]) for box in grid.boxes.values())]:
            changes[first + 1] += 1
            changes[last + 1] -= 1
        crossing, starts = list(accumulate(changes)), [0]
        for line in range(1, lines):
            costs = {
                column: abs(self._lefts[column] - length * line / lines) + 110 * crossing[column]
                for column in range(starts[-1] + 1, count - (lines - line) + 1)
            }
            starts.append(min(costs, key=costs.__getitem__))
        return [range(*pair) for pair in pairwise([*starts, count])]

    def _boxes_in(self, columns: range) -> dict[str, Extent]:
        boxes = boxes_around(one for one in self._grid.slots.values() if overlap(one.columns, columns))
        return {fold: box for fold, box in boxes.items() if overlap(self._grid.boxes[fold], columns)}

    def _filled(self, columns: range) -> list[tuple[float, float]]:
        """The top and bottom of each card, box and lane in these columns, joined where they overlap."""
        grid = self._grid
        cards = [grid.slots[card] for column in columns for card in grid.columns[column]]
        spans = [(card.y - card.above, card.y + card.below) for card in cards]
        spans += [(box.top, box.bottom) for box in self._boxes_in(columns).values()]
        for link, (start, lane, _) in self._ends.items():
            first, last = grid.column[link.source], grid.column[link.target]
            spans += [(lane, lane)] * (first + 1 < columns.stop and last >= columns.start)
            spans += [(start, start)] * (first == columns.start - 1)
        joined = [min(spans)]
        for top, bottom in sorted(spans):
            if top > joined[-1][1] + _MAX_EMPTY:
                joined.append((top, bottom))
            joined[-1] = joined[-1][0], max(joined[-1][1], bottom)
        return joined

    def _place_lines(self, breaks: list[range]) -> list[Line]:
        grid = self._grid
        lines: list[Line] = []
        leaving = [
            [link for link in grid.links if grid.column[link.source] < line.stop <= grid.column[link.target]]
            for line in breaks
        ]
        left, y = MARGIN + _LANE * max(map(len, leaving), default=0), float(MARGIN + CAPTION_HEIGHT)
        for columns, links in zip(breaks, leaving, strict=True):
            shifts = []
            for top, bottom in self._filled(columns):
                shifts.append((top, y - top))
                y += bottom - top + _MAX_EMPTY
            last, previous = columns[-1], columns.start - 1
            dx = left - self._rights[previous] - self._after[previous] if lines else MARGIN
            links.sort(key=lambda link: self._y_after(link, last))
            right = self._rights[last] + self._after[last] + dx + _BREAK * (columns is not breaks[-1])
            lines.append(Line(columns, dx, shifts, left, right, y - _MAX_EMPTY, links))
            y = lines[-1].bottom + 2 * _GUTTER + _LANE * (len(links) - 1)
        return lines

    def _y_after(self, link: Link, column: int) -> float:
        return self._ends[link][column != self._grid.column[link.source]]

    def _line_of(self, column: int) -> Line:
        return self._lines[bisect_right(self._starts, column) - 1]

    def _place(self, card: Card) -> None:
        column, content = self._grid.column[card], self._contents[card]
        line = self._line_of(column)
        centre = (self._lefts[column] + self._rights[column]) / 2 + line.dx
        top = line.y(self._grid.y_of(card)) - content.height / 2
        self.cards[card] = Area(centre - content.width / 2, top, content.width, content.height)
        x = centre - self._hanging_width(card) / 2
        for small in card.hanging:
            size = self._contents[small]
            self.cards[small] = Area(x, top + content.height + HANGING_DROP, size.width, size.height)
            x += size.width + _HANGING_GAP

    def _box_pieces(self, line: Line) -> Iterator[tuple[str, Area]]:
        """The part of each box that lies on this line. At a line's end, inner boxes stop short of outer."""
        for fold, box in self._boxes_in(line.columns).items():
            first, last = self._grid.boxes[fold][0], self._grid.boxes[fold][-1]
            before, after = self._insets[fold]
            inset = min(4 * self._depths[fold], _BREAK - 14)
            left = (
                self._lefts[first] - before + line.dx if first in line.columns else line.left + ARROW + inset
            )
            right = self._rights[last] + after + line.dx if last in line.columns else line.right - inset
            yield fold, Area(left, line.y(box.top), right - left, box.bottom - box.top)

    def _route(self, link: Link) -> Route:
        first, last = self._grid.column[link.source], self._grid.column[link.target]
        start, lane, end = self._ends[link]
        source, line = self.cards[link.source], self._line_of(first)
        route = Route((source.x + source.width + STACK_OFFSET * link.source.is_fold, line.y(start)))
        for column in range(first + 1, last + 1):
            if column not in line.columns:
                outer, inner = len(line.leaving) - line.leaving.index(link), line.leaving.index(link) + 1
                route.u_turn(line.right + _LANE * outer, line.bottom + _GUTTER + _LANE * (outer - 1))
                line = self._line_of(column)
                route.u_turn(line.left - _LANE * inner, line.y(self._y_after(link, column - 1)))
            if column in (first + 1, last):
                left = max(self._rights[column - 1] + line.dx, route.points[-1][0] - ARROW) + ARROW + 2
                right = self._lefts[column] + line.dx - ARROW - 2
                route.curve_to(left, right, line.y(end if column == last else lane))
        route.line_to((self.cards[link.target].x, line.y(end)))
        route.is_lower = end > self._grid.y_of(link.target)
        return route

    def _route_up(self, links: list[Link]) -> None:
        """Routes the links from hanging cards up to the card that they hang under."""
        for link in links:
            source, target = self.cards[link.source], self.cards[link.target]
            parallel = [other for other in links if other.source is link.source]
            x = source.x + source.width / 2 + (parallel.index(link) - (len(parallel) - 1) / 2) * SPREAD
            inside = min(max(x, target.x + 12), target.x + target.width - 12)
            below = min(max(inside, source.x + 15), source.x + source.width - 15)
            self.routes[link] = Route.upward((below, source.y), (inside, target.y + target.height))

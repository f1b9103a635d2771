"""A picture as one long strip: Graphviz gives each card a column and a height, and each link gets a lane."""

from collections import defaultdict
from dataclasses import dataclass

import pygraphviz  # type: ignore[import-untyped]

from nbtensor.view.export.dot_language import clustered, digraph, statement
from nbtensor.view.export.faces import STACK, Face
from nbtensor.view.export.picture import Card, Link, Picture

#: From a card down to those that hang under it.
DROP = 26
#: Inside a box: above its contents, and on the other sides.
BOX_HEADER, BOX_PADDING = 34, 13
_CARD_CLEARANCE, _LANE_CLEARANCE = 14, 9
_POINTS_PER_INCH = 72


@dataclass
class Extent:
    first: int
    last: int
    top: float
    bottom: float


class Grid:
    def __init__(self, picture: Picture, faces: dict[Card, Face]) -> None:
        self._faces = faces
        standing = [card for card in picture.cards if card.under is None]
        self.links = [link for link in picture.links if link.source.under is None]
        places = self._dot(picture, standing)
        numbers = {x: column for column, x in enumerate(sorted({x for x, _ in places}))}
        self.column = {card: numbers[x] for card, (x, _) in zip(standing, places, strict=True)}
        #: Of a card itself, without those that hang under it.
        self.middle = {card: y for card, (_, y) in zip(standing, places, strict=True)}
        self.columns: list[list[Card]] = [[] for _ in numbers]
        self.boxes: dict[str, Extent] = {}
        for card, column in self.column.items():
            self.columns[column].append(card)
            self._enclose(card.boxes, Extent(column, column, *self.span(card)))
        #: The height at which a link crosses the columns between its ends.
        self.lanes: dict[Link, float] = {}
        self._lanes_in: defaultdict[int, list[float]] = defaultdict(list)
        for link in sorted(self.links, key=lambda link: len(self.crossed(link))):
            if self.crossed(link):
                self._add_lane(link)

    def span(self, card: Card) -> tuple[float, float]:
        """The top and bottom of a card with all that belongs to it."""
        middle = self.middle[card]
        return middle - self._faces[card].height / 2 - STACK * card.is_fold, middle + self._reach(card)

    def crossed(self, link: Link) -> range:
        return range(self.column[link.source] + 1, self.column[link.target])

    def _reach(self, card: Card) -> float:
        hanging = (DROP + self._faces[small].height for small in card.hanging)
        return self._faces[card].height / 2 + max(hanging, default=0)

    def _dot(self, picture: Picture, standing: list[Card]) -> list[tuple[float, float]]:
        """Graphviz is given no text, so it needs no fonts. It aligns middles, hence as much room above as below."""
        if not standing:
            return []
        names = {card: f"n{number}" for number, card in enumerate(standing)}
        nodes = {
            card: statement(names[card], {"height": 2 * self._reach(card) / _POINTS_PER_INCH})
            for card in names
        }
        pairs = dict.fromkeys([*((link.source, link.target) for link in self.links), *picture.orderings()])
        settings = {"rankdir": "LR", "newrank": True, "splines": "none", "nodesep": 0.42, "nslimit": 20}
        graph = pygraphviz.AGraph(
            string=digraph(
                [
                    statement("graph", settings),
                    statement("node", {"shape": "box", "fixedsize": True, "label": ""}),
                    *clustered(nodes, lambda _: {"margin": BOX_HEADER - 8}),
                    *(
                        statement(
                            f"{names[source]} -> {names[target]}", {"weight": 1 if source.is_leaf else 4}
                        )
                        for source, target in pairs
                        if source is not target
                    ),
                ]
            )
        )
        graph.layout("dot")
        positions = [graph.get_node(name).attr["pos"].split(",") for name in names.values()]
        graph.close()
        return [(round(float(x)), -round(float(y))) for x, y in positions]

    def _enclose(self, boxes: tuple[str, ...], inner: Extent) -> None:
        for fold in reversed(boxes):
            top, bottom = inner.top - BOX_HEADER, inner.bottom + BOX_PADDING
            box = self.boxes.setdefault(fold, Extent(inner.first, inner.last, top, bottom))
            box.first, box.last = min(box.first, inner.first), max(box.last, inner.last)
            box.top, box.bottom = min(box.top, top), max(box.bottom, bottom)
            inner = box

    def _add_lane(self, link: Link) -> None:
        """The free height that takes the link least out of its way."""
        source, target, crossed = link.source, link.target, self.crossed(link)
        around = tuple(fold for fold in source.boxes if fold in target.boxes)
        spans = [self.span(card) for column in crossed for card in self.columns[column]]
        for fold, box in self.boxes.items():
            if fold not in around and box.first < crossed.stop and box.last >= crossed.start:
                entered = fold in source.boxes or fold in target.boxes
                edges = [(box.top, box.top + BOX_HEADER - 2 * _CARD_CLEARANCE), (box.bottom, box.bottom)]
                spans += edges if entered else [(box.top, box.bottom)]
        taken = {(top - _CARD_CLEARANCE, bottom + _CARD_CLEARANCE) for top, bottom in spans}
        taken |= {(y - _LANE_CLEARANCE, y + _LANE_CLEARANCE) for i in crossed for y in self._lanes_in[i]}
        ends = self.middle[source], self.middle[target]
        heights = sorted(
            {*ends, *(y for span in taken for y in span)},
            key=lambda y: (abs(y - ends[0]) + abs(y - ends[1]), y not in ends, y),
        )
        lane = self.lanes[link] = next(
            y for y in heights if not any(top < y < bottom for top, bottom in taken)
        )
        for column in crossed:
            self._lanes_in[column].append(lane)
        self._enclose(around, Extent(crossed[0], crossed[-1], lane + 4, lane))

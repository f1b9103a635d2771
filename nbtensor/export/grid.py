"""A picture as one long strip: Graphviz gives each card a column and a height, and each link gets a lane."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import pygraphviz  # type: ignore[import-untyped]

from nbtensor.export.card_content import STACK, Face
from nbtensor.export.dot_language import clustered, digraph, statement
from nbtensor.export.picture import Card, Link, Picture
from nbtensor.export.slots import BOX_HEADER, Extent, Slot, boxes_around, raised

#: From a card down to those that hang under it.
DROP = 26
_CARD_CLEARANCE, _LANE_CLEARANCE = 14, 5
_POINTS_PER_INCH = 72


class Grid:
    def __init__(self, picture: Picture, faces: dict[Card, Face]) -> None:
        self._faces = faces
        standing = [card for card in picture.cards if card.under is None]
        self.links = [link for link in picture.links if link.source.under is None]
        places = self._dot(picture, standing) if standing else []
        numbers = {x: column for column, x in enumerate(sorted({x for x, _ in places}))}
        self.column = {card: numbers[x] for card, (x, _) in zip(standing, places, strict=True)}
        self.columns: list[list[Card]] = [[] for _ in numbers]
        #: Each standing card, and the lane in which each long link crosses the columns between its ends.
        self.occupants: dict[Card | Link, Slot] = {}
        self._in_column: defaultdict[int, list[Slot]] = defaultdict(list)
        for card, (x, y) in zip(standing, places, strict=True):
            self.columns[numbers[x]].append(card)
            above, columns = faces[card].height / 2 + STACK * card.is_fold, range(numbers[x], numbers[x] + 1)
            self._occupy(card, Slot(y, above, self._reach(card), _CARD_CLEARANCE, columns, card.boxes))
        #: The columns of each box.
        self.boxes = {fold: box.columns for fold, box in boxes_around(self.occupants.values()).items()}
        self._add_lanes()
        heights = raised(self.occupants.values(), self.boxes)
        self.occupants = {
            key: replace(one, height=heights[one.height]) for key, one in self.occupants.items()
        }

    def height(self, key: Card | Link) -> float:
        """Of a card's middle, or of a link's lane. A short link has none, and leaves at its source's."""
        return self.occupants[
            key.source if isinstance(key, Link) and key not in self.occupants else key
        ].height

    def _occupy(self, key: Card | Link, occupant: Slot) -> None:
        self.occupants[key] = occupant
        for column in occupant.columns:
            self._in_column[column].append(occupant)

    def _reach(self, card: Card) -> float:
        hanging = (DROP + self._faces[small].height for small in card.hanging)
        return self._faces[card].height / 2 + max(hanging, default=0)

    def _dot(self, picture: Picture, standing: list[Card]) -> list[tuple[int, int]]:
        """Graphviz gets no text, so needs no fonts. It aligns middles, hence as much room above as below."""
        names = {card: f"n{number}" for number, card in enumerate(standing)}
        nodes = {
            card: statement(names[card], {"height": 2 * self._reach(card) / _POINTS_PER_INCH})
            for card in names
        }
        depths = dict.fromkeys(standing, 0)
        for link in sorted(self.links, key=lambda link: link.target.at):
            depths[link.target] = max(depths[link.target], depths[link.source] + 1)
        # The main line comes last: it carries a gradient, and has come the longest way.
        links = sorted(self.links, key=lambda link: (link.carries, depths[link.source]))
        pairs = [*picture.orderings(), *((link.source, link.target) for link in links)]
        settings = {"rankdir": "LR", "newrank": True, "splines": "none", "nodesep": 0.6, "nslimit": 20}
        statements = [
            statement("graph", settings),
            statement("node", {"shape": "box", "fixedsize": True, "label": ""}),
            *clustered(nodes, lambda _: {"margin": BOX_HEADER}),
            *(
                statement(f"{names[a]} -> {names[b]}", {"weight": weight})
                for (a, b), weight in _weights(pairs).items()
            ),
        ]
        graph = pygraphviz.AGraph(string=digraph(statements))
        graph.layout("dot")
        positions = [graph.get_node(name).attr["pos"].split(",") for name in names.values()]
        return [(round(float(x)), -round(float(y))) for x, y in positions]

    def _add_lanes(self) -> None:
        """Shortest first, each link gets the free height that takes it least out of its way."""
        boxes = boxes_around(self.occupants.values())
        crossings = {
            link: range(self.column[link.source] + 1, self.column[link.target]) for link in self.links
        }
        for link in sorted(filter(crossings.__getitem__, crossings), key=lambda link: len(crossings[link])):
            crossed, chains = crossings[link], (link.source.boxes, link.target.boxes)
            in_way = {fold: box for fold, box in boxes.items() if box.meets(crossed)}
            taken = {one.claim(_LANE_CLEARANCE) for column in crossed for one in self._in_column[column]}
            taken |= {
                (box.top - 12, box.bottom + 12) for f, box in in_way.items() if f not in sum(chains, ())
            }
            lane = _free(taken, self.height(link.source), self.height(link.target))
            inside = max((_inside(chain, chains, in_way, lane) for chain in chains), key=len)
            self._occupy(link, Slot(lane, 0, 0, _LANE_CLEARANCE, crossed, inside))


def _weights(pairs: Iterable[tuple[Card, Card]]) -> dict[tuple[Card, Card], int]:
    """The last of the links into a card is kept straight, and the others go around."""
    weights = dict.fromkeys((pair for pair in pairs if pair[0] is not pair[1]), 1)
    latest = {target: source for source, target in weights}
    return weights | {(source, target): 8 for target, source in latest.items() if not source.is_leaf}


def _free(taken: set[tuple[float, float]], start: float, end: float) -> float:
    heights = {start, end, *(y for span in taken for y in span)}
    nearest = sorted(heights, key=lambda y: (abs(y - start) + abs(y - end), y not in (start, end), y))
    return next(y for y in nearest if not any(top < y < bottom for top, bottom in taken))


def _inside(
    chain: tuple[str, ...], chains: tuple[tuple[str, ...], ...], in_way: dict[str, Extent], lane: float
) -> tuple[str, ...]:
    """The boxes around one end of a link that its lane runs in. Those around both ends grow to hold it."""
    return tuple(
        fold
        for fold in chain
        if fold in in_way
        and (all(fold in other for other in chains) or in_way[fold].top < lane < in_way[fold].bottom)
    )

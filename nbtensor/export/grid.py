"""Places a picture in one long strip. Graphviz gives each card a column and a y.

A link that skips columns gets a lane: a free y at which it crosses them.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import pygraphviz  # type: ignore[import-untyped]

from nbtensor.export.card_content import STACK_OFFSET, CardContent
from nbtensor.export.dot_language import clustered, digraph, statement
from nbtensor.export.picture import Card, Link, Picture
from nbtensor.export.slots import BOX_HEADER, Extent, Slot, boxes_around, compact_upward, overlap

#: From a card down to those that hang under it.
HANGING_DROP = 26
_CARD_CLEARANCE, _LANE_CLEARANCE = 14, 5
_POINTS_PER_INCH = 72


class Grid:
    def __init__(self, picture: Picture, contents: dict[Card, CardContent]) -> None:
        self._contents = contents
        main_cards = [card for card in picture.cards if card.under is None]
        self.links = [link for link in picture.links if link.source.under is None]
        places = self._run_graphviz(picture, main_cards) if main_cards else []
        numbers = {x: column for column, x in enumerate(sorted({x for x, _ in places}))}
        self.column = {card: numbers[x] for card, (x, _) in zip(main_cards, places, strict=True)}
        self.columns: list[list[Card]] = [[] for _ in numbers]
        #: For each card that hangs under no other, and each link that has a lane.
        self.slots: dict[Card | Link, Slot] = {}
        self._in_column: defaultdict[int, list[Slot]] = defaultdict(list)
        for card, (x, y) in zip(main_cards, places, strict=True):
            self.columns[numbers[x]].append(card)
            above = contents[card].height / 2 + STACK_OFFSET * card.is_fold
            columns = range(numbers[x], numbers[x] + 1)
            self._add_slot(card, Slot(y, above, self._room_below(card), _CARD_CLEARANCE, columns, card.boxes))
        #: The columns of each box.
        self.boxes = {fold: box.columns for fold, box in boxes_around(self.slots.values()).items()}
        self._add_lanes()
        moved = compact_upward(self.slots.values(), self.boxes)
        self.slots = {key: replace(slot, y=moved[slot.y]) for key, slot in self.slots.items()}

    def y_of(self, key: Card | Link) -> float:
        """The y of a card's middle, or of a link's lane. A link with no lane has the y of its source."""
        return self.slots[key.source if isinstance(key, Link) and key not in self.slots else key].y

    def _add_slot(self, key: Card | Link, slot: Slot) -> None:
        self.slots[key] = slot
        for column in slot.columns:
            self._in_column[column].append(slot)

    def _room_below(self, card: Card) -> float:
        hanging = (HANGING_DROP + self._contents[small].height for small in card.hanging)
        return self._contents[card].height / 2 + max(hanging, default=0)

    def _run_graphviz(self, picture: Picture, main_cards: list[Card]) -> list[tuple[int, int]]:
        """Each card's position. The nodes have no text, so that Graphviz needs no fonts."""
        names = {card: f"n{number}" for number, card in enumerate(main_cards)}
        # Graphviz lines up the middles of nodes, so each needs as much room above its middle as below.
        inches = {card: 2 * self._room_below(card) / _POINTS_PER_INCH for card in names}
        nodes = {card: statement(names[card], {"height": inches[card]}) for card in names}
        depths = dict.fromkeys(main_cards, 0)
        for link in sorted(self.links, key=lambda link: link.target.at):
            depths[link.target] = max(depths[link.target], depths[link.source] + 1)
        # The link to keep straight comes last: it carries a gradient, and ends the longest path.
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
        """Gives each link that skips columns, shortest first, the free y that makes the smallest detour."""
        boxes = boxes_around(self.slots.values())
        crossings = {
            link: range(self.column[link.source] + 1, self.column[link.target]) for link in self.links
        }
        for link in sorted(filter(crossings.__getitem__, crossings), key=lambda link: len(crossings[link])):
            crossed, chains = crossings[link], (link.source.boxes, link.target.boxes)
            in_way = {fold: box for fold, box in boxes.items() if overlap(box.columns, crossed)}
            slots = (slot for column in crossed for slot in self._in_column[column])
            taken = {slot.blocked_range(_LANE_CLEARANCE) for slot in slots}
            taken |= {
                (box.top - 12, box.bottom + 12) for f, box in in_way.items() if f not in sum(chains, ())
            }
            lane = _nearest_free_y(taken, self.y_of(link.source), self.y_of(link.target))
            inside = max((_boxes_of_lane(chain, chains, in_way, lane) for chain in chains), key=len)
            self._add_slot(link, Slot(lane, 0, 0, _LANE_CLEARANCE, crossed, inside))


def _weights(pairs: Iterable[tuple[Card, Card]]) -> dict[tuple[Card, Card], int]:
    """Graphviz's edge weights. The last link into a card is heavy, so that it stays straight."""
    weights = dict.fromkeys((pair for pair in pairs if pair[0] is not pair[1]), 1)
    latest = {target: source for source, target in weights}
    return weights | {(source, target): 8 for target, source in latest.items() if not source.is_leaf}


def _nearest_free_y(taken: set[tuple[float, float]], start: float, end: float) -> float:
    candidates = {start, end, *(y for span in taken for y in span)}
    nearest = sorted(candidates, key=lambda y: (abs(y - start) + abs(y - end), y not in (start, end), y))
    return next(y for y in nearest if not any(top < y < bottom for top, bottom in taken))


def _boxes_of_lane(
    chain: tuple[str, ...], chains: tuple[tuple[str, ...], ...], in_way: dict[str, Extent], lane: float
) -> tuple[str, ...]:
    """The boxes around one end of a link that its lane runs in. Those around both ends grow to hold it."""
    return tuple(
        fold
        for fold in chain
        if fold in in_way
        and (all(fold in other for other in chains) or in_way[fold].top < lane < in_way[fold].bottom)
    )

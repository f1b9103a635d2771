"""What the print renderer draws of a scene: cards, the links between them, and a box for each open fold.

extension/src/viewer/model/picture.ts makes the same picture for the viewer.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from nbtensor.view.schema import Flow, Fold, Scene, Value

#: A leaf that more cards use is repeated beside each of them. Its links would cross the whole picture.
_MAX_USERS = 6
_MAX_HANGING = 4


@dataclass(eq=False)
class Card:
    """A node of the scene, or a shut fold."""

    #: A `schema.Node` or a `schema.Fold`.
    item: Any
    #: The ids of the open folds around it, outermost first.
    boxes: tuple[str, ...]
    at: int
    #: For a leaf that is drawn small, below the only card that uses it: that card.
    under: Card | None = None
    hanging: list[Card] = field(default_factory=list)
    #: Whether it repeats a much-used leaf beside one of its users.
    is_copy: bool = False

    @property
    def is_fold(self) -> bool:
        return "sealed" in self.item

    @property
    def is_leaf(self) -> bool:
        return self.item["kind"] in ("leaf", "parameter")


@dataclass(eq=False)
class Link:
    source: Card
    target: Card
    at: int
    carries: bool = False
    flows: list[Flow] = field(default_factory=list)


class Picture:
    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.cards: list[Card] = []
        #: The open folds, by id.
        self.boxes: dict[str, Fold] = {}
        #: For each node and fold of the scene that is not a box, its card or that of the fold that hides it.
        self._owners: dict[str, Card] = {}
        self._add_cards()
        self.links = self._merge_edges()
        self._hang_leaves()

    def card_of(self, op: int) -> Card | None:
        """None for an op that a worksheet leaves out."""
        for card in self.cards:
            if card.item.get("op") == op or (card.is_fold and card.item["first"] <= op <= card.item["last"]):
                return card
        return None

    def values(self, card: Card) -> list[Value]:
        return [self.scene["values"][str(index)] for index in card.item["values"]]

    def orderings(self) -> list[tuple[Card, Card]]:
        """Pairs that put a card after the op before it, where no link does.

        An optimiser's step reads only `.grad`, and batch norm counts its batches apart from all else.
        """
        firsts = [fold["first"] for fold in self.scene["folds"] if fold["kind"] == "optimizer"]
        linked = {end for link in self.links if not link.source.under for end in (link.source, link.target)}
        firsts += (card.item.get("op") for card in self.cards if card.boxes and card not in linked)
        pairs = [(self.card_of(first - 1), self.card_of(first)) for first in firsts if first]
        return [(a.under or a, b.under or b) for a, b in pairs if a and b and a is not b]

    def _add_cards(self) -> None:
        opened = set(self.scene["open"])
        around: dict[str | None, tuple[str, ...]] = {None: ()}
        items: list[Any] = [*self.scene["folds"], *self.scene["nodes"]]
        for item in items:
            parent = item["parent"]
            if parent in self._owners:
                self._owners[item["id"]] = self._owners[parent]
            elif item["id"] in opened and not item["sealed"]:
                self.boxes[item["id"]], around[item["id"]] = item, (*around[parent], item["id"])
            else:
                self.cards.append(Card(item, around[parent], item["at"]))
                self._owners[item["id"]] = self.cards[-1]
        self.cards.sort(key=lambda card: card.at)

    def _merge_edges(self) -> list[Link]:
        links: dict[object, Link] = {}
        for index, edge in enumerate(self.scene["edges"]):
            source, target = self._owners[edge["source"]], self._owners[edge["target"]]
            if source is not target:
                is_direct = (source.item["id"], target.item["id"]) == (edge["source"], edge["target"])
                link = links.setdefault(
                    index if is_direct else (source, target), Link(source, target, edge["at"])
                )
                link.at, link.carries = min(link.at, edge["at"]), link.carries or edge["carries"]
                link.flows += edge["flows"]
        return list(links.values())

    def _hang_leaves(self) -> None:
        """Hangs a parameter under the op that uses it, and a copy of a much-used leaf under each user."""
        has_tensors = any(size > 1 for value in self.scene["values"].values() for size in value["shape"])
        fed_by_op = {link.target for link in self.links if not link.source.is_leaf}
        uses: defaultdict[Card, dict[Card, list[Link]]] = defaultdict(dict)
        for link in self.links:
            if link.source.is_leaf:
                uses[link.source].setdefault(link.target, []).append(link)
        for leaf, users in uses.items():
            first, *others = users
            # On a tape of tensors, side inputs such as a loss's labels hang too, to keep the graph narrow.
            hangs = leaf.item["kind"] == "parameter" or (has_tensors and first in fed_by_op)
            if len(users) > _MAX_USERS:
                for user in others:
                    copy = Card(leaf.item, user.boxes, min(link.at for link in users[user]), is_copy=True)
                    self.cards.append(copy)
                    _hang(copy, user)
                    for link in users[user]:
                        link.source = copy
            elif not others and first.boxes == leaf.boxes and hangs:
                _hang(leaf, first)


def _hang(leaf: Card, user: Card) -> None:
    if len(user.hanging) < _MAX_HANGING:
        leaf.under = user
        user.hanging.append(leaf)

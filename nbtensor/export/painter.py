"""Paints a scene at any step, always in the same layout."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import cached_property

from nbtensor.export.blocks import Block
from nbtensor.export.card_content import contents_of
from nbtensor.export.cards import heading, paint_card, pill
from nbtensor.export.heat import heat_key, heat_map
from nbtensor.export.layout import CAPTION_HEIGHT, MARGIN, Layout
from nbtensor.export.moment import Moment
from nbtensor.export.picture import Link, Picture
from nbtensor.export.shapes import (
    ALARM,
    BOX,
    EDGE,
    HUES,
    INK,
    MUTED,
    PAPER,
    REVERSED_EDGE,
    RULE,
    Area,
    Bitmap,
    Curve,
    Drawing,
    Paint,
    Polygon,
    Rectangle,
    Shape,
    Text,
)
from nbtensor.export.text_metrics import CAPTION, PILL, nonfinite_label, preview_text, width_of
from nbtensor.recording import Recording
from nbtensor.view.schema import Scene

_BACKWARD = HUES["backward"]


def link_paint(link: Link, moment: Moment) -> Paint:
    if moment.is_active(link):
        return Paint(None, HUES[moment.phase].line, 2.75, not link.carries)
    if moment.is_reversed(link):
        return Paint(None, REVERSED_EDGE, 2)
    return Paint(None, EDGE, 1.4, not link.carries)


def caption(moment: Moment, width: float) -> Iterator[Shape]:
    y, right = MARGIN + 8, width - MARGIN
    colour = HUES[moment.phase].text if moment.phase else INK
    yield Text(MARGIN, y, moment.caption, CAPTION, colour, room=right - MARGIN)
    left = MARGIN + width_of(moment.caption, CAPTION) + 20
    yield Text(left, y, moment.code, PILL, MUTED, room=right - left)


class Painter:
    def __init__(self, recording: Recording, scene: Scene, page: float | None = None) -> None:
        """`page` is as for `Layout`."""
        self.recording, self.picture, self._page = recording, Picture(scene), page
        self.contents = contents_of(self.picture)
        self._uses = Counter(link.source.item["id"] for link in self.picture.links if link.flows)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.picture, self.contents, self._page)

    @cached_property
    def key(self) -> Block:
        """Goes under the graph. It is empty if no card has a heat map."""
        roles = (one.roles for one in self.contents.values() if any(s.has_heat_map for s in one.sections))
        found = next(roles, None)
        return heat_key(found, self.layout.width - 2 * MARGIN) if found else Block(0, 0)

    @property
    def height(self) -> int:
        return self.layout.height + math.ceil(self.key.height)

    def moment(self, position: int) -> Moment:
        return Moment(self.recording, self.picture, position)

    def draw(self, position: int) -> Drawing:
        moment = self.moment(position)
        shapes = [*caption(moment, self.layout.width), *self._graph(moment)]
        return Drawing(self.layout.width, self.height, moment.caption, shapes)

    def graph(self, moment: Moment) -> Block:
        """The picture without its caption and margins."""
        left, top = MARGIN - 4, MARGIN + CAPTION_HEIGHT - 12
        parts = [(-left, -top, shape) for shape in self._graph(moment)]
        return Block(self.layout.width - 2 * left, self.height - top, parts)

    def _graph(self, moment: Moment) -> Iterator[Shape]:
        layout = self.layout
        cards = [card for card in self.picture.cards if card.at <= moment.position]
        links = [link for link in self.picture.links if link.at <= moment.position]
        reached = {fold for card in cards for fold in card.boxes}
        begun = set()
        for fold, area in layout.boxes:
            if fold in reached:
                box = self.picture.boxes[fold]
                yield Rectangle(area, 12, Paint(BOX, RULE))
                label = "continued" if fold in begun else box["type"] * (box["type"] != box["title"])
                yield from heading(box["title"], label, area.x + 13, area.x + area.width - 13, area.y + 21)
                begun.add(fold)
        for link in sorted(links, key=moment.is_active):
            paint = link_paint(link, moment)
            line, head = layout.routes[link].arrow(moment.is_reversed(link))
            yield Curve(line, paint)
            fill = PAPER if paint.dashed else paint.stroke
            yield Polygon(head, Paint(fill, paint.stroke, paint.width - 0.4))
        for card in cards:
            yield from paint_card(card, self.contents[card], layout.cards[card], moment)
        for link in sorted(links, key=moment.is_active):
            yield from self._contribution(link, moment)
        for card in dict.fromkeys(link.source for link in links if moment.is_active(link)):
            if addition := moment.addition(card):
                area, half = layout.cards[card], width_of(addition, PILL) / 2 + 10
                centre = max(area.x + area.width / 2, half), area.y + area.height + 13
                yield from pill(centre, addition, Paint(PAPER, _BACKWARD.line), _BACKWARD.text)
        yield from self.key.shapes(MARGIN, layout.height - 8)

    def _contribution(self, link: Link, moment: Moment) -> Iterator[Shape]:
        """Labels a link with the current step's contribution, or an earlier one that is part of a sum."""
        preview, active, route = moment.contribution(link), moment.is_active(link), self.layout.routes[link]
        text = preview_text(preview) if preview else None
        if preview is None or not (active or (text and self._uses[link.source.item["id"]] > 1)):
            return
        (x, y), width = route.middle, width_of(text, PILL) + 12 if text else 26
        if route.is_upward:
            x += width / 2 + 7
        elif route.is_level:
            y += 15 if route.is_lower else -15
        colour = ALARM if nonfinite_label(preview) else _BACKWARD.text
        if text:
            fill, ink = (colour, PAPER) if active else (_BACKWARD.fill, colour)
            yield from pill((x, y), text, Paint(fill), ink)
        elif any(section.has_heat_map for section in self.contents[link.source].sections):
            yield Rectangle(Area(x - 13, y - 10, 26, 20), 3, Paint(PAPER, _BACKWARD.line, 1.5))
            yield Bitmap(Area(x - 11, y - 8, 22, 16), heat_map(preview, "gradient"))

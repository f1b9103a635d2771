"""A moment as Graphviz source, for those who want to lay it out or restyle it themselves."""

from nbtensor.export.card_content import Face, Section
from nbtensor.export.cards import SYMBOLS, card_paint
from nbtensor.export.dot_language import Attributes, clustered, digraph, statement
from nbtensor.export.moment import PARTIAL, Moment, Reading
from nbtensor.export.painter import Painter, link_paint
from nbtensor.export.picture import Card, Link
from nbtensor.export.shapes import BOX, HUES, INK, RULE
from nbtensor.export.text_metrics import LABEL, fault_of, glance_text, table_rows, width_of

_FONT = {"fontname": "Helvetica", "fontsize": LABEL.size}


def dot_text(painter: Painter, position: int) -> str:
    """What is not reached yet is there but invisible, and sizes are fixed, so every step has one layout."""
    picture, moment = painter.picture, painter.moment(position)
    names = {card: f"n{number}" for number, card in enumerate(picture.cards)}
    nodes = {card: statement(names[card], _node(card, painter.faces[card], moment)) for card in names}
    reached = {fold for card in names if card.at <= position for fold in card.boxes}

    def box(fold: str) -> Attributes:
        style = "rounded,filled" if fold in reached else "invis"
        return {"label": picture.boxes[fold]["title"], "style": style, "fillcolor": BOX, "color": RULE}

    page = {"rankdir": "LR", "newrank": True, "ranksep": 0.8, "labeljust": "l", "labelloc": "t"}
    return digraph(
        [
            statement("graph", {**page, **_FONT, "label": moment.caption}),
            statement("node", {"shape": "box", "fixedsize": True, "fontcolor": INK, **_FONT}),
            statement("edge", {"arrowsize": 0.7, "fontcolor": HUES["backward"].text, **_FONT}),
            *clustered(nodes, box),
            *(
                statement(f"{names[link.source]} -> {names[link.target]}", _edge(link, moment))
                for link in picture.links
            ),
        ]
    )


def _node(card: Card, face: Face, moment: Moment) -> Attributes:
    lines, fixed, count = [], list(face.remarks), len(face.remarks)
    for section in face.sections:
        heads = list(filter(None, [section.title, section.label, section.aside]))
        readings = [moment.reading(section.value, phase) for phase in face.phases] if section.value else []
        fixed += heads
        lines += [*heads, *(line for reading in readings for line in _lines(reading, section))]
        count += len(heads) + len(readings) * max(section.rows, 1)
    width = max(face.width, *(width_of(line, LABEL) + 20 for line in fixed))
    size = {"width": f"{width / 72:.2f}", "height": f"{(count + 1) * LABEL.size * 1.2 / 72:.2f}"}
    if card.at > moment.position:
        return {"label": "", "style": "invis", **size}
    paint = card_paint(card, moment)
    style = {"style": "rounded,filled", "fillcolor": paint.fill, "color": paint.stroke}
    return {"label": [*filter(None, lines), *face.remarks], **style, "penwidth": paint.width, **size}


def _lines(reading: Reading, section: Section) -> list[str]:
    """A large tensor has no heat map here, so it says only that it has a derivative, and what is wrong."""
    if not reading.text:
        return []
    if section.is_scalar:
        rows = [reading.text]
    else:
        rows = table_rows(reading.glance) if reading.glance and section.rows else []
        rows = rows or [fault_of(reading.glance) or ""]
        rows[-1] += PARTIAL * reading.partial
    return [f"{SYMBOLS[reading.phase]} {rows[0]}".strip(), *rows[1:]]


def _edge(link: Link, moment: Moment) -> Attributes:
    if link.at > moment.position:
        return {"style": "invis"}
    paint, glance = link_paint(link, moment), moment.contribution(link)
    attributes = {
        "color": paint.stroke,
        "penwidth": paint.width,
        "style": "dashed" if paint.dashed else "solid",
    }
    # Unlike a label, an xlabel moves no node.
    sent = {"xlabel": text} if glance and moment.is_lit(link) and (text := glance_text(glance)) else {}
    return {**attributes, "dir": "back" if moment.is_reversed(link) else "forward", **sent}

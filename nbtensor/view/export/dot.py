"""A moment as Graphviz source, for those who want to lay it out or restyle it themselves."""

from nbtensor.view.export.cards import SYMBOLS, card_paint
from nbtensor.view.export.dot_language import Attributes, clustered, digraph, statement
from nbtensor.view.export.faces import Face
from nbtensor.view.export.lettering import LABEL, fault_of, glance_text, width_of
from nbtensor.view.export.moment import Moment, Reading
from nbtensor.view.export.painter import Painter, link_paint
from nbtensor.view.export.picture import Card, Link
from nbtensor.view.export.shapes import BOX, HUES, INK, RULE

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
    lines, fixed = [], list(face.remarks)
    for section in face.sections:
        heads = list(filter(None, [section.title, section.label, section.aside]))
        fixed += heads
        lines += heads
        if section.value:
            lines += [
                _reading(moment.reading(section.value, phase), section.is_scalar) for phase in face.phases
            ]
    lines += face.remarks
    width = max(face.width, *(width_of(line, LABEL) + 20 for line in fixed))
    size = {"width": f"{width / 72:.2f}", "height": f"{(len(lines) + 1) * LABEL.size * 1.2 / 72:.2f}"}
    if card.at > moment.position:
        return {"label": "", "style": "invis", **size}
    paint = card_paint(card, moment)
    style = {
        "style": "rounded,filled",
        "fillcolor": paint.fill,
        "color": paint.stroke,
        "penwidth": paint.width,
    }
    return {"label": list(filter(None, lines)), **style, **size}


def _reading(reading: Reading, is_scalar: bool) -> str:
    """A tensor has no heat map here, so it says only that it has a derivative, and what is wrong."""
    if not reading.text:
        return ""
    return f"{SYMBOLS[reading.phase]} {reading.text if is_scalar else fault_of(reading.glance) or ''}".strip()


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

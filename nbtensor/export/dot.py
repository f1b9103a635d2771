"""A moment as Graphviz source, for those who want to lay it out or restyle it themselves."""

from nbtensor.export.card_content import CardContent, Section
from nbtensor.export.cards import SYMBOLS, card_paint
from nbtensor.export.dot_language import Attributes, clustered, digraph, statement
from nbtensor.export.moment import PARTIAL, Moment, Reading
from nbtensor.export.painter import Painter, link_paint
from nbtensor.export.picture import Card, Link
from nbtensor.export.shapes import BOX, HUES, INK, RULE
from nbtensor.export.text_metrics import LABEL, nonfinite_label, preview_text, table_rows, width_of

_FONT = {"fontname": "Helvetica", "fontsize": LABEL.size}


def dot_text(painter: Painter, position: int) -> str:
    """What is not reached yet is there but invisible, and sizes are fixed, so every step has one layout."""
    picture, moment = painter.picture, painter.moment(position)
    names = {card: f"n{number}" for number, card in enumerate(picture.cards)}
    nodes = {card: statement(names[card], _node(card, painter.contents[card], moment)) for card in names}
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


def _node(card: Card, content: CardContent, moment: Moment) -> Attributes:
    lines, fixed, count = [], list(content.remarks), len(content.remarks)
    for section in content.sections:
        headings = list(filter(None, [section.title, section.label, section.details]))
        readings = [moment.reading(section.value, role) for role in content.roles] if section.value else []
        fixed += headings
        lines += [*headings, *(line for reading in readings for line in _lines(reading, section))]
        count += len(headings) + len(readings) * max(section.rows, 1)
    width = max(content.width, *(width_of(line, LABEL) + 20 for line in fixed))
    size = {"width": f"{width / 72:.2f}", "height": f"{(count + 1) * LABEL.size * 1.2 / 72:.2f}"}
    if card.at > moment.position:
        return {"label": "", "style": "invis", **size}
    paint = card_paint(card, moment)
    style = {"style": "rounded,filled", "fillcolor": paint.fill, "color": paint.stroke}
    return {"label": [*filter(None, lines), *content.remarks], **style, "penwidth": paint.width, **size}


def _lines(reading: Reading, section: Section) -> list[str]:
    """DOT has no heat maps, so a large tensor gets only its ∇ or ∂, and "NaN" or "inf" if it holds one."""
    if not reading.text:
        return []
    if section.is_scalar:
        rows = [reading.text]
    else:
        rows = table_rows(reading.preview, section.columns) if reading.preview and section.rows else []
        rows = rows or [nonfinite_label(reading.preview) or ""]
        rows[-1] += PARTIAL * reading.partial
    return [f"{SYMBOLS[reading.role]} {rows[0]}".strip(), *rows[1:]]


def _edge(link: Link, moment: Moment) -> Attributes:
    if link.at > moment.position:
        return {"style": "invis"}
    paint, preview = link_paint(link, moment), moment.contribution(link)
    line = {"color": paint.stroke, "penwidth": paint.width, "style": "dashed" if paint.dashed else "solid"}
    # Unlike a label, an xlabel moves no node.
    sent = {"xlabel": text} if preview and moment.is_active(link) and (text := preview_text(preview)) else {}
    return {**line, "dir": "back" if moment.is_reversed(link) else "forward", **sent}

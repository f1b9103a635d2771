"""Paints one card at one moment."""

from collections.abc import Iterator

from nbtensor.export.card_content import HEADER, PADDING, ROW, STACK, TABLE_ROW, THUMBNAIL_GAP, Face, Section
from nbtensor.export.heat import heat_map
from nbtensor.export.moment import PARTIAL, Moment, Reading
from nbtensor.export.picture import Card
from nbtensor.export.shapes import (
    ALARM,
    HUES,
    INK,
    LEAF,
    MUTED,
    OUTLINE,
    PAPER,
    RULE,
    Area,
    Bitmap,
    Paint,
    Point,
    Polygon,
    Rectangle,
    Shape,
    Text,
)
from nbtensor.export.text_metrics import (
    BADGE,
    CELL,
    LABEL,
    NUMBER,
    PARCEL,
    SMALL,
    TITLE,
    Font,
    fault_of,
    table_rows,
    width_of,
)

SYMBOLS = {"forward": "", "backward": "∇", "tangent": "∂"}


def card_paint(card: Card, moment: Moment) -> Paint:
    alarm = moment.alarm(card)
    if alarm == "failed" or card is moment.card:
        hue = HUES["failed" if alarm == "failed" else moment.phase]
        return Paint(hue.wash, hue.line, 2.25)
    return Paint(
        LEAF if card.is_leaf else PAPER, ALARM if alarm else OUTLINE, 1.5 if alarm else 1, card.is_copy
    )


def paint_card(card: Card, face: Face, area: Area, moment: Moment) -> Iterator[Shape]:
    radius, left, right, top = (
        15 if card.is_leaf else 8,
        area.x + PADDING,
        area.x + area.width - PADDING,
        area.y,
    )
    if card.is_fold:
        yield Rectangle(
            Area(area.x + STACK, top - STACK, area.width, area.height), radius, Paint(LEAF, OUTLINE)
        )
    yield Rectangle(area, radius, card_paint(card, moment))
    for section in face.sections:
        if top > area.y:
            yield Polygon([(left, top + 2), (right, top + 2)], Paint(stroke=RULE))
        yield from heading(section.title, section.label, left, right, top + 18)
        if section.value:
            readings = [moment.reading(section.value, phase) for phase in face.phases]
            body = Area(left, top + HEADER, right - left, face.thumbnail_height(section))
            yield from (_numbers if section.is_scalar else _thumbnails)(section, readings, body)
        top += face.height_of(section)
    for row, remark in enumerate(face.remarks):
        yield Text(left, top + 13 + row * ROW, remark, SMALL, MUTED, room=right - left)
    if alarm := moment.alarm(card):
        yield from pill((right - 18, area.y - 4), alarm, Paint(ALARM), PAPER, BADGE)


def heading(title: str, label: str, left: float, right: float, y: float) -> Iterator[Shape]:
    room = right - left
    spare = min(width_of(label, LABEL), max(room / 2, room - width_of(title, TITLE) - 10))
    yield Text(left, y, title, TITLE, INK, room=room - spare - 10 * bool(label))
    yield Text(right, y, label, LABEL, MUTED, "end", spare)


def pill(centre: Point, text: str, paint: Paint, colour: str, font: Font = PARCEL) -> Iterator[Shape]:
    (x, y), width, height = centre, width_of(text, font) + 12, font.size + 7
    yield Rectangle(Area(x - width / 2, y - height / 2, width, height), height / 2, paint)
    yield Text(x, y + font.size * 0.36, text, font, colour, "middle")


def _numbers(section: Section, readings: list[Reading], body: Area) -> Iterator[Shape]:
    for row, reading in enumerate(readings):
        if reading.text:
            y, symbol = body.y + 12 + row * ROW, SYMBOLS[reading.phase]
            colour = _colour(reading, fault_of(reading.glance))
            room = body.width - width_of(reading.text, NUMBER) - 6
            yield (
                Text(body.x, y, symbol, LABEL, colour)
                if symbol
                else Text(body.x, y, section.aside, SMALL, MUTED, room=room)
            )
            yield Text(body.x + body.width, y, reading.text, NUMBER, colour, "end")


def _colour(reading: Reading, faulty: object) -> str:
    return ALARM if faulty else MUTED if reading.stale else HUES[reading.phase].text


def _table(reading: Reading, rows: list[str], area: Area) -> Iterator[Shape]:
    yield Rectangle(area, 3, Paint(HUES[reading.phase].wash))
    for row, text in enumerate(rows):
        colour = _colour(reading, "NaN" in text or "inf" in text)
        yield Text(area.x + area.width - 4, area.y + (row + 1) * TABLE_ROW, text, CELL, colour, "end")
    if reading.partial:
        yield Text(
            area.x + area.width,
            area.y + area.height + 13,
            PARTIAL.strip(),
            CELL,
            _colour(reading, False),
            "end",
        )


def _thumbnails(section: Section, readings: list[Reading], body: Area) -> Iterator[Shape]:
    width = (body.width + THUMBNAIL_GAP) / len(readings) - THUMBNAIL_GAP
    for slot, reading in enumerate(readings):
        area = Area(body.x + slot * (width + THUMBNAIL_GAP), body.y + 1, width, body.height)
        centre, glance = (area.x + width / 2, area.y + area.height / 2), reading.glance
        if glance and section.rows and "numbers" in glance:
            yield from _table(reading, table_rows(glance), area)
        elif glance and "missing" not in glance:
            yield Bitmap(area, heat_map(glance, reading.phase, reading.stale))
            yield Rectangle(area, 0, Paint(stroke=RULE))
            if reading.partial:
                yield from pill(centre, PARTIAL.strip(), Paint(PAPER), INK, BADGE)
        elif reading.expected:
            word = glance["missing"] if glance else SYMBOLS[reading.phase]
            yield Rectangle(area, 0, Paint(stroke=OUTLINE, dashed=True))
            yield Text(centre[0], centre[1] + 4, word, SMALL, MUTED, "middle", width)
    y, spare = body.y + body.height + 15, body.width - width_of(section.footnote, SMALL) - 8
    yield Text(body.x, y, section.footnote, SMALL, MUTED, room=body.width)
    if not (section.rows and readings[-1].partial):
        yield Text(body.x + body.width, y, section.constants, SMALL, MUTED, "end", spare)

"""Paints one card at one moment."""

from collections.abc import Iterator

from nbtensor.common.elements import matrix_shape
from nbtensor.export.card_content import (
    CAPTION,
    GUTTER,
    HEADER,
    PADDING,
    ROW,
    STACK_OFFSET,
    TABLE_GAP,
    TABLE_ROW,
    THUMBNAIL_GAP,
    CardContent,
    Section,
)
from nbtensor.export.heat import heat_map, limit_of
from nbtensor.export.moment import PARTIAL, Moment, Reading
from nbtensor.export.picture import Card
from nbtensor.export.shapes import (
    ALARM,
    EDGE,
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
    LIMIT,
    NUMBER,
    PILL,
    SMALL,
    TITLE,
    Font,
    format_number,
    nonfinite_label,
    table_rows,
    width_of,
)

SYMBOLS = {"data": "", "gradient": "∇", "tangent": "∂"}
#: The height of the heat map of one row.
_STRIP = 14


def card_paint(card: Card, moment: Moment) -> Paint:
    alarm = moment.alarm(card)
    if alarm == "failed" or card is moment.card:
        hue = HUES["failed" if alarm == "failed" else moment.phase]
        return Paint(hue.fill, hue.line, 2.25)
    stroke, width = (ALARM, 1.5) if alarm else (OUTLINE, 1)
    return Paint(LEAF if card.is_leaf else PAPER, stroke, width, dashed=card.is_copy)


def paint_card(card: Card, content: CardContent, area: Area, moment: Moment) -> Iterator[Shape]:
    radius = 15 if card.is_leaf else 8
    left, right, top = area.x + PADDING, area.x + area.width - PADDING, area.y
    if card.is_fold:
        behind = Area(area.x + STACK_OFFSET, top - STACK_OFFSET, area.width, area.height)
        yield Rectangle(behind, radius, Paint(LEAF, OUTLINE))
    yield Rectangle(area, radius, card_paint(card, moment))
    for section in content.sections:
        if top > area.y:
            yield Polygon([(left, top + 2), (right, top + 2)], Paint(stroke=RULE))
        yield from heading(section.title, section.label, left, right, top + 18)
        if section.value:
            readings = [moment.reading(section.value, role) for role in content.roles_of(section)]
            body = Area(left, top + HEADER, right - left, content.body_height(section))
            yield from (_numbers if section.is_scalar else _tensors)(section, readings, body)
        top += content.height_of(section)
    for row, remark in enumerate(content.remarks):
        yield Text(left, top + 13 + row * ROW, remark, SMALL, MUTED, room=right - left)
    if alarm := moment.alarm(card):
        yield from pill((right - 18, area.y - 4), alarm, Paint(ALARM), PAPER, BADGE)


def heading(title: str, label: str, left: float, right: float, y: float) -> Iterator[Shape]:
    room = right - left
    spare = min(width_of(label, LABEL), max(room / 2, room - width_of(title, TITLE) - 10))
    yield Text(left, y, title, TITLE, INK, room=room - spare - 10 * bool(label))
    yield Text(right, y, label, LABEL, MUTED, "end", spare)


def pill(centre: Point, text: str, paint: Paint, colour: str, font: Font = PILL) -> Iterator[Shape]:
    (x, y), width, height = centre, width_of(text, font) + 12, font.size + 7
    yield Rectangle(Area(x - width / 2, y - height / 2, width, height), height / 2, paint)
    yield Text(x, y + font.size * 0.36, text, font, colour, "middle")


def _numbers(section: Section, readings: list[Reading], body: Area) -> Iterator[Shape]:
    for row, reading in enumerate(readings):
        y, symbol = body.y + 12 + row * ROW, SYMBOLS[reading.role]
        if reading.question:
            yield Text(body.x, y, symbol, LABEL, INK)
            yield from _blank(
                reading.question, Area(body.x + GUTTER, y - 12, body.width - GUTTER, 17), (1, 1)
            )
        elif reading.text:
            colour = _colour(reading, nonfinite_label(reading.preview))
            room = body.width - width_of(reading.text, NUMBER) - 6
            if symbol:
                yield Text(body.x, y, symbol, LABEL, colour)
            else:
                yield Text(body.x, y, section.details, SMALL, MUTED, room=room)
            yield Text(body.x + body.width, y, reading.text, NUMBER, colour, "end")


def _colour(reading: Reading, is_nonfinite: object) -> str:
    return ALARM if is_nonfinite else MUTED if reading.stale else HUES[reading.role].text


def _tensors(section: Section, readings: list[Reading], body: Area) -> Iterator[Shape]:
    width = (body.width + THUMBNAIL_GAP) / len(readings) - THUMBNAIL_GAP
    height = (body.height + TABLE_GAP) / len(readings) - TABLE_GAP
    for slot, reading in enumerate(readings):
        if section.rows:
            area = Area(body.x, body.y + 1 + slot * (height + TABLE_GAP), body.width, height)
            yield from _table(section, reading, area)
        else:
            area = Area(body.x + slot * (width + THUMBNAIL_GAP), body.y + 1, width, body.height - CAPTION)
            yield from thumbnail(reading, area)
    y, spare = body.y + body.height + 15, body.width - width_of(section.footnote, SMALL) - 8
    yield Text(body.x, y, section.footnote, SMALL, MUTED, room=body.width)
    for line, caption in enumerate(section.captions, 1):
        yield Text(body.x, y + line * CAPTION, caption, SMALL, MUTED, room=body.width)
    if section.rows and readings[-1].partial:
        yield Text(body.x + body.width, y, PARTIAL.strip(), CELL, _colour(readings[-1], False), "end")
    else:
        yield Text(body.x + body.width, y, section.constants, SMALL, MUTED, "end", spare)


def _table(section: Section, reading: Reading, area: Area) -> Iterator[Shape]:
    symbol, middle = SYMBOLS[reading.role], area.y + area.height / 2 + 4
    if reading.question and section.value:
        yield Text(area.x, middle, symbol, LABEL, INK)
        grid = Area(area.x + GUTTER, area.y, area.width - GUTTER, area.height)
        yield from _blank(reading.question, grid, matrix_shape(section.value["shape"]))
    elif reading.preview and "numbers" in reading.preview:
        yield Rectangle(area, 3, Paint(HUES[reading.role].fill))
        yield Text(area.x + 3, middle, symbol, SMALL, _colour(reading, False))
        for row, text in enumerate(table_rows(reading.preview, section.columns)):
            colour = _colour(reading, "NaN" in text or "inf" in text)
            yield Text(area.x + area.width - 4, area.y + (row + 1) * TABLE_ROW, text, CELL, colour, "end")
    else:
        yield from thumbnail(reading, area)


def thumbnail(reading: Reading, area: Area) -> Iterator[Shape]:
    (x, y), preview = (area.x + area.width / 2, area.y + area.height / 2), reading.preview
    if reading.question:
        yield from _blank(reading.question, area, (1, 1))
    elif preview and "missing" not in preview:
        is_row = preview["rows"] == 1 and "image" not in preview and area.height > _STRIP
        shown = Area(area.x, y - _STRIP / 2, area.width, _STRIP) if is_row else area
        yield Bitmap(shown, heat_map(preview, reading.role, reading.stale))
        yield Rectangle(shown, 0, Paint(stroke=RULE))
        if (limit := limit_of(preview)) is not None:
            text = f"±{format_number(limit)}"
            yield Text(x, shown.y + shown.height + 10, text, LIMIT, _colour(reading, False), "middle")
        if reading.partial:
            yield from pill((x, y), PARTIAL.strip(), Paint(PAPER), INK, BADGE)
    elif reading.expected:
        word = preview["missing"] if preview else SYMBOLS[reading.role]
        yield Rectangle(area, 0, Paint(stroke=OUTLINE, dashed=True))
        yield Text(x, y + 4, word, SMALL, MUTED, "middle", area.width)


def _blank(question: int, area: Area, shape: tuple[int, int]) -> Iterator[Shape]:
    yield from empty_grid(area, *shape)
    yield from pill(
        (area.x + area.width + 4, area.y + area.height / 2), str(question), Paint(INK), PAPER, BADGE
    )


def empty_grid(area: Area, rows: int, columns: int) -> Iterator[Shape]:
    yield Rectangle(area, 0, Paint(PAPER, MUTED))
    for y in (area.y + area.height * row / rows for row in range(1, rows)):
        yield Polygon([(area.x, y), (area.x + area.width, y)], Paint(stroke=EDGE, width=0.6))
    for x in (area.x + area.width * column / columns for column in range(1, columns)):
        yield Polygon([(x, area.y), (x, area.y + area.height)], Paint(stroke=EDGE, width=0.6))

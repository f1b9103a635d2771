"""What a slide says of its step, from the explanation that the viewer's Chain rule tab shows."""

from nbtensor.common.words import first_few, shape_text
from nbtensor.explain.formula import Formula
from nbtensor.explain.notation import MAX_SIDE, shorten
from nbtensor.export.blocks import Block, beside, drawn, label, lines_of, paragraph, stacked
from nbtensor.export.cards import thumbnail
from nbtensor.export.heat import heat_key
from nbtensor.export.moment import Reading
from nbtensor.export.shapes import HUES, MUTED, Area, Paint, Rectangle, Text
from nbtensor.export.text_metrics import LABEL, NUMBER, SMALL, TITLE, column_widths, table_rows, width_of
from nbtensor.export.typeset import LINE_GAP
from nbtensor.export.working import SENTENCE, working
from nbtensor.recording import Op, Step, Value
from nbtensor.recording.graph import is_uninitialised
from nbtensor.recording.turns import turn_name
from nbtensor.view.panels import as_panel
from nbtensor.view.schema import Explanation, Json

_MIN_COLUMN, _COLUMN_GAP, _PART_GAP = 280, 36, 12
_TABLE_ROW, _MAP_WIDTH, _MAP_HEIGHT = 17, 72, 48
_MAX_SCALARS = 8


def rule_panel(step: Step, explanation: Explanation, room: float) -> Block:
    parts = explanation["parts"]
    blocks = _forward(step, explanation, room) if step.phase == "forward" and parts else _terms(parts, room)
    if note := explanation.get("note"):
        blocks.append(paragraph(note, SENTENCE, room, MUTED))
    keys: list[Block] = []
    if any("rule" in part for part in parts) or explanation.get("ahead"):
        upstream = "tangent" if step.phase == "tangent" else "gradient from above"
        keys += _swatch(upstream, HUES["gradient"].text), _swatch("local", HUES["data"].text)
    if roles := sorted({tensor["of"] for part in parts for tensor in _heat_maps(part)}):
        keys.append(heat_key(roles, room))
    return stacked([*blocks, *lines_of(keys, room, 20)], _PART_GAP)


def _swatch(text: str, colour: str) -> Block:
    square = drawn(8, 8, [Rectangle(Area(0, 0, 8, 8), 2, Paint(colour))], 8)
    return beside([square, label(text, SMALL, colour)], 5)


def _forward(step: Step, explanation: Explanation, room: float) -> list[Block]:
    """The call with its numbers, and beside that the rule that the backward pass will use."""
    (part,) = explanation["parts"]
    results = [shorten(turn_name(value)) for value in step.op.outputs if value.kind != "buffer"]
    call = f"{part['call']} → {first_few(results)}" if results else part["call"]
    picture = part["picture"] or _scalars(step.op)
    blocks = [stacked([paragraph(call, NUMBER, room), *_picture(picture, room)], LINE_GAP)]
    if ahead := explanation.get("ahead"):
        left = room - blocks[0].width - 2 * _COLUMN_GAP
        width = left if left > room / 2 else room
        rules = [stacked(working(one, "", width), LINE_GAP) for one in _formulas(ahead)]
        heading = label("On the way back", TITLE, MUTED)
        blocks.append(stacked([heading, *lines_of(rules, width, _COLUMN_GAP)], LINE_GAP))
    return lines_of(blocks, room, 2 * _COLUMN_GAP)


def _terms(parts: list[Json], room: float) -> list[Block]:
    """Side by side where their formulas fit. Their sentences share what is left of the line."""

    def term(part: Json, formula: Formula, sentence: str, width: float) -> Block:
        title = [label(part["title"], TITLE, MUTED).within(width)] if "title" in part else []
        # A formula has the numbers of small tensors, and only the shapes of those that need a heat map.
        picture = _picture(part["picture"], width) if _heat_maps(part) else []
        return stacked([*title, *working(formula, sentence, width), *picture], LINE_GAP)

    lines: list[list[tuple[Json, Formula, float]]] = []
    spare: list[float] = []
    for part, formula in zip(parts, _formulas(parts), strict=True):
        needed = max(_MIN_COLUMN, term(part, formula, "", room).width) + _COLUMN_GAP
        if not lines or needed > spare[-1]:
            lines.append([])
            spare.append(room + _COLUMN_GAP)
        lines[-1].append((part, formula, needed))
        spare[-1] -= needed
    blocks = []
    for line, left in zip(lines, spare, strict=True):
        columns = []
        for part, formula, needed in line:
            width = needed - _COLUMN_GAP + left / len(line)
            block = term(part, formula, part["text"], width)
            columns.append(Block(width, block.height, block.parts))
        blocks.append(beside(columns, _COLUMN_GAP))
    return blocks


def _formulas(parts: list[Json]) -> list[Formula]:
    """A symbol that several terms use is defined under the first."""
    formulas, defined = [], set[str]()
    for part in parts:
        where = tuple(one for one in part["where"] if one not in defined)
        formulas.append(Formula(part["rule"], part["numbers"], where))
        defined.update(where)
    return formulas


def _scalars(op: Op) -> list[Json | str]:
    """The picture that an explanation leaves out when all its values are scalars."""

    def tensor(value: Value) -> Json:
        data = None if is_uninitialised(value) else value.data
        return {"label": shorten(turn_name(value)), "of": "data", **as_panel(data, digits=3, crop=False)}

    values = [*dict.fromkeys(op.inputs), op.outputs[0]]
    if len(values) > _MAX_SCALARS or any(value.shape.numel() != 1 for value in values):
        return []
    *inputs, result = map(tensor, values)
    return [*inputs, "→", result] if inputs else [result]


def _picture(picture: list[Json | str], room: float) -> list[Block]:
    items = [label(item, SENTENCE) if isinstance(item, str) else _tensor(item) for item in picture]
    return lines_of(items, room, 12)


def _heat_maps(part: Json) -> list[Json]:
    tensors = (item for item in part["picture"] if not isinstance(item, str))
    return [one for one in tensors if "missing" not in one["glance"] and not _is_table(one)]


def _is_table(tensor: Json) -> bool:
    preview = tensor["glance"]
    return "numbers" in preview and max(preview["rows"], preview["columns"]) <= MAX_SIDE


def _tensor(tensor: Json) -> Block:
    """Its numbers or its heat map, over its name."""
    preview, hue = tensor["glance"], HUES[tensor["of"]]
    if _is_table(tensor):
        rows = table_rows(preview, [width + 1 for width in column_widths([preview])])
        width = max((width_of(row, NUMBER) for row in rows), default=0) + 8
        area = Area(0, 0, width, len(rows) * _TABLE_ROW + 8)
        texts = (Text(0, at * _TABLE_ROW, row, NUMBER, hue.text) for at, row in enumerate(rows, 1))
        body = drawn(width, area.height, [Rectangle(area, 3, Paint(hue.fill)), *texts], area.height / 2 + 4)
    else:
        shapes = thumbnail(Reading(tensor["of"], True, preview), Area(0, 0, _MAP_WIDTH, _MAP_HEIGHT))
        body = drawn(_MAP_WIDTH, _MAP_HEIGHT + 12, shapes, _MAP_HEIGHT / 2 + 4)
    captions = [label(tensor["label"], LABEL, MUTED)]
    if tensor["shape"] and (not _is_table(tensor) or len(tensor["shape"]) > 2):
        shape = ", ".join(filter(None, (shape_text(tensor["shape"]), tensor.get("part"))))
        captions.append(label(shape, SMALL, MUTED))
    return stacked([body, *captions], 1)

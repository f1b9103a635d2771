"""One term of the chain rule in print: its rule, its numbers, its definitions and its sentence."""

from nbtensor.explain.formula import Formula
from nbtensor.export.blocks import Block, beside, label, lines_of, paragraph, stacked
from nbtensor.export.shapes import MUTED
from nbtensor.export.text_metrics import Font
from nbtensor.export.typeset import LINE_GAP, typeset

SENTENCE = Font(13)
_INDENT = 16


def working(formula: Formula, sentence: str, room: float) -> list[Block]:
    """Its lines, from the top."""
    rule = typeset(formula.rule, room)
    numbers = typeset(f"{{}}= {formula.numbers}", room - _INDENT) if formula.numbers else []
    definitions = [
        _definition("and" if at else "where", latex, room - _INDENT) for at, latex in enumerate(formula.where)
    ]
    lines = lines_of([*rule, *numbers], room)
    if len(lines) > 1:
        lines = [*lines_of(rule, room), *_indented(numbers, room)]
    return [
        *lines,
        *_indented(definitions, room, 16),
        *[paragraph(sentence, SENTENCE, room)] * bool(sentence),
    ]


def _indented(blocks: list[Block], room: float, gap: float = 0) -> list[Block]:
    return [line.indented(_INDENT) for line in lines_of(blocks, room - _INDENT, gap)]


def _definition(word: str, latex: str, room: float) -> Block:
    start = label(word, SENTENCE, MUTED)
    room -= start.width + 7
    return beside([start, stacked(lines_of(typeset(latex, room), room), LINE_GAP)], 7)

"""Pictures with each step's chain rule under the graph, all of one size."""

import math
from collections.abc import Sequence

from nbtensor.explain.formula import Formula
from nbtensor.export.blocks import Block, beside, label, lines_of, paragraph, stacked
from nbtensor.export.layout import MARGIN, SLIDE_ASPECT
from nbtensor.export.painter import Painter
from nbtensor.export.shapes import HUES, MUTED, RULE, Drawing, Paint, Polygon
from nbtensor.export.text_metrics import NUMBER, SMALL, TITLE
from nbtensor.export.typeset import LINE_GAP
from nbtensor.export.working import SENTENCE, working
from nbtensor.recording import Step
from nbtensor.view.explanations import Explainer
from nbtensor.view.schema import Explanation, Json

#: The rules are set to whichever of these widths lets the deck appear largest on a screen.
_WIDTHS = (800, 1100, 1400)
#: Terms stand side by side if none needs more than its share of the width, and that is at least this.
_MIN_COLUMN, _COLUMN_GAP, _PART_GAP = 330, 36, 16


class Slides:
    def __init__(self, painter: Painter, explainer: Explainer, positions: Sequence[int]) -> None:
        self._painter, steps = painter, painter.recording.steps
        told = {at: (steps[at - 1], _explained(explainer, steps[at - 1])) for at in positions if at}
        decks = [self._deck(told, width) for width in _WIDTHS]
        self._width, self._height, self._panels = min(decks, key=lambda d: max(d[0], d[1] * SLIDE_ASPECT))

    def draw(self, position: int) -> Drawing:
        """The graph is where it would be without the rule."""
        graph, y = self._painter.draw(position), self._painter.height
        line = Polygon([(MARGIN, y), (self._width - MARGIN, y)], Paint(stroke=RULE))
        panel = self._panels.get(position, Block(0, 0)).shapes(MARGIN, y + _PART_GAP)
        return Drawing(self._width, self._height, graph.title, [*graph.shapes, line, *panel])

    def _deck(self, told: dict[int, tuple[Step, Explanation]], width: int) -> tuple[int, int, dict[int, Block]]:
        """The size of each slide, and the panels. Under a wider graph they are enlarged, to stay legible."""
        whole, room = max(width, self._painter.layout.width), width - 2 * MARGIN
        scale = (whole - 2 * MARGIN) / room
        panels = {at: _panel(*pair, room).scaled(scale) for at, pair in told.items()}
        tallest = max((panel.height for panel in panels.values()), default=0)
        return whole, math.ceil(self._painter.height + _PART_GAP + tallest + MARGIN), panels


def _explained(explainer: Explainer, step: Step) -> Explanation:
    try:
        return explainer.explain(step)
    except Exception as error:  # a user's own rule may raise, which must not lose the other slides
        return {"parts": [], "note": f"The rule of {step.op.name} could not be worked out: {type(error).__name__}."}


def _panel(step: Step, explanation: Explanation, room: float) -> Block:
    parts = explanation["parts"]
    if step.phase == "forward" and step.op.outputs:
        ahead = [_working(formula, room) for formula in explanation.get("ahead", ())]
        blocks = [paragraph(part["call"], NUMBER, room) for part in parts]
        if ahead:
            blocks += _heading("On the way back", step.phase), *lines_of(ahead, room, _COLUMN_GAP)
    else:
        blocks = _columns(parts, step.phase, room)
    if note := explanation.get("note"):
        blocks.append(paragraph(note, SENTENCE, room, MUTED))
    if any("rule" in part for part in parts):
        upstream = label("from above" if step.phase == "backward" else "tangent", SMALL, HUES["gradient"].text)
        key = beside([upstream, label("local", SMALL, HUES["data"].text)], 12)
        blocks.append(key)
    return stacked(blocks, _PART_GAP)


def _columns(parts: list[Json], phase: str, room: float) -> list[Block]:
    """The parts in lines. Each takes the fewest columns in which its formulas need no more lines."""
    count = max(1, min(len(parts), int((room + _COLUMN_GAP) // (_MIN_COLUMN + _COLUMN_GAP))))
    column = (room + _COLUMN_GAP) / count
    blocks = []
    for part in parts:
        needed = _working({**part, "text": ""}, room).width
        width = min(count, math.ceil((needed + _COLUMN_GAP) / column)) * column - _COLUMN_GAP
        title = [_heading(part["title"], phase).within(width)] if "title" in part else []
        block = stacked([*title, _working(part, width)], LINE_GAP)
        blocks.append(Block(width, block.height, block.parts))
    return lines_of(blocks, room, _COLUMN_GAP)


def _heading(text: str, phase: str) -> Block:
    return label(text, TITLE, MUTED)


def _working(part: Json, room: float) -> Block:
    formula = Formula(part["rule"], part["numbers"], tuple(part["where"]))
    return stacked(working(formula, part.get("text", ""), room), LINE_GAP)

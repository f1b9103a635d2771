"""What a worksheet's pages say."""

import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

from torch import Tensor

from nbtensor.common.words import first_few, shape_text, shorten
from nbtensor.explain.explain import explain
from nbtensor.explain.names import Names
from nbtensor.export.blocks import Block, beside, drawn, label, lines_of, paragraph, stacked, wrapped
from nbtensor.export.cards import pill
from nbtensor.export.shapes import EDGE, INK, MUTED, OUTLINE, PAPER, Drawing, Paint, Polygon
from nbtensor.export.text_metrics import LABEL, NUMBER, TITLE, Font, width_of
from nbtensor.export.typeset import typeset
from nbtensor.export.working import SENTENCE, working
from nbtensor.export.worksheet import tables
from nbtensor.export.worksheet.exercise import Exercise
from nbtensor.export.worksheet.graph import graphs
from nbtensor.export.worksheet.paper import HEIGHT, LINE_GAP, WIDTH, Group, height_of, pages
from nbtensor.recording import Op, Value
from nbtensor.recording.turns import turn_name
from nbtensor.view.labels import call_text

Jacobians = Callable[[Op], Mapping[int, Tensor]]

TITLE_TEXT = "Backpropagation by hand"
_TASK = (
    "The forward pass of this program has run. Work out its backward pass: fill in each numbered gradient, "
    "in order, to two or three significant digits. A gradient has the shape of its value, and a value that "
    "was used several times gets the sum of what comes back from each use."
)
_KEY_NOTE = (
    "These are torch's own gradients. Working from the rounded numbers may change the last digit. "
    "In each rule, the gradient from above is orange, and what the op itself supplies is blue."
)
_LARGE, _HEADING = Font(24, "DejaVuSans-Bold"), Font(16, "DejaVuSans-Bold")
#: The room for a question's number, and the distance between lines to write on.
_INDENT, _RULED = 34, 30
#: The graph is made this much smaller if it then fits on the page before.
_SQUEEZE = 0.8


def worksheet_pages(exercise: Exercise, jacobians: Jacobians) -> list[Drawing]:
    blank, filled = graphs(exercise, WIDTH / (HEIGHT - 140))
    name = beside([label("Name", SENTENCE, MUTED), _line(220, 14, EDGE)], 8)
    title = Block(WIDTH, 36, [(0, 0, label(TITLE_TEXT, _LARGE)), (WIDTH - name.width, 11, name)])
    opening: list[Group] = [[title, paragraph(_TASK, SENTENCE, WIDTH)], *_program(exercise), *_given(exercise)]
    questions = [_question(exercise, *pair) for pair in enumerate(exercise.asked, 1)]
    key: list[Group] = [[label("Answer key", _LARGE), paragraph(_KEY_NOTE, SENTENCE, WIDTH)]]
    return [
        *pages("Exercise", [*opening, _graph(blank, opening), *_headed("Backward pass", questions)]),
        *pages("Answer key", [*key, _graph(filled, key, 0), *_answers(exercise, jacobians)]),
    ]


def _headed(heading: str, groups: Sequence[Group]) -> list[Group]:
    """The heading stays with the first of the groups."""
    return [[label(heading, _HEADING), *groups[0]], *groups[1:]] if groups else []


def _line(width: float, y: float, colour: str) -> Block:
    return drawn(width, y, [Polygon([(0, y), (width, y)], Paint(stroke=colour, width=0.7))], y)


def _program(exercise: Exercise) -> list[Group]:
    files = [textwrap.dedent("\n".join(lines)).expandtabs(4).split("\n") for lines in exercise.code()]
    return _headed("Program", [_code(lines) for lines in files])


def _code(lines: list[str]) -> Group:
    blocks = []
    for line in lines:
        indent = min(width_of(line, NUMBER) - width_of(line.lstrip(), NUMBER), WIDTH / 2)
        for at, piece in enumerate(wrapped(line.lstrip(), NUMBER, WIDTH - indent - _INDENT)):
            text = label(piece, NUMBER).indented(indent + _INDENT * bool(at))
            blocks.append(Block(text.width, text.height - LINE_GAP, text.parts))
    return [*blocks, Block(0, 0)]


def _given(exercise: Exercise) -> list[Group]:
    def entries(values: list[Value]) -> list[Group]:
        return [[line] for line in lines_of([_entry(exercise, value) for value in values], WIDTH, 26)]

    results = [value for value in exercise.values if value.op]
    return [*_headed("Inputs", entries(exercise.inputs)), *_headed("Forward pass", entries(results))]


def _entry(exercise: Exercise, value: Value) -> Block:
    data, name = exercise.data(value), shorten(turn_name(value))
    table = label("not yet set", LABEL, MUTED) if data is None else tables.numbers(data, WIDTH)
    lines = [label(name, TITLE), *([label(call_text(value.op), LABEL, MUTED)] if value.op else [])]
    entry = stacked([*lines, table.indented(0)], 2)
    return Block(entry.width, entry.height, entry.parts)


def _graph(graph: Block, before: list[Group], squeeze: float = _SQUEEZE) -> Group:
    heading = label("Graph", _HEADING)
    taken = heading.height + LINE_GAP
    graph = graph.scaled(1.15).within(WIDTH, HEIGHT - taken)
    left = HEIGHT - height_of(before) - taken
    return [heading, graph.within(WIDTH, left) if left > graph.height * squeeze else graph]


def _equation(exercise: Exercise, value: Value, table: Callable[[float], Block]) -> Block:
    """The gradient's symbol, and a table made for the room beside it."""
    op = value.op if value in exercise.roots and value.op else exercise.users(value)[0]
    symbol = beside(typeset(Names(op, exercise.run.index).gradient(value) + " = {}", WIDTH / 2))
    return beside([symbol, table(WIDTH - _INDENT - symbol.width - 4)], 4)


def _numbered(number: int, blocks: list[Block]) -> Group:
    badge = drawn(_INDENT, 20, pill((13, 10), str(number), Paint(INK), PAPER, TITLE), 14.5)
    return [beside([badge, blocks[0]]), *(block.indented(_INDENT) for block in blocks[1:])]


def _result_of(op: Op) -> str:
    return shorten(turn_name(op.outputs[0]))


def _question(exercise: Exercise, number: int, value: Value) -> Group:
    room, users = WIDTH - _INDENT, exercise.users(value)
    blank = _equation(exercise, value, lambda width: tables.blanks(tuple(value.shape), width))
    hint = f"{shorten(turn_name(value))} ({shape_text(value.shape)}) went into {first_few([_result_of(op) for op in users], 6)}."
    lines = min(len(users), 4) * (1 if value.shape.numel() == 1 else 2) + 1
    blocks = [paragraph(hint, SENTENCE, room), *[_line(room, _RULED - LINE_GAP, OUTLINE)] * lines, Block(0, 0), blank]
    seeds = _seeds(exercise) if number == 1 else []
    return [*seeds, *_numbered(number, blocks)]


def _seeds(exercise: Exercise) -> list[Block]:
    def start(root: Value) -> Block:
        seed = _equation(exercise, root, lambda width: tables.numbers(exercise.seed(root), width - 90))
        return beside([label("Start from", SENTENCE), seed], 10)

    return [*map(start, exercise.roots), Block(0, 4)]


def _answers(exercise: Exercise, jacobians: Jacobians) -> Iterator[Group]:
    explained = cache(lambda op: explain(op, exercise.run.index, jacobians))
    room = WIDTH - _INDENT
    for number, value in enumerate(exercise.asked, 1):
        blocks = [_equation(exercise, value, lambda width: tables.numbers(exercise.gradient(value), width))]
        users = exercise.users(value)
        for op in users:
            for term in explained(op).terms:
                if term.input is value:
                    heading = paragraph(f"Through {_result_of(op)}: {call_text(op)}", LABEL, room, MUTED)
                    first, *rest = working(term.formula, term.text, room)
                    blocks += stacked([heading, first], LINE_GAP), *rest
        for total in explained(users[-1]).sums:
            if total.value is value:
                blocks += working(total.formula, total.text, room)
        yield [_line(WIDTH, 0, OUTLINE), *_numbered(number, blocks)]

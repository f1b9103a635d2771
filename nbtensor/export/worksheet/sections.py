"""What a worksheet's pages say."""

import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial

from torch import Tensor

from nbtensor.common.words import first_few, shorten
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
    "was used several times gets the sum of what comes back from each use. A vector is written as a row."
)
_KEY_NOTE = (
    "These are torch's own gradients. Working from the rounded numbers may change the last digit, and torch "
    "may give 1e-8 or so where the exact answer is 0. "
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
    opening: list[Group] = [[title, paragraph(_TASK, SENTENCE, WIDTH)], *_program(exercise)]
    forward, backward = _forward(exercise), _headed("Backward pass", _backward(exercise))
    # The graph goes after the numbers, unless putting it before them saves a page.
    orders = (
        [*opening, *forward, _graph(blank, [*opening, *forward]), *backward],
        [*opening, _graph(blank, opening), *forward, *backward],
    )
    key: list[Group] = [[label("Answer key", _LARGE), paragraph(_KEY_NOTE, SENTENCE, WIDTH)]]
    return [
        *min((pages("Exercise", order) for order in orders), key=len),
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


def _forward(exercise: Exercise) -> list[Group]:
    def entries(values: list[Value]) -> list[Group]:
        return [[line] for line in lines_of([_entry(exercise, value) for value in values], WIDTH, 24)]

    used = {value for op in exercise.ops for value in op.inputs}
    results = [value for value in exercise.values if value.op and (value in used or value.kind != "buffer")]
    return [*_headed("Inputs", entries(exercise.inputs)), *_headed("Forward pass", entries(results))]


def _entry(exercise: Exercise, value: Value) -> Block:
    data = exercise.data(value)
    table = label("not yet set", LABEL, MUTED) if data is None else tables.given(data, WIDTH)
    lines = [paragraph(_name(value), TITLE, WIDTH)]
    if op := value.op:
        which = f"[{op.outputs.index(value)}]" * (sum(one.previous is None for one in op.outputs) > 1)
        lines.append(paragraph(_call(op) + which, LABEL, max(table.width, WIDTH / 2), MUTED))
    return stacked([*lines, table], 2)


def _name(value: Value) -> str:
    """A write in place keeps its tensor's name, so it is numbered as on its card."""
    writes, state = 0, value
    while state.previous is not None:
        writes, state = writes + 1, state.previous
    return shorten(turn_name(value)) + f" (write {writes})" * bool(writes)


def _call(op: Op) -> str:
    """With its `eps` even where that is the default, which nobody knows by heart."""
    call, eps = call_text(op, most=1000), op.kwargs.get("eps")
    return f"{call[:-1]}, eps={eps:g})" if isinstance(eps, float) and "eps=" not in call else call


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
    return _name(op.outputs[0])


def _backward(exercise: Exercise) -> list[Group]:
    def known(value: Value, gradient: Tensor) -> Block:
        return _equation(exercise, value, lambda width: tables.given(gradient, width - 90))

    seeds = [
        beside([label("Start from", SENTENCE), known(root, exercise.seed(root))], 10)
        for root in exercise.roots
    ]
    groups: list[Group] = []
    for value in exercise.steps:
        if why := exercise.given.get(value):
            reason = paragraph(f"Given, since {why}:", SENTENCE, WIDTH - _INDENT)
            groups.append([one.indented(_INDENT) for one in (reason, known(value, exercise.gradient(value)))])
        else:
            groups.append(_question(exercise, value))
    return [[*seeds, Block(0, 4), *groups[0]], *groups[1:]]


def _question(exercise: Exercise, value: Value) -> Group:
    """What used the value, and lines to work on, which end beside the blank if there is room."""
    room, users = WIDTH - _INDENT, exercise.users(value)
    blank = _equation(exercise, value, lambda width: tables.blanks(tuple(value.shape), width))
    uses = first_few([_result_of(op) for op in users], 6)
    hint = paragraph(f"From {uses} back to {_name(value)}", SENTENCE, room)
    count = min(len(users), 3) * (1 if value.shape.numel() == 1 else 2)
    if (left := room - blank.width - 20) < room / 3:
        lines = [_line(room, _RULED - LINE_GAP, OUTLINE)] * count
        return _numbered(exercise.asked.index(value) + 1, [hint, *lines, Block(0, 0), blank])
    ruled = stacked([_line(left, _RULED, OUTLINE)] * max(count, round(blank.height / _RULED)))
    height = max(ruled.height, blank.height)
    parts = [(0, height - ruled.height, ruled), (room - blank.width, height - blank.height, blank)]
    return _numbered(exercise.asked.index(value) + 1, [hint, Block(room, height, parts)])


def _answers(exercise: Exercise, jacobians: Jacobians) -> Iterator[Group]:
    explained = cache(lambda op: explain(op, exercise.run.index, jacobians))
    room = WIDTH - _INDENT
    for number, value in enumerate(exercise.asked, 1):
        blocks = [_equation(exercise, value, partial(tables.numbers, exercise.gradient(value)))]
        users = exercise.users(value)
        for op in users:
            for term in explained(op).terms:
                if term.input is value:
                    heading = paragraph(
                        f"From {_result_of(op)}, the result of {_call(op)}", LABEL, room, MUTED
                    )
                    first, *rest = working(term.formula, term.text, room)
                    blocks += stacked([heading, first], LINE_GAP), *rest
        for total in explained(users[-1]).sums:
            if total.value is value:
                blocks += working(total.formula, total.text, room)
        yield [_line(WIDTH, 0, OUTLINE), *_numbered(number, blocks)]

"""Which op and value of one recording stands for which of another."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from nbtensor.recording import Op, Recording, Value

#: Ops that only move numbers to another dtype, device or place in memory. Either tape may have more of them.
_MOVES = frozenset("to type type_as float double half bfloat16 cpu cuda pin_memory contiguous clone".split())  # noqa: SIM905

Key = Callable[[Op], Hashable]
#: The ops that each side has between two pairs.
Gap = tuple[Sequence[Op], Sequence[Op]]


@dataclass
class Alignment:
    ops: dict[Op, Op] = field(default_factory=dict)
    values: dict[Value, Value] = field(default_factory=dict)
    #: Ops without a partner, each run of them with the index of the first tape's op that it comes before.
    gaps: list[tuple[int, Gap]] = field(default_factory=list)
    #: How many casts, transfers and copies have no partner.
    moves: int = 0


def align(a: Recording, b: Recording) -> Alignment:
    ours, theirs = ([op for op in side.ops if op.name not in _MOVES] for side in (a, b))
    # A strict key misleads where code was renumbered or renamed, so whichever pairs the most wins.
    pairs: list[tuple[Op, Op]] = []
    for strictest in range(len(_KEYS)):
        if len(pairs) < min(len(ours), len(theirs)):
            pairs = max(pairs, _pair(ours, theirs, _KEYS[strictest:]), key=len)

    alignment, taken = Alignment(), set[Value]()
    starts = 0, 0
    for pair in (*pairs, None):
        ends = (pair[0].index, pair[1].index) if pair else (len(a.ops), len(b.ops))
        left, right = a.ops[starts[0] : ends[0]], b.ops[starts[1] : ends[1]]
        if left or right:
            _bridge(alignment, taken, starts[0], left, right)
        if pair:
            _join(alignment, taken, *pair)
        starts = ends[0] + 1, ends[1] + 1
    _by_name(alignment, taken, *([v for v in side.values if v.op is None] for side in (a, b)))
    return alignment


def _before_moves(value: Value) -> Value:
    while value.op is not None and value.op.name in _MOVES and value.op.inputs:
        value = value.op.inputs[0]
    return value


def _module(op: Op) -> str:
    """The model's own name is left out, since each tape may have had it in another variable."""
    return op.module.partition(".")[2]


def _form(op: Op) -> Hashable:
    return op.name, *(value.shape for value in op.outputs[:1])


#: From strict to loose.
_KEYS: tuple[Key, ...] = (
    lambda op: (op.name, _module(op), op.source and (op.source.function, op.source.expression)),
    lambda op: (_form(op), _module(op)),
    _form,
)


def _pair(a: Sequence[Op], b: Sequence[Op], keys: Sequence[Key]) -> list[tuple[Op, Op]]:
    """Walks both in step. What one key leaves unpaired is tried with the next."""
    if not (keys and a and b):
        return (
            [pair for pair in zip(a, b, strict=True) if pair[0].name == pair[1].name]
            if len(a) == len(b)
            else []
        )
    ours, theirs = list(map(keys[0], a)), list(map(keys[0], b))
    pairs, i, j = [], 0, 0
    while found := _next_match(ours, theirs, i, j):
        pairs += _pair(a[i : found[0]], b[j : found[1]], keys[1:])
        pairs.append((a[found[0]], b[found[1]]))
        i, j = found[0] + 1, found[1] + 1
    return pairs + _pair(a[i:], b[j:], keys[1:])


def _next_match(a: Sequence[Hashable], b: Sequence[Hashable], i: int, j: int) -> tuple[int, int] | None:
    """The equal keys that skip the fewest others. It looks only that far, so the walk is linear."""
    seen_a: dict[Hashable, int] = {}
    seen_b: dict[Hashable, int] = {}
    found: list[tuple[int, int]] = []
    for ahead in range(max(len(a) - i, len(b) - j)):
        if found and ahead > sum(found[0]):
            break
        news = []
        for keys, at, seen in (a, i + ahead, seen_a), (b, j + ahead, seen_b):
            if at < len(keys):
                seen.setdefault(keys[at], ahead)
                news.append(keys[at])
        found += [(seen_a[key], seen_b[key]) for key in news if key in seen_a and key in seen_b]
        found = sorted(found, key=sum)[:1]
    return (i + found[0][0], j + found[0][1]) if found else None


def _bridge(alignment: Alignment, taken: set[Value], position: int, a: list[Op], b: list[Op]) -> None:
    moves_a, moves_b = ([op for op in side if op.name in _MOVES] for side in (a, b))
    moves = _pair(moves_a, moves_b, _KEYS[:1])
    for pair in moves:
        _join(alignment, taken, *pair)
    alignment.moves += len(moves_a) + len(moves_b) - 2 * len(moves)
    ours, theirs = ([op for op in side if op.name not in _MOVES] for side in (a, b))
    if ours or theirs:
        alignment.gaps.append((ours[0].index if ours else position, (ours, theirs)))
        _by_name(alignment, taken, *([v for op in side for v in op.outputs] for side in (ours, theirs)))


def _join(alignment: Alignment, taken: set[Value], a: Op, b: Op) -> None:
    def match(pairs: Iterable[tuple[Value, Value]]) -> None:
        for ours, theirs in pairs:
            if ours not in alignment.values and theirs not in taken:
                alignment.values[ours] = theirs
                taken.add(theirs)

    alignment.ops[a] = b
    if len(a.outputs) != len(b.outputs):  # as where only one side wrote to a view, and so to its base
        _by_name(alignment, taken, a.outputs, b.outputs)
    match(zip(a.outputs, b.outputs, strict=False))
    ours, theirs = ([v for v in map(_before_moves, op.inputs) if v.op is None] for op in (a, b))
    # By name first, since `x * w` may have become `w * x`.
    _by_name(alignment, taken, ours, theirs)
    ours, theirs = [v for v in ours if v not in alignment.values], [v for v in theirs if v not in taken]
    match(zip(ours, theirs, strict=False))


def _by_name(alignment: Alignment, taken: set[Value], a: list[Value], b: list[Value]) -> None:
    waiting: dict[str, list[Value]] = {}
    for value in dict.fromkeys(reversed(b)):
        if value not in taken:
            waiting.setdefault(_name(value), []).append(value)
    for value in a:
        if value not in alignment.values and (namesakes := waiting.get(_name(value))):
            alignment.values[value] = namesakes.pop()
            taken.add(alignment.values[value])


def _name(value: Value) -> str:
    return "." + value.name.partition(".")[2] if value.kind in ("parameter", "buffer") else value.name

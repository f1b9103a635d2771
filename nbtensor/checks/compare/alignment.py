"""Pairs the ops and values of one recording with those of another. Either may have more casts and copies."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from nbtensor.recording import Op, Recording, Value
from nbtensor.recording.op_facts import CASTS

Key = Callable[[Op], Hashable]
#: The ops that each side has between two pairs.
Gap = tuple[Sequence[Op], Sequence[Op]]


@dataclass
class Alignment:
    ops: dict[Op, Op] = field(default_factory=dict)
    values: dict[Value, Value] = field(default_factory=dict)
    #: Ops without a partner, each run of them with the index of the first tape's op that it comes before.
    gaps: list[tuple[int, Gap]] = field(default_factory=list)
    #: The second tape's values that have a partner.
    taken: set[Value] = field(default_factory=set)
    #: How many casts, transfers and copies have no partner.
    casts: int = 0


def align(a: Recording, b: Recording) -> Alignment:
    ours, theirs = ([op for op in side.ops if op.name not in CASTS] for side in (a, b))
    # Start from each key in turn and keep the most pairs, since a strict key fails on renamed code.
    pairs: list[tuple[Op, Op]] = []
    for strictest in range(len(_KEYS)):
        if len(pairs) < min(len(ours), len(theirs)):
            pairs = max(pairs, _pair(ours, theirs, _KEYS[strictest:]), key=len)

    alignment = Alignment()
    starts = 0, 0
    for pair in (*pairs, None):
        ends = (pair[0].index, pair[1].index) if pair else (len(a.ops), len(b.ops))
        left, right = a.ops[starts[0] : ends[0]], b.ops[starts[1] : ends[1]]
        if left or right:
            _add_gap(alignment, starts[0], left, right)
        if pair:
            _add_pair(alignment, *pair)
        starts = ends[0] + 1, ends[1] + 1
    if not (a.is_cut or b.is_cut):  # else one with the same name may be from a later turn of a loop
        _pair_by_name(alignment, *([v for v in side.values if v.op is None] for side in (a, b)))
    return alignment


def _before_casts(value: Value) -> Value:
    while value.op is not None and value.op.name in CASTS and value.op.inputs:
        value = value.op.inputs[0]
    return value


def _module(op: Op) -> str:
    """The model's own name is left out, since each tape may have had it in another variable."""
    return op.module.partition(".")[2]


def _name_and_shape(op: Op) -> Hashable:
    return op.name, *(value.shape for value in op.outputs[:1])


#: From strict to loose.
_KEYS: tuple[Key, ...] = (
    lambda op: (op.name, _module(op), op.source and (op.source.function, op.source.expression)),
    lambda op: (_name_and_shape(op), _module(op)),
    _name_and_shape,
)


def _pair(a: Sequence[Op], b: Sequence[Op], keys: Sequence[Key]) -> list[tuple[Op, Op]]:
    """Pair ops with equal keys, in order. Each run of ops between two pairs is tried with the next key."""
    if not (keys and a and b):
        in_order = zip(a, b, strict=True) if len(a) == len(b) else ()
        return [pair for pair in in_order if pair[0].name == pair[1].name]
    ours, theirs = list(map(keys[0], a)), list(map(keys[0], b))
    pairs, i, j = [], 0, 0
    while found := _next_match(ours, theirs, i, j):
        pairs += _pair(a[i : found[0]], b[j : found[1]], keys[1:])
        pairs.append((a[found[0]], b[found[1]]))
        i, j = found[0] + 1, found[1] + 1
    return pairs + _pair(a[i:], b[j:], keys[1:])


def _next_match(a: Sequence[Hashable], b: Sequence[Hashable], i: int, j: int) -> tuple[int, int] | None:
    """From `i` and `j` on, the equal keys that skip the fewest. Looking no further keeps `_pair` linear."""
    seen_a: dict[Hashable, int] = {}
    seen_b: dict[Hashable, int] = {}
    found: list[tuple[int, int]] = []
    for ahead in range(max(len(a) - i, len(b) - j)):
        if found and ahead > sum(found[0]):
            break
        new_keys = []
        for keys, at, seen in (a, i + ahead, seen_a), (b, j + ahead, seen_b):
            if at < len(keys):
                seen.setdefault(keys[at], ahead)
                new_keys.append(keys[at])
        found += [(seen_a[key], seen_b[key]) for key in new_keys if key in seen_a and key in seen_b]
        found = sorted(found, key=sum)[:1]
    return (i + found[0][0], j + found[0][1]) if found else None


def _add_gap(alignment: Alignment, position: int, a: list[Op], b: list[Op]) -> None:
    """Of the ops between two pairs, pair the casts and note the rest as a gap."""
    casts_a, casts_b = ([op for op in side if op.name in CASTS] for side in (a, b))
    casts = _pair(casts_a, casts_b, _KEYS[:1])
    for pair in casts:
        _add_pair(alignment, *pair)
    alignment.casts += len(casts_a) + len(casts_b) - 2 * len(casts)
    ours, theirs = ([op for op in side if op.name not in CASTS] for side in (a, b))
    if ours or theirs:
        alignment.gaps.append((ours[0].index if ours else position, (ours, theirs)))
        _pair_by_name(alignment, *([v for op in side for v in op.outputs] for side in (ours, theirs)))


def _add_pair(alignment: Alignment, a: Op, b: Op) -> None:
    def match(pairs: Iterable[tuple[Value, Value]]) -> None:
        for ours, theirs in pairs:
            if ours not in alignment.values and theirs not in alignment.taken:
                alignment.values[ours] = theirs
                alignment.taken.add(theirs)

    alignment.ops[a] = b
    if len(a.outputs) != len(b.outputs):  # as where only one side wrote to a view, and so to its base
        _pair_by_name(alignment, a.outputs, b.outputs)
    match(zip(a.outputs, b.outputs, strict=False))
    ours, theirs = ([v for v in map(_before_casts, op.inputs) if v.op is None] for op in (a, b))
    # By name first, since `x * w` may have become `w * x`.
    _pair_by_name(alignment, ours, theirs)
    ours = [value for value in ours if value not in alignment.values]
    theirs = [value for value in theirs if value not in alignment.taken]
    match(zip(ours, theirs, strict=False))


def _pair_by_name(alignment: Alignment, a: list[Value], b: list[Value]) -> None:
    waiting: dict[str, list[Value]] = {}
    for value in dict.fromkeys(reversed(b)):
        if value not in alignment.taken:
            waiting.setdefault(_name(value), []).append(value)
    for value in a:
        if value not in alignment.values and (same_name := waiting.get(_name(value))):
            alignment.values[value] = same_name.pop()
            alignment.taken.add(alignment.values[value])


def _name(value: Value) -> str:
    return "." + value.name.partition(".")[2] if value.kind in ("parameter", "buffer") else value.name

"""Finds variables, ops and modules anywhere on a tape, whether or not a scene holds them."""

from collections.abc import Iterator
from dataclasses import dataclass
from unicodedata import normalize

from nbtensor.common.words import shorten
from nbtensor.recording import Op, Recording
from nbtensor.recording.op_facts import enclosing
from nbtensor.view.folds.bookkeeping import is_model_op
from nbtensor.view.folds.leaves import is_weight_of
from nbtensor.view.schema import Json

_MAX_HITS = 40


@dataclass(slots=True)
class _Hit:
    """A name, and the one place among those that have it to which the viewer goes."""

    is_exact: bool
    op: Op
    count: int = 0


def search(recording: Recording, text: str, start: int = 0) -> Json:
    """Each name that holds the text, in any letter case. Best come first.

    Its place is the first from op `start` on, or else the first of all. A leaf's is in a forward pass.
    """
    recording.update()
    wanted = _normalized(text.strip())
    hits: dict[tuple[str, str, str], _Hit | None] = {}
    for op in recording.ops:
        for kind, title, detail, *others in _names(op):
            key = kind, title, detail
            if key not in hits:
                names = [_normalized(name) for name in (title, *others)]
                exact = any(f".{name}".endswith(f".{wanted}") for name in names)
                hits[key] = _Hit(exact, op) if any(wanted in n for n in names) else None
            if (hit := hits[key]) is None:
                continue
            hit.count += kind == "op" or not hit.count
            if _merit(kind, op, start) > _merit(kind, hit.op, start):
                hit.op = op
    found = [(key, hit) for key, hit in hits.items() if hit]
    found.sort(key=lambda pair: (not pair[1].is_exact, pair[0][0] == "op" and _sets_weight(pair[1].op)))
    described = [
        {
            "kind": kind,
            "title": shorten(title),
            "detail": shorten(detail),
            "op": hit.op.index,
            "count": hit.count,
        }
        for (kind, title, detail), hit in found[:_MAX_HITS]
    ]
    return {"hits": described, "more": len(found) - len(described)}


def _merit(kind: str, op: Op, start: int) -> tuple[bool, bool]:
    return kind == "leaf" and is_model_op(op), op.index >= start


def _sets_weight(op: Op) -> bool:
    """Whether it is a constructor's or an update's op, which goes by the name of the weight that it sets."""
    first = op.outputs[0] if op.outputs else None
    return first is not None and first.kind != "result" and bool(op.inputs)


def _names(op: Op) -> Iterator[tuple[str, ...]]:
    """A kind, a title, a detail, and any other words by which it is found."""
    for group in reversed(enclosing(op)):
        yield "group", group.name, group.type, group.type
    if op.source and op.callers:
        functions = [frame.function for frame in (op.source, *op.callers[:-1])]
        yield from (("group", name, "function") for name in functions if name != "forward")
    for value in op.inputs:
        if value.op is None or is_weight_of(value, op):
            yield "leaf", value.name, value.kind
    title, *others = [value.name for value in op.outputs] or [op.name]
    yield "op", title, f"{op.name} in {op.module}" if op.module else op.name, op.name, *others


def _normalized(text: str) -> str:
    return normalize("NFKC", text).casefold()

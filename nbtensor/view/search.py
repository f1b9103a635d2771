"""Finds variables, ops and modules anywhere on a tape, whether or not a scene holds them."""

from collections.abc import Iterator
from unicodedata import normalize

from nbtensor.common.words import shorten
from nbtensor.recording import Op, Recording
from nbtensor.view.schema import Json

_MAX_HITS = 40


def search(recording: Recording, text: str) -> Json:
    """Each name that holds the text, in any letter case, with the first op that it names. Best come first."""
    recording.update()
    wanted = _normalized(text.strip())
    hits: dict[tuple[str, str, str], Json | None] = {}
    for op in recording.ops:
        for kind, title, detail, *others in _names(op):
            key = kind, title, detail
            if key not in hits:
                names = [_normalized(name) for name in (title, *others)]
                exact = any(f".{name}".endswith(f".{wanted}") for name in names)
                hit = {"kind": kind, "title": shorten(title), "detail": shorten(detail), "op": op.index}
                hits[key] = {**hit, "count": 0, "exact": exact} if any(wanted in n for n in names) else None
            if (found := hits[key]) and (kind == "op" or not found["count"]):
                found["count"] += 1
    ranked = sorted(filter(None, hits.values()), key=lambda hit: not hit.pop("exact"))
    return {"hits": ranked[:_MAX_HITS], "more": max(len(ranked) - _MAX_HITS, 0)}


def _names(op: Op) -> Iterator[tuple[str, ...]]:
    """A kind, a title, a detail, and any other words by which it is found."""
    groups = []
    group = op.group
    while group:
        groups.append(("group", group.name, group.type, group.type))
        group = group.parent
    yield from reversed(groups)
    if op.source and op.callers:
        functions = [frame.function for frame in (op.source, *op.callers[:-1])]
        yield from (("group", name, "function") for name in functions if name != "forward")
    for value in op.inputs:
        if value.op is None:
            yield "leaf", value.name, value.kind
    title, *others = [value.name for value in op.outputs] or [op.name]
    yield "op", title, f"{op.name} in {op.module}" if op.module else op.name, op.name, *others


def _normalized(text: str) -> str:
    return normalize("NFKC", text).casefold()

"""Breakpoints as the viewer asks for them and draws them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from nbtensor.common.words import shorten
from nbtensor.recording import Recording
from nbtensor.recording.shared_source import shared_source
from nbtensor.stepping.breakpoints import Condition, makes_non_finite
from nbtensor.view.schema import Json, Scene


def condition_at(place: Json, recording: Recording) -> Condition:
    match place:
        case {"file": str(file), "line": int(line)}:
            return Condition(line=line, file=shared_source(recording).file_named(file))
        case {"op": int(index)}:
            op = recording.ops[index]
            # All the layers of a `Sequential` are run by one expression.
            return Condition(op.name, source=op.source, module=op.module or None)
        case {"first": int(), "last": int()} if module := _module_of(place, recording):
            return Condition(module=module)
        case {"nonfinite": True}:
            return Condition(when=makes_non_finite)
    raise ValueError("A breakpoint belongs on an op, a module or a line.")


def id_of(condition: Condition) -> str:
    return str(id(condition))


def describe(condition: Condition, scene: Scene, recording: Recording) -> Json:
    return {
        "id": id_of(condition),
        "label": shorten(str(condition)),
        "file": condition.file and shared_source(recording).name(condition.file),
        "line": condition.line,
        "nonfinite": condition == Condition(when=makes_non_finite),
        "items": list(_items(condition, scene, recording)),
    }


def _items(condition: Condition, scene: Scene, recording: Recording) -> Iterator[str]:
    """The nodes and folds at which it may hold."""
    if replace(condition, phase=None, when=None) == Condition():
        return
    for node in scene["nodes"]:
        if "op" in node and condition.covers(recording.ops[node["op"]]):
            yield node["id"]
    for fold in scene["folds"]:
        if fold["kind"] == "module" and all(
            condition.covers(recording.ops[at]) for at in (fold["first"], fold["last"])
        ):
            yield fold["id"]


def _module_of(fold: Json, recording: Recording) -> str:
    pairs = zip(*(recording.ops[fold[end]].module.split(".") for end in ("first", "last")), strict=False)
    return ".".join(first for first, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

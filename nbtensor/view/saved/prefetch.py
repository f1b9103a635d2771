"""The requests that a viewer of some scenes may make, in the order in which they would be missed."""

from collections.abc import Iterator, Sequence
from itertools import islice, product

from nbtensor.recording import Recording, Step
from nbtensor.view.elements import Json

#: Deeper than any fold.
ALL_LEVELS = 1000


def drawn_ops(scenes: Sequence[Json]) -> set[int]:
    """Those that have a node of their own in some scene."""
    return {node["op"] for scene in scenes for node in scene["nodes"] if "op" in node}


def steps(recording: Recording, ops: set[int]) -> Iterator[Step]:
    """Those of these ops, from the last, at which a viewer opens."""
    return (step for step in reversed(recording.steps) if step.op.index in ops)


def account(step: Step) -> Json:
    pass_index = step.pass_index if step.phase == "backward" else None
    return {"phase": step.phase, "op": step.op.index, "pass": pass_index}


def tensors(scenes: Sequence[Json]) -> Iterator[tuple[Json, list[int]]]:
    """Each tensor of which a scene has only a thumbnail, with its shape."""
    for scene in scenes:
        for value in reversed(scene["values"].values()):
            for key, preview in _previews(value):
                if "cells" in scene["glances"][preview]:
                    yield {"value": value["index"], **key}, value["shape"]


def _previews(value: Json) -> Iterator[tuple[Json, int]]:
    yield {"of": "data"}, value["data"]
    if value["tangent"]:
        yield {"of": "tangent"}, value["tangent"]["glance"]
    for gradient in reversed(value["gradients"]):
        key, arrived = {"of": "gradient", "pass": gradient["pass"]}, 0
        yield key, gradient["total"]
        for arrival in gradient["arrivals"]:
            arrived += arrival["count"]
            if arrival["at"] < gradient["last"]:
                yield {**key, "arrived": arrived}, arrival["sum"]


def slices(scenes: Sequence[Json]) -> Iterator[Json]:
    """Each matrix but the first of a tensor that has more than two axes."""
    for request, shape in tensors(scenes):
        for index in islice(product(*map(range, shape[:-2])), 1, None):
            yield {**request, "index": list(index)}


def measures(scenes: Sequence[Json]) -> Iterator[Json]:
    spans = {(op, op) for op in drawn_ops(scenes)}
    spans |= {(fold["first"], fold["last"]) for scene in scenes for fold in scene["folds"]}
    leaves = {
        index for scene in scenes for node in scene["nodes"] if "op" not in node for index in node["values"]
    }
    return (
        {"by": by, "spans": sorted(spans), "values": sorted(leaves)} for by in ("saved", "time", "gradient")
    )

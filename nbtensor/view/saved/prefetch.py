"""The requests that a viewer of some scenes may make, each kind in the order that they are likely to come."""

from collections.abc import Container, Iterator, Sequence
from itertools import islice, product

from nbtensor.recording import Recording
from nbtensor.view import schema
from nbtensor.view.schema import Json, Scene

#: Deeper than any fold.
ALL_LEVELS = 1000


def drawn_ops(scene: Scene) -> set[int]:
    """Those that have a node of their own."""
    return {node["op"] for node in scene["nodes"] if "op" in node}


def steps(recording: Recording, ops: Container[int] | None = None) -> Iterator[Json]:
    """The steps of these ops, or of all, from the last one, at which a viewer opens."""
    for step in reversed(recording.steps):
        if ops is None or step.op.index in ops:
            yield {"phase": step.phase, "op": step.op.index, "pass": step.pass_index}


def tensors(scenes: Sequence[Scene]) -> Iterator[Json]:
    """Each tensor of which a scene has only a thumbnail, those of parameters and other leaves first."""
    leaves = {
        value["index"]
        for scene in scenes
        for value in scene["values"].values()
        if value["kind"] in ("parameter", "leaf")
    }
    requests = (request for request, _ in _thumbnails(scenes))
    return iter(
        sorted(requests, key=lambda request: (request["value"] not in leaves, request["of"] != "gradient"))
    )


def slices(scenes: Sequence[Scene]) -> Iterator[Json]:
    """Each matrix but the first of a tensor that has more than two axes."""
    for request, shape in _thumbnails(scenes):
        for index in islice(product(*map(range, shape[:-2])), 1, None):
            yield {**request, "index": list(index)}


def cards(scenes: Sequence[Scene]) -> Json:
    """All that the scenes can draw, as a request for a measure names it."""
    spans = {(op, op) for scene in scenes for op in drawn_ops(scene)}
    spans |= {(fold["first"], fold["last"]) for scene in scenes for fold in scene["folds"]}
    leaves = {
        index for scene in scenes for node in scene["nodes"] if "op" not in node for index in node["values"]
    }
    return {"spans": sorted(spans), "values": sorted(leaves)}


def _thumbnails(scenes: Sequence[Scene]) -> Iterator[tuple[Json, list[int]]]:
    for scene in scenes:
        for value in reversed(scene["values"].values()):
            for key, row in _previews(value):
                if "cells" in scene["glances"][row]:
                    yield {"value": value["index"], **key}, value["shape"]


def _previews(value: schema.Value) -> Iterator[tuple[Json, int]]:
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

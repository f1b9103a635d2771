"""The requests that a viewer of some scenes may make, each kind in the order that they are likely to come."""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import islice, product

from nbtensor.axes import meaning_of
from nbtensor.common.layouts import REDUCTIONS, Layout
from nbtensor.recording import Recording
from nbtensor.view import schema
from nbtensor.view.attention import weights_at
from nbtensor.view.detail import MAX_TILES
from nbtensor.view.panels import MAX_NUMBERS
from nbtensor.view.saved.work import work_of
from nbtensor.view.schema import Json, Scene

#: Deeper than any fold.
ALL_LEVELS = 1000
_EARLY_ATTENTIONS, _EARLY_HEADS = 6, 15
#: In elements of parameters.
_SMALL_MODEL = 5_000


def drawn_ops(scene: Scene) -> set[int]:
    """Those that have a node of their own."""
    return {node["op"] for node in scene["nodes"] if "op" in node}


def steps(recording: Recording, ops: Container[int] | None = None) -> Iterator[Json]:
    """The steps of these ops, or of all, from the last one, at which a viewer opens."""
    for step in reversed(recording.steps):
        if ops is None or step.op.index in ops:
            yield {"phase": step.phase, "op": step.op.index, "pass": step.pass_index}


def steps_with_numbers(recording: Recording, ops: Container[int]) -> Iterator[Json]:
    """The same steps as a viewer asks for them when the pointer is on a picture that has only colours."""
    for request in steps(recording, ops):
        op = recording.ops[request["op"]]
        if any(value.shape.numel() > MAX_NUMBERS for value in (*op.inputs, *op.outputs)):
            yield {**request, "numbers": True}


def jacobians(step: Json, explanation: schema.Explanation) -> Iterator[Json]:
    """A step of scalars has no picture, and so no button for its Jacobian."""
    for at, part in enumerate(explanation["parts"]):
        if part.get("hasJacobian") and part["picture"]:
            yield {**step, "part": at}


def examples(recording: Recording, scene: Scene) -> Iterator[Json]:
    """What a reader looks at first: an image or text with its gradient, feature maps, and attention."""

    def is_example(value: schema.Value) -> bool:
        is_text = value.get("labelled") and value["gradients"]
        return bool(is_text or "image" in scene["glances"][value["data"]]) and value["kind"] != "parameter"

    def is_feature_map(value: schema.Value) -> bool:
        return value["kind"] == "result" and "height" in value.get("axes", ()) and not is_example(value)

    for value in islice(filter(is_example, scene["values"].values()), 2):
        for key, _ in islice(_previews(value), 2):
            yield {"value": value["index"], **key, "layout": "usual"}
    maps = (value for value in scene["values"].values() if is_feature_map(value))
    yield from ({"value": value["index"], "of": "data", "layout": "usual"} for value in islice(maps, 1))
    yield from islice(_attention([scene]), _EARLY_ATTENTIONS)
    yield from islice(slices(recording, islice(_attention([scene]), 1)), _EARLY_HEADS)


def tensors(scenes: Sequence[Scene]) -> Iterator[Json]:
    """Each tensor of which a scene has only a thumbnail, or lacks the labels; and each attention."""
    yield from _attention(scenes)
    found = []
    for scene in scenes:
        for value in reversed(scene["values"].values()):
            for key, row in _previews(value):
                preview = scene["glances"][row]
                if "cells" in preview or ("numbers" in preview and value.get("labelled")):
                    rank = value["kind"] not in ("parameter", "leaf"), key["of"] != "gradient"
                    found.append((rank, {"value": value["index"], **key, "layout": "usual"}))
    yield from (request for _, request in sorted(found, key=lambda ranked: ranked[0]))


def small_models_gradients(recording: Recording, scene: Scene) -> Iterator[Json]:
    """The parameters' gradients, if together they take little room from the chain rule."""
    wanted = [
        request
        for request in tensors([scene])
        if request["of"] == "gradient" and recording.values[request["value"]].kind == "parameter"
    ]
    if sum(recording.values[request["value"]].shape.numel() for request in wanted) <= _SMALL_MODEL:
        yield from wanted


def slices(recording: Recording, requests: Iterable[Json]) -> Iterator[Json]:
    """Each slice but the first of these tensors, and each tile by itself."""
    for request, shape, usual in _with_layouts(recording, requests):
        if "tiles" in usual:
            for first in range(MAX_TILES, shape[usual.index("tiles")], MAX_TILES):
                yield {**request, "firstTile": first}
        for layout in dict.fromkeys([usual, tuple(0 if use == "tiles" else use for use in usual)]):
            choices = (range(size) if use == 0 else [use] for use, size in zip(layout, shape, strict=True))
            yield from ({**request, "layout": list(each)} for each in product(*choices) if each != usual)


def other_layouts(recording: Recording, requests: Iterable[Json]) -> Iterator[Json]:
    """Those that differ from the usual one in that a single axis is tiled or reduced."""
    for request, shape, usual in _with_layouts(recording, requests):
        for use, axis in product(("tiles", *REDUCTIONS), range(len(shape))):
            if shape[axis] > 1 and len(shape) > 1 and use not in usual:
                yield {**request, "layout": [*usual[:axis], use, *usual[axis + 1 :]]}


def cards(scenes: Sequence[Scene]) -> Json:
    """All that the scenes can draw, as a request for a measure names it."""
    spans = {(op, op) for scene in scenes for op in drawn_ops(scene)}
    spans |= {(fold["first"], fold["last"]) for scene in scenes for fold in scene["folds"]}
    leaves = {
        index for scene in scenes for node in scene["nodes"] if "op" not in node for index in node["values"]
    }
    return {"spans": sorted(spans), "values": sorted(leaves)}


def _attention(scenes: Sequence[Scene]) -> Iterator[Json]:
    for attention in scenes[0].get("attention", ()):
        yield {"value": attention["value"], "of": "attention", "layout": "usual"}


def _with_layouts(
    recording: Recording, requests: Iterable[Json]
) -> Iterator[tuple[Json, Sequence[int], Layout]]:
    for request in requests:
        value = recording.values[request["value"]]
        if request["of"] != "attention":
            meaning = meaning_of(value)
        elif value.op and work_of(recording, "tensor", request) < math.inf:
            try:
                _, meaning = weights_at(recording, value.op)
            except ValueError:  # the tape did not keep the queries or the keys
                continue
        else:
            continue
        yield request, meaning.shape, meaning.layout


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

"""A recording as a scene: the JSON that the viewer steps through without asking for anything more.

`extension/src/viewer/model/scene.ts` describes each field.
"""

import json
from collections.abc import Collection, Iterator
from typing import NamedTuple

from nbtensor.common.words import shape_text, shorten
from nbtensor.recording import Recording
from nbtensor.recording.lookup import has_only_shapes
from nbtensor.view import findings
from nbtensor.view.edits import edits
from nbtensor.view.elements import Json
from nbtensor.view.explanations import Explainer
from nbtensor.view.folds import Outline
from nbtensor.view.graph import Graph
from nbtensor.view.packing import packed
from nbtensor.view.preview import MAX_NUMBERS, PreviewTable
from nbtensor.view.replayable import changeable, why_no_replay
from nbtensor.view.sources import sources
from nbtensor.view.timeline import Clock, runs
from nbtensor.view.values import describe_values

_ALL_PASSES = 20
_MAX_ERRORS = 3
_MAX_BYTES = 700_000


class _Room(NamedTuple):
    """How many nodes a scene holds unasked and at most, how many passes, and whether all ops' code."""

    spare: int
    nodes: int
    passes: int
    all_code: bool


#: Each is tried in turn until the scene is small enough.
_ROOMS = (_Room(200, 400, 40, True), _Room(0, 200, 8, False), _Room(0, 80, 2, False), _Room(0, 0, 1, False))


def build_scene(
    recording: Recording,
    *,
    depth: int | None = None,
    opened: Collection[str] | None = None,
    explainer: Explainer | None = None,
) -> Json:
    """The scene with the folds at the addresses in `opened` (see `Outline`), or `depth` levels, open."""
    recording.update()
    outline = Outline(recording, depth, opened)
    explained = {
        "accounts": (explainer or Explainer()).for_scene(recording),
        "findings": findings.for_scene(recording),
    }
    for room in _ROOMS:
        scene = {**_scene(recording, outline, room), **explained}
        if len(json.dumps(scene)) <= _MAX_BYTES:
            break
    return scene


def _scene(recording: Recording, outline: Outline, room: _Room) -> Json:
    # A node with thumbnails takes three times the bytes of one with numbers.
    has_thumbnails = any(value.shape.numel() > MAX_NUMBERS for value in recording.values)
    held = outline.held(room.spare // 3 if has_thumbnails else room.spare, room.nodes)
    clock, previews = Clock(recording), PreviewTable(has_only_shapes(recording))
    graph = Graph(recording, outline, held, clock)
    telling = _passes_to_describe(recording, graph)
    passes = set(sorted(telling)[-room.passes :])
    graph.add_flows(passes, previews)
    code = sources(recording, lambda op: room.all_code or not graph.is_sealed(op))

    notes = [*recording.notes, *_advice(recording)]
    if any(fold not in held and outline.is_in_view(fold, held) for fold in outline.wanted):
        notes.append("Some groups stay folded, as there is too much to draw. Fold one to open another.")
    if len(passes) < len(telling):
        notes.append(f"Of the backward passes through these ops, only the last {len(passes)} are drawn.")
    elif len(passes) < len(recording.passes):
        notes.append("A folded group shows only its last backward pass. Open it to see the others.")
    return {
        "passes": len(recording.passes),
        "nodes": list(graph.nodes.values()),
        "folds": graph.folds,
        "edges": list(graph.edges.values()),
        "open": [fold.id for fold in outline.wanted if fold in held],
        "values": describe_values(recording, graph, passes, clock, previews),
        "glances": previews.rows,
        "timed": any(op.seconds is not None for op in recording.ops),
        "shapesOnly": has_only_shapes(recording),
        "devices": sorted(map(str, {value.device for value in recording.values})),
        "errors": list(_errors(recording))[-_MAX_ERRORS:],
        "notes": notes,
        "edits": edits(recording),
        "changeable": changeable(recording, graph.shown),
        "noReplay": why_no_replay(recording),
        **code,
        **packed(runs(recording.steps), code["opSites"]),
    }


def _passes_to_describe(recording: Recording, graph: Graph) -> set[int]:
    """Of a long training loop's passes, those through an op that has a node, and each sealed fold's last."""
    if len(recording.passes) <= _ALL_PASSES:
        return {run.index for run in recording.passes}
    kept: dict[object, int] = {}
    for step in recording.steps:
        if step.pass_index is not None:
            kept[graph.places[step.op.index] if graph.is_sealed(step.op) else step.pass_index] = (
                step.pass_index
            )
    return set(kept.values())


def _errors(recording: Recording) -> Iterator[str]:
    for op in recording.ops:
        if op.error:
            inputs = ", ".join(f"{value.name} ({shape_text(value.shape)})" for value in op.inputs)
            yield shorten(f"{op.name} failed{inputs and ' on '}{shorten(inputs)}. {op.error}", 600)
    for run in recording.passes:
        if run.error:
            where = f" at {run.failed.name}" if run.failed else ""
            yield shorten(f"Backward failed{where}. {run.error}", 600)


def _advice(recording: Recording) -> Iterator[str]:
    differentiated = recording.passes or any(value.tangent is not None for value in recording.values)
    if (
        differentiated
        or has_only_shapes(recording)
        or not recording.ops
        or any(op.error for op in recording.ops)
    ):
        return
    if any(value.requires_grad for value in recording.values):
        yield "No backward pass has run. Call `.backward()` on a result, then show the tape again."
    elif not any("requires_grad" in note for note in recording.notes):
        yield "Nothing here requires grad. To get gradients, make an input with `requires_grad=True`."

"""A recording as a scene: the JSON that the viewer steps through without asking for anything more.

`extension/src/viewer/model/scene.ts` describes each field.
"""

from collections.abc import Collection, Iterator

from nbtensor.recording import Recording
from nbtensor.view import findings
from nbtensor.view.accounts import Explainer
from nbtensor.view.edits import edits
from nbtensor.view.elements import Json
from nbtensor.view.folds import fold_tree, open_by_default, open_to_depth, unsealed
from nbtensor.view.glance import Glances
from nbtensor.view.graph import Graph
from nbtensor.view.labels import shape_text, shorten
from nbtensor.view.replayable import changeable, why_no_replay
from nbtensor.view.sources import sources
from nbtensor.view.timeline import Clock, runs
from nbtensor.view.values import describe_values

_MOST_PASSES = 20
_MOST_ERRORS = 3


def build_scene(
    recording: Recording,
    *,
    depth: int | None = None,
    opened: Collection[str] | None = None,
    explainer: Explainer | None = None,
) -> Json:
    """The scene with the folds whose ids are `opened`, or else `depth` levels of them, open."""
    recording.update()
    root = fold_tree(recording.ops)
    if opened is not None:
        wanted = [fold for fold in root.walk() if fold.id in opened]
    else:
        wanted = open_by_default(root) if depth is None else open_to_depth(root, depth)
    held = unsealed(root, wanted)
    clock, glances = Clock(recording), Glances()
    graph = Graph(recording, root, held, clock)
    passes = _passes_to_describe(recording, graph)
    graph.add_flows(passes, glances)

    notes = [*recording.notes, *_advice(recording)]
    if any(fold not in held and fold.parent in held for fold in wanted):
        notes.append("Some groups stay folded, as there is too much to draw. Fold one to open another.")
    if len(passes) < len(recording.passes):
        notes.append("A folded range shows only its last backward pass. Open it to see the others.")
    return {
        "runs": runs(recording.steps),
        "passes": len(recording.passes),
        "nodes": list(graph.nodes.values()),
        "folds": graph.folds,
        "edges": list(graph.edges.values()),
        "open": [fold.id for fold in wanted if fold in held],
        "values": describe_values(recording, graph, passes, clock, glances),
        "glances": glances.rows,
        "accounts": (explainer or Explainer()).for_scene(recording),
        "findings": findings.for_scene(recording),
        "errors": list(_errors(recording))[-_MOST_ERRORS:],
        "notes": notes,
        "edits": edits(recording),
        "changeable": changeable(recording, graph.shown),
        "noReplay": why_no_replay(recording),
        **sources(recording),
    }


def _passes_to_describe(recording: Recording, graph: Graph) -> set[int]:
    """Of a long training loop's passes, those through an op that has a node, and each sealed fold's last."""
    if len(recording.passes) <= _MOST_PASSES:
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
    if differentiated or not recording.ops or any(op.error for op in recording.ops):
        return
    if any(value.requires_grad for value in recording.values):
        yield "No backward pass has run. Call `.backward()` on a result, then show the tape again."
    elif not any("requires_grad" in note for note in recording.notes):
        yield "Nothing here requires grad. To get gradients, make an input with `requires_grad=True`."

"""A recording as a scene: the JSON that the viewer steps through without asking for anything more."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from functools import cache, partial
from itertools import filterfalse
from typing import NamedTuple

from nbtensor.common.collector import collector_paused
from nbtensor.common.words import first_few, shape_text, shorten
from nbtensor.recording import Recording, Step
from nbtensor.recording.lookup import has_only_shapes
from nbtensor.recording.shared_source import shared_source
from nbtensor.view import findings
from nbtensor.view.attention import list_attention
from nbtensor.view.edits import edits
from nbtensor.view.explanations import Explainer, default_steps
from nbtensor.view.folds import FoldTree, Outline
from nbtensor.view.graph import Graph, transfers
from nbtensor.view.parameters import has_parameters
from nbtensor.view.passes import choose_passes, omitted_passes
from nbtensor.view.preview import MAX_NUMBERS, PreviewCache, PreviewTable
from nbtensor.view.replayable import changeable, why_no_replay
from nbtensor.view.schema import Scene
from nbtensor.view.sources import sources
from nbtensor.view.timeline import packed, runs
from nbtensor.view.values import describe_values, meanings

_PASS_ADDRESS = re.compile(r"pass(\d+)")
_MAX_ERRORS = 3
_MAX_BYTES = 700_000


class _Limits(NamedTuple):
    #: Up to so many nodes, a scene also holds the insides of shut folds, so that they open at once.
    spare_nodes: int
    nodes: int
    passes: int
    #: Whether it has the source of ops inside sealed folds.
    all_sources: bool


#: Each is tried in turn until the scene is small enough.
_LIMITS = (
    _Limits(200, 400, 40, True),
    _Limits(0, 200, 8, False),
    _Limits(0, 80, 2, False),
    _Limits(0, 0, 1, False),
)


@collector_paused()
def build_scene(
    recording: Recording,
    *,
    depth: int | None = None,
    opened: Collection[str] | None = None,
    explainer: Explainer = Explainer(),  # noqa: B008 (it is frozen)
    explain: Iterable[Step] | None = None,
) -> Scene:
    """The scene with the folds at the addresses in `opened` (see `Outline`), or `depth` levels, open.

    "pass9" among the addresses asks for that backward pass, which the scene might otherwise omit.
    It has the explanations of the steps in `explain`: by default, those that are quick to work out.
    """
    recording.update()
    builder = recording.cached(_SceneBuilder)
    asked = [int(found[1]) for found in map(_PASS_ADDRESS.fullmatch, opened or ()) if found]
    outline = Outline(builder.tree, depth, opened and [*filterfalse(_PASS_ADDRESS.fullmatch, opened)])
    explanations = explainer.by_key(default_steps(recording) if explain is None else explain)
    for limits in _LIMITS:
        scene = builder.scene(outline, limits, asked)
        scene["accounts"] = explanations
        if len(json.dumps(scene)) <= _MAX_BYTES:
            break
    return scene


def first_graph(recording: Recording, depth: int | None, max_nodes: int) -> Graph:
    """The graph of just what is in view when a viewer opens."""
    builder = recording.cached(_SceneBuilder)
    outline = Outline(builder.tree, depth, None)
    return Graph(recording, outline, outline.held(0, max_nodes), builder.transfers)


class _SceneBuilder:
    """Holds what all the scenes of one recording share, so that opening a fold does not work it out again."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.tree, self.transfers = FoldTree(recording), transfers(recording)
        self._previews: PreviewCache = {}
        self._meaning_of, self._attention = meanings(recording), list_attention(recording)
        self._runs, self._edits = runs(recording.steps), edits(recording)
        self._all_sources = cache(partial(sources, recording, lambda op: True))
        self._traced, self._no_replay = has_only_shapes(recording), why_no_replay(recording)
        self._has_thumbnails = any(value.shape.numel() > MAX_NUMBERS for value in recording.values)
        self._devices = sorted(map(str, {value.device for value in recording.values}))
        self._errors = list(_errors(recording))[-_MAX_ERRORS:]
        self._notes = [*notes_of(recording), *_advice(recording), *_accumulation(recording)]

    def scene(self, outline: Outline, limits: _Limits, asked: list[int]) -> Scene:
        recording, notes = self._recording, list(self._notes)
        # A node with thumbnails takes three times the bytes of one with numbers.
        held = outline.held(
            limits.spare_nodes // 3 if self._has_thumbnails else limits.spare_nodes, limits.nodes
        )
        graph, previews = (
            Graph(recording, outline, held, self.transfers),
            PreviewTable(self._previews, self._traced, self._meaning_of),
        )
        passes = choose_passes(recording, graph, limits.passes, asked)
        graph.add_flows(passes, previews)
        values = describe_values(graph, passes, previews)
        for value in graph.shown if len(passes) < len(recording.passes) else ():
            if omitted := omitted_passes(value, passes):
                values[str(value.index)]["omitted"] = omitted
        for item in (*graph.nodes.values(), *graph.folds):
            if failure := item.get("failure"):
                failure["error"] = shared_source(recording).message(failure["error"])
        code = (
            self._all_sources()
            if limits.all_sources
            else sources(recording, lambda op: not graph.is_sealed(op))
        )
        if any(fold not in held and outline.is_in_view(fold, held) for fold in outline.wanted):
            notes.append("Some groups stay folded, as there is too much to draw. Fold one to open another.")
        scene: Scene = {
            "nodes": list(graph.nodes.values()),
            "folds": graph.folds,
            "edges": list(graph.edges.values()),
            "open": [fold.id for fold in outline.wanted if fold in held],
            "values": values,
            "glances": previews.rows,
            "accounts": {},
            "findings": findings.if_quick(recording),
            "hasParameters": has_parameters(recording),
            "passes": len(recording.passes),
            "runs": self._runs,
            "opSites": code.op_sites,
            "sites": code.sites,
            "calls": code.calls,
            "excerpts": code.excerpts,
            "timed": any(op.seconds is not None for op in recording.ops),
            "shapesOnly": self._traced,
            "devices": self._devices,
            "errors": self._errors,
            "notes": notes,
            "edits": self._edits,
            "changeable": changeable(recording, graph.shown),
            "noReplay": self._no_replay,
        }
        if self._attention and not self._traced:
            scene["attention"] = self._attention
        return packed(scene)


def notes_of(recording: Recording) -> list[str]:
    return list(map(shared_source(recording).message, recording.notes))


def _errors(recording: Recording) -> Iterator[str]:
    message = shared_source(recording).message
    for op in recording.ops:
        if op.error:
            inputs = ", ".join(f"{value.name} ({shape_text(value.shape)})" for value in op.inputs)
            yield shorten(f"{op.name} failed{inputs and ' on '}{shorten(inputs)}. {message(op.error)}", 600)
    for run in recording.passes:
        if run.error:
            where = f" at {run.failed.name}" if run.failed else ""
            yield shorten(f"Backward failed{where}. {message(run.error)}", 600)


def _accumulation(recording: Recording) -> Iterator[str]:
    """Why `.grad` is not the gradient on the card."""
    if run := next((run for run in recording.passes if run.added_to), None):
        names = first_few([f"`{shorten(value.name)}.grad`" for value in run.added_to], 1)
        which = f"Backward pass {run.index + 1}" if len(recording.passes) > 1 else "This backward pass"
        yield (
            f"{which} added to what {names} held already. Cards show each pass's own gradient, "
            "while `.grad` is the sum of all since it was last cleared."
        )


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

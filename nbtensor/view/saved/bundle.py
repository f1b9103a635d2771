"""A scene, and as many answers about it as fit. docs/file-format.md describes the result."""

import base64
import math
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from nbtensor.recording import Recording
from nbtensor.view.explanations import Explainer, step_key
from nbtensor.view.options import viewer_options
from nbtensor.view.panels import MAX_NUMBERS
from nbtensor.view.requests import answer, kept_for, step_for, tensor_for
from nbtensor.view.saved import prefetch
from nbtensor.view.saved.statistics import statistics
from nbtensor.view.saved.work import work_of
from nbtensor.view.scene import build_scene
from nbtensor.view.schema import Json, Scene

MIME = "application/vnd.nbtensor.tape+json"
#: Every later release must open this version. A change that an older viewer would misread gets a new one.
VERSION = 1
#: After so many answers of one kind have not fitted, the next kind gets its turn.
_MAX_MISSES = 3
#: Colours by gradient are saved for the last pass, and for so many of the first.
_MAX_MEASURED_PASSES = 10
#: The most bytes that a request for an op's time, and the answer, take once they are compressed.
_BYTES_PER_TIME = 24
#: The same for a tensor's statistics.
_BYTES_PER_STATISTICS = 48


@dataclass(frozen=True)
class Budget:
    #: In bytes, as base64.
    size: int
    #: In the units of `work_of`.
    work: float
    #: The work for scenes of a long loop's other turns, beyond what is left of that.
    turns: float = 0


#: A file holds one tape, and keeps nobody waiting for a picture.
_FOR_FILE = Budget(1_200_000, 2000, turns=3000)


def for_file(recording: Recording, explainer: Explainer, depth: int | None = None) -> Json:
    scene = build_scene(recording, depth=depth, explainer=explainer)
    options = viewer_options(len(recording.steps), step=None, tab=None, precision=explainer.digits)
    return bundle(recording, scene, options, explainer, _FOR_FILE)


def bundle(
    recording: Recording, scene: Scene, options: Json, explainer: Explainer, budget: Budget, note: str = ""
) -> Json:
    """`options` are those of `viewer_options`. A scene that is itself past the budget has its folds shut.

    The viewer shows the `note` under the graph.
    """
    packer = _Packer(recording, explainer, budget, note)
    if not packer.add_scene(scene):
        packer.add_scene(build_scene(recording, depth=0, explainer=explainer), always=True)
    left_out = packer.fill()
    return {
        "version": VERSION,
        "options": options,
        "leftOut": f"Left out to keep this copy small: {'; '.join(left_out)}." if left_out else "",
        "gzip": base64.b64encode(packer.finish()).decode(),
    }


class _Packer:
    def __init__(self, recording: Recording, explainer: Explainer, budget: Budget, note: str) -> None:
        self._recording, self._explainer, self._notes = recording, explainer, [note] if note else []
        self._work_for_turns = budget.turns
        #: The tensors that have only a thumbnail so far, by key. Room is kept for their statistics.
        self._thumbnails: dict[str, Json] = {}
        self._bytes_left, self._work_left = budget.size * 3 // 4, budget.work
        self._compressor = zlib.compressobj(wbits=31)
        self._pieces: list[bytes] = []
        self._scenes: list[Scene] = []
        #: The ops that have a node of their own in one of those scenes.
        self._drawn: set[int] = set()
        self._packed: set[str] = set()
        self._last_lines = b""
        #: The requests for Jacobians that the packed explanations offer.
        self._jacobians: list[Json] = []

    def fill(self) -> list[str]:
        """Pack answers, the most wanted first, and say what did not fit the budget."""
        recording, scenes, drawn = self._recording, self._scenes, self._drawn
        diagnosed = scenes[0]["findings"] is not None or self._add_all("findings", [{}])
        self._add_all("tensor", prefetch.examples(recording, scenes[0]))
        followed = not scenes[0]["hasParameters"] or self._add_all("parameters", [{}])
        self._add_all("tensor", prefetch.small_models_gradients(recording, scenes[0]))
        self._add_all("account", prefetch.steps(recording, drawn))
        self._open_folds(depth=prefetch.ALL_LEVELS)
        self._add_all("account", prefetch.steps(recording, drawn))
        self._add_all("dependencies", ({"op": op} for op in sorted(drawn) if self._is_tiny(op)))
        self._add_measures(prefetch.cards(scenes))
        self._add_all("tensor", prefetch.tensors(scenes))
        self._open_turns()
        is_whole = {
            "the findings": diagnosed,
            "the table of parameters": followed,
            "the inside of some groups": self._first_hidden() is None,
            "the chain rule of some steps": self._add_all("account", prefetch.steps(recording)),
            "some tensors' numbers, but not their thumbnails or statistics": self._add_all(
                "tensor", prefetch.tensors(scenes)
            )
            and self._add_all("tensor", prefetch.slices(recording, prefetch.tensors(scenes))),
        }
        self._add_statistics()
        self._add_all("jacobian", self._jacobians)
        earlier = range(min(len(recording.passes) - 1, _MAX_MEASURED_PASSES))
        cards = prefetch.cards(scenes)
        self._add_all("measure", ({"by": "gradient", "pass": index, **cards} for index in earlier))
        if all(is_whole.values()):
            self._add_all("account", prefetch.steps_with_numbers(recording, drawn))
            self._add_all("tensor", prefetch.other_layouts(recording, prefetch.tensors(scenes)))
        return [part for part, whole in is_whole.items() if not whole]

    def finish(self) -> bytes:
        return b"".join(
            [*self._pieces, self._compressor.compress(self._last_lines), self._compressor.flush()]
        )

    def add_scene(self, scene: Scene, always: bool = False) -> bool:
        kept = (request for request in prefetch.tensors([scene]) if request["of"] != "attention")
        tensors = {_key("tensor", request): request for request in kept}
        new = tensors.keys() - self._thumbnails.keys() - self._packed
        saved = {**scene, "accounts": {}, "notes": [*self._notes, *scene["notes"]]}
        if fits := self._add("scene", {}, saved, always, keeping=_BYTES_PER_STATISTICS * len(new)):
            self._thumbnails |= {key: request for key, request in tensors.items() if key in new}
            self._scenes.append(scene)
            self._drawn |= prefetch.drawn_ops(scene)
        return fits

    def _open_folds(self, **which: Any) -> bool:
        """Add the scene with these folds open, if it fits and draws an op that no other does."""
        if self._first_hidden() is None or not self._spend("scene", {}):
            return False
        scene = build_scene(self._recording, explain=(), **which)
        return not prefetch.drawn_ops(scene) <= self._drawn and self.add_scene(scene)

    def _open_turns(self) -> None:
        """A scene holds one turn of each long repeat, so each other turn needs a scene of its own."""
        self._work_left += self._work_for_turns
        rest = self._work_left - self._work_for_turns
        while self._open_folds(opened=[*self._scenes[0]["open"], f"op{self._first_hidden()}"]):
            pass
        self._work_left = min(self._work_left, rest)

    def _add_statistics(self) -> None:
        """These go in whatever is left of the budget, unless a tensor is too large to read."""
        lines = []
        for request in self._thumbnails.values():
            if math.isfinite(work_of(self._recording, "tensor", request)):
                with suppress(Exception):
                    found = statistics(kept_for(self._recording, request), self._explainer.digits)
                    lines.append(_line("statistics", request, found))
        self._last_lines = b"".join([*lines, self._last_lines])

    def _first_hidden(self) -> int | None:
        return next((op for op in range(len(self._recording.ops)) if op not in self._drawn), None)

    def _add_measures(self, cards: Json) -> None:
        self._add_all("measure", ({"by": by, **cards} for by in ("saved", "gradient")))
        # Times differ from run to run. They get a fixed allowance and go last, so that their digits have no
        # effect on what else fits.
        request, size = (
            {"by": "time", **cards},
            _BYTES_PER_TIME * (len(cards["spans"]) + len(cards["values"]) + 4),
        )
        if size <= self._bytes_left and self._spend("measure", request):
            self._bytes_left -= size
            self._last_lines = _line("measure", request, answer(self._recording, "measure", request))

    def _add_all(self, kind: str, requests: Iterable[Json]) -> bool:
        """Whether every one is in."""
        misses, is_whole = 0, True
        for request in requests:
            if (key := _key(kind, request)) in self._packed:
                continue
            if misses == _MAX_MISSES or self._work_left < 1:
                return False
            if not self._spend(kind, request):
                is_whole = False
                continue
            # One answer that fails must not cost the user the picture.
            with suppress(Exception):
                if self._add(kind, request, found := self._answer(kind, request)):
                    self._packed.add(key)
                    if kind == "account" and "numbers" not in request:
                        self._jacobians += prefetch.jacobians(request, found)
                    if self._thumbnails.pop(key, None):
                        self._bytes_left += _BYTES_PER_STATISTICS
            misses += key not in self._packed
        return is_whole and not misses

    def _spend(self, kind: str, request: Json) -> bool:
        work = work_of(self._recording, kind, request)
        if affordable := work <= self._work_left:
            self._work_left -= work
        return affordable

    def _answer(self, kind: str, request: Json) -> Any:
        recording = self._recording
        if kind == "tensor":
            return tensor_for(recording, request, self._explainer.digits)
        is_plain = kind == "account" and "numbers" not in request
        known = is_plain and self._scenes[0]["accounts"].get(step_key(step_for(recording, request)))
        return known or answer(recording, kind, request, self._explainer)

    def _add(self, kind: str, request: Json, found: object, always: bool = False, keeping: int = 0) -> bool:
        """Add an answer if it fits, with `keeping` more bytes that are then set aside."""
        trial = self._compressor.copy()
        piece = trial.compress(_line(kind, request, found)) + trial.flush(zlib.Z_SYNC_FLUSH)
        if len(piece) + keeping > self._bytes_left and not always:
            return False
        self._compressor = trial
        self._bytes_left -= len(piece) + keeping
        self._pieces.append(piece)
        return True

    def _is_tiny(self, op: int) -> bool:
        """Whether the Chain rule tab draws its result element by element."""
        return any(value.shape.numel() <= MAX_NUMBERS for value in self._recording.ops[op].outputs[:1])


def _key(kind: str, request: Json) -> str:
    return f"{kind} {request}"


def _line(kind: str, request: Json, found: object) -> bytes:
    return msgspec.json.encode([kind, request, found]) + b"\n"

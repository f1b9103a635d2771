"""A scene, and as many answers about it as fit. docs/file-format.md describes the result."""

import base64
import json
import time
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nbtensor.recording import Recording
from nbtensor.view.elements import Json
from nbtensor.view.explanations import Explainer, NoAccounts
from nbtensor.view.options import viewer_options
from nbtensor.view.panels import MAX_NUMBERS
from nbtensor.view.requests import answer
from nbtensor.view.saved import prefetch
from nbtensor.view.scene import build_scene

MIME = "application/vnd.nbtensor.tape+json"
#: Every later release must open this version. A change that an older viewer would misread gets a new one.
VERSION = 1
#: After so many answers of one kind have not fitted, the next kind gets its turn.
_MAX_MISSES = 3
#: An answer cannot be stopped half-way, and may take several times its tensors' memory.
_MAX_ELEMENTS = 4_000_000
#: The most ops and elements to diagnose in a second.
_OPS_A_SECOND, _ELEMENTS_A_SECOND = 15_000, 300_000_000


@dataclass(frozen=True)
class Budget:
    size: int
    #: Of this thread's own work, so that a busy machine saves as much as an idle one.
    seconds: float


#: A file holds one tape, and keeps nobody waiting for a picture.
_FOR_FILE = Budget(1_200_000, 2.0)


def for_file(recording: Recording, explainer: Explainer, depth: int | None = None) -> Json:
    scene = build_scene(recording, depth=depth, explainer=explainer)
    options = viewer_options(len(recording.steps), step=None, tab=None, precision=explainer.digits)
    return bundle(recording, scene, options, explainer, _FOR_FILE)


def bundle(recording: Recording, scene: Json, options: Json, explainer: Explainer, budget: Budget) -> Json:
    """`options` are those of `viewer_options`. A scene that is itself past the budget has its folds shut."""
    packer = _Packer(recording, explainer, budget)
    if not packer.add_scene(scene):
        packer.add_scene(build_scene(recording, depth=0, explainer=explainer), is_vital=True)
    left_out = packer.fill()
    return {
        "version": VERSION,
        "options": options,
        "leftOut": f"Left out to keep this copy small: {'; '.join(left_out)}." if left_out else "",
        "gzip": base64.b64encode(packer.finish()).decode(),
    }


class _Packer:
    def __init__(self, recording: Recording, explainer: Explainer, budget: Budget) -> None:
        self._recording, self._explainer, self._seconds = recording, explainer, budget.seconds
        self._deadline = time.thread_time() + budget.seconds
        self._room = budget.size * 3 // 4
        self._compressor = zlib.compressobj(wbits=31)
        self._pieces: list[bytes] = []
        self._scenes: list[Json] = []
        self._packed: set[str] = set()

    def fill(self) -> list[str]:
        """Packs answers, the most wanted first, and says what it had no room or time for."""
        recording, scenes = self._recording, self._scenes
        diagnosed = scenes[0]["findings"] is not None or (
            self._can_diagnose() and self._add_all("findings", [{}])
        )
        self._add_accounts(prefetch.drawn_ops(scenes))
        self._open_folds(depth=prefetch.ALL_LEVELS)
        self._add_accounts(prefetch.drawn_ops(scenes))
        self._add_all(
            "dependencies", ({"op": op} for op in sorted(prefetch.drawn_ops(scenes)) if self._is_tiny(op))
        )
        self._add_all("measure", prefetch.measures(scenes))
        self._add_all("tensor", (request for request, _ in prefetch.tensors(scenes)))
        # A scene holds one turn of each long repeat.
        while (hidden := self._first_hidden()) is not None:
            if not self._open_folds(opened=[*scenes[0]["open"], f"op{hidden}"]):
                break
        explained = self._add_accounts(set(range(len(recording.ops))))
        detailed = self._add_all("tensor", (request for request, _ in prefetch.tensors(scenes)))
        is_whole = {
            "the findings": diagnosed,
            "the inside of some groups": self._first_hidden() is None,
            "the chain rule of some steps": explained,
            "some tensors' numbers, but not their thumbnails": detailed
            and self._add_all("tensor", prefetch.slices(scenes)),
        }
        return [part for part, whole in is_whole.items() if not whole]

    def finish(self) -> bytes:
        return b"".join([*self._pieces, self._compressor.flush()])

    def add_scene(self, scene: Json, is_vital: bool = False) -> bool:
        if fits := self._add("scene", {}, {**scene, "accounts": {}}, is_vital):
            self._scenes.append(scene)
        return fits

    def _open_folds(self, **which: Any) -> bool:
        if self._first_hidden() is None or self._is_late():
            return False
        scene = build_scene(self._recording, explainer=NoAccounts(), **which)
        return not prefetch.drawn_ops([scene]) <= prefetch.drawn_ops(self._scenes) and self.add_scene(scene)

    def _first_hidden(self) -> int | None:
        drawn = prefetch.drawn_ops(self._scenes)
        return next((op for op in range(len(self._recording.ops)) if op not in drawn), None)

    def _add_accounts(self, ops: set[int]) -> bool:
        return self._add_all("account", map(prefetch.account, prefetch.steps(self._recording, ops)))

    def _add_all(self, kind: str, requests: Iterable[Json]) -> bool:
        """Whether every one is in."""
        misses, is_whole = 0, True
        for request in requests:
            if (key := f"{kind} {request}") in self._packed:
                continue
            if misses == _MAX_MISSES or self._is_late():
                return False
            if self._elements(kind, request) > _MAX_ELEMENTS:
                is_whole = False
                continue
            # One answer that fails must not cost the user the picture.
            with suppress(Exception):
                if self._add(kind, request, self._answer(kind, request)):
                    self._packed.add(key)
            misses += key not in self._packed
        return is_whole and not misses

    def _answer(self, kind: str, request: Json) -> Json:
        if kind == "account":
            pass_index = "" if request["pass"] is None else request["pass"]
            if held := self._scenes[0]["accounts"].get(f"{request['phase']}{pass_index} {request['op']}"):
                return dict(held)
        found = answer(self._recording, kind, request, self._explainer)
        if "numbers" in found:
            found["numbers"] = list(map(_rounder(self._explainer.digits), found["numbers"]))
        return found

    def _add(self, kind: str, request: Json, found: Json, is_vital: bool = False) -> bool:
        line = json.dumps([kind, request, found], separators=(",", ":"), allow_nan=False) + "\n"
        trial = self._compressor.copy()
        piece = trial.compress(line.encode()) + trial.flush(zlib.Z_SYNC_FLUSH)
        if len(piece) > self._room and not is_vital:
            return False
        self._compressor = trial
        self._room -= len(piece)
        self._pieces.append(piece)
        return True

    def _elements(self, kind: str, request: Json) -> int:
        """About how many it takes to answer."""
        values = self._recording.values
        if "op" in request:
            op = self._recording.ops[request["op"]]
            values = [*{*op.inputs, *op.outputs}]
        elif kind == "tensor":
            values = [values[request["value"]]]
        elif request.get("by") != "gradient":
            values = []
        return sum(
            value.shape.numel() for value in values if value.data is not None or value.grad is not None
        )

    def _is_tiny(self, op: int) -> bool:
        """Whether the Chain rule tab draws its result element by element."""
        return any(value.shape.numel() <= MAX_NUMBERS for value in self._recording.ops[op].outputs[:1])

    def _can_diagnose(self) -> bool:
        elements = sum(value.shape.numel() for value in self._recording.values if value.data is not None)
        return len(self._recording.ops) / _OPS_A_SECOND + elements / _ELEMENTS_A_SECOND <= self._seconds

    def _is_late(self) -> bool:
        return time.thread_time() > self._deadline


def _rounder(digits: int) -> Callable[[Any], Any]:
    """Drops the digits that the viewer would not show. It rounds a tie upward, so short numbers stay."""

    def rounded(number: Any) -> Any:
        if type(number) is not float or abs(number) >= 10**digits or float(f"{number:.{digits}e}") == number:
            return number
        return float(f"{number:.{digits - 1}e}")

    return rounded

"""The steps of a scene, in few bytes. `extension/src/viewer/model/packing.ts` reads them back."""

from collections.abc import Hashable, Sequence
from typing import Any

from nbtensor.recording import Step
from nbtensor.view.schema import Scene

_MAX_UNPACKED = 2000
#: How many items must match for `_copies` to look further.
_CONTEXT = 3


def runs(steps: list[Step]) -> list[list[Any]]:
    """The steps as `[phase, pass, first op, count, stride]`, since most just count up or down."""
    found: list[list[Any]] = []
    run: list[Any] = [None] * 5
    for step in steps:
        if step.phase == run[0] and step.pass_index == run[1]:
            if run[3] == 1:
                run[4] = step.op.index - run[2]
            if step.op.index == run[2] + run[3] * run[4]:
                run[3] += 1
                continue
        found.append(run := [step.phase, step.pass_index, step.op.index, 1, 1])
    return found


def packed(scene: Scene) -> Scene:
    """The scene as it is or, if its `runs` and `opSites` are long, with those compressed into `packed`."""
    if len(scene["runs"]) + len(scene["opSites"]) <= _MAX_UNPACKED:
        return scene
    # Counted from the last run of its phase, a run is the same at each turn of a training loop.
    latest: dict[str, tuple[int, int]] = {}
    changes = []
    for phase, pass_index, first, count, stride in scene["runs"]:
        old_pass, old_first = latest.get(phase, (0, 0))
        latest[phase] = (old_pass if pass_index is None else pass_index, first)
        more_passes = None if pass_index is None else pass_index - old_pass
        changes.append((phase, more_passes, first - old_first, count, stride))
    both = {"runs": _copies(changes), "opSites": _copies(scene["opSites"])}
    return {**scene, "runs": [], "opSites": [], "packed": both}


def _copies(items: Sequence[Hashable]) -> list[tuple[int, int, Hashable]]:
    """LZ77: go so far back, copy so many items, then add this one. zlib's would need an async reader."""
    found = []
    seen: dict[Hashable, int] = {}
    index = 0
    while index < len(items):
        start = seen.setdefault(tuple(items[index : index + _CONTEXT]), index)
        count = 0
        while start < index < len(items) - count - 1 and items[start + count] == items[index + count]:
            count += 1
        found.append((index - start, count, items[index + count]))
        index += count + 1
    return found

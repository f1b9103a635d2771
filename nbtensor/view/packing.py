"""A long tape's timeline in few bytes. `extension/src/viewer/model/packing.ts` reads it back."""

from collections.abc import Hashable, Sequence
from typing import Any

from nbtensor.view.elements import Json

_LONGEST_PLAIN = 2000
_CONTEXT = 3


def packed(runs: list[list[Any]], op_sites: list[int]) -> Json:
    """These two fields of a scene as they are or, if they are long, empty beside a field `packed`."""
    if len(runs) + len(op_sites) <= _LONGEST_PLAIN:
        return {"runs": runs, "opSites": op_sites}
    # Counted from the last run of its phase, a run is the same at each turn of a training loop.
    latest: dict[str, tuple[int, int]] = {}
    changes = []
    for phase, pass_index, first, count, stride in runs:
        old_pass, old_first = latest.get(phase, (0, 0))
        latest[phase] = (old_pass if pass_index is None else pass_index, first)
        more_passes = None if pass_index is None else pass_index - old_pass
        changes.append((phase, more_passes, first - old_first, count, stride))
    return {"runs": [], "opSites": [], "packed": {"runs": _copies(changes), "opSites": _copies(op_sites)}}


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

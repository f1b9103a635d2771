"""Frees a recording as soon as its tape is dropped.

Ops and values refer to each other, so Python would free a recording only at its next full collection, which
may be many tapes and gigabytes later. `gc.collect()` takes longer than recording a small model does. This
applies the collector's own test to one recording: it is garbage if each of its objects has no more references
than the others account for.
"""

import gc
import sys
import weakref
from collections import Counter
from functools import cache
from types import MethodType
from typing import Any

from nbtensor.recording.graph import Value
from nbtensor.recording.timeline import Recording

#: The last recording that outlived its tape. In a loop, a variable often holds one of its values a little
#: longer.
_in_use: list[weakref.ref[Recording]] = []


def release(recording: weakref.ref[Recording]) -> None:
    """Free the recording. If the program still holds a part of it, try once more at the next call."""
    while _in_use:
        _free_if_unused(_in_use.pop())
    if not _free_if_unused(recording):
        _in_use.append(recording)


def _free_if_unused(recording: weakref.ref[Recording]) -> bool:
    objects, references = _reachable([recording()])
    # The count of an object that nothing else refers to shows how many references this function adds.
    objects[0] = object()
    counts = dict(zip(objects, map(sys.getrefcount, objects.values()), strict=True))
    own = counts[0]
    in_use, _ = _reachable([objects[key] for key, count in counts.items() if count - own > references[key]])
    if id(recording()) in in_use:
        return False
    # Every cycle passes through a value or a recording. There may be several recordings: replay caches a
    # copy.
    for key, item in objects.items():
        if type(item) is Value and key not in in_use:
            del item.recording, item.op, item.next, item.gradients, item.origin
        elif type(item) is Recording and key not in in_use:
            item.catch_up = None
            item.mark_changed()
    return True


def _reachable(starts: list[object]) -> tuple[dict[int, object], Counter[int]]:
    """By `id`, the containers and nbtensor objects that these lead to, and how often each is referred to."""
    objects: dict[int, object] = {}
    references: Counter[int] = Counter()
    found: list[Any] = [item for item in starts if item is not None]
    while new := {key: item for key, item in zip(map(id, found), found, strict=True) if key not in objects}:
        objects |= new
        referents = filter(gc.is_tracked, gc.get_referents(*new.values()))
        found = [item for item in referents if _is_part(type(item))]  # type: ignore[arg-type]
        references.update(map(id, found))
    return objects, references


@cache
def _is_part(kind: type) -> bool:
    return issubclass(kind, (tuple, list, dict, set, MethodType)) or kind.__module__.startswith("nbtensor.")

"""Frees a recording as soon as its tape is dropped.

Ops and values refer to each other, so Python would free a recording only at its next full collection, which
may be many tapes and gigabytes later. `gc.collect()` takes longer than recording a small model does. This
applies the collector's own test to one recording: it is garbage if all references to its parts are its own.
"""

import gc
import sys
import weakref
from itertools import compress

from nbtensor.recording.timeline import Event, Recording

#: What `sys.getrefcount` gives for an item of a list, if nothing else refers to it.
_ONLY_IN_LIST = next(map(sys.getrefcount, [object()]))

#: The last recording that outlived its tape. In a loop, a variable often holds one of its values a little
#: longer.
_in_use: list[weakref.ref[Recording]] = []


class RecordingOwner:
    """When an instance is dropped, so are the recordings among its attributes."""

    def __del__(self) -> None:
        if not sys.is_finalizing():
            owned = [weakref.ref(item) for item in vars(self).values() if isinstance(item, Recording)]
            vars(self).clear()  # its other attributes may refer to values, so they must go first
            for recording in owned:
                release(recording)


def release(recording: weakref.ref[Recording]) -> None:
    """Free the recording. If the program still holds a part of it, try once more at the next call."""
    earlier, _in_use[:] = list(_in_use), []
    for other in earlier:
        _free_if_unused(other)
    if not _free_if_unused(recording):
        _in_use.append(recording)


def _free_if_unused(reference: weakref.ref[Recording]) -> bool:
    parts = _shared_parts(reference())
    if _references_among(parts) != sum(map(sys.getrefcount, parts)) - _ONLY_IN_LIST * len(parts):
        return False
    # Every cycle passes through one of these.
    values = recording.values if (recording := reference()) else []
    while values:  # another thread may be freeing it too
        value = values.pop()
        del value.recording, value.op, value.next, value.gradients, value.origin
    return True


def _shared_parts(recording: Recording | None) -> list[object]:
    """The recording, and each object in it that several others may refer to."""
    if recording is None:
        return []
    recording.clear_cache()
    origins = [value.origin for value in recording.values if isinstance(value.origin, Event)]
    requests = [part.request for part in (*recording.passes, *recording.events) if part.request]  # type: ignore[attr-defined]
    others = {id(part): part for part in (*recording.events, *origins, *requests)}
    return [recording, *recording.values, *recording.ops, *recording.groups, *others.values()]


def _references_among(parts: list[object]) -> int:
    """How often the parts refer to each other: directly, or through objects that have no other owner.

    A list that the program holds too, such as `op.inputs`, is not entered. Its references are then missing
    from the count, as they should be.
    """
    ids, count, level = set(map(id, parts)), 0, parts
    while level := list(filter(gc.is_tracked, gc.get_referents(*level))):
        count += sum(map(ids.__contains__, map(id, level)))
        has_one_owner = list(map((_ONLY_IN_LIST + 1).__eq__, map(sys.getrefcount, level)))
        level = list(compress(level, has_one_owner))
    return count

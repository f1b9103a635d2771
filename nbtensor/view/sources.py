"""The code that a scene carries: where each op was written, and the shared lines of those files."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby, takewhile
from typing import NamedTuple

from nbtensor.common.file_names import in_library
from nbtensor.common.reduced_code import GAP
from nbtensor.common.words import shorten
from nbtensor.recording import Op, Recording, Source
from nbtensor.recording.shared_source import shared_source
from nbtensor.view.schema import Call, Excerpt, Site, Span

#: A scene has room for so many characters. Past them, a file has only `_CONTEXT` lines around each op.
_MAX_CODE = 150_000
_CONTEXT = 6
_MAX_LINE_LENGTH = 500
#: More empty lines in a row than this are a gap.
_MAX_EMPTY = 2


class Sources(NamedTuple):
    sites: list[Site]
    #: Each op's index into `sites`.
    op_sites: list[int]
    #: The calls that lead from the user's code to the sites in a library.
    calls: list[Call]
    excerpts: list[Excerpt]


def library_files(recording: Recording) -> set[str]:
    """The files of installed packages. One that holds the tape's own block counts as the user's."""
    return set(filter(in_library, recording.files)) - {block.file for block in recording.blocks}


def sources(recording: Recording, is_located: Callable[[Op], bool]) -> Sources:
    """A site is an op's name and place. A loop has few sites, so each op costs the scene one number."""
    sites: dict[tuple[str, Source | None, int | None], int] = {}
    callers = _Callers(recording)
    places = (
        (op.name, op.source, callers.of(op)) if is_located(op) else (op.name, None, None)
        for op in recording.ops
    )
    op_sites = [sites.setdefault(place, len(sites)) for place in places]
    shared = shared_source(recording)
    # The user's own code comes first, so that it has room.
    located = dict.fromkeys([*(source for source, _ in callers.calls), *(source for _, source, _ in sites)])
    shown = {source: shared.source(source) for source in located if source}
    by_file: dict[str, list[Source]] = defaultdict(list)
    if recording.program:
        by_file[recording.program[0]] = []
    for source in shown:
        by_file[source.file].append(source)

    excerpts: list[Excerpt] = []
    spans: dict[Source | None, Span] = {}
    room = _MAX_CODE
    for file, found in by_file.items():
        lines = shared.lines(file)
        numbers = list(_outside_gaps(lines))
        if (size := sum(map(len, lines))) <= room:
            room -= size
        else:
            near = {line for at in found for line in range(at.line - _CONTEXT, at.end_line + _CONTEXT + 1)}
            numbers = [number for number in numbers if number in near]
        excerpt_of: dict[int, int] = {}
        for number in numbers:
            if number - 1 not in excerpt_of:
                excerpts.append({"file": shared.name(file), "first": number, "lines": []})
            excerpts[-1]["lines"].append(shorten(lines[number - 1], _MAX_LINE_LENGTH))
            excerpt_of[number] = len(excerpts) - 1
        for source in found:
            if (at := shown[source]).line in excerpt_of:
                start, end = [at.line, at.column], [at.end_line, at.end_column]
                spans[source] = {"excerpt": excerpt_of[at.line], "start": start, "end": end}
    calls: list[Call] = []
    for call, caller in callers.calls:
        calls.append({"function": shorten(call.function), "span": spans.get(call)})
        if caller is not None:
            calls[-1]["caller"] = caller
    described: list[Site] = []
    for name, place, caller in sites:
        expression = shorten(shown[place].expression) if place else ""
        described.append({"name": name, "expression": expression, "span": spans.get(place)})
        if place and caller is not None:
            described[-1].update({"caller": caller, "function": shorten(place.function)})
    return Sources(described, op_sites, calls, excerpts)


class _Callers:
    """Numbers each call on the way from the user's innermost line to an op in a library."""

    def __init__(self, recording: Recording) -> None:
        #: A call's place, and the number of the call that led to it.
        self.calls: dict[tuple[Source, int | None], int] = {}
        self._libraries = library_files(recording)
        # A file that runs no op itself has only decorators and dispatch, and would take time to read.
        self._with_ops = {op.source.file for op in recording.ops if op.source} if self._libraries else set()
        self._known: dict[tuple[int, ...], int | None] = {}

    def of(self, op: Op) -> int | None:
        """The number of the op's innermost call. None for an op in the user's own code."""
        if op.source is None or op.source.file not in self._libraries:
            return None
        if (key := tuple(map(id, op.callers))) not in self._known:
            inner = list(takewhile(lambda frame: frame.file in self._libraries, op.callers))
            frames = [frame for frame in inner if frame.file in self._with_ops]
            number = None
            for frame in reversed([*frames, *op.callers[len(inner) :][:1]]):
                number = self.calls.setdefault((frame, number), len(self.calls))
            self._known[key] = number
        return self._known[key]


def _outside_gaps(lines: list[str]) -> Iterator[int]:
    """The numbers of the lines to show. Where they skip some, the viewer draws a gap."""
    for is_empty, group in groupby(enumerate(lines, 1), lambda pair: pair[1].strip() in ("", GAP)):
        numbers, texts = zip(*group, strict=True)
        if not is_empty or (len(numbers) <= _MAX_EMPTY and numbers[0] > 1 and not "".join(texts).strip()):
            yield from numbers

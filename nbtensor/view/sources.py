"""The code that a scene carries: where each op was written, and the shared lines of those files."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

from nbtensor.common.reduced_code import GAP
from nbtensor.common.words import shorten
from nbtensor.recording import Op, Recording, Source
from nbtensor.recording.shared_source import shared_source
from nbtensor.view.schema import Excerpt, Site, Span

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
    excerpts: list[Excerpt]


def sources(recording: Recording, is_located: Callable[[Op], bool]) -> Sources:
    """A site is an op's name and place. A loop has few sites, so each op costs the scene one number."""
    sites: dict[tuple[str, Source | None], int] = {}
    places = ((op.name, op.source if is_located(op) else None) for op in recording.ops)
    op_sites = [sites.setdefault(place, len(sites)) for place in places]
    shared = shared_source(recording)
    shown = {source: shared.source(source) for _, source in sites if source}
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
    described: list[Site] = [
        {
            "name": name,
            "expression": shorten(shown[source].expression) if source else "",
            "span": spans.get(source),
        }
        for name, source in sites
    ]
    return Sources(described, op_sites, excerpts)


def _outside_gaps(lines: list[str]) -> Iterator[int]:
    """The numbers of the lines to show. Where they skip some, the viewer draws a gap."""
    for is_empty, group in groupby(enumerate(lines, 1), lambda pair: pair[1].strip() in ("", GAP)):
        numbers, texts = zip(*group, strict=True)
        if not is_empty or (len(numbers) <= _MAX_EMPTY and numbers[0] > 1 and not "".join(texts).strip()):
            yield from numbers

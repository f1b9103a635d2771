"""The code that a scene carries: where each op was written, and the lines around those places."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from nbtensor.common.words import shorten
from nbtensor.recording import Op, Recording, Source
from nbtensor.view.schema import Excerpt, Site, Span

#: A file of up to so many lines is sent whole. Of a longer one, only `_CONTEXT` lines around each op are.
_WHOLE_FILE = 150
_CONTEXT = 6
_MAX_LINE_LENGTH = 500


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
    by_file = defaultdict(list)
    for _, source in sites:
        if source and source.line <= len(recording.files.get(source.file, ())):
            by_file[source.file].append(source)

    excerpts: list[Excerpt] = []
    spans: dict[Source | None, Span] = {}
    for file, found in by_file.items():
        lines = recording.files[file]
        context = len(lines) if len(lines) <= _WHOLE_FILE else _CONTEXT
        for source in sorted(found, key=lambda source: source.line):
            first, last = max(source.line - context, 1), min(source.end_line + context, len(lines))
            if not excerpts or excerpts[-1]["file"] != file or first > _end(excerpts[-1]):
                excerpts.append({"file": file, "first": first, "lines": []})
            excerpt = excerpts[-1]
            excerpt["lines"] += [shorten(line, _MAX_LINE_LENGTH) for line in lines[_end(excerpt) - 1 : last]]
            spans[source] = {
                "excerpt": len(excerpts) - 1,
                "start": [source.line, source.column],
                "end": [source.end_line, source.end_column],
            }
    described: list[Site] = [
        {"name": name, "expression": shorten(source.expression) if source else "", "span": spans.get(source)}
        for name, source in sites
    ]
    return Sources(described, op_sites, excerpts)


def _end(excerpt: Excerpt) -> int:
    """The number of the first line after an excerpt."""
    return excerpt["first"] + len(excerpt["lines"])

"""The part of a recording's source that goes into a file, a page, a picture or a notebook.

A recording holds whole files under their absolute paths, since findings and breakpoints need them. Whatever
writes source where others may read it takes it from here.
"""

import linecache
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import chain
from posixpath import splitext

from nbtensor.common.file_names import is_absolute, short_name, shorten_paths
from nbtensor.common.reduced_code import ReducedCode, without_strings
from nbtensor.recording.graph import Source
from nbtensor.recording.timeline import Recording

#: How the source of a `%%tape` cell starts.
_TAPE_CELL = "# %%tape"
#: A traceback inside an error's message, such as TorchScript's. It quotes the lines around each frame.
_TRACEBACK = re.compile(
    r"^[^\n]*Traceback[^\n]*\(most recent call last\):\n.*?(?:^(?=[\w.]*(?:Error|Exception)\b)|\Z)",
    re.MULTILINE | re.DOTALL,
)
_QUOTE = re.compile(r"`([^`\n]+)`")


class SharedSource:
    """Get one from `shared_source`."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._reduced: dict[str, ReducedCode | None] = {}

    def name(self, file: str) -> str:
        """A short name that no other file of the recording has."""
        return self._names[file] if file in self._names else short_name(file)

    def file_named(self, name: str) -> str:
        """The reverse of `name`."""
        return next((file for file, given in self._names.items() if given == name), name)

    def lines(self, file: str) -> list[str]:
        """The file's lines under their own numbers. What was cut is a `...` and empty lines."""
        code = self._code(file)
        return code.lines if code else self._recording.files.get(file, [])

    def source(self, source: Source) -> Source:
        """The same expression, as it stands in `lines`."""
        code, source_file = self._code(source.file), self.name(source.file)
        if code is None:
            return replace(source, file=source_file)
        if not code.keeps((source.line, source.column)):
            # It made no op, as in `log(key, loss.item())`. A finding may still name the expression.
            expression = without_strings(source.expression)
            return replace(source, file=source_file, text=expression, expression=expression)
        lines = code.lines[source.line - 1 : source.end_line]
        column, end = code.column(source.line, source.column), code.column(source.end_line, source.end_column)
        end = min(end, len(lines[-1])) if lines else end
        expression = source.expression
        original = self._recording.files[source.file][source.line - 1 : source.end_line]
        now = _between(lines, column, end)
        if expression and now != _between(original, source.column, source.end_column):
            expression = " ".join(now.split())
        text = textwrap.dedent("\n".join(lines)).rstrip()
        return replace(
            source, file=source_file, text=text, column=column, end_column=end, expression=expression
        )

    def message(self, text: str) -> str:
        """An error, a note or a finding, with no absolute path and no code that `lines` lacks."""
        if not self._recording.include_source:
            text = _TRACEBACK.sub("", text)
        text = _QUOTE.sub(lambda quote: f"`{self._quoted(quote[1])}`", text)
        for file, name in self._names.items():
            if file in text and is_absolute(file):
                text = text.replace(file, name)
        return shorten_paths(text)

    def _quoted(self, line: str) -> str:
        source = self._by_first_line.get(line)
        return line if source is None else self.source(source).text.partition("\n")[0]

    @cached_property
    def _names(self) -> dict[str, str]:
        recording = self._recording
        names: dict[str, str] = {}
        taken: set[str] = set()
        for file in dict.fromkeys(
            [*recording.files, *(member.file for member in recording.modules.values())]
        ):
            name = short_name(file)
            if recording.files.get(file):  # see `_was_shared`
                name = name.replace("<", "").replace(">", "")
            (stem, suffix), count = splitext(name), 1
            while name in taken:
                count += 1
                name = f"{stem} ({count}){suffix}"
            names[file] = name
            taken.add(name)
        return names

    @cached_property
    def _of_steps(self) -> dict[str, list[Source]]:
        """By file, the expressions that ran an op or a backward pass, and the calls that led to them."""
        ops, passes = self._recording.ops, self._recording.passes
        callers = chain.from_iterable(op.callers for op in ops)
        return _by_file(chain((op.source for op in ops), callers, (run.source for run in passes)))

    @cached_property
    def _of_events(self) -> dict[str, list[Source]]:
        return _by_file(event.source for event in self._recording.events)

    @cached_property
    def _by_first_line(self) -> dict[str, Source]:
        sources = chain(*self._of_events.values(), *self._of_steps.values())
        return {source.text.partition("\n")[0]: source for source in sources}

    def _code(self, file: str) -> ReducedCode | None:
        """None for a file that is shared as it is."""
        if file not in self._reduced:
            self._reduced[file] = None if self._is_whole(file) else self._reduce(file)
        return self._reduced[file]

    def _is_whole(self, file: str) -> bool:
        recording = self._recording
        lines = recording.files.get(file)
        if not lines or recording.include_source or (recording.loaded and _was_shared(file)):
            return True
        # An earlier `%%tape` cell may only have defined a function that this tape called.
        sources = chain(self._of_steps.get(file, ()), self._of_events.get(file, ()))
        return lines[0].startswith(_TAPE_CELL) and any(source.function == "<module>" for source in sources)

    def _reduce(self, file: str) -> ReducedCode:
        recording = self._recording
        return ReducedCode(
            recording.files[file],
            wanted=[(source.line, source.column) for source in self._of_steps.get(file, ())],
            blocks=[(block.line, block.column) for block in recording.blocks if block.file == file],
            whole=recording.program[1] if recording.program and recording.program[0] == file else (),
        )


def shared_source(recording: Recording) -> SharedSource:
    return recording.cached(SharedSource)


def set_program(recording: Recording, file: str, lines: range) -> None:
    """Name the function or cell that a live session will run, so that its viewer has the lines yet to run."""
    recording.files.setdefault(file, [line.rstrip("\r\n") for line in linecache.getlines(file)])
    recording.program = file, lines
    recording.mark_changed()


def _was_shared(file: str) -> bool:
    """Whether a loaded file has been through here, and so holds just what its author chose to give.

    Python names a file by its absolute path or as "<name>", and no file that has lines leaves here as either.
    """
    return not (is_absolute(file) or file.startswith("<"))


def _by_file(sources: Iterable[Source | None]) -> dict[str, list[Source]]:
    found = defaultdict(list)
    # All the ops of one expression have the same object, whose `id` is quicker than its hash.
    for source in {id(source): source for source in sources}.values():
        if source is not None:
            found[source.file].append(source)
    return found


def _between(lines: list[str], start: int, end: int) -> str:
    """The text from a column of the first line to one of the last."""
    return "\n".join([*lines[:-1], "".join(lines[-1:])[:end]])[start:]

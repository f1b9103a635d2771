"""The user's names, lines and numbers, as they stand in a finding's sentences."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import PurePath

from nbtensor.common.file_names import in_library
from nbtensor.common.words import shorten
from nbtensor.recording import Op, Recording, Source, Value
from nbtensor.recording.shared_source import shared_source

_MAX_CODE = 60
_MAX_NAMES = 3
#: For these ops, quote the whole line: `Source.expression` has only what is left of the `=`.
_ASSIGNMENTS = ("setitem", "set_data")
#: The file whose lines go by their numbers alone.
_home: ContextVar[str | None] = ContextVar("home", default=None)


@contextmanager
def about(recording: Recording) -> Iterator[None]:
    """Until the block ends, lines are named for a reader who has this recording's own block before them."""
    stacks = ((op.source, *op.callers) for op in reversed(recording.ops))
    own = (s for stack in stacks for s in reversed(stack) if s and not in_library(s.file))
    token = _home.set(next((source.file for source in own), None))
    try:
        yield
    finally:
        _home.reset(token)


def is_shells(source: Source) -> bool:
    """Whether it is IPython's call of `%%tape`, from which the tape differentiates a cell by itself."""
    return PurePath(source.file).parts[-3:-1] == ("IPython", "core")


def code(text: str) -> str:
    one_line = " ".join(text.replace("`", "'").split())
    return f"`{shorten(one_line, _MAX_CODE)}`"


def name(value: Value) -> str:
    return code(value.name)


def names(items: Iterable[Value | str]) -> str:
    words = list(dict.fromkeys(code(item) if isinstance(item, str) else name(item) for item in items))
    if len(words) > _MAX_NAMES:
        words[_MAX_NAMES - 1 :] = [f"{len(words) - _MAX_NAMES + 1:,} more"]
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def line(source: Source) -> str:
    """Such as "line 4" or, outside the file or cell that has the tape's block, "line 4 of model.py"."""
    path = PurePath(source.file)
    if not in_library(source.file) and _home.get() in (None, source.file):
        return f"line {source.line}"
    is_cell = source.file.startswith("<") or path.stem.isdigit()
    return f"line {source.line} of {'another cell' if is_cell else path.name}"


def quote(source: Source | None, otherwise: str) -> str:
    """An expression and its line. `otherwise` is quoted where Python kept no source."""
    if source is None or is_shells(source):
        return code(otherwise)
    return f"{code(source.expression or source.text or otherwise)} ({line(source)})"


def call(op: Op) -> str:
    """An op as the user wrote it. For one inside a module of torch's own, the layer is named too."""
    source, group = op.source, op.group
    if source is not None and op.name in _ASSIGNMENTS and op.inputs:
        source = replace(source, expression=shared_source(op.inputs[0].recording).source(source).text)
    quoted = quote(source, op.name)
    if group is not None and group.kind == "module" and group.source == op.source:
        if not (group.parent and group.parent.source == op.source) and set(op.outputs) & set(group.outputs):
            return quoted
        return f"the {code(op.name)} of {code(op.module)} in {quoted}"
    if op.kind == "derivative":
        return f"the {code(op.name)} in {quoted}"
    return quoted


def elements(count: int, total: int) -> str:
    return "" if total == 1 else f" ({count:,} of {total:,} elements)"


def shape(value: Value) -> str:
    return str(tuple(value.shape))

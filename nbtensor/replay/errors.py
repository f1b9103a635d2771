"""The error of a replay, and the words in which it points at the user's code."""

from collections.abc import Iterator
from contextlib import contextmanager

from nbtensor.recording import Op, Pass, Source, Value

#: How a sentence about a hook ends.
NO_HOOKS = "and a replay does not run hooks. Record without the hook, or write it with nt.custom_gradient."


class ReplayError(RuntimeError):
    """The recorded ops do not tell what the program would do with these numbers."""


def describe_line(source: Source | None) -> str:
    if source is None:
        return "an unknown line"
    first = source.text.partition("\n")[0]
    return f"line {source.line} (`{first}`)" if first else f"line {source.line}"


def describe_action(action: Op | Pass) -> str:
    name = action.name if isinstance(action, Op) else "The backward pass"
    return f"{name} on {describe_line(action.source)}"


@contextmanager
def naming_failure(what: Op | Pass | str) -> Iterator[None]:
    """Turn any exception into a `ReplayError` that says what failed."""
    try:
        yield
    except ReplayError:
        raise
    except Exception as error:
        name = what if isinstance(what, str) else describe_action(what)
        raise ReplayError(f"{name} fails when it is replayed. {type(error).__name__}: {error}") from error


def not_kept(value: Value, what: str = "") -> ReplayError:
    return ReplayError(
        f"A replay needs {what}{value.name}, whose numbers the tape did not keep. "
        "Record again on real tensors, with a larger max_bytes."
    )

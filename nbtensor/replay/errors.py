"""The error of a replay, and the words in which it points at the user's code."""

from nbtensor.recording import Op, Source, Value


class ReplayError(RuntimeError):
    """The recorded ops do not tell what the program would do with these numbers."""


def line_of(source: Source | None) -> str:
    if source is None:
        return "an unknown line"
    first = source.text.partition("\n")[0]
    return f"line {source.line} (`{first}`)" if first else f"line {source.line}"


def op_at(op: Op) -> str:
    return f"{op.name} on {line_of(op.source)}"


def not_kept(value: Value, what: str = "") -> ReplayError:
    return ReplayError(
        f"A replay needs {what}{value.name}, whose numbers the tape did not keep. "
        "Record again on real tensors, with a larger max_bytes."
    )

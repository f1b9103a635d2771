"""What the other diagnoses could not look at, because the tape reached one of its limits."""

from collections.abc import Iterator

from nbtensor.common.words import counted
from nbtensor.findings.context import Context
from nbtensor.findings.finding import Finding

INCOMPLETE = "incomplete"
#: Said of a traced tape, beside its findings. It is not one of them, since the user asked for no more.
NO_NUMBERS = "This tape has no numbers, so NaNs and the sizes of gradients were not checked."
_MAX_QUESTIONS = 3


def incomplete(context: Context) -> Iterator[Finding]:
    """Recording stopped at `max_ops`, or a diagnosis needed numbers that did not fit in `max_bytes`.

    A tape past `max_bytes` gets none if sketches answered every question.
    """
    recording = context.recording
    if recording.is_cut:
        message = (
            f"Recording stopped at `max_ops`, after {counted(len(recording.ops), 'op')}. Whatever the "
            "program did later was not looked at, and nor were faults that only the whole program shows."
        )
        fix = "Tape less code, such as one step of a loop, or raise `max_ops`."
        last = recording.ops[-1] if recording.ops else None
        yield Finding(INCOMPLETE, None, message, fix, op=last, step=context.index.position(last))
    if context.unanswered:
        (op, _), *_ = context.unanswered.values()
        questions = list(dict.fromkeys(question for _, question in context.unanswered.values()))
        listed = "; ".join(questions[:_MAX_QUESTIONS])
        if more := questions[_MAX_QUESTIONS:]:
            listed += f"; and {len(more):,} more"
        message = f"Some numbers did not fit in `max_bytes`, so the tape could not check {listed}."
        fix = "Record with a larger `max_bytes`, or on a smaller batch."
        yield context.finding(INCOMPLETE, op, message, fix, filter(None, [op]))

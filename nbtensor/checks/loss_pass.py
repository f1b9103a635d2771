"""Tells the loss's backward pass from those that only asked about some other gradient."""

from nbtensor.recording import Pass, Value
from nbtensor.recording.index import index_of

#: From the note that `%%tape` leaves when it runs the pass itself. Saved tapes have these words too.
_OWN_PASS = "calls no backward, so the tape differentiated"


def loss_pass(value: Value) -> Pass:
    """Of the passes that reached a value, the one whose gradient a student would work out.

    That is the first `backward()`, or the first pass of any kind if there is none. A later pass takes its
    place only if it starts further on, or belongs to a new forward pass, as in a training loop.
    """
    runs = [value.recording.passes[index] for index in sorted(value.gradients)]
    runs = [run for run in runs if run.error is None] or runs
    runs = [run for run in runs if _is_backward(run)] or runs
    runs = [run for run in runs if not _starts_inside(run, runs)] or runs
    chosen, *later = [run for run in runs if _names(run) == ["loss"]] or runs
    steps = index_of(value.recording).steps
    for run in later:
        is_next_turn = _names(run) == _names(chosen) and run.roots != chosen.roots
        is_apart = steps("backward", run.index).keys().isdisjoint(steps("backward", chosen.index))
        if is_next_turn or (is_apart and _is_backward(run)):
            chosen = run
    return chosen


def _is_backward(run: Pass) -> bool:
    notes = run.roots[0].recording.notes if run.roots and run.index == 0 else []
    return (run.request or run).accumulates or any(_OWN_PASS in note for note in notes)


def _starts_inside(run: Pass, runs: list[Pass]) -> bool:
    """Whether another of these passes went through what this one starts from."""
    return any(
        gradient.contributions and index != run.index and any(other.index == index for other in runs)
        for root in run.roots
        for index, gradient in root.gradients.items()
    )


def _names(run: Pass) -> list[str]:
    return [root.name for root in run.roots]

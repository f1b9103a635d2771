"""Tells the loss's backward pass from those that only asked about some other gradient."""

from nbtensor.recording import Pass, Recording, Value
from nbtensor.recording.index import index_of
from nbtensor.recording.timeline import OWN_PASS


def loss_pass(value: Value) -> Pass:
    """Of the passes that reached a value, the one whose gradient a student would work out.

    That is the first `backward()`, or the first pass of any kind if there is none. A later pass takes its
    place only if it starts further on, or belongs to a new forward pass, as in a training loop.
    """
    runs = [value.recording.passes[index] for index in sorted(value.gradients)]
    runs = [run for run in runs if run.error is None] or runs
    runs = [run for run in runs if _is_backward(run)] or runs
    runs = _outermost(runs)
    chosen, *later = [run for run in runs if _names(run) == ["loss"]] or runs
    steps = index_of(value.recording).steps
    for run in later:
        is_next_turn = _names(run) == _names(chosen) and run.roots != chosen.roots
        is_apart = steps("backward", run.index).keys().isdisjoint(steps("backward", chosen.index))
        if is_next_turn or (is_apart and _is_backward(run)):
            chosen = run
    return chosen


def starts_before_loss(run: Pass, recording: Recording) -> bool:
    """Whether it only asked for the gradient of something on the way to the loss."""
    return not _is_backward(run) and run not in recording.cached(_outermost_of_all)


def _outermost_of_all(recording: Recording) -> list[Pass]:
    return _outermost(recording.passes)


def _is_backward(run: Pass) -> bool:
    notes = run.roots[0].recording.notes if run.roots and run.index == 0 else []
    return (run.request or run).accumulates or any(OWN_PASS in note for note in notes)


def _outermost(runs: list[Pass]) -> list[Pass]:
    """Without the passes that start on the way to another's start."""
    on_the_way: set[Value] = set()
    waiting = [root for run in runs for root in run.roots]
    while waiting:
        if op := waiting.pop().op:
            inputs = {op.inputs[position] for position in op.differentiable} - on_the_way
            on_the_way |= inputs
            waiting += inputs
    return [run for run in runs if not on_the_way.issuperset(run.roots)] or runs


def _names(run: Pass) -> list[str]:
    return [root.name for root in run.roots]

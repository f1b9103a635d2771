"""Writes what a replay's witness saw onto a duplicate of the recording."""

from dataclasses import replace

from nbtensor.recording import Contribution, Gradient, Op, Recording, Value
from nbtensor.replay.duplicate import duplicate
from nbtensor.replay.forward import Replaced
from nbtensor.replay.performance import Performance
from nbtensor.replay.program import Program, is_recomputed
from nbtensor.replay.refusals import ReplayError, line_of


def transcribe(program: Program, performance: Performance) -> Recording:
    assert performance.witness is not None
    old, seen = program.recording, performance.witness.read()
    new = duplicate(old, with_gradients=False)
    new.notes += [note for note in seen.notes if note not in new.notes]
    ops = {op: seen.ops[index] for op, index in performance.ops.items()}
    states = {value: state for value, state in performance.bench.seen.items() if state is not None}
    values = {value: state.value for value, state in states.items() if state.value is not None}
    for index, made in performance.made_by.items():
        for op, again in _paired(program, index, [seen.ops[at] for at in made]):
            ops[op] = again
            for value, found in zip((*op.inputs, *op.outputs), (*again.inputs, *again.outputs), strict=False):
                values.setdefault(value, found)

    own_ops = {again: new.ops[op.index] for op, again in ops.items()}
    for value, own in zip(old.values, new.values, strict=True):
        found, own.edited, own.tangent = values.get(value), False, performance.tangents.get(value)
        if found is not None:
            own.data, own.shape = found.data, found.shape
            changed = value in performance.bench.changes
            for index in value.gradients:
                gradient = _gradient(found, performance.passes.get(index), changed)
                if gradient is not None:
                    own.gradients[index] = _translated(gradient, own_ops, program.stepped[index], old)
        elif (state := states.get(value)) is not None:
            own.data = state.data
            own.shape = own.shape if state.data is None else state.data.shape
        elif value.op is not None or value.origin is not None:
            own.data = None

    for op, again in ops.items():
        own_op = new.ops[op.index]
        if len(op.saved) == len(again.saved):
            pairs = zip(own_op.saved, again.saved, strict=True)
            own_op.saved = tuple(
                replace(ours, shape=theirs.shape, nbytes=theirs.nbytes) for ours, theirs in pairs
            )
    for failure, error in performance.errors.items():
        (new.ops[failure.index] if isinstance(failure, Op) else new.passes[failure.index]).error = error
    return new


def _paired(program: Program, index: int, made: list[Op]) -> list[tuple[Op, Op]]:
    """The ops that a pass made by itself, then and now."""
    recorded = program.made_by[index]
    made = [
        op
        for op in made
        if (op.kind == "derivative" or is_recomputed(op)) and not op.name.startswith(Replaced.__name__)
    ]
    if [op.name for op in recorded] != [op.name for op in made]:
        run = program.recording.passes[index]
        pairs = zip(recorded, made, strict=False)
        first = next((op for op, again in pairs if op.name != again.name), run)
        raise ReplayError(
            f"The backward pass on {line_of(run.source)} now runs other ops than it did, "
            f"from {line_of(first.source)} on. Run the code again on these numbers."
        )
    return list(zip(recorded, made, strict=True))


def _gradient(found: Value, index: int | None, changed: bool) -> Gradient | None:
    if index is None:
        return None
    # Autograd does not know of a value that was replaced in place.
    earlier = found.previous.gradients.get(index) if changed and found.previous else None
    return found.gradients.get(index, earlier)


def _translated(gradient: Gradient, ops: dict[Op, Op], stepped: set[Op], old: Recording) -> Gradient:
    parts = [
        Contribution(op, part.grad, part.positions)
        for part in gradient.contributions
        if (op := ops.get(part.op)) is not None and old.ops[op.index] in stepped
    ]
    return Gradient(gradient.total, parts)

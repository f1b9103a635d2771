"""Cuts a recording short, and ends it with a backward pass that the program never ran."""

from bisect import bisect_left
from dataclasses import replace
from typing import Any

from torch import Tensor

from nbtensor.common.nests import leaves
from nbtensor.recording import Pass, Recording, Step, Value
from nbtensor.recording.index import index_of
from nbtensor.recording.op_facts import enclosing, is_recomputed
from nbtensor.recording.timeline import Request
from nbtensor.replay.duplicate import duplicate
from nbtensor.replay.errors import ReplayError


def with_new_pass(target: Value, seed: Tensor) -> Recording:
    """A copy of the target's recording, to the end of the forward pass that made it. Indices stay the same.

    Its last pass starts at the target, and has no steps or gradients yet.
    """
    if is_recomputed(target.op) or (target.op and target.op.kind == "derivative" and not target.origin):
        raise ReplayError(
            f"{target.name} exists only inside a backward pass, so no new pass can start at it."
        )
    end = _end_of_forward(target)
    recording = duplicate(target.recording, with_gradients=True)
    target = recording.values[target.index]
    _cut(recording, end, target)
    is_used = any(op.kind == "derivative" or is_recomputed(op) for op in recording.ops)
    if not is_used and not any(value.origin for value in recording.values):
        _drop_passes(recording)
    for run in recording.passes:  # the new pass may go through the same graph
        run.request = run.request and replace(run.request, retain_graph=True)
    request = Request([(target, seed)], None, accumulates=True, create_graph=False, retain_graph=False)
    source, position = target.op.source if target.op else None, len(recording.steps)
    recording.passes.append(Pass(len(recording.passes), source, [target], request=request, position=position))
    return recording


def _end_of_forward(target: Value) -> int:
    """The position of the next backward pass, optimiser step, error, or write to the target."""
    index, steps = index_of(target.recording), target.recording.steps
    if target.op is not None:
        start = index.position(target.op)
    else:
        start = index.position(index.users[target][0]) - 1 if index.users[target] else len(steps)

    def ends(step: Step) -> bool:
        op = step.op
        if step.phase != "forward" or op.error is not None or is_recomputed(op):
            return True
        writes = any(value.previous and value.storage == target.storage for value in op.outputs)
        return writes or any(group.kind == "optimizer" for group in enclosing(op))

    return next((position for position in range(start, len(steps)) if ends(steps[position])), len(steps))


def _cut(recording: Recording, end: int, target: Value) -> None:
    del recording.steps[end:]
    recording.steps[:] = [step for step in recording.steps if step.phase != "tangent"]
    del recording.ops[max((step.op.index + 1 for step in recording.steps), default=0) :]
    recording.passes[:] = [run for run in recording.passes if run.position < end]
    recording.events[:] = [event for event in recording.events if event.position < end]
    groups = (op.group.index + 1 for op in recording.ops if op.group)
    del recording.groups[max(groups, default=0) :]

    used = [target, *(value for op in recording.ops for value in (*op.inputs, *op.outputs[:1]))]
    used += [value for op in recording.ops for value in op.outputs if value.previous is None]
    used += leaves([(event.value, event.assigned) for event in recording.events], Value)
    count = 1 + max(value.index for value in used)
    del recording.values[count:]

    def kept(value: Value | None) -> Value | None:
        return value if value and value.index < count else None

    for op in recording.ops:
        op.outputs = list(filter(kept, op.outputs))
        op.saved = tuple(replace(saved, value=kept(saved.value)) for saved in op.saved)
    for group in recording.groups:
        group.outputs = list(filter(kept, group.outputs))
    recording.declarations = tuple(found for found in recording.declarations if found.value < count)
    by_name = {value.name: value for value in recording.values}
    for value in recording.values:
        value.next, value.grad_of, value.tangent = kept(value.next), kept(value.grad_of), None
        value.op = value.op if value.op and value.op.index < len(recording.ops) else None
        value.gradients = {at: found for at, found in value.gradients.items() if at < len(recording.passes)}
    named = {name: kept(value) or by_name.get(name) for name, value in recording.names.items()}
    recording.names = {name: value for name, value in named.items() if value}


def _drop_passes(recording: Recording) -> None:
    forward = [position for position, step in enumerate(recording.steps) if step.phase == "forward"]
    recording.steps[:] = [recording.steps[position] for position in forward]
    recording.events[:] = [
        replace(event, position=bisect_left(forward, event.position))
        for event in recording.events
        if event.kind != "backward"
    ]
    logs: list[list[Any]] = [recording.entrances, recording.printed]
    for log in logs:
        log[:] = [replace(item, position=bisect_left(forward, item.position)) for item in log]
    recording.passes.clear()
    for value in recording.values:
        value.gradients = {}

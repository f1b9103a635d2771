"""Copies a recording. The copy has ops, values and passes of its own, at the same indices."""

from dataclasses import replace
from typing import Any

from nbtensor.common.nests import map_leaves
from nbtensor.recording import Event, Recording, Step, Value
from nbtensor.recording.timeline import Request


def duplicate(old: Recording, with_gradients: bool) -> Recording:
    """Tensors and sources are shared, since nothing changes them."""
    new = replace(old, files=dict(old.files), modules=dict(old.modules), notes=list(old.notes), catch_up=None)
    new.entrances, new.printed = list(old.entrances), list(old.printed)
    values = new.values = [replace(value, recording=new, gradients={}) for value in old.values]

    def copied(nest: Any) -> Any:
        return map_leaves(nest, Value, lambda value: values[value.index])

    def copy_request(request: Request | None) -> Request | None:
        return request and replace(request, seeds=copied(request.seeds), asked=copied(request.asked))

    def copy_event(event: Event) -> Event:
        branch, request = event.branch, copy_request(event.request)
        branch = branch and replace(branch, args=copied(branch.args), kwargs=copied(branch.kwargs))
        value, assigned = copied((event.value, event.assigned))
        return replace(event, value=value, assigned=assigned, branch=branch, request=request)

    groups = new.groups = [replace(group, outputs=copied(group.outputs)) for group in old.groups]
    for group in groups:
        group.parent = group.parent and groups[group.parent.index]
    ops = new.ops = [
        replace(
            op,
            args=copied(op.args),
            kwargs=copied(op.kwargs),
            inputs=copied(op.inputs),
            outputs=copied(op.outputs),
            group=op.group and groups[op.group.index],
            saved=tuple(replace(saved, value=copied(saved.value)) for saved in op.saved),
        )
        for op in old.ops
    ]
    new.events = [copy_event(event) for event in old.events]
    events = {id(original): event for original, event in zip(old.events, new.events, strict=False)}
    for value, original in zip(values, old.values, strict=False):
        value.op = value.op and ops[value.op.index]
        value.previous, value.next, value.grad_of = copied((value.previous, value.next, value.grad_of))
        value.origin = events.get(id(value.origin), value.origin)
        for index, gradient in original.gradients.items() if with_gradients else ():
            parts = [replace(part, op=ops[part.op.index]) for part in gradient.contributions]
            value.gradients[index] = replace(gradient, contributions=parts)
    new.steps = [Step(step.phase, ops[step.op.index], step.pass_index) for step in old.steps]
    new.passes = [
        replace(
            run,
            roots=copied(run.roots),
            failed=run.failed and ops[run.failed.index],
            request=copy_request(run.request),
        )
        for run in old.passes
    ]
    new.names = copied(old.names)
    return new

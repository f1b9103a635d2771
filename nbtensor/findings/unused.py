"""A trainable parameter that takes no part in its model's result."""

from collections import defaultdict
from collections.abc import Iterator

from nbtensor.common.file_names import in_library
from nbtensor.findings import words
from nbtensor.findings.context import Context
from nbtensor.findings.finding import Finding
from nbtensor.findings.updates import updates_of
from nbtensor.recording import Group, Op, Value
from nbtensor.recording.op_facts import enclosing, named, operands

#: Ops whose result may choose which modules run, as in a mixture of experts.
_CHOICES = named("topk argmax argmin max sort multinomial nonzero unique randint bernoulli")
_ATTENTION = "MultiheadAttention"
#: The methods that run a whole model.
_STEPS = named("forward training_step train_step compute_loss")


def unused(context: Context) -> Iterator[Finding]:
    """A model is being trained, and one of its layers is never called, or has its result thrown away.

    These get no finding: a library's model, whose spare heads are not the user's doing; a result that the
    model returns or logs; a copy that is updated by hand; and modules among which the model chooses.
    """
    recording = context.recording
    if not recording.modules or not _trains(context):
        return
    states: dict[str, list[Value]] = defaultdict(list)
    for value in recording.values:
        if value.kind == "parameter":
            states[value.name].append(value)
    untrained = [
        (path, parameter)
        for path, member in recording.modules.items()
        for parameter in member.trainable
        if not any(context.tensor_of[state] in context.trained for state in states[parameter])
    ]
    if not untrained:
        return
    calls, used = _training_calls(context), _used_values(context)
    deciding = {event.value.op for event in recording.events if event.kind == "escape" and event.value}
    choices = (op for op in recording.ops if op in deciding or _is_choice(context, op))
    routing = {group for op in choices for group in enclosing(op)}
    found: dict[tuple[Group, Op | None], list[str]] = defaultdict(list)
    lines: dict[object, Op] = {}
    for path, parameter in untrained:
        uses = [op for state in states[parameter] for op in context.readers(state)]
        if any(state in used for state in states[parameter]) or any(map(_is_manual_use, uses)):
            continue
        owner = path
        while owner and owner not in calls:
            owner = owner.rpartition(".")[0]
        if not owner or (_is_from_library(context, owner) and not _is_bypassed(context, path, owner)):
            continue
        discarded = next((op for op in uses if op.module), None)
        if discarded is not None and not discarded.differentiable:
            continue
        if discarded is not None or not _is_alternative(context, path, owner, calls[owner] in routing):
            found[calls[owner], discarded and lines.setdefault(discarded.source, discarded)].append(parameter)
    for (group, discarded), parameters in found.items():
        yield _explain(context, group, discarded, parameters)


def _trains(context: Context) -> bool:
    """False if gradients were asked only for inputs, as for a saliency map."""
    return any(
        call.asked is None or any(value.kind == "parameter" for value in call.asked)
        for call in context.backward_calls
    )


def _training_calls(context: Context) -> dict[str, Group]:
    """For each module, its first call that autograd connects to a loss."""
    calls: dict[str, Group] = {}
    for op in context.recording.ops:
        trained = (context.tensor_of[v] in context.trained or v in context.losses[-1:] for v in op.outputs)
        if op.differentiable and any(trained):
            for group in enclosing(op):
                if group.kind == "module":
                    calls.setdefault(group.name, group)
                    if group.parent is None and (call := _call_by_method(context, group, op)):
                        calls.setdefault(call.name, call)
        elif op.grad_enabled and op.module and any(value in context.toward_loss for value in op.outputs):
            # Attention may be frozen but for the adapter that it passes over.
            for group in enclosing(op):
                if group.type == _ATTENTION:
                    calls.setdefault(group.name, group)
    return calls


def _call_by_method(context: Context, layer: Group, op: Op) -> Group | None:
    """A group for the model around a layer, where the program called `forward` or `training_step` itself.

    Another method, such as `encode`, may be meant to run only a part of the model.
    """
    path = layer.name.partition(".")[0]
    sources = [source for source in (op.source, *op.callers) if source]
    member = context.recording.modules.get(path)
    if path == layer.name or member is None or layer.source not in sources:
        return None
    outer = sources[sources.index(layer.source) :]
    methods = [at for at, source in enumerate(outer[:-1]) if source.function.rpartition(".")[2] in _STEPS]
    if not methods or len({step.optimizer for step in updates_of(context).steps}) > 1:
        return None
    return Group(-1, "module", path, member.type, None, outer[methods[-1] + 1])


def _is_bypassed(context: Context, path: str, owner: str) -> bool:
    """`MultiheadAttention` reads the weights of its `out_proj`, and never calls what was put in its place."""
    member = context.recording.modules.get(owner)
    return member is not None and member.type == _ATTENTION and f"{path}.".startswith(f"{owner}.out_proj.")


def _used_values(context: Context) -> set[Value]:
    """The values whose numbers go into a loss, out of a model, or out of torch."""
    recording = context.recording
    used = set(context.losses)
    used.update(event.value for event in recording.events if event.kind == "escape" and event.value)
    used.update(value for group in recording.groups if group.parent is None for value in group.outputs)
    for op in reversed(recording.ops):
        # Stop at a `Parameter` made outside any module: a layer that was only copied is not in use.
        if (op.name != "Parameter" or op.module) and not used.isdisjoint(op.outputs):
            used.update(operands(op))
    return used


def _is_choice(context: Context, op: Op) -> bool:
    """`max` and `sort` choose only if their indices, which come last, are used."""
    return op.name in _CHOICES and any(context.readers(v) and not v.requires_grad for v in op.outputs[-1:])


def _is_manual_use(op: Op) -> bool:
    """Whether the program works on the parameter outside any layer, other than to initialise it."""
    is_update = op.name in ("lerp_", "add_", "_foreach_lerp_", "_foreach_add_")
    return not op.module and (is_update or bool(op.differentiable))


def _is_from_library(context: Context, path: str) -> bool:
    member = context.recording.modules.get(path)
    return member is None or in_library(member.file)


def _is_alternative(context: Context, path: str, owner: str, routes: bool) -> bool:
    """Whether the module is one that was not picked this time: an expert, or a head for another task."""
    members = context.recording.modules
    while path != owner:
        path, _, _ = path.rpartition(".")
        container = members[path].type if path in members else ""
        if container in ("ModuleDict", "ParameterDict"):
            return True
        if container in ("ModuleList", "ParameterList"):
            return routes
    return False


def _explain(context: Context, group: Group, discarded: Op | None, parameters: list[str]) -> Finding:
    loss, names = words.names(context.losses[-1:]), words.names(parameters)
    them = "it gets" if len(parameters) == 1 else "they get"
    if discarded is not None:
        message = f"The result of {words.call(discarded)} is never used, so {names} took no part in {loss}."
        fix = "Assign the result and pass it on, or remove the layer."
        return context.finding("unused", discarded, message, fix, (discarded, *discarded.outputs))
    message = (
        f"{words.quote(group.source, group.name)} never uses {names}, so {them} no gradient from {loss}."
    )
    fix = "Look in `forward` for a layer that is skipped or called in another's place, or else remove it."
    if group.type == _ATTENTION:
        fix = "`MultiheadAttention` never calls `out_proj`. Have the adapter's `weight` include its update."
    ops = [op for op in context.recording.ops if group in enclosing(op)]
    ops = ops or [op for op in context.recording.ops if group.source in op.callers]
    return context.finding("unused", ops[-1], message, fix, ops, source=group.source)

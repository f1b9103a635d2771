"""A trainable parameter that takes no part in its model's result."""

from collections import defaultdict
from collections.abc import Iterator

from nbtensor.findings import words
from nbtensor.findings.finding import Finding, in_library
from nbtensor.findings.survey import Survey
from nbtensor.recording import Group, Op, Value
from nbtensor.recording.op_facts import enclosing, named, operands

_ROUTES = named("topk argmax argmin max sort multinomial nonzero unique randint bernoulli")


def unused(survey: Survey) -> Iterator[Finding]:
    """A model is being trained, and one of its layers is never called, or has its result thrown away.

    Left alone are a library's models, whose spare heads are not the user's doing, a result that the
    model returns or logs, a copy that is kept up to date by hand, and a choice among several modules.
    """
    recording = survey.recording
    if not recording.modules or not _trains(survey):
        return
    states: dict[str, list[Value]] = defaultdict(list)
    for value in recording.values:
        if value.kind == "parameter":
            states[value.name].append(value)
    idle = [
        (path, parameter)
        for path, member in recording.modules.items()
        for parameter in member.trainable
        if not any(survey.tensor[state] in survey.trained for state in states[parameter])
    ]
    if not idle:
        return
    calls, alive = _training_calls(survey), _alive(survey)
    deciding = {event.value.op for event in recording.events if event.kind == "escape" and event.value}
    routing = {
        group for op in recording.ops if _routes(survey, op) or op in deciding for group in enclosing(op)
    }
    found: dict[tuple[Group, Op | None], list[str]] = defaultdict(list)
    lines: dict[object, Op] = {}
    for path, parameter in idle:
        uses = [op for state in states[parameter] for op in survey.uses[state]]
        if any(state in alive for state in states[parameter]) or any(map(_is_upkeep, uses)):
            continue
        owner = path
        while owner and owner not in calls:
            owner = owner.rpartition(".")[0]
        if not owner or _is_foreign(survey, owner):
            continue
        wasted = next((op for op in uses if op.module), None)
        if wasted is not None and not wasted.differentiable:
            continue
        if wasted is not None or not _is_alternative(survey, path, owner, calls[owner] in routing):
            found[calls[owner], wasted and lines.setdefault(wasted.source, wasted)].append(parameter)
    for (group, wasted), parameters in found.items():
        yield _explain(survey, group, wasted, parameters)


def _trains(survey: Survey) -> bool:
    """A gradient by the input alone, as for a saliency map, says nothing of what should learn."""
    return any(
        attempt.asked is None or any(value.kind == "parameter" for value in attempt.asked)
        for attempt in survey.attempts
    )


def _training_calls(survey: Survey) -> dict[str, Group]:
    """For each module, its first call that autograd connects to a loss."""
    calls: dict[str, Group] = {}
    for op in survey.recording.ops:
        if op.differentiable and any(
            survey.tensor[v] in survey.trained or v in survey.losses[-1:] for v in op.outputs
        ):
            for group in enclosing(op):
                if group.kind == "module":
                    calls.setdefault(group.name, group)
    return calls


def _alive(survey: Survey) -> set[Value]:
    """The values whose numbers go into a loss, out of a model, or out of torch."""
    recording = survey.recording
    alive = {
        *survey.losses,
        *(event.value for event in recording.events if event.kind == "escape" and event.value),
    }
    alive.update(value for group in recording.groups if group.parent is None for value in group.outputs)
    for op in reversed(recording.ops):
        # A layer that only served as the template for others has no part in what they compute.
        if (op.name != "Parameter" or op.module) and not alive.isdisjoint(op.outputs):
            alive.update(operands(op))
    return alive


def _routes(survey: Survey, op: Op) -> bool:
    """`max` and `sort` choose only if their indices, which come last, are used."""
    return op.name in _ROUTES and any(survey.uses[v] and (not v.requires_grad) for v in op.outputs[-1:])


def _is_upkeep(op: Op) -> bool:
    """Whether the program works on the parameter outside any layer, other than to initialise it."""
    return not op.module and (
        op.name in ("lerp_", "add_", "_foreach_lerp_", "_foreach_add_") or bool(op.differentiable)
    )


def _is_foreign(survey: Survey, path: str) -> bool:
    member = survey.recording.modules.get(path)
    return member is None or in_library(member.file)


def _is_alternative(survey: Survey, path: str, owner: str, routes: bool) -> bool:
    """Whether the module is one that was not picked this time: an expert, or a head for another task."""
    members = survey.recording.modules
    while path != owner:
        path, _, _ = path.rpartition(".")
        container = members[path].type if path in members else ""
        if container in ("ModuleDict", "ParameterDict"):
            return True
        if container in ("ModuleList", "ParameterList"):
            return routes
    return False


def _explain(survey: Survey, group: Group, wasted: Op | None, parameters: list[str]) -> Finding:
    loss, names = words.names(survey.losses[-1:]), words.names(parameters)
    them = "it gets" if len(parameters) == 1 else "they get"
    if wasted is not None:
        message = f"The result of {words.call(wasted)} is never used, so {names} took no part in {loss}."
        fix = "Assign the result and pass it on, or remove the layer."
        return survey.finding("unused", wasted, message, fix, (wasted, *wasted.outputs))
    message = (
        f"{words.quote(group.source, group.name)} never uses {names}, so {them} no gradient from {loss}."
    )
    fix = "Look in `forward` for a layer that is skipped or called in another's place, or else remove it."
    ops = [op for op in survey.recording.ops if group in enclosing(op)]
    return survey.finding("unused", ops[-1], message, fix, ops, source=group.source)

"""A parameter whose numbers go into the loss by a way that no gradient can take back."""

from collections.abc import Iterator
from itertools import islice

from nbtensor.findings import words
from nbtensor.findings.detours import Detour, Detours, Role
from nbtensor.findings.finding import Finding
from nbtensor.findings.intent import Judge
from nbtensor.findings.survey import Attempt, Survey
from nbtensor.findings.vocabulary import chain, is_scratch, is_variable, with_ops
from nbtensor.recording import Source, Value
from nbtensor.recording.op_facts import differentiable, enclosing

#: Each costs a sweep of the tape: the latest calls of `backward`, and the lines that detach for each.
_MAX_ATTEMPTS, _MAX_LINES = 3, 8

_WAYS = {
    "detach": ("detaches {}", "Remove the `detach` from what goes into the loss."),
    "data": ("takes the bare numbers of {}", "Use the tensor itself, without `.data`."),
    "item": ("turns {} into a Python number", "Keep it a tensor, and call `.item()` only for logging."),
    "tolist": ("turns {} into Python numbers", "Keep it a tensor, and compute with torch's functions."),
    "numpy": (
        "hands {} to NumPy",
        "Do this step with torch's functions, or give it a backward with `nt.custom_gradient`.",
    ),
    "tensor": (
        "copies the numbers of {} into a new tensor",
        "Join tensors with `torch.stack` or `torch.cat`, and copy one with `.clone()`.",
    ),
    "Parameter": (
        "makes a new leaf of {}",
        "Use the tensor itself, as in `F.linear(x, weight)`, or through `torch.func.functional_call`.",
    ),
    "no_grad": (
        "uses {} under `no_grad`",
        "Move it out of `no_grad`, and draw with `rsample`, not `sample`. "
        "If it is meant to stay fixed, say so with `requires_grad_(False)`.",
    ),
    "discrete": (
        "turns {} into whole numbers or truth values, which have no slope",
        "Compute the loss from the scores themselves, or use a smooth stand-in such as `softmax`, `sigmoid` "
        "or `gumbel_softmax(hard=True)`.",
    ),
    "other": (
        "gives no gradient to {}",
        "Pass it as an argument that requires grad, or use torch's own ops.",
    ),
}


def cut(survey: Survey) -> Iterator[Finding]:
    """A trainable tensor affects the loss, yet autograd connects it to none; or a term is constant.

    Numbers that are only logged never go into the loss. A straight-through estimator or a stop-gradient
    leaves its parameters another path. What remains is told by the part that the numbers play: a target,
    a model that no optimiser holds, and samples shown to a critic beside real ones are meant to be fixed.
    """
    starts = _starts(survey)
    if not starts:
        return
    in_graph, reported = set(starts), set[Value]()
    latest = {attempt.source: attempt for attempt in survey.attempts}
    for attempt in sorted(latest.values(), key=lambda attempt: -attempt.position)[:_MAX_ATTEMPTS]:
        detours = Detours(survey, attempt, in_graph)
        if constants := detours.constant_gradients():
            yield _explain_constant(survey, attempt, constants[-1], detours)
            continue
        judge = Judge(survey, attempt, detours, starts)
        lines: dict[object, list[Detour]] = {}
        for detour in sorted(filter(judge.is_suspect, detours.found), key=judge.rank):
            lines.setdefault(_source(detour), []).append(detour)
        for same in islice(lines.values(), _MAX_LINES):
            behind = _behind([detour.given for detour in same])
            victims = [value for value in behind if survey.tensor[value] not in survey.trained]
            fresh = {survey.tensor[value] for value in victims or behind} - reported
            if fresh and judge.is_fault(same[0], victims):
                reported |= fresh
                yield _explain(survey, attempt, same[0], victims, behind, detours)
                if same[0].rejoining.role is Role.WHOLE:
                    break


def _starts(survey: Survey) -> dict[Value, Value]:
    """For each value in autograd's graph, a leaf that it comes from: one that no loss reaches, if any."""
    recording, trained = survey.recording, survey.trained
    known = {path for member in recording.modules.values() for path in member.trainable}
    used = {op.inputs[at] for op in recording.ops for at in op.differentiable}
    starts = {
        value: value
        for value in recording.values
        if is_variable(value) and (value.kind == "leaf" or value in used or value.name in known)
        if not is_scratch(value)
    }
    for op in recording.ops:
        if found := [starts[op.inputs[at]] for at in op.differentiable if op.inputs[at] in starts]:
            start = next((leaf for leaf in found if survey.tensor[leaf] not in trained), found[0])
            starts.update((value, start) for value in op.outputs if value.requires_grad)
    return starts


def _behind(values: list[Value]) -> list[Value]:
    seen, waiting = set(values), list(values)
    while waiting:
        if (op := waiting.pop().op) is not None:
            new = set(differentiable(op)) - seen
            seen |= new
            waiting += new
    return sorted(filter(is_variable, seen), key=lambda value: value.index)


def _source(detour: Detour) -> Source | None:
    op, escape = detour.op, detour.rejoining.escape
    if op is None or (escape and detour.way == escape.detail):
        return escape.source if escape else None
    if detour.way == "no_grad":  # the outermost call of a module that built no graph at all
        calls = [g for g in enclosing(op) if g.outputs and not any(v.requires_grad for v in g.outputs)]
        if calls and calls[-1].source:
            return calls[-1].source
    return op.source


def _explain_constant(survey: Survey, attempt: Attempt, value: Value, detours: Detours) -> Finding:
    assert isinstance(value.origin, tuple)
    run, values = survey.recording.passes[value.origin[0]], chain(value, detours.onward)
    message = (
        f"{words.quote(run.source, 'grad')} returns {words.name(value)} without a graph, so what it adds to "
        f"{words.names(attempt.roots)} is a constant, and trains nothing."
    )
    op, path = run.roots[0].op, [*run.roots, *with_ops(values)]
    fix = "Pass `create_graph=True`."
    return survey.finding("cut", op, message, fix, path, source=run.source, step=run.position + 1)


def _explain(
    survey: Survey,
    attempt: Attempt,
    detour: Detour,
    victims: list[Value],
    behind: list[Value],
    detours: Detours,
) -> Finding:
    source, (does, fix) = _source(detour), _WAYS[detour.way]
    loss, some = words.names(attempt.roots), victims or behind
    gets = f"{words.names(some)} {'gets' if len({value.name for value in some}) == 1 else 'get'} no gradient"
    if victims or detour.rejoining.role is Role.WHOLE:
        effect = f"so {gets} from {loss}"
    else:
        effect = f"so this term of {loss} is a constant, and {gets} from it"
    op = detour.op or detour.given.op
    message = (
        f"{words.quote(source, op.name if op else 'item')} {does.format(words.name(detour.given))}, {effect}."
    )
    onward = chain(detour.op.outputs[0] if detour.op else detour.given, detours.onward)
    path = [*some, *with_ops([detour.given] * bool(detour.op) + onward)]
    return survey.finding("cut", op, message, fix, dict.fromkeys(path), source=source, step=detour.position)

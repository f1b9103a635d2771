"""A parameter whose numbers go into the loss by a way that no gradient can take back.

`cut_search` finds such places, `cut_intent` picks out the mistakes, and this module puts them in words.
"""

from collections.abc import Iterator
from itertools import islice

from nbtensor.findings import words
from nbtensor.findings.context import BackwardCall, Context, is_temporary, is_trainable
from nbtensor.findings.cut_intent import CutIntent
from nbtensor.findings.cut_search import Cut, CutSearch, Role, may_have_cuts
from nbtensor.findings.finding import Finding, follow, with_ops
from nbtensor.findings.no_graph import nothing_requires_grad, sample_without_graph
from nbtensor.findings.updates import behind
from nbtensor.recording import Source, Value
from nbtensor.recording.op_facts import enclosing

#: How many of the last backward calls are checked, and how many lines for each. Each walks the tape.
_MAX_CALLS, _MAX_LINES = 3, 8

#: By `Cut.way`: what the line does, and the fix.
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
    "checkpoint": (
        "is reentrant and has no argument that requires grad, so it builds no graph for {}",
        "Pass `use_reentrant=False`.",
    ),
    "other": (
        "gives no gradient to {}",
        "Pass it as an argument that requires grad, or use torch's own ops.",
    ),
}


def cut_graph(context: Context) -> Iterator[Finding]:
    """A trainable tensor affects the loss, yet autograd connects it to none; or a term is constant.

    Numbers that are only logged never go into the loss. A straight-through estimator or a stop-gradient
    leaves its parameters another path. The rest are judged by their `Role` in the loss. A target is meant to
    be fixed, as are a model that no optimiser holds and the generated samples that a discriminator is given.
    """
    yield from list(_broken_paths(context)) or [
        *sample_without_graph(context),
        *nothing_requires_grad(context),
    ]


def _broken_paths(context: Context) -> Iterator[Finding]:
    if not may_have_cuts(context.recording) or not (starts := _starts(context)):
        return
    in_graph, reported = set(starts), set[Value]()
    latest = {call.source: call for call in context.backward_calls}
    for call in sorted(latest.values(), key=lambda call: -call.position)[:_MAX_CALLS]:
        search = CutSearch(context, call, in_graph)
        if constants := search.constant_gradients():
            yield _explain_constant(context, call, constants[-1], search)
            continue
        intent = CutIntent(context, call, search, starts)
        lines: dict[object, list[Cut]] = {}
        for cut in sorted(filter(intent.is_candidate, search.found), key=intent.rank):
            lines.setdefault(_source(cut), []).append(cut)
        for same in islice(lines.values(), _MAX_LINES):
            leaves = _leaves_behind([cut.given for cut in same])
            if intent.is_term_of_fixed_network(same[0]):
                leaves = [value for value in leaves if context.tensor_of[value] in context.trained]
            affected = [value for value in leaves if context.tensor_of[value] not in context.trained]
            fresh = {context.tensor_of[value] for value in affected or leaves} - reported
            if fresh and intent.is_fault(same[0], affected):
                reported |= fresh
                yield _explain(context, call, same[0], affected or leaves, search)
                if same[0].reentry.role is Role.WHOLE:
                    break


def _starts(context: Context) -> dict[Value, Value]:
    """For each value in autograd's graph, a leaf that it comes from: one that no loss reaches, if any."""
    recording, trained = context.recording, context.trained
    known = {path for member in recording.modules.values() for path in member.trainable}
    starts = {
        value: value
        for value in recording.values
        if is_trainable(value)
        and (value.kind == "leaf" or value in context.differentiated or value.name in known)
        if not is_temporary(value)
    }
    for op in recording.ops:
        if found := [starts[op.inputs[at]] for at in op.differentiable if op.inputs[at] in starts]:
            start = next((leaf for leaf in found if context.tensor_of[leaf] not in trained), found[0])
            starts.update((value, start) for value in op.outputs if value.requires_grad)
    return starts


def _leaves_behind(values: list[Value]) -> list[Value]:
    """The trainable leaves that autograd connects these values to."""
    return sorted(filter(is_trainable, behind(values)), key=lambda value: value.index)


def _source(cut: Cut) -> Source | None:
    op, escape = cut.op, cut.reentry.escape
    if op is None or (escape and cut.way == escape.detail):
        return escape.source if escape else None
    if cut.way == "no_grad":  # the outermost call of a module that built no graph at all
        calls = [g for g in enclosing(op) if g.outputs and not any(v.requires_grad for v in g.outputs)]
        if calls and calls[-1].source:
            return calls[-1].source
    return op.source


def _explain_constant(context: Context, call: BackwardCall, value: Value, search: CutSearch) -> Finding:
    assert isinstance(value.origin, tuple)
    run, values = context.recording.passes[value.origin[0]], follow(value, search.onward)
    message = (
        f"{words.quote(run.source, 'grad')} returns {words.name(value)} without a graph, so what it adds to "
        f"{words.names(call.roots)} is a constant, and trains nothing."
    )
    op, path = run.roots[0].op, [*run.roots, *with_ops(values)]
    fix = "Pass `create_graph=True`."
    return context.finding("cut", op, message, fix, path, source=run.source, step=run.position + 1)


def _explain(context: Context, call: BackwardCall, cut: Cut, some: list[Value], search: CutSearch) -> Finding:
    """`some` are the leaves that the cut leaves untrained or, if there are none, all those behind it."""
    source, (does, fix) = _source(cut), _WAYS[cut.way]
    loss = words.names(call.roots)
    gets = f"{words.names(some)} {'gets' if len({value.name for value in some}) == 1 else 'get'} no gradient"
    if context.tensor_of[some[0]] not in context.trained or cut.reentry.role is Role.WHOLE:
        effect = f"so {gets} from {loss}"
    else:
        effect = f"so this term of {loss} is a constant, and {gets} from it"
    op = cut.op or cut.given.op
    message = (
        f"{words.quote(source, op.name if op else 'item')} {does.format(words.name(cut.given))}, {effect}."
    )
    onward = follow(cut.op.outputs[0] if cut.op else cut.given, search.onward)
    path = [*some, *with_ops([cut.given] * bool(cut.op) + onward)]
    return context.finding("cut", op, message, fix, dict.fromkeys(path), source=source, step=cut.position)

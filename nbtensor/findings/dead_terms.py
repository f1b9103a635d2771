"""A term of the loss that trains nothing."""

from collections import defaultdict
from collections.abc import Iterator

from nbtensor.findings import words
from nbtensor.findings.context import Context, is_trainable
from nbtensor.findings.finding import Finding
from nbtensor.findings.updates import behind, updates_of
from nbtensor.recording import Op, Pass, Source, Value
from nbtensor.recording.op_facts import MOVES, base_name, differentiable, is_linear, named, operands

_PIECEWISE_LINEAR = named("relu leaky_relu prelu relu6 hardtanh abs clamp maximum minimum")


def dead_term(context: Context) -> Iterator[Finding]:
    """A term's gradient reaches only tensors that nothing updates, or a second derivative in it is all 0.

    Each term of a VQ-VAE trains a part that is stepped, and a term with a weight of 0 is meant to be off.
    """
    updates = updates_of(context)
    for run in {run.source: run for run in updates.filled}.values():
        stepped = updates.stepped_with(run)
        terms = _terms(context, run) if len(updates.filled[run]) > len(stepped) > 0 else []
        wanted = {grad.tensor for grad in updates.filled[run] if grad.tensor.kind == "leaf" and grad.reads}
        wanted |= updates.moved_by_hand.keys()
        for term in terms if len(terms) > 1 else ():
            attached = behind([term])
            leaves = sorted(
                {context.tensor_of[v] for v in attached if is_trainable(v)}, key=lambda v: v.index
            )
            is_dead = leaves and not any(leaf in stepped or leaf in wanted for leaf in leaves)
            if is_dead and (finding := _explain(context, run, term, leaves, attached, stepped)):
                yield finding
    yield from _zero_curvature(context)


def _terms(context: Context, run: Pass) -> list[Value]:
    """The scalars that are added up into the pass's root with a weight other than 0, in order."""
    terms, seen, waiting = [], set(run.roots), list(run.roots)
    while waiting:
        value = waiting.pop()
        if context.gradient_norm(value, run) == 0 or (op := value.op) is None:
            continue
        parts = differentiable(op)
        if is_linear(op) and parts and all(_is_sum_of_scalars(part) for part in parts):
            waiting += [part for part in parts if part not in seen]
            seen.update(parts)
        else:
            terms.append(value)
    return sorted(terms, key=lambda value: value.index)


def _is_sum_of_scalars(value: Value) -> bool:
    return value.shape.numel() == 1 or (value.op is not None and value.op.name == "stack")


def _explain(
    context: Context, run: Pass, term: Value, leaves: list[Value], attached: set[Value], stepped: set[Value]
) -> Finding | None:
    updates = updates_of(context)
    made_from = behind([term], past_cuts=True)
    cuts = [
        value.op
        for value in sorted(made_from, key=lambda value: -value.index)
        if value.op and not value.op.differentiable and not is_trainable(value)
        if any(given.requires_grad for given in operands(value.op))
    ]
    cut = next((op for op in cuts if _leads_to(context, operands(op), stepped)), None)
    if cut is None and not (updates.zeroed | updates.held).isdisjoint(leaves):
        return None  # the term is for an optimiser that steps at other times
    effect = f"{words.name(term)} has a gradient only for {words.names(leaves)}, which no step moves by it"
    if cut is not None and _is_target(context, cut, attached):
        return None  # the term is meant to train its own network, and `not-stepped` says whether it does
    if cut is None:
        message = f"{effect}, so this term of {words.names(run.roots)} trains nothing."
        fix = "Compute it from the model that is being trained, or give those parameters to an optimiser."
    else:
        message = (
            f"{words.call(cut)} cuts {words.name(operands(cut)[0])} off, so {effect}. It trains nothing."
        )
        fix = "Keep the graph in this term. Detach only in the step that trains the other network."
    op = cut or term.op
    return context.finding("dead-term", op, message, fix, filter(None, (op, term, *run.roots)))


def _leads_to(context: Context, values: list[Value], stepped: set[Value]) -> bool:
    return any(is_trainable(value) and context.tensor_of[value] in stepped for value in behind(values))


def _is_target(context: Context, cut: Op, attached: set[Value]) -> bool:
    """Whether what was cut off is only compared with a prediction."""
    readers = [op for value in cut.outputs for op in context.readers(value) if attached & set(op.outputs)]
    return bool(readers) and all(base_name(op) == "sub" or op.name.endswith("_loss") for op in readers)


def _zero_curvature(context: Context) -> Iterator[Finding]:
    """A network of `relu` has no curvature, so an equation for its second derivative cannot train it."""
    lines: dict[Source | None, list[tuple[Pass, Value]]] = defaultdict(list)
    for value in context.recording.values:
        if isinstance(value.origin, tuple) and value in context.toward_loss:
            run = context.recording.passes[value.origin[0]]
            if run.request and run.request.create_graph:
                lines[run.source].append((run, value))
    for found in lines.values():
        second = [(run, value, first) for run, value in found if (first := _first_derivative(run))]
        if not second or any(context.norm(value.kept) != 0 for _, value, _ in second):
            continue
        run, value, first = second[0]
        network = {other.op for other in behind([first]) if other.op and other.op.kind == "torch"}
        straight = [op for op in network if base_name(op) in _PIECEWISE_LINEAR]
        if not context.norm(first.kept) or not any(op.module or op in straight for op in network):
            continue
        cause = (
            f", since {words.call(min(straight, key=lambda op: op.index))} has no curvature"
            if straight
            else ""
        )
        message = (
            f"{words.quote(run.source, 'grad')} gives a second derivative that is 0 throughout{cause}. "
            f"So {words.name(value)} trains nothing."
        )
        fix = "Use a smooth activation, such as `tanh`, `softplus` or `gelu`."
        path: list[Op | Value] = [*straight, first, value]
        yield context.finding("dead-term", value.op, message, fix, path, source=run.source)


def _first_derivative(run: Pass) -> Value | None:
    """The derivative that this pass differentiates, if its root is one, or a part or the sum of one."""
    value = run.roots[0] if run.roots else None
    while value is not None and not isinstance(value.origin, tuple):
        op = value.op
        value = op.inputs[0] if op and (op.name in MOVES or op.name in ("sum", "mean")) else None
    return value

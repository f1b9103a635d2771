"""A parameter that gets a gradient, and that no optimiser moves."""

from collections import defaultdict
from collections.abc import Iterator

from nbtensor.common.words import counted
from nbtensor.findings import measures, words
from nbtensor.findings.context import Context, is_trainable
from nbtensor.findings.finding import Finding
from nbtensor.findings.updates import OptimizerStep, Updates, ahead, behind, updates_of
from nbtensor.recording import Op, Pass, Value
from nbtensor.recording.op_facts import enclosing, is_loss, operands

_FREEZE = "If it is meant to stay fixed, say so with `requires_grad_(False)`."


def not_stepped(context: Context) -> Iterator[Finding]:
    """An optimiser steps, but lacks a parameter that got a gradient, or gives it a learning rate of 0.

    A network that only scores the result is meant to stay fixed: a GAN's other half, a critic, a perceptual
    net, or the model under an optimised input. A rate of 0 on the first step of a schedule is warm-up.
    """
    updates = updates_of(context)
    if not updates.steps:
        return
    last = updates.steps[-1]
    before_a_step = (
        run
        for run, grads in updates.filled.items()
        if grads and (last.has_closure or grads[0].passes[run] < last.time)
    )
    latest = {run.source: run for run in before_a_step}
    reported: set[Value] = set()
    for run in latest.values():
        left = {grad.tensor for grad in updates.filled[run] if _is_left_out(updates, grad.tensor)} - reported
        if not left:
            continue
        steps, stepped = _next_steps(updates, run), updates.stepped_with(run)
        if stepped:
            step = next((step for step in steps if not stepped.isdisjoint(step.held)), steps[0])
            forgotten = _forgotten(context, run, left, stepped)
        else:
            step, forgotten = steps[0], left if _holds_another_model(context, steps[0]) else set()
        if forgotten:
            reported |= forgotten
            yield _explain(context, step, sorted(forgotten, key=lambda value: value.index), bool(stepped))
    yield from _zero_rates(context, updates)


def _next_steps(updates: Updates, run: Pass) -> list[OptimizerStep]:
    """The first step after the pass, or around it, and the later ones."""
    time = updates.filled[run][0].passes[run]
    before = [step for step in updates.steps if step.time < time]
    around = [step for step in before[-1:] if step.has_closure]
    return around + updates.steps[len(before) :]


def _is_left_out(updates: Updates, tensor: Value) -> bool:
    """Any other leaf may be an input, whose gradient the program wants for itself."""
    states = (state for state in (tensor, tensor.next) if state is not None)
    is_parameter = any(v.kind == "parameter" or (v.op and v.op.name == "Parameter") for v in states)
    return is_parameter and not updates.is_updated(tensor)


def _holds_another_model(context: Context, step: OptimizerStep) -> bool:
    """Whether the step found no gradient, and none of its tensors has run since it was made."""
    used = (value for op in context.recording.ops if op.module or op.differentiable for value in op.inputs)
    return step.is_empty and step.held.keys().isdisjoint(context.tensor_of[value] for value in used)


def _forgotten(context: Context, run: Pass, left: set[Value], stepped: set[Value]) -> set[Value]:
    """Those of the tensors that were `left` out which belong to what the optimiser is training."""
    if not any(value.kind == "parameter" for value in context.leaves[run] if _is_in(context, value, stepped)):
        return set()  # only an input is optimised
    trained_paths = {path for tensor in updates_of(context).held for path in _paths(tensor)}
    networks: dict[str, set[Value]] = defaultdict(set)
    for tensor in left:
        networks[next((path for path in _paths(tensor) if path not in trained_paths), "")].add(tensor)
    leaves = {value for value in context.leaves[run] if _is_in(context, value, stepped)}
    from_stepped = ahead(
        context, {value for value in context.recording.values if _is_in(context, value, stepped)}
    )
    to_stepped = behind([v for op in context.steps(run) if leaves.intersection(op.inputs) for v in op.inputs])
    forgotten = {tensor for tensor in networks.pop("", ()) if _paths(tensor)}
    forgotten |= {t for t in left if not _paths(t) and _works_with(context, run, t, from_stepped)}
    for path, tensors in networks.items():
        uses = [op for op in context.steps(run) if any(_is_in(context, v, tensors) for v in op.inputs)]
        if uses and _is_part_of_model(context, path, uses, trained_paths, from_stepped, to_stepped):
            forgotten |= tensors
    return forgotten


def _works_with(context: Context, run: Pass, tensor: Value, from_stepped: set[Value]) -> bool:
    """Whether a parameter outside any model meets the model's results other than in the sum of the loss."""
    results = ahead(context, {leaf for leaf in context.leaves[run] if context.tensor_of[leaf] is tensor})
    is_read = any(grad.reads for grad in updates_of(context).filled[run] if grad.tensor is tensor)
    return not is_read and any(
        value.op and value.op.name != "add" and not from_stepped.isdisjoint(value.op.inputs)
        for value in results
        if value.op and not (results & from_stepped).intersection(value.op.inputs)
    )


def _is_in(context: Context, value: Value, tensors: set[Value]) -> bool:
    return is_trainable(value) and context.tensor_of[value] in tensors


def _paths(tensor: Value) -> list[str]:
    """The paths of the modules around a parameter, outermost first."""
    parts = tensor.name.split(".")[:-1]
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def _is_part_of_model(
    context: Context,
    path: str,
    uses: list[Op],
    trained_paths: set[str],
    from_stepped: set[Value],
    to_stepped: set[Value],
) -> bool:
    """Whether a module that has no stepped parameter is a layer of the model, and no fixed network.

    `uses` are the ops that use its parameters, last first.
    """
    modes = {event.detail: event.training for event in context.recording.events if event.kind == "module"}
    if modes.get(path) is False and any(modes.get(trained) for trained in trained_paths):
        return False
    results = {value for op in uses for value in op.outputs}
    is_after = _trains_any(list(results), from_stepped)
    is_before = not to_stepped.isdisjoint(results)
    if is_after and is_before:
        return True
    if is_after and _also_takes_other_data(context, uses[-1], from_stepped):
        return False  # a discriminator or a perceptual net, which sees the real thing too
    weights = {context.tensor_of[value] for op in uses for value in op.inputs if is_trainable(value)}
    weights -= updates_of(context).held
    from_network = ahead(context, {v for v in context.recording.values if _is_in(context, v, weights)})
    losses = [op for value in ahead(context, results) for op in context.readers(value) if _compares(op)]
    if any(group.name in trained_paths for group in enclosing(uses[0]) if group.kind == "module"):
        is_judged = [op.name.startswith("binary_") and not _has_real_targets(op) for op in losses]
        return not (is_after and losses and all(is_judged))
    if is_before:  # a generator's samples are one of two things that the stepped network is given
        first = min(
            (op for value in from_network for op in context.readers(value) if _is_layer(op, from_stepped)),
            key=lambda op: op.index,
            default=None,
        )
        if first is None or _also_takes_other_data(context, first, from_network):
            return False
    is_joined = all(_trains_any(op.outputs, from_stepped) for op in losses)
    return bool(losses) and is_joined and all(_has_real_targets(op) for op in losses)


def _trains_any(values: list[Value], from_stepped: set[Value]) -> bool:
    return any(is_trainable(value) and value in from_stepped for value in behind(values))


def _is_layer(op: Op, from_stepped: set[Value]) -> bool:
    return any(is_trainable(value) and value in from_stepped for value in op.inputs)


def _also_takes_other_data(context: Context, layer: Op, derived: set[Value]) -> bool:
    """Whether a layer is also given numbers that are not among the `derived`, alone or in one batch."""
    weights = {context.tensor_of[value] for value in layer.inputs if is_trainable(value)}
    for op in context.recording.ops:
        if op.name == layer.name and any(_is_in(context, value, weights) for value in op.inputs):
            given = [value for value in operands(op) if not is_trainable(value)]
            maker = given[0].op if given else None
            if maker and maker.name in ("cat", "concat") and not (maker.args[1:] or maker.kwargs):
                if not derived.issuperset(maker.inputs):
                    return True
            elif derived.isdisjoint(given):
                return True
    return False


def _compares(op: Op) -> bool:
    """Whether it is one of torch's losses, or the difference with which one written by hand begins."""
    is_difference = op.name == "sub" and not op.module and len(op.inputs) == 2 and len(op.differentiable) == 1
    return is_loss(op) or is_difference


def _has_real_targets(loss: Op) -> bool:
    """A generator's loss has the same label for every example, or a target that is itself computed."""
    target = next((value for value in loss.inputs[:2] if not value.requires_grad), None)
    span = measures.real_range(target.kept) if target else None
    return span is not None and span[0] != span[1]


def _explain(context: Context, step: OptimizerStep, tensors: list[Value], holds_others: bool) -> Finding:
    call, names = words.quote(step.event.source, "step"), words.names(tensors)
    gets, them = ("gets", "it") if len(tensors) == 1 else ("get", "them")
    message = f"{names} {gets} a gradient, but the optimiser of {call} does not hold {them}"
    if not holds_others:
        message += ". It holds only tensors that took no part in the loss."
        fix = "Make the optimiser last, from the model that runs: after any copy, reload or replaced layer."
    elif updates_of(context).zeroed.issuperset(tensors):
        message += ", and the one that does never steps."
        fix = f"Call `step()` on every optimiser. {_FREEZE}"
    elif "[" in tensors[0].name:
        message += f", so nothing moves {them}."
        fix = (
            "`parameters()` misses layers in a plain list or dict: use `nn.ModuleList` or `nn.ModuleDict`. "
            + _FREEZE
        )
    else:
        message += f", so nothing moves {them}."
        fix = f"Make the optimiser once the model is complete, with every parameter in a group. {_FREEZE}"
    return _finding(context, step, message, fix, tensors)


def _zero_rates(context: Context, updates: Updates) -> Iterator[Finding]:
    history: dict[Value, list[OptimizerStep]] = defaultdict(list)
    for step in updates.steps:
        for tensor in step.fed:
            history[tensor].append(step)
    stuck: dict[OptimizerStep, list[Value]] = defaultdict(list)
    for tensor, steps in history.items():
        recent = [step.held[tensor] for step in steps[-2:]]
        if all(held and held.rate == 0 and (len(recent) > 1 or not held.is_reduced) for held in recent):
            stuck[steps[-1]].append(tensor)
    for step, tensors in stuck.items():
        tensors.sort(key=lambda value: value.index)
        if all(_has_stayed(context, tensor, step) for tensor in tensors):
            message = (
                f"{words.quote(step.event.source, 'step')} has a learning rate of 0 for "
                f"{words.names(tensors)}, so it leaves {counted(len(tensors), 'parameter')} unchanged."
            )
            fix = f"Check this group's `lr`, and the length of any schedule. {_FREEZE}"
            yield _finding(context, step, message, fix, tensors)


def _has_stayed(context: Context, tensor: Value, step: OptimizerStep) -> bool:
    """An optimiser that finds its own rate may move a tensor whatever its `lr`."""
    return not updates_of(context).change(step, tensor)


def _finding(context: Context, step: OptimizerStep, message: str, fix: str, tensors: list[Value]) -> Finding:
    left = set(tensors)
    uses = (op for op in context.recording.ops if any(_is_in(context, value, left) for value in op.inputs))
    path: list[Op | Value] = [op for op in uses if op.differentiable]
    source, position = step.event.source, step.event.position
    return context.finding("not-stepped", None, message, fix, path, source=source, step=position)

"""For each parameter: whether it got a gradient, whether an optimiser stepped it, and whether it moved."""

from collections import Counter
from dataclasses import dataclass
from functools import reduce
from typing import Literal

from nbtensor.common.elements import add
from nbtensor.common.stats import norm
from nbtensor.findings.context import Context, is_temporary
from nbtensor.findings.updates import GradSum, OptimizerStep, updates_of
from nbtensor.recording import Op, Recording, Value

Verdict = Literal[
    "learns", "frozen", "no gradient", "zero gradient", "not stepped", "update lost", "has gradient"
]
#: The verdicts on a parameter that is meant to learn, and does not.
FAULTS = ("no gradient", "zero gradient", "not stepped", "update lost")


@dataclass(frozen=True, slots=True)
class ParameterRow:
    """The norms are those of its newest update. Each is None if there was none, or it was not kept."""

    name: str
    #: Of the sum over micro-batches, as the passes gave it: before any clipping or unscaling.
    grad_norm: float | None
    #: The class of the optimiser that holds it.
    optimizer: str | None
    update_norm: float | None
    verdict: Verdict


def parameter_rows(recording: Recording) -> list[ParameterRow]:
    """The parameters of the modules that ran, in the models' order; then any others that were stepped."""
    context = Context(recording)
    updates = updates_of(context)
    newest = {context.tensor_of[value]: value for value in recording.values if value.kind != "result"}
    sums: dict[Value, list[GradSum]] = {}
    for grad in updates.sums:
        sums.setdefault(grad.tensor, []).append(grad)
    holders = {tensor: step for step in updates.steps for tensor in step.held}
    rows: dict[object, ParameterRow] = {}
    for member in recording.modules.values():
        rows |= {path: ParameterRow(path, None, None, None, "no gradient") for path in member.trainable}
    for tensor, value in newest.items():
        is_own = value.kind == "parameter" and (tensor in sums or value.name in rows or _ran(context, tensor))
        if is_own or ((tensor in holders or tensor in updates.moved_by_hand) and not is_temporary(value)):
            is_replacing = value.name in rows and rows[value.name].verdict == "no gradient"
            key = value.name if is_replacing or value.name not in rows else tensor
            rows[key] = _row(context, tensor, value, sums.get(tensor, []), holders.get(tensor))
    for step in {step.optimizer: step for step in updates.steps}.values():
        state, kind = step.event.optimizer, step.event.detail
        for at, held in enumerate(state.held if state else ()):
            if held.value is None and (held.path or all(step.held.values())):
                name = held.path or f"parameter {at} of {kind}"
                verdict: Verdict = "no gradient" if held.requires_grad else "frozen"
                if held.has_grad:  # from before the block, where the tape did not see the parameter
                    verdict = "has gradient"
                if name not in rows or rows[name].verdict == "no gradient":
                    rows[name] = ParameterRow(name, None, kind, None, verdict)
    order = {path: at for at, path in enumerate(recording.modules)}
    return sorted(rows.values(), key=lambda row: order.get(row.name.rpartition(".")[0], len(order)))


def summary(rows: list[ParameterRow]) -> str:
    """Such as "4 learn, 1 frozen, 2 not stepped"."""
    plural = {"learns": "learn", "has gradient": "have gradient"}
    counts = Counter(row.verdict for row in rows).items()
    return ", ".join(f"{n:,} {plural.get(verdict, verdict) if n > 1 else verdict}" for verdict, n in counts)


def _ran(context: Context, tensor: Value) -> bool:
    """Whether a module of the program has it. One that was only made in the block, or replaced, has not."""
    return tensor.name.rpartition(".")[0] in context.recording.modules


def _row(
    context: Context, tensor: Value, newest: Value, sums: list[GradSum], holder: OptimizerStep | None
) -> ParameterRow:
    updates = updates_of(context)
    optimizer = holder.event.detail if holder else None
    grad = next((grad for grad in reversed(sums) if grad.updates), sums[-1] if sums else None)
    update: OptimizerStep | Op | None = [*grad.updates][-1] if grad and grad.updates else None
    if grad is None:  # `autograd.grad` fills no `.grad`, and a master weight's is assigned
        runs = [run for run in context.finished if _has_gradient(tensor, run.index)][-1:]
        update = holder if holder and tensor in holder.fed else None
    else:
        until = grad.updates[update] if update and not (holder and holder.has_closure) else float("inf")
        runs = [run for run, time in grad.passes.items() if time < until]
    update = update or updates.moved_by_hand.get(tensor)
    parts = [context.leaf_gradient(tensor, run) for run in runs]
    size = norm(reduce(add, parts)) if parts else None
    change = updates.change(update, tensor) if update else None
    verdict: Verdict
    if not runs and update is None:
        verdict = "no gradient" if _is_trainable(context, newest, holder) else "frozen"
    elif size == 0:
        verdict = "zero gradient"
    elif update is None:
        verdict = "not stepped" if updates.steps else "has gradient"
    elif change == 0:
        held = update.held[tensor] if isinstance(update, OptimizerStep) else None
        verdict = "not stepped" if held and held.rate == 0 else "update lost"
    else:
        verdict = "learns"
    return ParameterRow(_name(newest, tensor, holder), size, optimizer, change, verdict)


def _name(newest: Value, tensor: Value, holder: OptimizerStep | None) -> str:
    """A tensor that no variable or model holds is named after an op, which says less than its place does."""
    state = holder.event.optimizer if holder else None
    if holder is None or state is None or newest.kind == "parameter" or "(" not in newest.name:
        return newest.name
    places = (at for at, held in enumerate(state.held) if held is holder.held[tensor])
    return next((f"parameter {at} of {holder.event.detail}" for at in places), newest.name)


def _has_gradient(tensor: Value | None, pass_index: int) -> bool:
    while tensor is not None and pass_index not in tensor.gradients:
        tensor = tensor.next
    return tensor is not None


def _is_trainable(context: Context, value: Value, holder: OptimizerStep | None) -> bool:
    """A value keeps the flag that it had when it was last used, which may be before it was frozen."""
    if holder and (held := holder.held[context.tensor_of[value]]):
        return held.requires_grad
    member = context.recording.modules.get(value.name.rpartition(".")[0])
    return value.name in member.trainable if member else value.requires_grad

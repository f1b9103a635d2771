"""Gradients and updates that are too small for 16 bits."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from nbtensor.common.stats import stats
from nbtensor.common.words import dtype_text, number_in_words
from nbtensor.findings import measures, words
from nbtensor.findings.context import Context
from nbtensor.findings.finding import Finding
from nbtensor.findings.loss_scale import loss_scale
from nbtensor.findings.updates import GradSum, OptimizerStep, source_of, updates_of
from nbtensor.recording import Op, Pass, Value

_NARROW = (torch.float16, torch.bfloat16)
#: The least positive number of float16, which is also the distance between its smallest numbers.
_LEAST = 2.0**-24
#: A gradient is underflowing if its elements that are not 0 are about this size, and this share is 0.
_TINY, _MANY_ZEROS = 8 * _LEAST, 0.1
#: What an op was given, for each element of its input, when even the smallest slope could explain that.
_SMALL = 1e-4
#: A loss that is multiplied by this much is being scaled.
_SCALED = 8
#: An update is lost if this share of the elements with a gradient stay as they were.
_MOST = 0.5
#: A tensor's gradient is no more than rounding if its elements are this much smaller than another's.
_NEGLIGIBLE = 1e-2


class _Unmoved(NamedTuple):
    """Of the `pushed` elements, which have a gradient, how many `stayed`. `size` is the gradient's mean."""

    stayed: int
    pushed: int
    size: float


def precision(context: Context) -> Iterator[Finding]:
    """Gradients underflow in float16 with no scaler, or a 16-bit parameter is too coarse for its update.

    A mask makes zeros too, but the other elements are then of ordinary size. In warm-up, updates are meant to
    be small. Master weights, and an optimiser that is not torch's own, may keep what is rounded away.
    """
    for run in context.finished:
        if (loss_scale(run) or 1) < _SCALED and (finding := _underflow(context, run)):
            yield finding
            return
    yield from _lost_updates(context)


def _underflow(context: Context, run: Pass) -> Finding | None:
    for op in context.steps(run):
        for value, part in context.index.sent(op, run.index):
            if value.dtype != torch.float16 or value.kind != "result" or value.shape.numel() < 2:
                continue
            total = measures.gradient(value, run.index)
            count, size = value.shape.numel(), context.norm(total)
            if size is None or not size < _TINY * math.sqrt(count) or not _was_small(context, run, op, value):
                continue
            found = stats(total)
            assert found is not None
            if found.zeros >= _MANY_ZEROS * count and size <= _TINY * math.sqrt(count - found.zeros):
                message = (
                    f"In {words.quote(run.source, 'backward')}, the gradient of {words.name(value)} is too "
                    f"small for `float16`, which ends at {number_in_words(_LEAST, 1)}, and rounds to 0"
                    f"{words.elements(found.zeros, count)}."
                )
                fix = "Scale the loss with `torch.amp.GradScaler`, or compute in `torch.bfloat16`."
                step = context.steps(run)[op]
                path: list[Op | Value] = [*run.roots, part.op, value]
                return context.finding("precision", op, message, fix, path, source=run.source, step=step)
    return None


def _was_small(context: Context, run: Pass, op: Op, value: Value) -> bool:
    """Whether the op got a gradient that was small already. If not, zeros are the op's own doing."""
    result = next((output for output in op.outputs if run.index in output.gradients), None)
    above = context.gradient_norm(result, run) if result else None
    if result is None or not above:
        return False
    each = above / math.sqrt(result.shape.numel()) * min(1, result.shape.numel() / value.shape.numel())
    # With no element left to show the size, a weight of 0 or a perfect fit would look the same.
    return each < (_SMALL if context.gradient_norm(value, run) else _TINY)


def _lost_updates(context: Context) -> Iterator[Finding]:
    updates = updates_of(context)
    # A model may have been made in float32, and converted in the block.
    narrow = {context.tensor_of[v]: v.dtype for v in context.differentiated if v.dtype in _NARROW}
    latest: dict[object, dict[Value, tuple[OptimizerStep | Op, GradSum]]] = {}
    for grad in updates.sums:
        for update in grad.updates if grad.tensor in narrow else ():
            if _is_plain(update, grad.tensor):
                latest.setdefault(source_of(update), {})[grad.tensor] = update, grad
    for found in latest.values():
        counts = {t: c for t, (update, grad) in found.items() if (c := _unmoved(context, update, grad))}
        if not counts:
            continue
        if tensors := _rounded_away(counts):
            lost, total = sum(counts[t].stayed for t in tensors), sum(counts[t].pushed for t in tensors)
            update = found[tensors[0]][0]
            message = (
                f"{words.quote(source_of(update), 'step')} moves {words.names(tensors)} by less than "
                f"`{dtype_text(narrow[tensors[0]])}` can tell apart, so the update is rounded away"
                f"{words.elements(lost, total)}."
            )
            fix = "Keep the parameters in `float32`, and use `torch.autocast` for the forward pass."
            at = context.index.position(update) if isinstance(update, Op) else update.event.position
            yield context.finding("precision", None, message, fix, tensors, source=source_of(update), step=at)


def _rounded_away(counts: dict[Value, _Unmoved]) -> list[Value]:
    """Each tensor that lost most of its update if the model did; or else each that lost all of it."""
    if sum(count.stayed - _MOST * count.pushed for count in counts.values()) >= 0:
        lost = [tensor for tensor, count in counts.items() if count.stayed >= _MOST * count.pushed]
    else:
        least = _NEGLIGIBLE * max(count.size for count in counts.values())
        lost = [t for t, count in counts.items() if count.stayed == count.pushed > 3 and count.size > least]
    return sorted(lost, key=lambda tensor: tensor.index)


def _is_plain(update: OptimizerStep | Op, tensor: Value) -> bool:
    if isinstance(update, Op):
        return update.name in ("add_", "sub_", "addcdiv_")
    held = update.held[tensor]
    return hasattr(torch.optim, update.event.detail) and bool(held and held.rate and not held.is_reduced)


def _unmoved(context: Context, update: OptimizerStep | Op, grad: GradSum) -> _Unmoved | None:
    before, after = updates_of(context).around(update, grad.tensor)
    run = [*grad.passes][-1]
    old, new, slope = map(
        measures.real_elements, (before.kept, after.kept, context.leaf_gradient(grad.tensor, run))
    )
    if old is None or new is None or slope is None:
        if before.kept is not None:
            op = update if isinstance(update, Op) else after.op
            context.cannot_check(op, f"whether the update of {words.name(grad.tensor)} is rounded away")
        return None
    pushed = slope != 0
    count = int(pushed.sum())
    return _Unmoved(int((pushed & (old == new)).sum()), count, float(slope.abs().mean())) if count else None

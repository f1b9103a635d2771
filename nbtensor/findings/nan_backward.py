"""A finite loss whose gradient is NaN or infinite."""

import math
from collections.abc import Iterator

import torch

from nbtensor.common.stats import Kept
from nbtensor.common.words import number_in_words
from nbtensor.findings import measures, words
from nbtensor.findings.context import Context
from nbtensor.findings.finding import Finding, follow
from nbtensor.findings.nan_forward import at_element
from nbtensor.findings.nonfinite import step_stopped_at
from nbtensor.recording import Contribution, Op, Pass, Value
from nbtensor.recording.op_facts import base_name, named

_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_FIXES = {
    named("sqrt rsqrt pow"): (
        "Add a small constant under the root, or use `torch.cdist` or `torch.linalg.norm`."
    ),
    named("acos asin arccos arcsin acosh atanh"): "Clamp the argument to just inside its range, as by 1e-6.",
    named("log log2 log10 xlogy"): "Keep the argument above 0 with `clamp(min=1e-12)` before the logarithm.",
    named("atan2 angle hypot div"): "Keep the arguments away from 0 by adding a small constant.",
    named("std var"): "Take the root yourself, with a small constant under it: `(x.var() + 1e-8).sqrt()`.",
    named("svd linalg_svd linalg_eigh linalg_eig"): (
        "The vectors have no derivative where two values are equal. Use only the values, or add noise."
    ),
    named("softmax log_softmax logsumexp"): (
        "Leave each row one element that is not masked, or mask with a large finite number."
    ),
}
_MASK_FIRST = (
    "Mask before the op, not after it: give it safe arguments, as in `f(torch.where(ok, x, 1.0))`, "
    "or pick out the elements first, as in `f(x[ok])`."
)


def nan_backward(context: Context) -> Iterator[Finding]:
    """An op's backward turns a finite gradient into a NaN or infinity, which reaches a leaf.

    One that a later mask removes does no harm, and one that `GradScaler` checks for is its way of
    finding a scale. Only the first such pass is reported, since an update spreads its NaNs.
    """
    scaled = any(op.name == _UNSCALE for op in context.recording.ops)
    step = step_stopped_at(context.recording)
    for run in context.recording.passes:
        is_paused_here = step is not None and step.pass_index == run.index
        if any(measures.is_nonfinite(root.kept) for root in run.roots):
            return
        leaves = [v for v in context.leaves[run] if not math.isfinite(context.gradient_norm(v, run) or 0)]
        if run.failed is not None and "returned nan values" in (run.error or ""):  # anomaly detection
            leaves = run.failed.inputs
        elif step is not None and is_paused_here:  # a live session, paused short of the leaves
            leaves = list(dict.fromkeys(step.op.inputs))
            leaves = [v for v in leaves if measures.is_nonfinite(measures.gradient(v, run.index))] or leaves
        search = _Search(run, leaves)
        found = _origin(context, run, search)
        if found is None and leaves and run.error is None and not scaled:
            if _has_lost_part(context, run):
                context.cannot_check(None, f"why the gradient of {words.name(leaves[0])} is not finite")
            elif finding := _explain_total(context, run, search):
                yield finding
                return
        if found is not None and (is_paused_here or not (scaled and _overflowed(found[0].op))):
            yield _explain(context, run, *found, leaves)
            return


def _has_lost_part(context: Context, run: Pass) -> bool:
    """Whether a contribution is a sum of sketches, of which nothing is known."""
    values = context.index.reached(run.index)
    return any(part.kept is None for value in values for part in value.gradients[run.index].contributions)


class _Search:
    """Walks from the leaves towards the loss, along the gradients that are not finite or were not kept."""

    def __init__(self, run: Pass, leaves: list[Value]) -> None:
        #: For each value, the next one on its way to a leaf.
        self.onward: dict[Value, Value] = {}
        #: The contributions that are not finite though the gradient above is finite, each with its value.
        self.from_ops: list[tuple[Contribution, Value]] = []
        #: The values whose gradient is not finite though every contribution is finite.
        self.from_totals: list[Value] = []
        seen, waiting = set(leaves), list(leaves)
        while waiting:
            value = waiting.pop()
            if (gradient := value.gradients.get(run.index)) is None:
                continue
            parts = [p for p in gradient.contributions if p.kept is None or measures.is_nonfinite(p.kept)]
            if not parts and measures.is_nonfinite(gradient.kept):
                self.from_totals.append(value)
            for part in parts:
                results = [result for result in part.op.outputs if run.index in result.gradients]
                above = {result: result.gradients[run.index].kept for result in results}
                if part.kept is not None and not any(map(measures.is_nonfinite, above.values())):
                    self.from_ops.append((part, value))
                for result, total in above.items():
                    if result not in seen and (total is None or measures.is_nonfinite(total)):
                        seen.add(result)
                        self.onward[result] = value
                        waiting.append(result)


def _origin(context: Context, run: Pass, search: _Search) -> tuple[Contribution, list[Value]] | None:
    """The first contribution that is not finite though the gradient above it is, and its path to a leaf."""
    if not search.from_ops:
        return None
    part, value = min(search.from_ops, key=lambda origin: context.steps(run).get(origin[0].op, 0))
    return part, follow(value, search.onward)


def _explain_total(context: Context, run: Pass, search: _Search) -> Finding | None:
    """A gradient that is not finite though no op sent it so: a seed, a hook's result, or too large a sum."""
    if not search.from_totals:
        return None
    values = follow(search.from_totals[0], search.onward)
    value, leaf = values[0], values[-1]
    gradient, name = value.gradients[run.index], words.name(value)
    word = measures.worst_nonfinite(gradient.kept)[0]
    op = gradient.contributions[-1].op if gradient.contributions else value.op
    if gradient.edited or op is None:
        return None
    if value.hooked:
        cause, fix = f"A hook on {name} makes its gradient {word}", "Look for a division by zero in the hook."
    elif value in run.roots:
        cause = f"The backward pass starts at {name} with a gradient that holds {word}"
        fix = "Check the gradient that is passed to `backward`."
    else:
        cause = f"The gradient of {name} is {word}, though each op on the tape sends it finite numbers"
        fix = "Their sum may be too large for its dtype. If not, look at what uses it outside the block."
    effect = "" if leaf is value else f", so the gradient of {words.name(leaf)} is not finite"
    step = context.steps(run).get(op)
    return context.finding("nan-backward", value.op or op, f"{cause}{effect}.", fix, values, step=step)


def _overflowed(op: Op) -> bool:
    """Whether a smaller loss scale may help: the op works in float16, and its own numbers have no NaN."""
    values = (*op.inputs, *op.outputs)
    narrow = any(value.dtype == torch.float16 for value in values)
    return narrow and not any(measures.has_nan(value.kept) for value in values)


def _explain(
    context: Context, run: Pass, part: Contribution, values: list[Value], leaves: list[Value]
) -> Finding:
    op, given, leaf = part.op, values[0], values[-1]
    word, count = measures.worst_nonfinite(part.kept)
    share = words.elements(count, given.shape.numel())
    at = at_element(op, op.outputs[0], measures.real_elements(part.kept)) if op.kind == "torch" else ""
    masked = next((v for v in (*op.inputs, *op.outputs) if measures.has_nan(v.kept)), None)
    masked = masked or next((v for v in op.outputs if measures.is_nonfinite(v.kept)), None)
    outcome = measures.worst_nonfinite(measures.gradient(leaf, run.index))[0] if run.error is None else "NaN"
    effect = f"the gradient of {words.name(leaf)} is {outcome}"
    if len(leaves) > 1 and run.error is None:
        effect += f", and {len(leaves) - 1:,} more {'is' if len(leaves) == 2 else 'are'} not finite either"
    fix = next((text for ops, text in _FIXES.items() if base_name(op) in ops), None)
    if masked is not None or _is_masked(op, run, part.kept):
        held = "its slope is infinite"
        if masked is not None:
            held = f"{words.name(masked)} holds {measures.worst_nonfinite(masked.kept)[0]}"
        message = (
            f"The backward of {words.call(op)} gives {word}{share}: {held}{f' where {at}' if at else ''}. "
            f"A later `where` or mask keeps those elements out of the loss, but only by sending them a "
            f"gradient of 0, and 0 × ∞ and 0 × NaN are both NaN. So {effect}."
        )
        fix = fix if fix and "softmax" in op.name else _MASK_FIRST
    elif at and given.dtype.itemsize > 2:
        message = f"{words.call(op)} has no finite slope where {at}{share}, so {effect}."
    else:
        above = max(context.gradient_norm(v, run) or 0 for v in op.outputs)
        message = (
            f"The backward of {words.call(op)} turns a gradient of size {number_in_words(above)} into "
            f"{word} for {words.name(given)}{share}, so {effect}."
        )
        if given.dtype == torch.float16:
            fix = "`torch.float16` ends at 65504: scale the loss less, or do this step in `torch.float32`."
    path = [op, *(item for value in values for item in (value, value.op) if item and item is not leaf.op)]
    fix = fix or "Keep its arguments away from the points where its slope is not finite."
    return context.finding("nan-backward", op, message, fix, path, step=context.steps(run)[op])


def _is_masked(op: Op, run: Pass, given: Kept) -> bool:
    """Whether a later op, such as `where`, sent a gradient of 0 to each element that is not finite here."""
    result, passed = op.outputs[0], measures.real_elements(given)
    above = measures.real_elements(measures.gradient(result, run.index))
    if above is None or passed is None or above.shape != passed.shape:
        return False
    selections = ("where", "masked_fill", "getitem", "masked_select", "setitem", "triu", "tril")
    picked = any(base_name(part.op) in selections for part in result.gradients[run.index].contributions)
    return picked and not above[~passed.isfinite()].any()

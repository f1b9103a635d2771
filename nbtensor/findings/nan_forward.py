"""A loss that is NaN or infinite."""

from collections.abc import Iterator

from torch import Tensor

from nbtensor.common.elements import is_inexact
from nbtensor.common.words import number_in_words
from nbtensor.findings import measures, words
from nbtensor.findings.context import Context
from nbtensor.findings.finding import Finding, follow, with_ops
from nbtensor.findings.nonfinite import adds_infinities, is_deliberate, severity, step_stopped_at
from nbtensor.recording import Op, Value
from nbtensor.recording.op_facts import base_name, named, operands

_FIXES = {
    named("log log2 log10 log1p logit xlogy"): (
        "Keep the argument above 0 with `clamp(min=1e-12)`, or work from logits with `log_softmax`, "
        "`logsigmoid` or `binary_cross_entropy_with_logits`."
    ),
    named("sqrt rsqrt"): "Keep the argument above 0, as with `clamp(min=1e-12)`.",
    named("pow"): "A fractional power needs a base of 0 or more, and a negative one a base other than 0.",
    named("div true_divide reciprocal"): "Keep the divisor away from 0: add a small constant, or clamp it.",
    named("exp expm1 exp2 sinh cosh"): (
        "Subtract the maximum first, use `logsumexp`, `softmax` or `softplus`, or clamp the argument."
    ),
    named("std var std_mean var_mean"): (
        "It needs two elements or more: skip such a batch, or pass `correction=0`."
    ),
    named("mean"): (
        "The mean of no elements is NaN: skip that case, or divide the sum by a count of at least 1."
    ),
    named("acos asin arccos arcsin atanh arctanh"): "Clamp the argument to just inside (-1, 1).",
    named("softmax log_softmax multi_head_attention_forward scaled_dot_product_attention"): (
        "Leave each row one element that is not masked, or mask with a large finite number."
    ),
    named("cross_entropy nll_loss"): (
        "Skip a batch whose targets are all ignored, and mask no target's class."
    ),
}
_ZERO_TIMES_INFINITY = (
    "0 × ∞ is NaN: pick the elements out with a mask before multiplying, or keep them finite."
)
_OTHERWISE = "Keep its arguments within the range where it is finite."
_LAST_OPS = 32


def nan_forward(context: Context) -> Iterator[Finding]:
    """A NaN or infinity reaches the loss or an op that raised, or a live session is paused on it.

    The search goes back from the loss, so it never meets a mask of -inf that softmax absorbs. An infinity
    that the program wrote out is deliberate: the op that turns it into a NaN is reported instead.
    """
    ops = context.recording.ops
    last = ops[-1].inputs if ops and ops[-1].error else []
    if context.recording.is_cut:  # the loss may have come later, so a NaN in the last results counts too
        last = [value for op in reversed(ops[-_LAST_OPS:]) for value in op.outputs]
    symptoms = (*context.losses, *(value for value in last if measures.has_nan(value.kept)))
    first, paused_on = next((value for value in symptoms if measures.is_nonfinite(value.kept)), None), None
    if (step := step_stopped_at(context.recording)) is not None and step.phase == "forward":
        paused_on = max(step.op.outputs, key=lambda value: severity([value.kept]))
    for symptom in dict.fromkeys((first, paused_on)):
        if symptom and (finding := _explain(context, symptom, is_mistake=symptom is paused_on)):
            yield finding


def _explain(context: Context, symptom: Value, is_mistake: bool = False) -> Finding | None:
    """Follow the numbers that are not finite back from `symptom`, and report the first that was a mistake.

    With `is_mistake`, the symptom is known to be one, even if it looks like a mask.
    """
    onward: dict[Value, Value] = {}
    origins, first_nans, waiting = [], [], [symptom]
    while waiting:
        value = waiting.pop()
        sources = _nonfinite_inputs(value)
        known = [source for source in sources if source.kept is not None]
        if (value.kept is not None and not known) or adds_infinities(value):
            origins.append(value)
        if measures.has_nan(value.kept) and not any(measures.has_nan(other.kept) for other in known):
            first_nans.append(value)
        for source in sources:
            if source not in onward:
                onward[source] = value
                waiting.append(source)
    mistakes = [value for value in origins if not is_deliberate(value)]
    cause = min(
        mistakes or first_nans or ([symptom] if is_mistake else origins), key=lambda value: value.index
    )
    if cause.grad_of and any(measures.is_nonfinite(g.kept) for g in cause.grad_of.gradients.values()):
        return None  # it came from a gradient, through an update, so `nan_backward` reports it
    values = follow(cause, onward)
    word, count = measures.worst_nonfinite(cause.kept)
    held = f"{word}{words.elements(count, cause.shape.numel())}"
    outcome, _ = measures.worst_nonfinite(symptom.kept)
    effect = "" if cause is symptom else f", so {words.name(symptom)} is {outcome}"
    if cause.op is None or not operands(cause.op):
        op = cause.op or next((value.op for value in values if value.op), None)
        where = f" when {words.call(op)} {'makes' if cause.op else 'uses'} it" if op else ""
        message = f"{words.name(cause)} already holds {held}{where}{effect}."
        fix = "Clean the data first: drop those rows, or fill them in with `torch.nan_to_num`."
    else:
        op, fix = cause.op, _OTHERWISE
        message = f"{words.call(op)} gives {held}{_circumstances(cause)}{effect}."
        if base_name(op) == "mul" and word == "NaN":
            fix = _ZERO_TIMES_INFINITY
        elif cause.dtype.itemsize == 2:
            fix = f"{words.code(str(cause.dtype))} has a narrow range: do this step in `torch.float32`."
    fix = next((text for ops, text in _FIXES.items() if op and op is cause.op and base_name(op) in ops), fix)
    if mask := next((value.op for value in values[1:] if value.op and _is_masking(value.op)), None):
        fix = f"Multiplying by 0, as {words.call(mask)} does, does not remove a NaN: mask first. {fix}"
    return context.finding("nan-forward", op, message, fix, [*filter(None, [cause.op]), *with_ops(values)])


def _is_masking(op: Op) -> bool:
    """Whether it multiplies NaNs by a mask of 0 and 1."""
    if base_name(op) != "mul" or not any(measures.has_nan(value.kept) for value in op.inputs):
        return False
    return any(measures.is_mask(v.kept) and (measures.real_range(v.kept) or (1,))[0] == 0 for v in op.inputs)


def _nonfinite_inputs(value: Value) -> list[Value]:
    """The inputs that may have passed on a NaN or infinity: those that have one, or else those not kept."""
    if value.op is None:
        return []
    inputs = [other for other in operands(value.op) if is_inexact(other.dtype)]
    nonfinite = [
        other for other in inputs if measures.is_nonfinite(other.kept) and _gets_through(other, value)
    ]
    nans = [other for other in nonfinite if measures.has_nan(other.kept)]
    return nans or nonfinite or [other for other in inputs if other.kept is None and not other.uninitialised]


def _gets_through(given: Value, result: Value) -> bool:
    """False if `where` picked none of this input's NaNs and infinities."""
    before, after = measures.real_elements(given.kept), measures.real_elements(result.kept)
    if result.op is None or base_name(result.op) != "where" or before is None or after is None:
        return True
    return bool((~before.isfinite() & ~after.isfinite()).any())


def _circumstances(result: Value) -> str:
    """The op's arguments at an element that is not finite, or else their shape or range."""
    op = result.op
    assert op is not None
    if at := at_element(op, result, measures.real_elements(result.kept)):
        return f" where {at}"
    given = operands(op)[0]
    if given.shape.numel() <= 1:
        amount = "only one element" if given.shape.numel() else "no elements"
        return f" since {words.name(given)} has {amount}"
    if op.name in ("cross_entropy", "nll_loss"):
        ignored = op.kwargs.get("ignore_index", -100)
        if measures.real_range(op.inputs[1].kept) == (ignored, ignored):
            return f" since every target in {words.name(op.inputs[1])} is {ignored}, which is ignored"
    if measures.is_nonfinite(given.kept):
        word, count = measures.worst_nonfinite(given.kept)
        return f" since {words.name(given)} holds {word}{words.elements(count, given.shape.numel())}"
    if span := measures.real_range(given.kept):
        return f" from {words.name(given)}, which runs from {' to '.join(map(number_in_words, span))}"
    return ""


def at_element(op: Op, result: Value, numbers: Tensor | None) -> str:
    """For an op that works element by element, its arguments at the first that is not finite in `numbers`."""
    if numbers is None or numbers.shape != result.shape or "dim" in op.kwargs:
        return ""
    if base_name(op) in ("softmax", "log_softmax", "matmul", "linear", "std", "var", "mean"):
        return ""
    index = tuple((~numbers.isfinite()).nonzero()[0].tolist())
    parts = []
    for value in dict.fromkeys(operands(op)[:3]):
        data = measures.real_elements(value.kept)
        sizes = zip(reversed(value.shape), reversed(result.shape), strict=False)
        if data is None or data.dim() > len(index) or any(a not in (1, b) for a, b in sizes):
            return ""
        parts.append(f"{words.name(value)} is {number_in_words(float(data.expand(result.shape)[index]))}")
    return " and ".join(parts)

"""Probabilities where logits belong."""

from collections.abc import Iterator

from nbtensor.common.stats import Sketch
from nbtensor.common.words import number_in_words
from nbtensor.findings import measures, words
from nbtensor.findings.context import Context
from nbtensor.findings.finding import Finding, file_and_line, follow, with_ops
from nbtensor.recording import Op, Value
from nbtensor.recording.op_facts import MOVES, argument, base_name, named

_SOFTMAX, _EITHER = named("softmax"), named("softmax sigmoid")
_PASS_THE_SCORES = "Pass the raw scores, and compute probabilities only to show them."
#: For each op that takes logits: the ops whose results it must not be given, what it does, and the fix.
_TAKE_LOGITS = {
    "cross_entropy": (_EITHER, "applies a softmax of its own", _PASS_THE_SCORES),
    "binary_cross_entropy_with_logits": (_EITHER, "applies a sigmoid of its own", _PASS_THE_SCORES),
    "multilabel_soft_margin_loss": (_EITHER, "applies a sigmoid of its own", _PASS_THE_SCORES),
    "log_softmax": (_SOFTMAX, "applies a softmax again", _PASS_THE_SCORES),
    "softmax": (_SOFTMAX, "applies a softmax again", _PASS_THE_SCORES),
    "logsumexp": (
        _SOFTMAX,
        "takes them for logits",
        "Pass the raw scores as `logits=`, or these as `probs=`.",
    ),
    "nll_loss": (_SOFTMAX, "takes them for logarithms", "Use `log_softmax` in place of `softmax`."),
    "kl_div": (_SOFTMAX, "takes them for logarithms", "Use `log_softmax` for the first argument."),
    "ctc_loss": (_SOFTMAX, "takes them for logarithms", "Use `log_softmax` in place of `softmax`."),
}
#: Ops whose results are probabilities if their inputs are.
_KEEP_RANGE = MOVES | named("dropout cat stack")
#: The same holds for these if they take one tensor, and their results stay between 0 and 1.
_MAY_KEEP_RANGE = named("mean amax clamp clip clamp_min add div interpolate adaptive_avg_pool2d avg_pool2d")


def double_softmax(context: Context) -> Iterator[Finding]:
    """The result of a softmax or sigmoid, at most rearranged or averaged, goes into a loss that takes logits.

    `log_softmax` twice changes nothing, and probabilities are right for a target. A softmax written by
    hand is known by its numbers: none negative, and each row summing to 1.
    """
    lines = set()
    for op in context.recording.ops:
        line = file_and_line(op.source)
        if op.name not in _TAKE_LOGITS or 0 not in op.differentiable or not op.outputs or line in lines:
            continue
        (makers, does, fix), given = _TAKE_LOGITS[op.name], op.inputs[0]
        values = _rearranged(given)
        maker = values[0].op
        is_fault = maker is not None and base_name(maker) in makers and _is_misuse(context, op, maker)
        is_fault = is_fault or (op.name == "cross_entropy" and _sums_to_one(given))
        if not is_fault and op.name == "cross_entropy" and _may_sum_to_one(given):
            context.cannot_check(
                op, f"whether {words.name(given)} holds probabilities, as its statistics suggest"
            )
        if is_fault and context.reaches_loss(op.outputs[0]):
            lines.add(line)
            span = measures.real_range(given.kept)
            numbers = f", all between {' and '.join(map(number_in_words, span))}," if span else ""
            message = (
                f"{words.name(given)} holds probabilities{numbers} from {words.call(maker or op)}, and "
                f"{words.call(op)} {does}. However sure the model is, the loss cannot tell, and its "
                "gradient is weak."
            )
            path = [*filter(None, [maker]), *with_ops(values + follow(op.outputs[0], context.toward_loss))]
            yield context.finding("double-softmax", op, message, fix, path)


def _rearranged(value: Value) -> list[Value]:
    """The values that hold much the same numbers, from the first to this one."""
    values = [value]
    while (op := values[-1].op) is not None and op.inputs and len(values) < 32:
        if not _keeps_probabilities(op):
            break
        values.append(op.inputs[0])
    return values[::-1]


def _keeps_probabilities(op: Op) -> bool:
    if base_name(op) not in _MAY_KEEP_RANGE or len(op.inputs) != 1:
        return base_name(op) in _KEEP_RANGE
    span = measures.real_range(op.outputs[0].kept)
    return span is not None and span[0] >= 0 and span[1] <= 1.01


def _is_misuse(context: Context, op: Op, maker: Op) -> bool:
    if op.name in ("nll_loss", "kl_div"):  # without a reduction, `nll_loss` is a way to gather
        return op.kwargs.get("reduction") != "none" or op.name == "kl_div"
    readers = context.readers(op.outputs[0])
    if op.name == "logsumexp":  # as `Categorical(logits=...)` normalises
        return any(use.name == "sub" and use.inputs[0] is op.inputs[0] for use in readers)
    if op.name == "softmax":  # twice is normal in a router's top few, and in attention along both axes
        same = op.inputs[0] is maker.outputs[0] and argument(op, 1, "dim") == argument(maker, 1, "dim")
        return same and any(use.name in ("log", "binary_cross_entropy") for use in readers)
    return True


def _may_sum_to_one(value: Value) -> bool:
    """Whether it is past `max_bytes`, and has the range and the mean of probabilities."""
    if value.op is None or not isinstance(value.kept, Sketch) or len(value.shape) < 2:
        return False
    found = value.kept.stats
    return 0 <= found.min < found.max and abs(found.mean * value.shape[1] - 1) < 1e-5


def _sums_to_one(value: Value) -> bool:
    if value.op is None or value.data is None or len(value.shape) < 2 or value.shape.numel() < 4:
        return False
    for rows in value.data[:1], value.data:  # the first row rules out nearly all logits cheaply
        data = measures.real_elements(rows)
        if data is None or not (data.min() >= 0 and (data.sum(1) - 1).abs().max() < 1e-5):
            return False
    return bool(value.data.min() < value.data.max())

"""An activation that works in place, and so changes a skip connection too."""

from collections.abc import Iterator

from nbtensor.common.file_names import in_library
from nbtensor.findings import measures, words
from nbtensor.findings.context import Context
from nbtensor.findings.finding import Finding
from nbtensor.recording import Op
from nbtensor.recording.op_facts import base_name, enclosing, named

_ACTIVATIONS = named("relu leaky_relu elu selu celu silu mish hardswish hardtanh relu6")


def altered_skip(context: Context) -> Iterator[Finding]:
    """A branch begins with an activation that overwrites its input, which is then added to its result.

    Where a block ends with such an activation, the next block is meant to get the activated numbers.
    """
    for op in context.recording.ops:
        if base_name(op) not in _ACTIVATIONS or not op.outputs or op.outputs[0].previous is not op.inputs[0]:
            continue
        span = measures.real_range(op.inputs[0].kept)
        if (
            span
            and span[0] < 0
            and not (op.source and in_library(op.source.file))
            and (add := _skip(context, op))
        ):
            message = (
                f"{words.call(op)} overwrites {words.name(op.inputs[0])}, so the skip connection in "
                f"{words.call(add)} carries the activated numbers, and not the block's input."
            )
            fix = "Pass `inplace=False` to the first activation of the branch."
            yield context.finding("inplace", op, message, fix, (op, *op.outputs, add))


def _skip(context: Context, activation: Op) -> Op | None:
    """The sum of the activated input and the result of a module around the activation that was given it."""
    given, result = activation.inputs[0], activation.outputs[0]
    outside = enclosing(given.op) if given.op else []
    for branch in enclosing(activation):
        if branch in outside or result in branch.outputs:
            continue
        for op in context.readers(result):
            if (
                base_name(op) == "add"
                and branch not in enclosing(op)
                and set(op.inputs) & set(branch.outputs)
            ):
                return op
    return None

"""What a live session's edits mean for the chain rule at one op."""

from collections.abc import Iterator

from torch import Tensor

from nbtensor.explain.names import Names
from nbtensor.explain.notation import scalar_in_words
from nbtensor.recording import Op, Value


def as_seen_by(op: Op, value: Value) -> Tensor | None:
    """The numbers that the op's backward uses. For its own result, those are from before any edit."""
    if value.edited and value.op is op:
        return value.computed
    return None if value.overwritten is not None else value.data


def remarks_on_edits(names: Names) -> Iterator[str]:
    op = names.op
    for value in op.outputs:
        if value.edited:
            change = scalar_in_words(value.computed, " from {}") + scalar_in_words(value.data, " to {}")
            yield (
                f"{names.word(value)} was edited{change}. "
                f"Its gradient passes straight through the edit, and {op.name} uses the result it computed."
            )
    for value in dict.fromkeys(op.inputs):
        if value.edited:
            change = scalar_in_words(value.data, " to {}")
            yield f"{names.word(value)} had been edited{change} before {op.name} used it."
    for value in dict.fromkeys((*op.outputs, *op.inputs)):
        gradient = value.gradients.get(names.pass_index)
        if gradient and gradient.edited:
            when = "had been" if value in op.outputs else "was then"
            change = scalar_in_words(gradient.total, " to {}")
            yield f"The gradient of {names.word(value)} {when} edited{change}."

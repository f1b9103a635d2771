"""What a live session's edits mean for the chain rule at one op."""

from collections.abc import Iterator

from torch import Tensor

from nbtensor.explain import notation
from nbtensor.explain.names import Names
from nbtensor.recording import Op, Value


def as_seen_by(op: Op, value: Value) -> Tensor | None:
    """The numbers that the op's backward uses. For its own result, those are from before any edit."""
    return value.computed if value.edited and value.op is op else value.data


def remarks_on_edits(names: Names) -> Iterator[str]:
    op = names.op
    for value in op.outputs:
        if value.edited:
            change = _amount(" from", value.computed) + _amount(" to", value.data)
            yield (
                f"{names.word(value)} was edited{change}. "
                f"Its gradient passes straight through the edit, and {op.name} uses the result it computed."
            )
    for value in dict.fromkeys(op.inputs):
        if value.edited:
            yield f"{names.word(value)} had been edited{_amount(' to', value.data)} before {op.name} used it."
    for value in dict.fromkeys((*op.outputs, *op.inputs)):
        gradient = value.gradients.get(names.pass_index)
        if gradient and gradient.edited:
            when = "had been" if value in op.outputs else "was then"
            yield f"The gradient of {names.word(value)} {when} edited{_amount(' to', gradient.total)}."


def _amount(preposition: str, tensor: Tensor | None) -> str:
    number = notation.scalar(tensor)
    return "" if number is None else f"{preposition} {notation.number_in_words(number)}"

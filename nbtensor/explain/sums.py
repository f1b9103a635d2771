"""The other half of the chain rule: a value that was used several times adds up what each use sends back."""

from __future__ import annotations

import torch
from torch import Tensor

from nbtensor.explain import notation
from nbtensor.explain.agreement import agrees, precision
from nbtensor.explain.closed_form import added
from nbtensor.explain.explanation import Formula, Panel, Sum
from nbtensor.explain.names import Names
from nbtensor.recording import Contribution, Op, Value

#: A weight in a long loop has thousands of uses. Beyond this many, the rest are shown as one.
MAX_SHOWN = 6


def sum_of_uses(value: Value, names: Names) -> Sum:
    gradient = value.gradients[names.pass_index]
    parts, total = gradient.contributions, gradient.total
    listed = parts if len(parts) <= MAX_SHOWN else parts[: MAX_SHOWN - 1]
    users = [part.op for part in listed]
    shown = [(_told_apart(part.op, users, value), part.grad) for part in listed]
    if rest := parts[len(listed) :]:
        shown.append((f"{len(rest):,} more uses", _add(rest)))
    together = _add(parts)
    summands = [part.grad for part in parts]
    if not (total is None or together is None or agrees(together, total, summands, precision([value]))):
        cause = "an edit" if gradient.edited else "a seed, a hook or a use off the tape"
        shown.append((cause, total.to_dense() - together))
    name = names.gradient(value)
    figures = [notation.factor(notation.figure(grad, value.shape)) for _, grad in shown]
    formula = Formula(
        f"{name} = " + " + ".join(rf"\left.{name}\right|_{{{notation.text(by)}}}" for by, _ in shown),
        " + ".join(figures) + " = " + notation.figure(total, value.shape),
    )
    times = "twice" if len(parts) == 2 else f"{len(parts):,} times"
    if value.shape.numel() == 1:
        how = "a sum: " + ", ".join(f"{_amount(grad)}from {by}" for by, grad in shown)
    else:
        *others, last = dict.fromkeys(by for by, _ in shown)
        how = f"the sum of what came back from {', '.join(others)}{' and ' if others else ''}{last}"
    text = f"{names.word(value)} was used {times}, so its gradient is {how}."
    text += " More is still to come." if gradient.partial else ""
    panels = [Panel(f"from {by}", grad, "upstream") for by, grad in shown]
    return Sum(value, text, formula, (*added(panels), "=", Panel("gradient", total, "result")))


def _told_apart(op: Op, users: list[Op], value: Value) -> str:
    """An op's name, with its turn or its line if another of the users goes by that name too."""
    name = _name(op)
    namesakes = [other for other in users if other is not op and _name(other) == name]
    if any(_is_same_code(op, other) for other in namesakes):
        turn = sum(_is_same_code(op, other) for other in value.recording.ops[: op.index + 1])
        return f"{name} (turn {turn:,})"
    return f"{name} (line {op.source.line})" if namesakes and op.source else name


def _name(op: Op) -> str:
    return notation.shorten(op.outputs[0].name if op.outputs else op.name)


def _is_same_code(op: Op, other: Op) -> bool:
    return op.name == other.name and op.module == other.module and op.source == other.source


def _add(parts: list[Contribution]) -> Tensor | None:
    grads = [part.grad for part in parts if part.grad is not None]
    if len(grads) < len(parts):
        return None
    return sum((grad.to_dense() for grad in grads), torch.zeros_like(grads[0].to_dense()))


def _amount(grad: Tensor | None) -> str:
    number = notation.scalar(grad)
    return "" if number is None else notation.number_in_words(number) + " "

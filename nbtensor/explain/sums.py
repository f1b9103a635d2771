"""The other half of the chain rule: a value that was used several times adds up what each use sends back."""

from collections import Counter
from functools import reduce

from torch import Tensor

from nbtensor.common.elements import add, dense
from nbtensor.explain import notation
from nbtensor.explain.agreement import agrees, precision
from nbtensor.explain.explanation import Panel, Sum, joined
from nbtensor.explain.formula import Formula
from nbtensor.explain.names import Names
from nbtensor.recording import Op, Recording, Value
from nbtensor.recording.turns import turn_name

#: A weight in a long loop has thousands of uses. Beyond this many, the rest are shown as one.
MAX_SHOWN = 6


def sum_of_uses(value: Value, names: Names) -> Sum:
    gradient = value.gradients[names.pass_index]
    parts, total = gradient.contributions, gradient.total
    listed = parts if len(parts) <= MAX_SHOWN else parts[: MAX_SHOWN - 1]
    users = [part.op for part in listed]
    shown = [(_label(part.op, users, value.recording), part.data) for part in listed]
    if rest := parts[len(listed) :]:
        shown.append((f"{len(rest):,} more uses", _add([part.data for part in rest])))
    together = _add([grad for _, grad in shown])
    summands = (part.data for part in parts)
    if not (total is None or together is None or agrees(together, total, summands, precision(value))):
        cause = "an edit" if gradient.edited else "a seed, a hook or a use off the tape"
        shown.append((cause, total.to_dense() - together))
    name = names.gradient(value)
    numbers = [notation.factor(notation.number_or_shape(grad, value.shape)) for _, grad in shown]
    formula = Formula(
        f"{name} = " + " + ".join(rf"\left.{name}\right|_{{{notation.text(by)}}}" for by, _ in shown),
        " + ".join(numbers) + " = " + notation.number_or_shape(total, value.shape),
    )
    times = "twice" if len(parts) == 2 else f"{len(parts):,} times"
    if value.shape.numel() == 1:
        how = "a sum: " + ", ".join(
            notation.scalar_in_words(grad, "{} ") + f"from {by}" for by, grad in shown
        )
    else:
        *others, last = dict.fromkeys(by for by, _ in shown)
        how = f"the sum of what came back from {', '.join(others)}{' and ' if others else ''}{last}"
    text = f"{names.word(value)} was used {times}, so its gradient is {how}."
    text += " More is still to come." if gradient.partial else ""
    panels = [Panel(f"from {by}", grad, "upstream") for by, grad in shown]
    return Sum(value, text, formula, (*joined(panels, "+"), "=", Panel("gradient", total, "result")))


def _label(op: Op, users: list[Op], recording: Recording) -> str:
    """The name of an op's result, with its turn or its line if another of the users has that name too."""
    name = _name(op)
    same_name = [other for other in users if other is not op and _name(other) == name]
    if any(_call_site(other) == _call_site(op) for other in same_name):
        return f"{name} (turn {recording.cached(_turns)[op]:,})"
    return f"{name} (line {op.source.line})" if same_name and op.source else name


def _name(op: Op) -> str:
    return notation.shorten(turn_name(op.outputs[0]) if op.outputs else op.name)


def _call_site(op: Op) -> object:
    return op.name, op.module, op.source


def _turns(recording: Recording) -> dict[Op, int]:
    """For each op, how many times its code had run, counting this time."""
    counts, turns = Counter[object](), {}
    for op in recording.ops:
        counts[_call_site(op)] += 1
        turns[op] = counts[_call_site(op)]
    return turns


def _add(grads: list[Tensor | None]) -> Tensor | None:
    total = reduce(add, grads)
    return None if total is None else dense(total)

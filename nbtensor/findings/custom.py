"""A backward of the user's own that is not the derivative of its forward."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from nbtensor.common.stats import Sketch
from nbtensor.common.words import number_in_words
from nbtensor.findings import words
from nbtensor.findings.context import Context, is_trainable
from nbtensor.findings.finding import Finding, file_and_line
from nbtensor.recording import Op, Recording, Value

#: How many calls are run again. Of the calls of one function on one line, only the first and last are.
_MAX_CHECKED = 32


class SlopeMismatch(Protocol):
    """How a weighted sum of a custom op's results changes as one input moves in a random direction."""

    @property
    def op(self) -> Op: ...
    @property
    def position(self) -> int: ...
    @property
    def claimed(self) -> float:
        """By the op's backward."""

    @property
    def measured(self) -> float:
        """By finite differences, which disagree."""

    @property
    def ignores_upstream(self) -> bool: ...


def has_own_backward(op: Op) -> bool:
    of_torch = op.function.startswith("torch.") and not op.function.startswith("torch.ops.")
    return op.kind == "custom" and bool(op.differentiable) and not (op.overridden or op.error or of_torch)


def custom_ops(recording: Recording) -> list[Op]:
    """The ops whose backward is the user's own and can be checked, by running their code again."""
    by_line: dict[object, list[Op]] = {}
    for op in recording.ops:
        if op.call and has_own_backward(op) and all(value.data is not None for value in op.inputs):
            by_line.setdefault((op.function, file_and_line(op.source)), []).append(op)
    return [op for ops in by_line.values() for op in dict.fromkeys((ops[0], ops[-1]))][:_MAX_CHECKED]


def wrong_custom_gradient(context: Context, slopes: Iterable[SlopeMismatch]) -> Iterator[Finding]:
    """A custom function's backward disagrees with finite differences of its forward.

    `slopes` leaves out deliberate estimators: a backward that passes on, negates or masks its gradient, or
    whose forward is an identity or a step function. Returning None for an input is taken as deliberate too,
    unless that input is a trainable tensor which gets no other gradient.
    """
    checkable = {op.function for op in custom_ops(context.recording)}
    for op in context.recording.ops:
        is_too_large = any(isinstance(value.kept, Sketch) for value in op.inputs)
        if is_too_large and op.call and has_own_backward(op) and op.function not in checkable:
            context.cannot_check(op, f"the backward of {words.code(op.name)} against finite differences")
    reported = set()
    for slope in slopes:
        op, given = slope.op, slope.op.inputs[slope.position]
        if op.function in reported or (slope.claimed == 0 and (given.gradients or not is_trainable(given))):
            continue
        reported.add(op.function)
        claimed, measured = number_in_words(slope.claimed), number_in_words(slope.measured)
        message = (
            f"The backward of {words.code(op.name)}, used in {words.call(op)}, is not the derivative of its "
            f"forward: along a random direction of {words.name(given)} it gives a slope of "
            f"{claimed}, where finite differences give {measured}."
        )
        fix = "Derive the backward again, and test it with `nt.check_gradients`."
        if slope.ignores_upstream:
            message += " It gives the same whatever gradient it is handed."
            fix = "Multiply the local slope by the incoming gradient, and test it with `nt.check_gradients`."
        steps = (context.steps(run)[op] for run in context.recording.passes if op in context.steps(run))
        path: list[Op | Value] = [*op.outputs, op, given]
        yield context.finding("wrong-custom-gradient", op, message, fix, path, step=next(steps, None))

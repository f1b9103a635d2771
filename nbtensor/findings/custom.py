"""A backward of the user's own that is not the derivative of its forward."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from nbtensor.findings import words
from nbtensor.findings.finding import Finding
from nbtensor.findings.survey import Survey
from nbtensor.findings.vocabulary import is_variable, line_of
from nbtensor.recording import Op, Recording

#: How many uses are run again: of those of one function on one line, only the first and the last.
_MOST = 32


class Slope(Protocol):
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
    torchs = op.function.startswith("torch.") and not op.function.startswith("torch.ops.")
    return op.kind == "custom" and bool(op.differentiable) and not (op.overridden or op.error or torchs)


def custom_ops(recording: Recording) -> list[Op]:
    """The ops whose backward is the user's own and can be checked, by running their code again."""
    alike: dict[object, list[Op]] = {}
    for op in recording.ops:
        if op.call and has_own_backward(op) and all(value.data is not None for value in op.inputs):
            alike.setdefault((op.function, line_of(op.source)), []).append(op)
    return [op for ops in alike.values() for op in dict.fromkeys((ops[0], ops[-1]))][:_MOST]


def wrong_custom_gradient(survey: Survey, slopes: Iterable[Slope]) -> Iterator[Finding]:
    """A custom function's backward disagrees with finite differences of its forward.

    A backward that passes on, negates or masks what it is given, or that belongs to an identity or a step
    function, is an estimator, and has no slope here. None for an input that learns elsewhere is a choice.
    """
    reported = set()
    for slope in slopes:
        op, given = slope.op, slope.op.inputs[slope.position]
        if op.function in reported or (slope.claimed == 0 and (given.gradients or not is_variable(given))):
            continue
        reported.add(op.function)
        message = (
            f"The backward of {words.code(op.name)}, used in {words.call(op)}, is not the derivative of its "
            f"forward: along a random direction of {words.name(given)} it gives a slope of "
            f"{words.number(slope.claimed)}, where finite differences give {words.number(slope.measured)}."
        )
        fix = "Derive the backward again, and test it with `nt.check_gradients`."
        if slope.ignores_upstream:
            message += " It gives the same whatever gradient it is handed."
            fix = "Multiply the local slope by the incoming gradient, and test it with `nt.check_gradients`."
        steps = (survey.steps(run)[op] + 1 for run in survey.recording.passes if op in survey.steps(run))
        yield survey.finding(
            "wrong-custom-gradient", op, message, fix, (*op.outputs, op, given), step=next(steps, None)
        )

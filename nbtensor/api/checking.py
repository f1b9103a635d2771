"""`tape.check`: a student's own gradients against a tape's."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from nbtensor.api.arguments import tolerance
from nbtensor.checks.answers import Mark, marks
from nbtensor.checks.loss_pass import loss_pass, starts_before_loss
from nbtensor.common.convert import to_tensor
from nbtensor.common.torch_state import unobserved
from nbtensor.recording import Recording, Value
from nbtensor.recording.turns import turn_name
from nbtensor.replay.jacobian import local_jacobians
from nbtensor.reports.answers import summarize


class CheckReport:
    """What `tape.check` found. It displays as a table, and is true if it is `ok`."""

    def __init__(self, found: list[Mark]) -> None:
        self._marks = found

    @property
    def ok(self) -> bool:
        """Whether every answer is exact or close."""
        return all(mark.verdict != "wrong" for mark in self._marks)

    @property
    def marks(self) -> dict[str, Mark]:
        """By name: each answer's `verdict`, its `largest` difference and a `hint`."""
        return {mark.name: mark for mark in self._marks}

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return summarize(self._marks).text()

    def _repr_html_(self) -> str:
        return summarize(self._marks).html()


@unobserved()
def check(
    recording: Recording,
    find: Callable[[Any], Value],
    answers: Mapping[Any, Any],
    rtol: float | None,
    atol: float | None,
) -> CheckReport:
    if not isinstance(answers, Mapping):
        raise TypeError(
            'answers must be a dict from names or tensors to your gradients, such as {"h": my_dh}, '
            f"not {type(answers).__name__}."
        )
    if not answers:
        raise ValueError('answers is empty, so there is nothing to check. Give one, as in {"h": my_dh}.')
    if recording.is_cut:
        raise ValueError(
            "Recording stopped at max_ops, so the tape may lack the gradients that you worked out. "
            "Tape less code, or raise max_ops, then check."
        )
    if not recording.passes:
        raise ValueError("The tape has no gradients yet. Call backward() on the loss, then check.")
    found = []
    for key, given in answers.items():
        value = find(key)
        name = key if isinstance(key, str) else turn_name(value)
        found.append((name, value, _pass_to_check(name, value), _answer(name, given)))
    return CheckReport(marks(found, tolerance("rtol", rtol), tolerance("atol", atol), local_jacobians))


def _pass_to_check(name: str, value: Value) -> int:
    if not value.gradients:
        cause = "the loss does not depend on it" if value.requires_grad else "it does not require grad"
        raise ValueError(f"{name} has no gradient to check against: {cause}.")
    run = loss_pass(value)
    if starts_before_loss(run, value.recording):
        raise ValueError(
            f"{name} has no gradient of the loss to check against, only one of {turn_name(run.roots[0])}. "
            f"Call backward() on the loss, or give {name} to tape.gradient with it, then check."
        )
    gradient = value.gradients[run.index]
    if gradient.kept is None and run.error is not None:
        raise ValueError(f"{name} has no gradient to check against: the backward pass failed on its way.")
    if gradient.total is None:
        raise ValueError(
            f"The tape did not keep the gradient of {name}. Record real tensors, with a larger max_bytes."
        )
    return run.index


def _answer(name: str, given: Any) -> Tensor:
    answer = to_tensor(f"Your gradient of {name}", given)
    if answer.is_meta:
        raise ValueError(f"Your gradient of {name} is on the meta device, so it has no numbers.")
    return answer.detach()

"""A term's Jacobian from its rule. No op runs again, so a random op and a loaded tape have one too."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from nbtensor.common.torch_state import unobserved
from nbtensor.explain.dependencies import marks_by
from nbtensor.explain.evaluation import Declined, Outcome, evaluate, plain_arithmetic
from nbtensor.explain.explanation import Term
from nbtensor.explain.jacobian import Jacobian, Reached, by_probing, checked, is_small
from nbtensor.explain.names import Names
from nbtensor.explain.views import ViewWrite
from nbtensor.recording import Value
from nbtensor.recording.op_facts import float_results


def with_jacobian(term: Term, outcomes: list[Outcome], reached: Reached, names: Names) -> Term:
    results = float_results(names.op)

    def find() -> Jacobian | None:
        matrix = by_probing(results, lambda result, above: _passed_back(outcomes, result, above))
        return checked(names, term.input, results, reached, matrix, term.grad, _depends(outcomes, results))

    return _on_first_use(term, results, names, find)


def with_jacobian_by_base(term: Term, outcomes: list[Outcome], write: ViewWrite, names: Names) -> Term:
    """To autograd, the result of a write to a view is the whole base."""

    def passed_back(_: Value, above: Tensor) -> Tensor:
        probe = replace(write, above=above)
        grad = _passed_back(outcomes, names.op.outputs[0], probe.upstream)
        return probe.base_gradient(grad) if term.input is write.base.previous else grad

    def find() -> Jacobian | None:
        matrix = by_probing([write.base], passed_back)
        return checked(names, term.input, [write.base], {write.base: write.above}, matrix, term.grad)

    return _on_first_use(term, [write.base], names, find)


def _on_first_use(
    term: Term, results: Sequence[Value], names: Names, find: Callable[[], Jacobian | None]
) -> Term:
    @cache
    def find_once() -> Jacobian | None:
        with unobserved(), plain_arithmetic(names.op), suppress(Declined):
            return find()
        return None

    is_wanted = is_small(term.input, results) and not names.has_complex
    return replace(term, find_jacobian=find_once) if is_wanted else term


def _passed_back(outcomes: list[Outcome], result: Value, above: Tensor) -> Tensor:
    grads = []
    for application in (outcome.application for outcome in outcomes):
        probed = evaluate(application, [above if each is result else None for each in application.op.outputs])
        if probed.slope is None:
            grads.append(probed.grad)
        else:  # an infinite slope, times the 0 of another row, would give NaN
            product = torch.where(probed.above != 0, probed.product, 0)
            grads.append(product.sum_to_size(application.input.shape).to(probed.grad))
    return torch.stack(grads).sum(0)


def _depends(outcomes: list[Outcome], results: list[Value]) -> Tensor | None:
    try:
        marks = [[marks_by(each.application, r) for r in results if r.shape.numel()] for each in outcomes]
    except Declined:
        return None
    return torch.stack([torch.cat(rows) for rows in marks]).any(0)

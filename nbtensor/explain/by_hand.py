"""Where a correct calculation of a gradient ends up, when it starts from rounded numbers."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from nbtensor.common.elements import dense
from nbtensor.common.nests import map_leaves
from nbtensor.common.words import number_in_words
from nbtensor.explain.agreement import agrees, op_precision
from nbtensor.explain.edits import as_seen_by
from nbtensor.explain.evaluation import Declined, Outcome, Upstream, applications, evaluate, plain_arithmetic
from nbtensor.explain.explain import explain
from nbtensor.explain.explanation import Term
from nbtensor.explain.jacobian import Jacobian
from nbtensor.recording import Contribution, Op, Value
from nbtensor.recording.index import index_of

#: Nobody works by hand through a larger tensor, more uses of one value, or more steps in a row.
MAX_ELEMENTS, _MAX_USES, _MAX_STEPS = 1000, 16, 60
#: Where terms cancel, rounding can leave nothing of a gradient. So a result counts only if it is off by less
#: than this part of the gradient: more for numbers that were shown rounded, less for rounding on the way.
_FROM_SHOWN, _ON_THE_WAY = 0.5, 0.1
#: For a gradient of zero, the same as a part of the terms that cancelled.
_OF_TERMS = 0.01
_PROBES = 6

Change = Callable[[Value, Tensor], Tensor]


@dataclass(frozen=True, slots=True)
class Rounding:
    """Numbers as they are shown. The viewer's cards round a tie away from zero, and Python to even."""

    digits: int
    ties_away: bool

    def __call__(self, tensor: Tensor) -> Tensor:
        numbers = (tensor * (1 + 1e-15 * self.ties_away)).flatten().tolist()
        shown = [float(number_in_words(n, self.digits)) if math.isfinite(n) else n for n in numbers]
        return tensor.new_tensor(shown).view(tensor.shape)


def as_float64(tensor: Tensor) -> Tensor:
    return dense(tensor).cpu().double()


def is_workable(tensor: Tensor | None) -> bool:
    """Whether it has real numbers, and few enough to work with by hand."""
    return (
        tensor is not None and tensor.numel() <= MAX_ELEMENTS and not (tensor.is_complex() or tensor.is_meta)
    )


class ByHand:
    """Works the steps of one backward pass again, by their rules, in float64 on the CPU.

    A value that it is asked about must have a gradient in that pass which `is_workable`.
    """

    def __init__(
        self, pass_index: int, jacobians: Callable[[Op], Mapping[int, Tensor]] | None = None
    ) -> None:
        self.pass_index, self._jacobians = pass_index, jacobians
        self._has_rule: dict[Contribution, bool] = {}
        self._terms: dict[Op, list[Term]] = {}
        self._sizes: dict[Value, Tensor] = {}
        self._chained: dict[tuple[Value, Rounding, bool], Tensor] = {}

    def total(self, value: Value) -> Tensor | None:
        gradient = value.gradients.get(self.pass_index)
        total = gradient.total if gradient else None
        return as_float64(total) if total is not None and is_workable(total) else None

    def results(self, value: Value, digits: int) -> list[Tensor]:
        """What each way to work the gradient out gives. Where one does not count, it has the gradient."""
        total = self._known_total(value)
        return [
            torch.where(self._counts(value, result, part), result, total)
            for rounding in (Rounding(digits, False), Rounding(digits, True))
            for result, part in self._ways(value, rounding)
        ]

    def needs_more_digits(self, value: Value, digits: int) -> Tensor:
        """The elements that cannot be worked out from the numbers that the cards show."""
        result, part = next(self._ways(value, Rounding(digits, True)))
        return ~self._counts(value, result, part) & self._known_total(value).isfinite()

    def noise(self, value: Value) -> Tensor:
        """For each element, the rounding that torch's own arithmetic may have left in it."""
        return 4 * torch.finfo(value.dtype).eps * self._size(value)

    def has_rules(self, value: Value) -> bool:
        return all(map(self.has_rule, value.gradients[self.pass_index].contributions))

    def has_rule(self, part: Contribution) -> bool:
        """Whether the op is small, and has a rule that gives what torch did."""
        if part not in self._has_rule:
            op, sent = part.op, part.data
            is_small = all(v.shape.numel() <= MAX_ELEMENTS for v in (*op.inputs, *op.outputs))
            is_real = not any(v.dtype.is_complex for v in (*op.inputs, *op.outputs))
            grad = self.passed_back(part) if is_small and is_real and is_workable(sent) else None
            self._has_rule[part] = (
                sent is not None
                and grad is not None
                and agrees(grad, as_float64(sent), self._above(op), op_precision(op))
            )
        return self._has_rule[part]

    def passed_back(
        self, part: Contribution, change: Change | None = None, above: Upstream | None = None
    ) -> Tensor | None:
        """What the rule gives, after a `change` to the op's own numbers or for another gradient `above`."""
        outcomes = _by_rule(part, change, self._above(part.op) if above is None else above)
        return torch.stack([outcome.grad for outcome in outcomes]).sum(0) if outcomes else None

    def term(self, part: Contribution) -> Term | None:
        """The explanation of a contribution, unless its op is too large to explain quickly."""
        op = part.op
        if op not in self._terms:
            self._terms[op] = []
            if sum(value.shape.numel() for value in (*op.inputs, *op.outputs)) <= 100 * MAX_ELEMENTS:
                # If one step cannot be explained, the others must still be marked.
                with suppress(Exception):
                    self._terms[op] = explain(op, self.pass_index, self._jacobians, all_sums=False).terms
        return next((term for term in self._terms[op] if term.positions == part.positions), None)

    def jacobian(self, part: Contribution) -> Jacobian | None:
        term = self.term(part)
        return term.find_jacobian() if term and term.find_jacobian else None

    def _counts(self, value: Value, result: Tensor, part: float) -> Tensor:
        total = self._known_total(value)
        is_zero = total.abs() <= self.noise(value)
        allowed = torch.where(is_zero, _OF_TERMS * self._size(value), (part - 1e-3) * total.abs())
        return ((result - total).abs() <= allowed) & result.isfinite()

    def _ways(self, value: Value, shown: Rounding) -> Iterator[tuple[Tensor, float]]:
        """Each result, and how far off it may be. The first is what the viewer leads to, step by step."""
        total, parts = self._known_total(value), self._parts(value)
        if not parts:
            yield total, _FROM_SHOWN
            return
        sent = [_sent(part) for part in parts]
        each = [self._contributions(part, shown) for part in parts]
        # A hook, a seed or uses beyond these may have added something too.
        rest = total - sum(sent)
        arrived = [rest + sum(map(shown, sent[:-1])), shown(total - sent[-1])]
        for way, last in enumerate(each[-1]):
            for before in (*arrived, rest + sum(ways[way] for ways in each[:-1])):
                yield before + last, _ON_THE_WAY if way else _FROM_SHOWN
        for rounds_each_step in (False, True):
            yield self._whole_chain(value, shown, rounds_each_step), _FROM_SHOWN

    def _contributions(self, part: Contribution, shown: Rounding) -> list[Tensor]:
        """One use's contribution: by its rule, and then with each rounding that people do on the way."""
        sent = _sent(part)
        above = [None if grad is None else shown(grad) for grad in self._above(part.op)]
        outcomes = _by_rule(part, lambda _, data: shown(data), above) if self.has_rule(part) else []
        by_rule = by_slopes = by_jacobian = by_products = sent
        if outcomes:
            by_rule = torch.stack([outcome.grad for outcome in outcomes]).sum(0)
            by_slopes = torch.stack([_with_rounded_slope(outcome, shown) for outcome in outcomes]).sum(0)
        if found := self.jacobian(part):
            products = shown(as_float64(found.above)).T * shown(as_float64(found.matrix))
            by_jacobian, by_products = (each.sum(0).view(sent.shape) for each in (products, shown(products)))
        first = by_rule if outcomes else by_jacobian
        return [first, by_slopes, by_jacobian, by_products, shown(by_rule), shown(sent)]

    def _whole_chain(self, value: Value, shown: Rounding, rounds_each_step: bool) -> Tensor:
        """As on a worksheet, where only the forward values are given."""
        key = value, shown, rounds_each_step
        if key not in self._chained:
            total = self._known_total(value)
            for part in filter(self.has_rule, self._parts(value)):
                above = self._above(part.op, lambda result: self._whole_chain(result, *key[1:]))
                above = [shown(grad) if rounds_each_step and grad is not None else grad for grad in above]
                if (grad := self.passed_back(part, lambda _, data: shown(data), above)) is not None:
                    total = total + (grad - _sent(part))
            self._chained[key] = total
        return self._chained[key]

    def _size(self, value: Value) -> Tensor:
        """For each element, how large the terms were that add up to it, over all paths from the loss."""
        if value not in self._sizes:
            sizes = [size for part in self._parts(value) for size in self._sizes_sent(part)]
            total = self._known_total(value)
            summed = torch.stack([torch.zeros_like(total), *sizes]).nan_to_num(0, 0, 0).norm(dim=0)
            self._sizes[value] = torch.maximum(summed.nan_to_num(0, 0, 0), total.abs().nan_to_num(0, 0, 0))
        return self._sizes[value]

    def _sizes_sent(self, part: Contribution) -> Iterator[Tensor]:
        exact = self.passed_back(part) if self.has_rule(part) else None
        if exact is None:
            yield _sent(part)
            return
        # Terms with random weights do not cancel.
        generator, sizes = torch.Generator().manual_seed(0), self._above(part.op, self._size)
        for _ in range(_PROBES):
            probe = [
                None if size is None else size * torch.empty_like(size).normal_(generator=generator)
                for size in sizes
            ]
            if (grad := self.passed_back(part, above=probe)) is not None:
                yield grad / math.sqrt(_PROBES)
        # A slope such as cos(π/2) is all rounding. Nudge both ways, since one of them may cross a kink.
        nudge = 1e-9
        up = self.passed_back(part, lambda _, data: data * (1 + nudge))
        down = self.passed_back(part, lambda _, data: data * (1 - nudge))
        if up is not None and down is not None:
            yield torch.minimum((up - exact).abs(), (down - exact).abs()) / nudge / 4

    def _above(self, op: Op, instead: Callable[[Value], Tensor] | None = None) -> list[Tensor | None]:
        """The gradients of the op's results or, near enough to the start of the pass, `instead` of each."""
        totals = list(map(self.total, op.outputs))
        steps = index_of(op.outputs[0].recording).steps("backward", self.pass_index) if op.outputs else {}
        if instead is None or op not in steps or steps[op] - next(iter(steps.values())) >= _MAX_STEPS:
            return totals
        return [None if t is None else instead(v) for v, t in zip(op.outputs, totals, strict=True)]

    def _parts(self, value: Value) -> list[Contribution]:
        parts = value.gradients[self.pass_index].contributions[-_MAX_USES:]
        return [part for part in parts if part.data is not None and part.data.shape == value.shape]

    def _known_total(self, value: Value) -> Tensor:
        total = self.total(value)
        assert total is not None
        return total


def _sent(part: Contribution) -> Tensor:
    assert part.data is not None
    return as_float64(part.data)


def _with_rounded_slope(outcome: Outcome, shown: Rounding) -> Tensor:
    if outcome.slope is None or not outcome.slope.is_floating_point():
        return outcome.grad
    product = (outcome.above * shown(outcome.slope)).expand(outcome.product.shape)
    return product.sum_to_size(outcome.grad.shape)


def _by_rule(part: Contribution, change: Change | None, above: Upstream) -> list[Outcome]:
    """An outcome for each place that the value has in the call, or none at all."""
    op = _copy(part.op, change)
    found: dict[int, Outcome] = {}
    with plain_arithmetic(op):
        for position in part.positions:
            for application in applications(op, position):
                with suppress(Declined):
                    found[position] = evaluate(application, above)
                    break
    return list(found.values()) if len(found) == len(part.positions) else []


def _copy(op: Op, change: Change | None) -> Op:
    """The op on the CPU and in float64, with a `change` to each floating tensor."""

    def copy(value: Value) -> Value:
        seen, is_float = as_seen_by(op, value), value.dtype.is_floating_point
        data = None if seen is None else as_float64(seen) if is_float else dense(seen).cpu()
        kept = change(value, data) if change and is_float and data is not None else data
        dtype, cpu = torch.float64 if is_float else value.dtype, torch.device("cpu")
        return dataclasses.replace(value, kept=kept, dtype=dtype, device=cpu, edited=False, overwritten=None)

    copies = {value: copy(value) for value in {*op.inputs, *op.outputs}}
    args, kwargs, inputs, outputs = map_leaves((op.args, op.kwargs, op.inputs, op.outputs), Value, copies.get)
    return dataclasses.replace(op, args=args, kwargs=kwargs, inputs=inputs, outputs=outputs)

"""Which element of a gradient a quiz asks for, what a student needs for it, and where slips lead."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nbtensor.explain import notation
from nbtensor.explain.by_hand import ByHand, as_float64, is_workable
from nbtensor.explain.formula import Formula
from nbtensor.explain.jacobian import Index, Jacobian
from nbtensor.explain.names import Names
from nbtensor.recording import Contribution, Value
from nbtensor.recording.op_facts import MAX_JACOBIAN_SIDE

#: The most products that a question's sum may have.
_MAX_PRODUCTS = 16
#: How many of the newest questions' elements and answers the next one avoids.
_RECENT = 4


@dataclass(frozen=True, slots=True)
class Path:
    """What one use `sent` to an element. If that is one product, it is `above` times the local `slope`.

    Whatever is not one known number is None.
    """

    sent: float | None
    above: float | None
    slope: float | None


@dataclass(frozen=True, slots=True)
class Needed:
    """A tensor that goes into an answer: a value's numbers or gradient, or the slopes of an op's result."""

    value: Value
    role: str
    tensor: Tensor
    #: The elements that go in, counted as in the flattened tensor.
    used: list[int]


def number_of(tensor: Tensor | None, index: Index = ()) -> float | None:
    """One element of a real tensor or, with no index, its only one."""
    if tensor is None or not is_workable(tensor) or (not index and tensor.numel() != 1):
        return None
    return float(as_float64(tensor)[index])


def is_only_passed_on(value: Value, by_hand: ByHand) -> bool:
    """Whether a tensor's one use copies the gradient from above, as adding, indexing or reshaping does."""
    parts = value.gradients[by_hand.pass_index].contributions
    if len(parts) != 1 or not (jacobian := by_hand.jacobian(parts[0])):
        return False
    return bool((jacobian.matrix[jacobian.depends] == 1).all() and (jacobian.depends.sum(0) <= 1).all())


def choose_element(value: Value, by_hand: ByHand, asked: Sequence[tuple[Index, float]]) -> Index | None:
    """The element that is most worth working out, after those `asked` already. None if none can be."""
    total, parts = by_hand.total(value), value.gradients[by_hand.pass_index].contributions
    if total is None or not parts or any(part.data is None for part in parts):
        return None
    if total.numel() > MAX_JACOBIAN_SIDE or not (jacobian := by_hand.jacobian(parts[-1])):
        return None
    on_screen = [jacobian.above, *(v.data for v in (*parts[-1].op.inputs, *parts[-1].op.outputs))]
    numbers = [
        n for t in on_screen if t is not None and is_workable(t) for n in as_float64(t).flatten().tolist()
    ]
    copyable = set(map(_size_as_shown, numbers))
    products = (as_float64(jacobian.above).T * as_float64(jacobian.matrix)).count_nonzero(0).view(total.shape)
    lengths, noise = jacobian.depends.cpu().sum(0).view(total.shape), by_hand.noise(value)
    # Where the code has `p[0]`, that is a value with a question of its own, which would read the same.
    taken = {result.name.replace(" ", "") for part in parts for result in part.op.outputs}
    indices = [
        at
        for at in np.ndindex(total.shape)
        if lengths[at] <= _MAX_PRODUCTS and f"{value.name}{list(at)}".replace(" ", "") not in taken
    ]
    recent = asked[-_RECENT:]

    def worth(at: Index) -> tuple[object, ...]:
        answer = float(total[at])
        return (
            bool(total[at].abs() > noise[at]) and np.isfinite(answer),
            _size_as_shown(answer) not in copyable,
            all(_size_as_shown(answer) != _size_as_shown(earlier) for _, earlier in recent),
            sum(number_of(part.data, at) != 0 for part in parts[-_RECENT:]),
            min(int(products[at]), 2),
            all(at != earlier for earlier, _ in recent),
            len(at) < 2 or at[-1] != at[-2],
        )

    # Among equals, start somewhere else each time.
    start = len(asked) % max(1, len(indices))
    return max(indices[start:] + indices[:start], key=worth, default=None)


def _size_as_shown(number: float) -> str:
    return notation.number_in_words(abs(number))


def transposed(total: Tensor | None, index: Index) -> float | None:
    """The element with the last two positions swapped, if there is one."""
    if total is None or len(index) < 2 or max(index[-2:]) >= min(total.shape[-2:]):
        return None
    return number_of(total, (*index[:-2], index[-1], index[-2]))


def path_of(part: Contribution, by_hand: ByHand, index: Index) -> Path:
    sent, outputs = number_of(part.data, index), part.op.outputs
    if index:
        jacobian = by_hand.jacobian(part)
        products = jacobian.element(index).products if jacobian else []
        return (
            Path(sent, products[0].above, products[0].slope) if len(products) == 1 else Path(sent, None, None)
        )
    grad = by_hand.total(outputs[0]) if len(outputs) == 1 else None
    above = number_of(grad)
    if grad is not None and above is not None and by_hand.has_rule(part):
        return Path(sent, above, number_of(by_hand.passed_back(part, above=[torch.ones_like(grad)])))
    return Path(sent, above, sent / above if sent is not None and above else None)


def needed_for(part: Contribution, by_hand: ByHand, index: Index) -> list[Needed]:
    """The gradient from above, and the op's numbers that its rule reads.

    Where no short rule works from those, it has the slopes themselves.
    """
    jacobian, term = by_hand.jacobian(part), by_hand.term(part)
    if jacobian is None or term is None:
        return []
    column = int(np.ravel_multi_index(index, jacobian.input.shape)) if index else 0
    above = list(_by_result(jacobian, column, "gradient", jacobian.above[0]))
    if by_hand.has_rule(part) and not term.formula.where and part.op.random_state is None:
        values = dict.fromkeys((*part.op.inputs, *part.op.outputs))
        read = [found for value in values if (found := _as_read(value, part, by_hand, column))]
        if all(found.tensor.numel() <= MAX_JACOBIAN_SIDE for found in read):
            return above + read
    return above + list(_by_result(jacobian, column, "slopes", jacobian.matrix[:, column]))


def _by_result(jacobian: Jacobian, column: int, role: str, rows: Tensor) -> Iterator[Needed]:
    """A number for each of a Jacobian's rows, in the shapes of the results that the element goes into."""
    sizes = [result.shape.numel() for result in jacobian.results]
    pieces = zip(jacobian.results, rows.split(sizes), jacobian.depends[:, column].split(sizes), strict=True)
    for result, numbers, marks in pieces:
        if marks.any() or len(sizes) == 1:
            yield Needed(result, role, numbers.reshape(result.shape), marks.nonzero().flatten().tolist())


def _as_read(value: Value, part: Contribution, by_hand: ByHand, column: int) -> Needed | None:
    """None if the value's numbers make no difference to the contribution. Indices and masks always do."""
    if (data := value.data) is None:
        return None
    if not value.dtype.is_floating_point:
        return Needed(value, "data", data, [])
    # Unequal and never zero, so that no number drops out because of the gradient that it happens to meet.
    above = [
        torch.linspace(1, 2, result.shape.numel(), dtype=torch.float64).view(result.shape)
        if by_hand.total(result) is not None
        else None
        for result in part.op.outputs
    ]
    exact = by_hand.passed_back(part, above=above)

    def changes(elements: slice, where: slice) -> bool:
        def change(of: Value, numbers: Tensor) -> Tensor:
            if of is not value:
                return numbers
            flat = numbers.flatten().clone()
            # To the other side of zero, so that a gate such as relu's changes too.
            flat[elements] = -1.3 * flat[elements] + torch.where(flat[elements] > 0, -0.7, 0.7)
            return flat.view(numbers.shape)

        changed = by_hand.passed_back(part, change, above)
        if changed is None or exact is None:
            return True
        return not changed.flatten()[where].allclose(exact.flatten()[where], 1e-9, 0, equal_nan=True)

    if not changes(slice(None), slice(None)):
        return None
    each = range(data.numel() if data.numel() <= MAX_JACOBIAN_SIDE else 0)
    return Needed(
        value, "data", data, [i for i in each if changes(slice(i, i + 1), slice(column, column + 1))]
    )


def worked_element(value: Value, by_hand: ByHand, index: Index) -> list[tuple[Formula, str]]:
    """The last use's sum of products and, after other uses, the sum of all. Each has a sentence."""
    gradient = value.gradients[by_hand.pass_index]
    last = gradient.contributions[-1]
    jacobian, term = by_hand.jacobian(last), by_hand.term(last)
    assert jacobian and term and gradient.total is not None
    element, total = jacobian.element(index), float(as_float64(gradient.total)[index])
    worked = [(element.formula, term.text)]
    if len(gradient.contributions) > 1:
        names = Names(last.op, by_hand.pass_index)
        numbers = (notation.factor(notation.number(n)) for n in (total - element.total, element.total))
        rule = rf"{names.gradient(value, index)} = \text{{so far}} + \text{{this step}}"
        text = f"{names.word(value)} was used {len(gradient.contributions):,} times, and the uses add up."
        worked.append((Formula(rule, f"{' + '.join(numbers)} = {notation.number(total)}"), text))
    return worked

"""A small op's Jacobian, and from it each element of a gradient as a sum of products."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbtensor.common.words import first_few
from nbtensor.explain import notation
from nbtensor.explain.agreement import agrees, op_precision
from nbtensor.explain.formula import Formula, equations
from nbtensor.explain.names import Names
from nbtensor.recording import Value
from nbtensor.recording.op_facts import MAX_JACOBIAN_SIDE

Index = tuple[int, ...]
#: The gradient of each result that the pass reached; None where it was not kept.
Reached = Mapping[Value, Tensor | None]
#: A sum with more products than these is written with Σ in names, and with the rest as one in numbers.
_MAX_NAMED, _MAX_LISTED = 3, 8


class Product(NamedTuple):
    """The gradient from `above` at one element of a result, and that element's `slope`."""

    result: Value
    at: Index
    above: float
    slope: float


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Element:
    """One element of what an op passed back: `total` is the sum of the `products`."""

    index: Index
    products: list[Product]
    total: float
    formula: Formula

    @property
    def latex(self) -> str:
        return notation.uncoloured(self.formula.rule)

    @property
    def numbers(self) -> str:
        return notation.uncoloured(self.formula.numbers)

    @property
    def text(self) -> str:
        """Such as "0.5 × (-2) + 1 × 3 = 2"."""

        def factor(number: float) -> str:
            return ("({})" if number < 0 else "{}").format(notation.number_in_words(number))

        summed = " + ".join(f"{factor(part.above)} × {factor(part.slope)}" for part in self.products)
        return " = ".join(filter(None, (summed, notation.number_in_words(self.total))))

    def __repr__(self) -> str:
        return f"<Element {list(self.index)}: {self.text}>"

    def _repr_markdown_(self) -> str:
        return f"$$\n{equations([self.formula])}\n$$"


@dataclass(frozen=True, eq=False)
class Jacobian:
    """`above @ matrix` is `grad`, flattened.

    `matrix` has a row for each element of the `results`, one result after another, and a column for each
    element of `input`. `depends` marks where one is computed from the other, even if the slope is 0.
    """

    names: Names
    input: Value
    results: Sequence[Value]
    above: Tensor
    matrix: Tensor
    depends: Tensor
    grad: Tensor

    @property
    def rows(self) -> list[tuple[Value, Index]]:
        return [(result, at) for result in self.results for at in np.ndindex(result.shape)]

    @property
    def rule(self) -> str:
        names, results = self.names, self.results
        made = names.symbol(results[0]) if len(results) == 1 else notation.text("results")
        above, local = names.gradient_by(made), notation.partial(made, names.symbol(self.input))
        return names.equation(self.input, rf"\upstream{{{above}}} \mathbin{{@}} \local{{{local}}}")

    @property
    def text(self) -> str:
        results = first_few([self.names.word(result) for result in self.results])
        order = ", row by row" * any(len(value.shape) > 1 for value in (self.input, *self.results))
        return (
            f"The Jacobian has a row for each element of {results}, and a column for each element of "
            f"{self.names.word(self.input)}{order}."
        )

    def element(self, index: Index) -> Element:
        column, rows = int(np.ravel_multi_index(index, self.input.shape)) if index else 0, self.rows
        above, slopes = self.above.flatten().tolist(), self.matrix[:, column].tolist()
        used = self.depends[:, column].nonzero().flatten().tolist()
        products = [Product(rows[row][0], rows[row][1], above[row], slopes[row]) for row in used]
        total = float(self.grad[index])
        formula = Formula(self._in_names(index, products), _in_numbers(products, total))
        return Element(index, products, total, formula)

    def _in_names(self, index: Index, products: list[Product]) -> str:
        names = self.names

        def product(result: Value, at: Sequence[int | str]) -> str:
            slope = notation.partial(names.symbol(result, at), names.symbol(self.input, index))
            return rf"\upstream{{{names.gradient(result, at)}}} \cdot \local{{{slope}}}"

        if len(products) <= _MAX_NAMED:
            parts = [product(part.result, part.at) for part in products]
        else:
            results = list(dict.fromkeys(part.result for part in products))
            parts = [
                rf"\sum_j {product(result, 'j')}" if result.shape else product(result, ())
                for result in results[:_MAX_NAMED]
            ] + [r"\cdots"] * (len(results) > _MAX_NAMED)
        unused = rf"\text{{nothing, since }} {notation.text(names.op.name)} \text{{ did not use it}}"
        return names.equation(self.input, " + ".join(parts) or unused, index)


def _in_numbers(products: list[Product], total: float) -> str:
    def factor(number: float) -> str:
        return notation.factor(notation.number(number))

    listed = products if len(products) <= _MAX_LISTED else products[: _MAX_LISTED - 1]
    parts = [rf"\upstream{{{factor(p.above)}}} \cdot \local{{{factor(p.slope)}}}" for p in listed]
    if rest := products[len(listed) :]:
        together = factor(sum(part.above * part.slope for part in rest))
        parts.append(rf"\underbrace{{{together}}}_{{\text{{{len(rest)} more}}}}")
    return " = ".join(filter(None, (" + ".join(parts), notation.number(total))))


def is_small(value: Value, results: Sequence[Value]) -> bool:
    """Whether the results have a real Jacobian by the value, of a size that can be read."""
    sides = value.shape.numel(), sum(result.shape.numel() for result in results)
    return not value.dtype.is_complex and min(sides) > 0 and max(sides) <= MAX_JACOBIAN_SIDE


def by_probing(results: Sequence[Value], passed_back: Callable[[Value, Tensor], Tensor]) -> Tensor | None:
    """Row j of a Jacobian is what is passed back from a gradient of 1 at element j, and 0 elsewhere."""
    rows = []
    for result in results:
        units = torch.eye(result.shape.numel(), dtype=result.dtype, device=result.data_device)
        # If the op's own numbers hold a NaN or an infinity, that gets into rows where the slope is 0.
        if passed_back(result, units.new_zeros(result.shape)).any():
            return None
        rows += [passed_back(result, unit.reshape(result.shape)).flatten() for unit in units]
    return torch.stack(rows)


def checked(
    names: Names,
    value: Value,
    results: Sequence[Value],
    reached: Reached,
    matrix: Tensor | None,
    grad: Tensor | None,
    depends: Tensor | None = None,
) -> Jacobian | None:
    """None unless the gradient from above, times this matrix, is the `grad` that was passed back."""
    if matrix is None or grad is None or any(each is None for each in reached.values()):
        return None
    if matrix.shape != (sum(result.shape.numel() for result in results), grad.numel()):
        return None
    parts = [
        matrix.new_zeros(result.shape) if (each := reached.get(result)) is None else each.to_dense()
        for result in results
    ]
    above = torch.cat([part.reshape(1, -1).to(matrix) for part in parts], dim=1)
    depends = matrix != 0 if depends is None else depends | (matrix != 0)
    products = torch.where(depends, above.T * matrix, 0)
    if not agrees(products.sum(0).reshape(grad.shape), grad, [above, products], op_precision(names.op)):
        return None
    return Jacobian(names, value, results, above, matrix, depends, grad.to_dense())

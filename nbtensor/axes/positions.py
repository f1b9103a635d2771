"""Follows marks on the positions of some axes to every axis where they are sure to apply.

Unlike a name, a mark is not shared by a whole class of axes. `x[1:] - x[:-1]` makes one axis of two slices,
yet each keeps its own marks, and the difference has none.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nbtensor.axes.facts import (
    Axis,
    Concatenated,
    Facts,
    Regrouped,
    Same,
    Selected,
    SideBySide,
    Taken,
    Use,
    aligned,
    common_factors,
)


class Example(NamedTuple):
    """Marks a row of a tensor of token ids."""

    row: int
    #: Whether it is the only one, so that selecting it changes nothing.
    is_only: bool


class Token(NamedTuple):
    """Marks a column of it. `row` is known once one example has been selected."""

    column: int
    row: int | None = None


@dataclass(frozen=True, slots=True)
class Merged:
    """The marks of a merged axis: each factor's size, and its marks if it has any."""

    factors: tuple[tuple[int, "Marks | None"], ...]


@dataclass(frozen=True, slots=True)
class Factor:
    """Factor `nth` of a marked axis that was split. Merging all the factors brings the marks back."""

    whole: "Marks"
    sizes: tuple[int, ...]
    nth: int


@dataclass(frozen=True, slots=True)
class Lost:
    """The axis comes from marked ones, but which position is which is unknown. No other marks may fill in."""


Marks = tuple[Hashable, ...] | Merged | Factor | Lost


class Spread:
    """`marks` is by axis. Those in `direct` were computed from the given axes; the rest only meet them."""

    def __init__(
        self, facts: Facts, given: dict[Axis, Marks], is_batch: Callable[[Axis], bool], *, to_shared: bool
    ) -> None:
        """With `to_shared`, marks also reach the parameters and constants used with marked values."""
        self.marks = dict(given)
        self._sizes, self._is_batch, self._to_shared = facts.sizes, is_batch, to_shared
        self._facts = [fact for _, found in facts.by_op for fact in found]
        self._constant = self._constant_axes(facts)
        self._forward(strict=False)
        self.direct = set(self.marks)
        self._backward(sideways=False)
        for _ in range(2):
            self._forward(strict=True)
            self._backward(sideways=True)

    def _constant_axes(self, facts: Facts) -> set[Axis]:
        """The axes that come from no data, but only from parameters and constants."""
        constant = {axis for index in facts.shared for axis in facts.axes[index]}
        for fact in self._facts:
            match fact:
                case Same(inputs, outputs) | Regrouped(inputs, outputs) if constant.issuperset(inputs):
                    constant.update(outputs if inputs else ())
                case Use(source, target) | Taken(source, target) if source in constant:
                    constant.add(target)
        return constant

    def _forward(self, *, strict: bool) -> None:
        """From inputs to results. If `strict`, a mask that two sentences share takes no marks across."""
        marks = self.marks
        settled = set(marks)

        def put(axis: Axis, found: Marks | None) -> None:
            if found is not None and axis not in settled:
                marks[axis] = found

        for fact in self._facts:
            match fact:
                case Same(inputs, outputs):
                    if strict:
                        inputs = [axis for axis in inputs if axis not in self._constant] or inputs
                        if any(axis not in marks and axis not in self._constant for axis in inputs):
                            continue
                    found = _agreed([marks[axis] for axis in inputs if axis in marks])
                    for axis in outputs:
                        put(axis, found)
                case Use(shared, copy):
                    put(copy, marks.get(shared))
                case Taken(source, target, origin) if source in marks:
                    put(target, _taken(marks[source], origin and map(origin, range(self._sizes[target]))))
                case SideBySide(shared) if not any(_has(marks.get(axis), Example) for _, axis in shared):
                    # With no axis to tell the examples apart, one piece's tokens would pass for the others'.
                    for pieces, axis in shared:
                        if _has(marks.get(axis), Token) and not all(piece in marks for piece in pieces):
                            put(axis, Lost())
                case Concatenated(pieces, target) if any(piece in marks for piece in pieces):
                    lists = [marks.get(piece, (None,) * self._sizes[piece]) for piece in pieces]
                    plain = [each for each in lists if isinstance(each, tuple)]
                    put(target, tuple(m for each in plain for m in each) if plain == lists else Lost())
                case Regrouped(inputs, outputs):
                    for axis, found in zip(outputs, self._regrouped(inputs, outputs), strict=True):
                        put(axis, found)
                case Selected(source, position, remaining):
                    rows = marks.get(source)
                    example = rows[position] if isinstance(rows, tuple) else None
                    if isinstance(example, Example) and not example.is_only:
                        for axis in remaining:
                            put(axis, _in_row(marks.get(axis), example.row))

    def _backward(self, *, sideways: bool) -> None:
        """From results to inputs. If `sideways`, also between inputs along an axis that the op sums over."""
        marks = self.marks
        settled = set(marks)

        def put(axis: Axis, found: Marks | None) -> None:
            if found is not None and axis not in settled and _holds_for_inputs(found):
                marks[axis] = found if marks.get(axis, found) == found else Lost()

        for fact in reversed(self._facts):
            match fact:
                case Same(inputs, outputs) if outputs:
                    found = _agreed([marks[axis] for axis in outputs if axis in marks])
                    for axis in inputs:
                        put(axis, found)
                case Same(inputs, _, in_loss) if sideways and (not in_loss or self._is_batch(inputs[0])):
                    sure = _agreed([marks[axis] for axis in inputs if axis in self.direct])
                    of_data = _agreed([marks[a] for a in inputs if a in marks and a not in self._constant])
                    for axis in inputs:
                        put(axis, of_data if sure is None and (in_loss or axis in self._constant) else sure)
                case Use(shared, copy) if self._to_shared:
                    put(shared, marks.get(copy))
                case Taken(source, target, origin) if target in marks and origin is not None:
                    places = {origin(at): at for at in range(self._sizes[target])}
                    if len(places) == self._sizes[target] == self._sizes[source] and None not in places:
                        put(source, _taken(marks[target], [places[at] for at in range(len(places))]))
                case Concatenated(pieces, target) if target in marks:
                    start = 0
                    for piece in pieces:
                        put(piece, _taken(marks[target], range(start, start := start + self._sizes[piece])))
                case Regrouped(inputs, outputs):
                    for axis, found in zip(inputs, self._regrouped(outputs, inputs), strict=True):
                        put(axis, found)

    def _regrouped(self, old: Sequence[Axis], new: Sequence[Axis]) -> list[Marks | None]:
        if not any(axis in self.marks for axis in old):
            return [None] * len(new)
        factors: list[tuple[int, Marks | None]] = []
        for axis in old:
            found = self.marks.get(axis)
            factors += found.factors if isinstance(found, Merged) else [(self._sizes[axis], found)]
        sizes = [self._sizes[axis] for axis in new]
        runs = aligned([size for size, _ in factors], sizes)
        return [found for left, right in runs for found in _regrouped_run(factors[left], sizes[right])]


def _regrouped_run(old: list[tuple[int, Marks | None]], sizes: list[int]) -> list[Marks | None]:
    common = common_factors([size for size, _ in old], sizes)
    if common is None:
        return [Lost() if any(marks is not None for _, marks in old) else None] * len(sizes)
    new: list[list[tuple[int, Marks | None]]] = [[] for _ in sizes]
    for at, (size, i, j) in enumerate(common):
        marks, cuts = old[i][1], tuple(each for each, source, _ in common if source == i)
        nth = sum(source == i for _, source, _ in common[:at])
        new[j].append((size, marks if marks is None or len(cuts) == 1 else Factor(marks, cuts, nth)))
    return list(map(_merged, new))


def _merged(factors: list[tuple[int, Marks | None]]) -> Marks | None:
    first, *others = marks = [found for _, found in factors]
    if not others or all(found is None for found in marks):
        return first
    if isinstance(first, Factor) and marks == [
        Factor(first.whole, first.sizes, n) for n in range(len(first.sizes))
    ]:
        return first.whole
    return Merged(tuple(factors))


def _agreed(found: list[Marks]) -> Marks | None:
    if not found:
        return None
    return found[0] if all(other is found[0] or other == found[0] for other in found) else Lost()


def _taken(marks: Marks, positions: Iterable[int | None] | None) -> Marks:
    if positions is None or not isinstance(marks, tuple):
        return Lost()
    return tuple(None if at is None else marks[at] for at in positions)


def _has(marks: Marks | None, kind: type) -> bool:
    if isinstance(marks, Merged):
        return any(_has(each, kind) for _, each in marks.factors)
    return isinstance(marks, tuple) and isinstance(next((m for m in marks if m is not None), None), kind)


def _in_row(marks: Marks | None, row: int) -> Marks | None:
    if not isinstance(marks, tuple):
        return marks
    return tuple(Token(m.column, row) if isinstance(m, Token) and m.row is None else m for m in marks)


def _holds_for_inputs(marks: Marks) -> bool:
    """The tokens of one selected example are not those of what it was selected from."""
    if isinstance(marks, tuple):
        first = next((mark for mark in marks if mark is not None), None)
        return first is not None and not (isinstance(first, Token) and first.row is not None)
    return not isinstance(marks, Lost)

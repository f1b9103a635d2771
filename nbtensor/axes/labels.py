"""The labels of each axis's positions, from the user's lists and from tokenizers."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import product

import torch

from nbtensor.axes.facts import Axis, Facts
from nbtensor.axes.positions import Example, Marks, Merged, Spread, Token
from nbtensor.common.torch_state import unobserved
from nbtensor.recording import Recording, Value
from nbtensor.recording.declarations import Declaration


@dataclass(frozen=True, slots=True)
class Labels:
    """The labels of one axis. A position that padding added has an empty one.

    Tokens differ from one example to the next. Then `rows` has a row for each position of the value's axis
    `by`. Otherwise it has one row.
    """

    rows: tuple[tuple[str, ...], ...]
    by: int | None = None

    def at(self, index: Sequence[int]) -> tuple[str, ...]:
        """The labels along this axis, through the element at `index`."""
        return self.rows[0 if self.by is None else index[self.by]]


class Labelling:
    def __init__(
        self,
        recording: Recording,
        facts: Facts,
        declarations: Sequence[Declaration],
        is_batch: Callable[[Axis], bool],
    ) -> None:
        self._axes, self._is_batch = facts.axes, is_batch
        given: dict[Axis, Marks] = {
            facts.axes[declaration.value][at]: labels
            for declaration in declarations
            for at, labels in declaration.labels.items()
        }
        self._listed = Spread(facts, given, is_batch, to_shared=True) if given else None
        # Each tensor of ids is followed by itself, since two of them may share their batch axis.
        self._tokens: list[tuple[Spread, list[list[str]]]] = []
        for declaration in declarations:
            ids, along = recording.values[declaration.value].data, declaration.token_axis
            if ids is not None and along is not None and ids.numel():
                with unobserved():
                    rows = ids.movedim(along, -1).reshape(-1, ids.shape[along]).tolist()
                # What-if may have put in ids that the tokenizer was never asked about.
                texts = [[declaration.tokens.get(each, f"#{each}") for each in row] for row in rows]
                marks: dict[Axis, Marks] = {
                    axis: tuple(
                        Token(n) if at == along else Example(n, len(rows) == 1) for n in range(ids.shape[at])
                    )
                    for at, axis in enumerate(facts.axes[declaration.value])
                }
                self._tokens.append((Spread(facts, marks, is_batch, to_shared=False), texts))

    def of(self, value: Value, at: int) -> Labels | None:
        """The labels of one of a value's axes."""
        axes = self._axes[value.index]
        # Other integers along the same axis may be ids too, of other tokens.
        axis, may_be_ids = axes[at], value.dtype in (torch.int32, torch.int64)
        lone = next((n for n, each in enumerate(axes) if value.shape[n] == 1 and self._is_batch(each)), None)
        found = [
            (spread, labels)
            for spread, texts in self._tokens
            if axis in (spread.direct if may_be_ids else spread.marks)
            if (labels := _tokens(spread, texts, axes, at, lone))
        ]
        if self._listed and (listed := _listed(self._listed.marks.get(axis))):
            if axis in self._listed.direct:
                return listed
            found.append((self._listed, listed))
        candidates = {labels for spread, labels in found if axis in spread.direct}
        candidates = candidates or {labels for _, labels in found}
        return candidates.pop() if len(candidates) == 1 else None


def _each_position(marks: Marks | None) -> list[tuple[Hashable, ...]]:
    """For each position, the mark of each of the axis's factors."""
    if isinstance(marks, Merged):
        return list(product(*(m if isinstance(m, tuple) else [None] * size for size, m in marks.factors)))
    return [(mark,) for mark in marks] if isinstance(marks, tuple) else []


def _listed(marks: Marks | None) -> Labels | None:
    if isinstance(marks, Merged) and not all(isinstance(each, tuple) for _, each in marks.factors):
        return None
    row = tuple(", ".join(str(mark or "") for mark in position) for position in _each_position(marks))
    return Labels((row,)) if any(row) else None


def _tokens(
    spread: Spread, texts: list[list[str]], axes: Sequence[Axis], at: int, lone: int | None
) -> Labels | None:
    """`lone` is the value's batch axis, if that has size 1. Reshapes drop and add such an axis unmarked."""
    positions = _each_position(spread.marks.get(axes[at]))
    tokens = [next((m for m in position if isinstance(m, Token)), None) for position in positions]
    if not any(tokens):
        return None

    def row(examples: Sequence[int | None]) -> tuple[str, ...] | None:
        found = []
        for token, example in zip(tokens, examples, strict=True):
            known = example if token is None or token.row is None else token.row
            choices = (
                {line[token.column] for line in (texts if known is None else [texts[known]])}
                if token
                else {""}
            )
            if len(choices) > 1:
                return None
            found.append(choices.pop())
        return tuple(found)

    with_examples = {other: rows for other, axis in enumerate(axes) if (rows := _examples(spread, axis))}
    if not with_examples and axes[at] not in spread.direct:
        return None  # such as the whole batch that the ids were taken from
    if len(with_examples) != 1 or at in with_examples:
        single = row(with_examples.get(at) or [None] * len(tokens))
        return None if single is None else Labels((single,), None if with_examples else lone)
    ((by, examples),) = with_examples.items()
    found = {example: row([example] * len(tokens)) for example in set(examples) - {None}}
    return Labels(tuple(found.get(example) or ("",) * len(tokens) for example in examples), by)


def _examples(spread: Spread, axis: Axis) -> list[int | None]:
    """Which example each position of the axis belongs to; empty if it does not run over examples."""
    positions = _each_position(spread.marks.get(axis))
    found = [[mark.row for mark in position if isinstance(mark, Example)] for position in positions]
    return [rows[0] if len(rows) == 1 else None for rows in found] if any(found) else []

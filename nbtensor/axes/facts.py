"""What ops say about axes, as plain data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nbtensor.recording import Op

#: One axis of one value, as an index into `Facts.sizes`.
Axis = int


class Same(NamedTuple):
    """These are one axis, position for position. There are no `outputs` where an op sums over it."""

    inputs: Sequence[Axis]
    outputs: Sequence[Axis]
    #: Whether the inputs are a loss's predictions and targets. The target at a token is the next token.
    in_loss: bool = False


class Use(NamedTuple):
    """One op's `copy` of an axis of a parameter or constant, so that its uses do not name each other."""

    shared: Axis
    copy: Axis
    #: Whether it is a layer's output axis, which means the same in every use.
    is_output: bool = False


#: For a position of a result, the input's position that it has, or None if it is padding.
Origin = Callable[[int], int | None]


class Taken(NamedTuple):
    """`target` has positions of `source`. Without `origin`, it is unknown which."""

    source: Axis
    target: Axis
    origin: Origin | None


class Concatenated(NamedTuple):
    pieces: Sequence[Axis]
    target: Axis


class SideBySide(NamedTuple):
    """Several tensors were put into one. For each axis that they share: theirs, and the result's."""

    shared: Sequence[tuple[Sequence[Axis], Axis]]


class Regrouped(NamedTuple):
    """A reshape made `outputs` of `inputs`. None of them has size 1."""

    inputs: Sequence[Axis]
    outputs: Sequence[Axis]


class Selected(NamedTuple):
    """`source` is gone, and the value whose axes are `remaining` has one position of it."""

    source: Axis
    position: int
    remaining: Sequence[Axis]


class Follows(NamedTuple):
    """`target` is of the same kind as `source`, and takes its name. Nothing goes the other way."""

    target: Axis
    source: Axis
    #: For a whole that follows a part, say. It applies only to an axis with no other name.
    weakly: bool = False


class LeadingOne(NamedTuple):
    """A reshape dropped or added an axis of size 1 in front of `before`, as with a batch of one."""

    axis: Axis
    before: Axis
    added: bool


class Claim(NamedTuple):
    """The op treats the axis as `name`. For an axis of a sequence, `batch` is the op's batch axis."""

    axis: Axis
    name: str
    batch: Axis | None = None
    #: Whether `batch` is the only axis before attention's tokens, and so may be that of one sequence's heads.
    or_heads: bool = False


GuessKind = Literal["attention", "loss", "ids", "rows"]


class Guess(NamedTuple):
    """Leading axes that have a usual layout, which holds unless something else is known."""

    kind: GuessKind
    axes: Sequence[Axis]


Fact = (
    Same
    | Use
    | Taken
    | Concatenated
    | SideBySide
    | Regrouped
    | Selected
    | Follows
    | LeadingOne
    | Claim
    | Guess
)


@dataclass(eq=False, slots=True)
class Facts:
    sizes: list[int] = field(default_factory=list)
    #: By value's index.
    axes: list[Sequence[Axis]] = field(default_factory=list)
    #: In the order of the ops. The op is None for what links two states of a tensor, or it and its `.grad`.
    by_op: list[tuple[Op | None, list[Fact]]] = field(default_factory=list)
    #: The indices of parameters, buffers, constants such as `arange`, and what is made of only those.
    shared: set[int] = field(default_factory=set)
    #: Those of them that a parameter went into.
    weights: set[int] = field(default_factory=set)

    def new_axes(self, shape: Sequence[int]) -> Sequence[Axis]:
        start = len(self.sizes)
        self.sizes += shape
        return range(start, len(self.sizes))


def aligned(left: Sequence[int], right: Sequence[int]) -> list[tuple[slice, slice]]:
    """The shortest runs of two shapes that hold the same elements. Their sizes must all exceed 1."""
    runs, i, j = [], 0, 0
    while i < len(left) and j < len(right):
        start, a, b = (i, j), left[i], right[j]
        i, j = i + 1, j + 1
        while a != b:
            a, b, i, j = (a * left[i], b, i + 1, j) if a < b else (a, b * right[j], i, j + 1)
        runs.append((slice(start[0], i), slice(start[1], j)))
    return runs


def common_factors(left: Sequence[int], right: Sequence[int]) -> list[tuple[int, int, int]] | None:
    """Cut two such runs into the same factors: each one's size, and its place in `left` and in `right`.

    (2, 12) and (6, 4) are both made of (2, 3, 4). There are none for (2, 3) and (3, 2).
    """
    factors, rest_left, rest_right, i, j = [], list(left), list(right), 0, 0
    while i < len(left):
        size = min(rest_left[i], rest_right[j])
        if rest_left[i] % size or rest_right[j] % size:
            return None
        factors.append((size, i, j))
        rest_left[i] //= size
        rest_right[j] //= size
        i, j = i + (rest_left[i] == 1), j + (rest_right[j] == 1)
    return factors

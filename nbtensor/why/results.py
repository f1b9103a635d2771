"""What `why` finds, as plain data. Values, ops and passes go by their indices in the recording."""

from dataclasses import dataclass, field

from torch import Tensor

#: A use of a value: the value, and the op that uses it. With None for an op, the seed that it was given.
Edge = tuple[int, int | None]


@dataclass(slots=True)
class PassFlows:
    """The flows in one backward pass, between the sources and its roots."""

    #: The values at which the flows start.
    sources: list[int] = field(default_factory=list)
    edges: dict[Edge, float] = field(default_factory=dict)
    #: For each edge, the values that it leads to.
    targets: dict[Edge, list[int]] = field(default_factory=dict)
    #: For each value, its edges. A value comes before those that it leads to.
    uses: dict[int, list[Edge]] = field(default_factory=dict)
    #: For each edge of a value with a batch axis, the flow of each example.
    by_example: dict[Edge, Tensor] = field(default_factory=dict)
    #: Ops that the direction cannot be pushed through. Flows after one leave out what went into it.
    stops: set[int] = field(default_factory=set)


@dataclass(slots=True)
class Flows:
    """The signed part of `total` that passes through each value and edge, over all the passes.

    A value that is in neither `values` nor `unknown` has no flow. The edges of an unknown value are left out.
    """

    total: float
    passes: dict[int, PassFlows] = field(default_factory=dict)
    values: dict[int, float] = field(default_factory=dict)
    edges: dict[Edge, float] = field(default_factory=dict)
    #: Values whose flow was not measured, each with the reason.
    unknown: dict[int, str] = field(default_factory=dict)
    #: The flow of each element, for as many values as there was room for.
    elements: dict[int, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Batch:
    """A run of examples. `value` is the earliest on the tape that has them, along `axis`."""

    value: int
    axis: int
    size: int


@dataclass(frozen=True, slots=True)
class Examples:
    """`shares` has one batch after another. `rest` is the flow that passes through no example."""

    shares: Tensor
    batches: list[Batch]
    rest: float


@dataclass(slots=True)
class LossTerm:
    name: str
    #: The value that has the name; the newest, if the term is in several passes.
    value: int
    #: By pass, the edges by which it was added to the loss.
    edges: dict[int, list[Edge]] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class TermGradients:
    """The terms' own gradients, as their dot products. Sources are in the question's order."""

    #: Source × term × term.
    products: Tensor
    #: Source × term: whether any path leads from the source to the term.
    connected: Tensor
    shares: list[float]


@dataclass(frozen=True, slots=True)
class PathShare:
    values: tuple[int, ...]
    share: float

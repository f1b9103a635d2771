"""What an optimiser held as its step began."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Held:
    """One of an optimiser's parameters, with the settings of its group."""

    #: The index of its newest value. None if no op had used it yet.
    value: int | None
    #: Its path, if the program had called its model.
    path: str
    requires_grad: bool
    has_grad: bool
    #: The learning rate. None if the optimiser has none, or keeps it on another device.
    rate: float | None
    #: Whether a schedule holds the rate below its full size, as in warm-up.
    is_reduced: bool
    weight_decay: float


@dataclass(frozen=True, slots=True)
class OptimizerState:
    #: Counts the optimisers of a recording, in the order of their first steps.
    number: int
    held: tuple[Held, ...]

"""A recording, and the order in which things happened in it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from nbtensor.recording.graph import Group, Op, Source, Value

Phase = Literal["forward", "backward", "tangent"]
EventKind = Literal["escape", "grad-read", "grad-set", "module", "optimizer", "backward"]


@dataclass(frozen=True, slots=True)
class Step:
    """One op at one moment of the timeline. A backward step names the pass that it belongs to."""

    phase: Phase
    op: Op
    pass_index: int | None = None


@dataclass(eq=False, slots=True)
class Pass:
    """One run of autograd's engine that reached the tape.

    `roots` are the values that it started from or, for a pass begun outside the block, entered by.
    If it raised, `error` says what, and `failed` is the op whose backward did, where that is known.
    """

    index: int
    source: Source | None
    roots: list[Value] = field(default_factory=list)
    error: str | None = None
    failed: Op | None = None


@dataclass(frozen=True, slots=True)
class Event:
    """Something that is not an op, which happened after `position` steps.

    `detail` is how a tensor left torch ("item", "bool", "numpy"), the path of a module, the class of
    an optimiser, or for `.grad`, "none" where it was found or left empty.
    """

    kind: EventKind
    position: int
    source: Source | None
    value: Value | None = None
    detail: str = ""


@dataclass(eq=False, slots=True, repr=False, weakref_slot=True)
class Recording:
    """Everything on a tape. While a program can still add to it, call `update` before reading."""

    ops: list[Op] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    #: The lines of each file that a `Source` points into, without their line ends.
    files: dict[str, list[str]] = field(default_factory=dict)
    #: The newest value that each name was given to.
    names: dict[str, Value] = field(default_factory=dict)
    #: Plain sentences for whoever looks at the tape, such as why recording stopped early.
    notes: list[str] = field(default_factory=list)
    #: Adds to a recording what has been captured since it was last called.
    catch_up: Callable[[Recording], None] | None = None

    def update(self) -> None:
        if self.catch_up is not None:
            self.catch_up(self)

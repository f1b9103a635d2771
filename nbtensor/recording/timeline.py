"""A recording, and the order in which things happened in it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from torch import Tensor, nn

from nbtensor.recording.declarations import Declaration
from nbtensor.recording.graph import Group, Member, Op, Source, Value
from nbtensor.recording.off_tape import Entrance, Hook
from nbtensor.recording.optimizers import OptimizerState

T = TypeVar("T")

Phase = Literal["forward", "backward", "tangent"]
EventKind = Literal["escape", "grad-read", "grad-set", "module", "optimizer", "backward", "pause"]
GradReader = Literal["", "clip", "zero_grad"]

#: How the note starts that a tape gets when it reaches `max_ops`. Saved tapes are known by these words too.
STOPPED = "Recording stopped after"
#: How the note starts that a tape gets when forward mode fails.
NO_TANGENTS = "There are no tangents to show."
#: In the note of a tape that ran the backward pass itself. Saved tapes are known by these words too.
OWN_PASS = "calls no backward, so the tape differentiated"


@dataclass(frozen=True, slots=True)
class Step:
    """One op at one moment of the timeline. A backward step names the pass that it belongs to."""

    phase: Phase
    op: Op
    pass_index: int | None = None


@dataclass(frozen=True, slots=True)
class Request:
    """The arguments of a call of `backward` or `autograd.grad`."""

    #: Each output that is on the tape, and its seed: None for torch's default, or a copy, or the value.
    seeds: list[tuple[Value, Value | Tensor | None]]
    #: Its `inputs`, with None for one that is not on the tape; or None if it named none.
    asked: list[Value | None] | None
    #: True for `backward`, which adds to `.grad`.
    accumulates: bool
    create_graph: bool
    retain_graph: bool


@dataclass(eq=False, slots=True)
class Pass:
    """One run of autograd's engine that reached the tape.

    `roots` are the values that it started from or, for a pass begun outside the block, entered by.
    If it raised, `error` says what, and `failed` is the op whose backward did, where that is known.
    `request` is how it was called, unless the user's own code began it outside the block.
    """

    index: int
    source: Source | None
    roots: list[Value] = field(default_factory=list)
    error: str | None = None
    failed: Op | None = None
    request: Request | None = None
    #: How many steps came before it.
    position: int = 0
    #: While a live session is paused in it: how many steps it will have.
    planned: int | None = None
    #: Whether it added to its leaves' `.grad`, as `backward` does. This is known with no `request` too.
    accumulates: bool = True
    #: The leaves whose `.grad` held an earlier gradient, to which it added its own.
    added_to: list[Value] = field(default_factory=list)
    #: The user's hooks on the nodes and leaves that it reached.
    hooks: tuple[Hook, ...] = ()


@dataclass(frozen=True, slots=True)
class Branch:
    """A question about tensors that Python went on to act upon, as in `if x > 0` or `torch.equal`.

    `args` and `kwargs` have a `Value` in place of each tensor on the tape, and a copy for any other.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    answer: bool
    #: Only `replay` may call it.
    call: Callable[..., Any] | None


@dataclass(frozen=True, slots=True)
class Event:
    """Something that is not an op, which happened after `position` steps.

    `detail` is how a tensor left torch ("item", "bool", "numpy"), the path of a module, the class of
    an optimiser, or for `.grad`, "none" where it was found or left empty. A "pause" is the start
    of `stop_recording` or, with a `detail`, a read or write under it. A "backward" has its `request` even if
    it reached no op, and so made no pass.
    """

    kind: EventKind
    position: int
    source: Source | None
    value: Value | None = None
    detail: str = ""
    branch: Branch | None = None
    request: Request | None = None
    #: What was assigned to `.grad`.
    assigned: Value | None = None
    #: A module's mode at this call. None in a file that does not say.
    training: bool | None = None
    #: Whether the module has dropout of its own, which evaluation mode turned off.
    dropout_off: bool = False
    #: Whether `.grad` was read by torch's clipping, or by an optimiser's `zero_grad`.
    reader: GradReader = ""
    optimizer: OptimizerState | None = None


@dataclass(frozen=True, slots=True)
class Printed:
    """A tensor was turned into "text" or, as by `torch.save`, into "bytes". Only a replay needs to know."""

    form: str
    position: int
    source: Source
    #: The lines of the source's file, which may not be among the recording's.
    lines: list[str]
    #: As `Value.storage`.
    storage: int
    #: False for a gradient that no op has used, and for any other tensor that the tape had not met.
    is_known: bool
    #: The globals and attributes that the code there uses. They are known even where its source is not.
    names: tuple[str, ...]


@dataclass(eq=False, slots=True, repr=False, weakref_slot=True)
class Recording:
    """Everything on a tape. While a program can still add to it, call `update` before reading."""

    ops: list[Op] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    #: By path.
    modules: dict[str, Member] = field(default_factory=dict)
    #: The lines of each file that a `Source` points into, without their line ends.
    files: dict[str, list[str]] = field(default_factory=dict)
    #: Where the user's code entered the tape: its `with` statements.
    blocks: list[Source] = field(default_factory=list)
    #: Each time that it did so, and each tensor that it printed or pickled.
    entrances: list[Entrance] = field(default_factory=list)
    printed: list[Printed] = field(default_factory=list)
    #: The file and lines of the function or cell that a live session runs.
    program: tuple[str, range] | None = None
    #: Whether the user asked to share `files` whole. See `shared_source.py`.
    include_source: bool = False
    #: The newest value that each name was given to.
    names: dict[str, Value] = field(default_factory=dict)
    #: Plain sentences for whoever looks at the tape, such as why recording stopped early.
    notes: list[str] = field(default_factory=list)
    #: What `tape.label` was told, oldest first.
    declarations: tuple[Declaration, ...] = ()
    #: Whether it came from a file. Then no op has its `call`, and every tensor is on the CPU.
    loaded: bool = False
    #: Adds to a recording what has been captured since it was last called.
    catch_up: Callable[[Recording], None] | None = None
    #: Gives the paths of one of the program's modules.
    find_module: Callable[[nn.Module], list[str]] = field(default=lambda _: [])
    #: Counts the changes to a recording that may have been read already.
    revision: int = field(default=0, init=False)
    _cache: dict[object, Any] = field(default_factory=dict, init=False)

    @property
    def is_cut(self) -> bool:
        """Whether recording stopped at `max_ops`, so that the program did more than the tape shows."""
        return any(note.startswith(STOPPED) for note in self.notes)

    def update(self) -> None:
        if self.catch_up is not None:
            self.catch_up(self)

    def mark_changed(self) -> None:
        """Call this after changing the recording, so that nothing worked out from it earlier is used."""
        self.revision += 1
        self.clear_cache()

    def clear_cache(self) -> None:
        self._cache = {}

    def add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            self.mark_changed()

    def cached(self, make: Callable[[Recording], T]) -> T:
        """`make(self)`, worked out once for each revision."""
        cache = self._cache  # another thread may replace it meanwhile
        if make not in cache:
            cache[make] = make(self)
        return cache[make]  # type: ignore[no-any-return]

"""The graph of a recording: ops, and the values that flow between them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from nbtensor.common.data_frames import with_columns
from nbtensor.common.stats import Kept, Sketch, Stats, stats
from nbtensor.common.torch_state import torch_function_off, unobserved
from nbtensor.common.words import dtype_text
from nbtensor.recording.off_tape import Hook

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbtensor.recording.timeline import Event, Recording

ValueKind = Literal["input", "leaf", "parameter", "buffer", "result"]
OpKind = Literal["torch", "custom", "opaque", "derivative"]
GroupKind = Literal["module", "function", "optimizer", "derivative", "recompute"]


@dataclass(frozen=True, slots=True)
class Source:
    """An expression in the user's code.

    Lines count from 1 and columns count characters from 0, in the file as it is written. `text` is
    the whole line, or lines, without indentation. Both strings are empty where Python kept no source.
    """

    file: str
    line: int
    text: str
    column: int
    end_line: int
    end_column: int
    expression: str
    function: str


@dataclass(eq=False, slots=True)
class Group:
    """A run of ops that folds into one node.

    It is one call of a module (named by its path) or of a composite torch function, one optimiser step,
    the ops that a backward pass with `create_graph` added, or a reentrant checkpoint's second run.
    `type` is the class's name.
    """

    index: int
    kind: GroupKind
    name: str
    type: str
    parent: Group | None = field(repr=False)
    source: Source | None = field(repr=False)
    #: What a module's call returned.
    outputs: list[Value] = field(default_factory=list, repr=False)


@dataclass(frozen=True, slots=True)
class Member:
    """A module of a model that the program called, whether or not it was called itself."""

    type: str
    #: Where its class is defined.
    file: str
    training: bool
    #: The paths of its own parameters that require grad.
    trainable: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Saved:
    """A tensor that an op kept for its backward pass, under torch's `name` for it.

    `value` is the input or output whose memory it shares; None for a by-product such as dropout's mask.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int
    value: Value | None


@with_columns("index", "name", "kind", "function", "module", "error", "seconds")
@dataclass(eq=False, slots=True, repr=False, weakref_slot=True)
class Op:
    """A torch call that made or changed a tensor.

    `args` and `kwargs` are the call's arguments with a `Value` in place of each tensor, in the order
    written: `1 - x` is `sub` with `(1, x)`. `inputs` lists those values in order, once per use, then
    any that the op reached without being given them, such as the base of a view that it wrote to.
    `outputs` lists what it returned, then the new state of whatever else it wrote to.

    `kind` is "torch" for torch's own functions, "custom" for an `autograd.Function` or `torch.library`
    op, "opaque" for code that the tape cannot look inside, and "derivative" for a step of a backward
    pass that built a graph of its own.
    """

    index: int
    name: str
    kind: OpKind
    function: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    source: Source | None
    #: The calls that led to `source`, innermost first, as far out as the tape's block.
    callers: tuple[Source, ...] = ()
    module: str = ""
    group: Group | None = None
    grad_enabled: bool = True
    autocast: torch.dtype | None = None
    #: Indices into `inputs` that autograd can send a gradient to.
    differentiable: frozenset[int] = frozenset()
    saved: tuple[Saved, ...] = ()
    #: The generator's state just before a random op.
    random_state: Tensor | None = None
    #: The exception that this call raised. A failed op has no outputs.
    error: str | None = None
    #: Whether a rule of the user's replaced this op's backward.
    overridden: bool = False
    #: How long its forward call took, where that was measured.
    seconds: float | None = None
    #: On a loaded tape, what `replay` had found with `call`: a small op's Jacobians, by input.
    jacobians: dict[int, Tensor] | None = None
    #: Runs the op again on tensors laid out like `args` and `kwargs`. Only `replay` may call it.
    call: Callable[..., Any] | None = None

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(value.name for value in side) for side in (self.inputs, self.outputs))
        return f"<Op {self.index} {self.name}({inputs}) → {self.error or outputs}>"


@dataclass(eq=False, slots=True, repr=False)
class Contribution:
    """What one use of a value added to its gradient.

    `positions` are indices into `op.inputs`: one, or several where torch merged the uses. There is
    none where the gradient came through a view that `op` wrote to, on its way to that view's base, or
    through a later state of the same tensor, made by a write that autograd did not see.
    """

    op: Op
    kept: Kept
    positions: tuple[int, ...] = ()

    @property
    def grad(self) -> Tensor | None:
        """Raises `RuntimeError` if it was too large to keep. None only for a tensor that has no numbers."""
        if self._is_lost():
            raise _not_kept(f"The gradient that {self.op.name} sent")
        return self.data

    @property
    def data(self) -> Tensor | None:
        """As `grad`, with None in place of the error."""
        return self.kept if isinstance(self.kept, Tensor) else None

    def _is_lost(self) -> bool:
        """Whether it had numbers that the tape did not keep."""
        if self.kept is not None:
            return isinstance(self.kept, Sketch)
        receivers = [self.op.inputs[at] for at in self.positions] or self.op.inputs
        return any(value.kept is not None for value in receivers)

    def __repr__(self) -> str:
        return f"Contribution(op={self.op!r}, grad={'<not kept>' if self._is_lost() else repr(self.kept)})"


@dataclass(eq=False, slots=True)
class Gradient:
    """A value's gradient in one backward pass, with its contributions in the order they arrived.

    `total` is their sum, unless a seed, a hook, an edit or a use outside the block had a part in it too.
    """

    kept: Kept = None
    contributions: list[Contribution] = field(default_factory=list)
    #: Whether a live session replaced the total.
    edited: bool = False
    #: Whether the pass is paused, or was closed, with contributions to come. `total` is the sum so far.
    partial: bool = False

    @property
    def total(self) -> Tensor | None:
        """None if the tape kept only a sketch of it, or nothing."""
        return self.kept if isinstance(self.kept, Tensor) else None


@with_columns("index", "name", "kind", "shape", "dtype", "device", "requires_grad")
@dataclass(eq=False, slots=True, repr=False, weakref_slot=True)
class Value:
    """One state of one tensor.

    `kind` is "parameter" or "buffer" for a module's own, "leaf" for any other tensor at which a
    backward pass ends, "input" for the rest that came from outside the block, and else "result".
    """

    recording: Recording
    index: int
    name: str
    kind: ValueKind
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    #: A detached copy of its numbers or, past `max_bytes`, a sketch of them.
    kept: Kept
    requires_grad: bool
    #: The op that made this state; None for a tensor from outside, or one changed out of the tape's sight.
    op: Op | None = None
    #: The states of the same tensor before and after this one.
    previous: Value | None = None
    next: Value | None = None
    #: Equal for values whose tensors shared memory while both were alive.
    storage: int = 0
    #: For the first state of a tensor from outside: its storage's number, offset, strides, and view flag.
    memory: tuple[int, int, tuple[int, ...], bool] | None = None
    #: For a gradient that the program got from autograd: the event of reading `.grad`, or the index of
    #: a pass and a position among the `inputs` of its `autograd.grad`.
    origin: Event | tuple[int, int] | None = None
    #: The value whose `.grad` this tensor is.
    grad_of: Value | None = None
    #: Whether a hook of the user's is on this tensor.
    hooked: bool = False
    #: Those hooks, and the ones that run after its `.grad` is accumulated.
    hooks: tuple[Hook, ...] = ()
    #: How many of its elements nothing had written yet. The copy has 0 for them; if that is all, it is None.
    uninitialised: int = 0
    #: The old numbers of an outside tensor that the block overwrote unread. They may be uninitialised, so
    #: only `data` gives them: they are never drawn, compared or saved.
    overwritten: Tensor | None = None
    #: Forward mode's derivative of this value.
    tangent: Tensor | None = None
    #: Whether a live session replaced what the op had computed.
    edited: bool = False
    #: What the op had computed before that edit. Its backward goes on using this.
    computed: Tensor | None = None
    #: By pass index, oldest first. Complete once `recording.update()` has run.
    gradients: dict[int, Gradient] = field(default_factory=dict)

    @property
    def data(self) -> Tensor | None:
        """A detached copy of its numbers. None if the tape kept only a sketch of them, or nothing."""
        return self.kept if isinstance(self.kept, Tensor) else self.overwritten

    @property
    def data_device(self) -> torch.device:
        """Where its numbers are now, which for a loaded tape is the CPU."""
        return torch.device("cpu") if self.recording.loaded else self.device

    @property
    def stats(self) -> Stats | None:
        """Statistics of its numbers, which are known past `max_bytes` too. None if it has no numbers."""
        with unobserved():
            return stats(self.kept)

    @property
    def has_grad(self) -> bool:
        """Whether a backward pass gave it a gradient, whether or not the tape has that gradient's numbers."""
        gradient = self._newest()
        if gradient.kept is not None or not self.gradients:
            return bool(self.gradients)
        # A pass that failed may have stopped before it added up the contributions.
        return self.recording.passes[max(self.gradients)].error is None

    @property
    def grad(self) -> Tensor | None:
        """The gradient from the newest backward pass that reached this value, or None if none did.

        Raises `RuntimeError` if it was too large to keep. A traced or meta tensor has no numbers, so its
        gradient is always None: ask `has_grad`.
        """
        kept = self._kept_gradient()
        if isinstance(kept, Sketch):
            raise _not_kept(f"The gradient of {self.name}", " Its statistics are in .grad_stats.")
        return kept

    @property
    def grad_stats(self) -> Stats | None:
        """Statistics of `grad`, which are known past `max_bytes` too."""
        kept = self._kept_gradient()
        with unobserved():
            return stats(kept)

    @property
    def contributions(self) -> list[Contribution]:
        """What each use added to `grad`."""
        return list(self._newest().contributions)

    @property
    def axes(self) -> tuple[str | None, ...]:
        """A name for each axis, such as "batch", or None where the ops do not tell."""
        from nbtensor.axes import axes_of

        return axes_of(self.recording, self.recording.declarations).names(self)

    @property
    def labels(self) -> dict[str | int, list[str] | list[list[str]]]:
        """For each labelled axis, a label for each position. Tokens have a list for each example."""
        from nbtensor.axes import axes_of

        return axes_of(self.recording, self.recording.declarations).label_lists(self)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw this value and its gradient, with matplotlib."""
        from nbtensor.reports.value_plot import plot_value

        with torch_function_off():  # or a tape that is still recording would take this in
            return plot_value(self, ax)

    def _newest(self) -> Gradient:
        self.recording.update()
        return self.gradients[max(self.gradients)] if self.gradients else Gradient()

    def _kept_gradient(self) -> Kept:
        """Raises where the tape has no statistics either: for a sum of sketches, or past `max_ops`."""
        gradient = self._newest()
        is_leaf = self.kind in ("leaf", "parameter") and self.requires_grad
        if is_leaf and not self.gradients and self.recording.is_cut:
            raise RuntimeError(
                f"Recording stopped at max_ops before any gradient reached {self.name}, so the tape does not "
                "know whether one did later. Record with a larger max_ops."
            )
        if gradient.kept is None and self.has_grad:
            parts = (part.kept for part in gradient.contributions)
            if any(kept is not None for kept in (self.kept, *parts)):
                raise _not_kept(f"The gradient of {self.name}")
        return gradient.kept

    def __repr__(self) -> str:
        remark = f", {uninitialised_text(self)}" if self.uninitialised else ""
        return f"<Value {self.name!r} {dtype_text(self.dtype)}{list(self.shape)}{remark}>"


def is_uninitialised(value: Value) -> bool:
    """Whether nothing had written to any of its elements."""
    return value.uninitialised == value.shape.numel() > 0


def uninitialised_text(value: Value) -> str:
    """What to say beside a value's numbers, or in place of them. Empty if every element was written."""
    if is_uninitialised(value):
        # The tape cannot see how a tensor from outside was made, only that no op read it.
        return "overwritten unread" if value.op is None and value.previous is None else "uninitialised"
    count = f"{value.uninitialised:,} of {value.shape.numel():,} elements"
    return f"{count} uninitialised, shown as 0" if value.uninitialised else ""


def _not_kept(subject: str, advice: str = "") -> RuntimeError:
    return RuntimeError(
        f"{subject} arrived, but its numbers did not fit in the tape's max_bytes.{advice} "
        "To keep more, record with a larger max_bytes, or on a smaller batch."
    )

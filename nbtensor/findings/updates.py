"""What became of each `.grad`: the passes that filled it, and who read, used and cleared it."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch

from nbtensor.common.stats import norm, stats
from nbtensor.findings.context import Context, is_temporary, is_trainable
from nbtensor.recording import Event, Op, Pass, Source, Value
from nbtensor.recording.op_facts import VIEWS, differentiable, enclosing, operands
from nbtensor.recording.optimizers import Held


@dataclass(eq=False, slots=True)
class OptimizerStep:
    event: Event
    #: Its place on the timeline, as all `time`s here are. Unlike a position, it orders events too.
    time: int
    #: By tensor. The settings are None where the recording lacks them.
    held: dict[Value, Held | None] = field(default_factory=dict)
    #: The held tensors that had a gradient to use.
    fed: set[Value] = field(default_factory=set)
    #: Whether it ran the model itself, through a closure.
    has_closure: bool = False

    @property
    def optimizer(self) -> object:
        """Equal for the steps of one optimiser."""
        return self.event.optimizer.number if self.event.optimizer else self.event.source

    @property
    def is_empty(self) -> bool:
        """Whether it found no gradient at all, not even on a tensor that is not on the tape."""
        others = self.event.optimizer.held if self.event.optimizer else ()
        unseen = any(held.has_grad for held in others if held.value is None)
        return not (self.fed or unseen or self.has_closure)


@dataclass(eq=False, slots=True)
class GradSum:
    """One tensor's `.grad`, from the pass that filled it until it was cleared."""

    tensor: Value
    #: Each of these has the time at which it happened.
    passes: dict[Pass, int] = field(default_factory=dict)
    #: The optimisers' steps that used it, and the writes by which the program moved the tensor itself.
    updates: dict[OptimizerStep | Op, int] = field(default_factory=dict)
    #: The ops, outside any optimiser, that used its numbers; and the events by which those left torch.
    reads: dict[Op | Event, int] = field(default_factory=dict)
    #: The ops that wrote to it, or to a part of it.
    writes: list[Op] = field(default_factory=list)
    cleared_by: Op | Event | None = None
    cleared_at: int = 0

    def updates_after(self, time: int) -> list[OptimizerStep | Op]:
        return [update for update, when in self.updates.items() if when > time]


class Updates:
    """Get one from `updates_of`. Tensors go by their first values, as in `context.tensor_of`."""

    def __init__(self, context: Context) -> None:
        # The context keeps this object, and a cycle would keep a dropped tape's memory.
        self._context: Context = weakref.proxy(context)
        self.steps: list[OptimizerStep] = []
        self.sums: list[GradSum] = []
        #: By pass, the sums that it added to.
        self.filled: dict[Pass, list[GradSum]] = defaultdict(list)
        #: By op outside any optimiser, the sums that it read or wrote to.
        self.touched: dict[Op, list[GradSum]] = defaultdict(list)
        #: The tensors on which an optimiser called `zero_grad`.
        self.zeroed: set[Value] = set()
        #: For each tensor that the program wrote to itself after a pass reached it, the first such op.
        self.moved_by_hand: dict[Value, Op] = {}
        self._open: dict[Value, GradSum] = {}
        #: The tensors whose `.grad` is known to be empty, and those that have had a gradient.
        self._empty, self._reached = set[Value](), set[Value]()
        self._grad_reads: set[Value] = set()
        for time, entry in enumerate(_timeline(context)):
            if isinstance(entry, Pass):
                self._pass(entry, time)
            elif isinstance(entry, Event):
                self._event(entry, time)
            elif not _is_optimizers(entry):
                self._op(entry, time)

    @cached_property
    def held(self) -> set[Value]:
        """The tensors of every optimiser that stepped."""
        return {tensor for step in self.steps for tensor in step.held}

    def is_updated(self, tensor: Value) -> bool:
        return tensor in self.held or tensor in self.moved_by_hand

    def stepped_with(self, run: Pass) -> set[Value]:
        """The tensors that an update moved by this pass's gradient."""
        return {grad.tensor for grad in self.filled[run] if grad.updates_after(grad.passes[run])}

    def around(self, update: OptimizerStep | Op, tensor: Value) -> tuple[Value, Value]:
        """The tensor's states before and after an update. They are one if the update did not write to it."""
        index, source = self._context.index, source_of(update)
        start = index.position(update) - 1 if isinstance(update, Op) else update.event.position
        end = start + 1 if isinstance(update, Op) else self._next_start(update)
        before = after = tensor
        while (state := after.next) is not None:
            position = index.position(state.op) if state.op else 0
            if position > end or (position > start and state.op and state.op.source != source):
                break
            before, after = (state, state) if position <= start and before is after else (before, state)
        return before, after

    def change(self, update: OptimizerStep | Op, tensor: Value) -> float | None:
        """The norm of what an update added to the tensor. None if the tape lacks the numbers to say."""
        before, after = self.around(update, tensor)
        if before is after and before.kept is not None:
            return 0.0
        if before.data is None or after.data is None:
            # The statistics are sums in float64, so a change in an element's last bit shows in them.
            found = stats(before.kept)
            return 0.0 if found is not None and found == stats(after.kept) else None
        wide = torch.promote_types(before.dtype, torch.float32)
        return norm(after.data.to(wide) - before.data.to(wide))

    def _next_start(self, step: OptimizerStep) -> int:
        later = (other.event.position for other in self.steps if other.time > step.time)
        return next(later, len(self._context.recording.steps))

    def owner(self, value: Value) -> Value | None:
        """The tensor whose `.grad` this is, or is a view of, as `p.grad.data` is."""
        while value.grad_of is None:
            maker = self._context.tensor_of[value].op
            if maker is None or maker.name not in VIEWS or not maker.inputs:
                return None
            value = maker.inputs[0]
        return self._context.tensor_of[value.grad_of]

    def _pass(self, run: Pass, time: int) -> None:
        context = self._context
        in_step = self.steps and any(root.op and _in_step(root.op) for root in run.roots)
        leaves = (leaf for leaf in context.leaves[run] if is_trainable(leaf) and not is_temporary(leaf))
        for tensor in dict.fromkeys(context.tensor_of[leaf] for leaf in leaves):
            if tensor not in self._open:
                self._open[tensor] = GradSum(tensor)
                self.sums.append(self._open[tensor])
            self._open[tensor].passes[run] = time
            self.filled[run].append(self._open[tensor])
            self._empty.discard(tensor)
            self._grad_reads.discard(tensor)
            self._reached.add(tensor)
        if in_step:
            self.steps[-1].has_closure = True

    def _event(self, event: Event, time: int) -> None:
        context, step = self._context, self.steps[-1] if self.steps else None
        if event.kind == "optimizer":
            self.steps.append(step := OptimizerStep(event, time))
            values = context.recording.values
            for held in event.optimizer.held if event.optimizer else ():
                if held.value is not None and held.value < len(values):
                    step.held[context.tensor_of[values[held.value]]] = held
                    self._use(step, context.tensor_of[values[held.value]], held.has_grad, time)
        elif event.value is None:
            return
        elif event.kind == "escape":
            if grad := self._open.get(self.owner(event.value)):  # type: ignore[arg-type]
                grad.reads[event] = time
        elif event.kind == "grad-read":
            tensor = context.tensor_of[event.value]
            if event.reader == "zero_grad":
                self.zeroed.add(tensor)
            elif step and event.source == step.event.source and _may_be_in(step):
                # A closure may be the first to use a parameter, and fills `.grad` after the step has begun.
                step.held.setdefault(tensor, None)
                self._use(step, tensor, event.detail != "none", time)
            else:
                self._grad_reads.add(tensor)
        elif event.kind == "grad-set":
            tensor = context.tensor_of[event.value]
            if (
                event.assigned is None
                or context.norm(event.assigned.kept) == 0
                or (tensor in self._open and self._open[tensor].updates)
            ):
                self._clear(tensor, event, time)
            if event.assigned is not None:
                self._empty.discard(tensor)
                if grad := self._open.get(self.owner(context.tensor_of[event.assigned])):  # type: ignore[arg-type]
                    grad.reads[event] = time

    def _use(self, step: OptimizerStep, tensor: Value, has_grad: bool, time: int) -> None:
        if grad := self._open.get(tensor):
            grad.updates[step] = time
        if has_grad and tensor not in self._empty:
            step.fed.add(tensor)

    def _op(self, op: Op, time: int) -> None:
        context, read = self._context, operands(op)
        for value in op.inputs if op.name not in VIEWS else ():
            owner = self.owner(value)
            if owner is not None and (grad := self._open.get(owner)):
                self.touched[op].append(grad)
                if value in read and "zero" not in op.name:
                    grad.reads[op] = time
        for value in op.outputs:
            if value.previous is None:
                continue
            tensor, owner = context.tensor_of[value], self.owner(value)
            if owner is None:
                if tensor in self._reached and not op.differentiable:
                    self.moved_by_hand.setdefault(tensor, op)
                    if tensor in self._open and tensor in self._grad_reads:
                        self._open[tensor].updates[op] = time
            elif _is_zeroing(op) and _is_whole(op, owner):
                self._clear(owner, op, time)
            else:
                self._empty.discard(owner)
                if owner in self._open:
                    self._open[owner].writes.append(op)

    def _clear(self, tensor: Value, by: Op | Event, time: int) -> None:
        self._empty.add(tensor)
        if grad := self._open.pop(tensor, None):
            grad.cleared_by, grad.cleared_at = by, time


def updates_of(context: Context) -> Updates:
    return context.cached(Updates)


def source_of(action: OptimizerStep | Op | Event) -> Source | None:
    return action.event.source if isinstance(action, OptimizerStep) else action.source


def behind(values: list[Value], *, past_cuts: bool = False) -> set[Value]:
    """These values, and all that autograd connects them to, or `past_cuts` all that they were made from."""
    seen, waiting = set(values), list(values)
    while waiting:
        value = waiting.pop()
        # What last wrote to a parameter or a buffer belongs to an earlier step.
        is_kept = value.kind == "buffer" or (
            is_trainable(value) and not (value.op and value.op.differentiable)
        )
        if value.op is not None and not is_kept:
            new = set(operands(value.op) if past_cuts else differentiable(value.op)) - seen
            seen |= new
            waiting += new
    return seen


def ahead(context: Context, values: set[Value]) -> set[Value]:
    """These values, and all that is computed from them, as far as any leaf that is written to."""
    seen, waiting = set(values), list(values)
    while waiting:
        for op in context.readers(waiting.pop()):
            new = {value for value in op.outputs if value.kind == "result"} - seen
            seen |= new
            waiting += new
    return seen


def _timeline(context: Context) -> Iterator[Event | Pass | Op]:
    """Events, ops, and the passes that add to `.grad`, in the order they happened."""
    recording = context.recording
    waiting = [run for run in context.finished if not run.request or run.request.accumulates]
    entries: list[tuple[int, int, Event | Pass | Op]] = [(run.position, 1, run) for run in waiting]
    entries += [(event.position, 0, event) for event in recording.events]
    if waiting or any(event.kind == "optimizer" for event in recording.events):
        entries += [(position - 1, 2, op) for op, position in context.index.steps("forward").items()]
        yield from (entry[2] for entry in sorted(entries, key=lambda entry: entry[:2]))


def _is_zeroing(op: Op) -> bool:
    return "zero" in op.name or (op.name in ("fill_", "mul_") and op.args[1:] == (0,))


def _is_whole(op: Op, owner: Value) -> bool:
    """Whether the op is given all of the owner's gradient, and not a slice such as `weight.grad[:10]`."""
    return op.name.startswith("_foreach_") or op.inputs[0].shape.numel() == owner.shape.numel()


def _in_step(op: Op) -> bool:
    return any(group.kind == "optimizer" for group in enclosing(op))


def _is_optimizers(op: Op) -> bool:
    """Whether it is an optimiser's own work, and not that of a closure which the optimiser calls."""
    return op.group is not None and op.group.kind == "optimizer" and op.source == op.group.source


def _may_be_in(step: OptimizerStep) -> bool:
    """`scaler.step` reads every `.grad` from the same line before it decides whether to step."""
    # A trace runs on substitutes, so the optimiser's own tensors are never on its tape.
    return step.has_closure or not any(step.held.values())

"""What several diagnoses need to know about a recording, each part worked out at most once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

from nbtensor.findings import measures, words
from nbtensor.findings.finding import Finding, own_call
from nbtensor.findings.vocabulary import is_variable
from nbtensor.recording import Contribution, Op, Pass, Recording, Source, Value
from nbtensor.recording.op_facts import differentiable, is_linear, operands


class Attempt(NamedTuple):
    roots: list[Value]
    #: The tensors whose gradients were asked for; None for all.
    asked: set[Value] | None
    source: Source | None
    position: int


class Survey:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._positions: dict[Op, int] = {}
        self._passes: dict[int, dict[Op, int]] = defaultdict(dict)
        for position, step in enumerate(recording.steps):
            if step.phase == "forward":
                self._positions[step.op] = position
            elif step.phase == "backward" and step.pass_index is not None:
                self._passes[step.pass_index][step.op] = position

    def position(self, op: Op) -> int:
        """How many steps came before the op."""
        return self._positions[op]

    def steps(self, run: Pass) -> dict[Op, int]:
        """The ops of a pass in the order it ran them, each with the position of that step."""
        return self._passes[run.index]

    @cached_property
    def finished(self) -> list[Pass]:
        """The passes that neither failed nor are paused."""
        return [run for run in self.recording.passes if run.error is None and run.planned is None]

    @cached_property
    def uses(self) -> dict[Value, list[Op]]:
        uses: dict[Value, list[Op]] = defaultdict(list)
        for op in self.recording.ops:
            for value in dict.fromkeys(operands(op)):
                uses[value].append(op)
        return uses

    @cached_property
    def tensor(self) -> dict[Value, Value]:
        """A tensor's first state stands for all of them."""
        first: dict[Value, Value] = {}
        for value in self.recording.values:
            first[value] = first.get(value.previous, value) if value.previous else value
        return first

    @cached_property
    def ends(self) -> dict[int, list[Value]]:
        """For each pass, the values at which it delivered a gradient to the user."""
        ends: dict[int, list[Value]] = defaultdict(list)
        for value in self.recording.values:
            if value.op is None or not value.op.differentiable:
                for index in value.gradients:
                    if value.op is None or is_variable(value):
                        ends[index].append(value)
        for run in self.recording.passes:
            if asked := self.asked(run):
                tensors = {self.tensor[value] for value in asked}
                reached = dict.fromkeys(v for v in (*ends[run.index], *asked) if run.index in v.gradients)
                ends[run.index] = [value for value in reached if self.tensor[value] in tensors]
        return ends

    @cached_property
    def sent(self) -> dict[tuple[int, Op], list[tuple[Value, Contribution]]]:
        """What each op contributed in each pass, and to which value."""
        sent: dict[tuple[int, Op], list[tuple[Value, Contribution]]] = defaultdict(list)
        for value in self.recording.values:
            for index, gradient in value.gradients.items():
                for part in gradient.contributions:
                    sent[index, part.op].append((value, part))
        return sent

    def asked(self, run: Pass) -> list[Value]:
        return [value for value in (run.request and run.request.asked) or () if value is not None]

    @cached_property
    def attempts(self) -> list[Attempt]:
        """Each time that gradients were asked for, whether or not a pass followed, in order."""
        found = [(run.roots, run.request, run.source, run.position) for run in self.recording.passes]
        begun = {(source, position) for _, _, source, position in found}
        for event in self.recording.events:
            if event.kind == "backward" and event.request and (event.source, event.position) not in begun:
                found.append(
                    ([root for root, _ in event.request.seeds], event.request, event.source, event.position)
                )
        used = {op.inputs[at] for op in self.recording.ops for at in op.differentiable} if found else set()
        every = {self.tensor[value] for value in used if is_variable(value)}
        attempts = []
        for roots, request, source, position in sorted(found, key=lambda item: item[3]):
            given = request.asked if request else None
            asked = None if given is None else {self.tensor[value] for value in given if value}
            # To ask for every leaf, as `%%tape` does, is to single none out.
            whole = asked is None or (asked == every and None not in (given or ()))
            attempts.append(Attempt(roots, None if whole else asked, source, position))
        return attempts

    @cached_property
    def losses(self) -> list[Value]:
        """What was differentiated or, if nothing was, the last scalar that could be."""
        if self.attempts:
            return [root for attempt in self.attempts for root in attempt.roots]
        scalars = (v for v in reversed(self.recording.values) if v.shape.numel() == 1)
        return next(([v] for v in scalars if v.op is not None and v.op.differentiable), [])

    @cached_property
    def toward_loss(self) -> dict[Value, Value]:
        """For each value whose numbers go into a loss, the next value on the way."""
        return self._sweep(operands)

    def reaches_loss(self, value: Value) -> bool:
        return value in self.toward_loss or value in self._loss_set

    @cached_property
    def trained(self) -> set[Value]:
        """The tensors that autograd connects to a loss, whether or not a pass asked for their gradients."""
        connected = self._sweep(differentiable)
        reached = (value for value in self.recording.values if value.gradients)
        return {self.tensor[value] for value in (*connected, *reached)} - self._stranded()

    @cached_property
    def terms(self) -> set[Value]:
        """The values that are just summed up into a loss."""
        terms = self._sweep(lambda op: differentiable(op) if is_linear(op) else [])
        return terms.keys() | self._loss_set

    @cached_property
    def optimised(self) -> dict[Value, bool]:
        """The tensors whose `.grad` an optimiser's step looked at, and whether it ever found one."""
        tensors: dict[Value, bool] = {}
        step = None
        for event in self.recording.events:
            if event.kind == "optimizer":
                step = event.source
            elif event.kind == "grad-read" and event.value and step and event.source == step:
                tensor = self.tensor[event.value]
                tensors[tensor] = tensors.get(tensor, False) or event.detail != "none"
        return tensors

    def loss_size(self, run: Pass) -> float:
        return max((measures.size(root.kept) or 0.0 for root in run.roots), default=0.0)

    def finding(
        self,
        kind: str,
        op: Op | None,
        message: str,
        fix: str,
        path: Iterable[Op | Value] = (),
        *,
        source: Source | None = None,
        step: int | None = None,
    ) -> Finding:
        """By default it points at the op's line and forward step."""
        source = source or (op.source if op else None)
        stack = filter(None, (op.source, *op.callers)) if op else ()
        if caller := own_call(source, stack):
            message += f" Your code gets there through {words.quote(caller, 'its call')}."
        if step is None:
            step = self.position(op) + 1 if op else len(self.recording.steps)
        return Finding(kind, source, words.sentence(message), fix, caller, op, step, tuple(path))

    @cached_property
    def _loss_set(self) -> set[Value]:
        return set(self.losses)

    def _stranded(self) -> set[Value]:
        """The tensors of an inner loop that the outer loss was meant to reach, and does not."""
        inner = [run for run in self.recording.passes if run.request and not run.request.accumulates]
        meant = {
            self.tensor[value]
            for run in inner
            for value in self.asked(run)
            if (run.request and run.request.create_graph) or self.optimised.get(self.tensor[value]) is False
        }
        outer = set(self.losses).difference(root for run in inner for root in run.roots) if meant else ()
        if not outer:
            return set()
        return meant - {self.tensor[value] for value in self._sweep(differentiable, set(outer))}

    def _sweep(
        self, inputs: Callable[[Op], list[Value]], losses: set[Value] | None = None
    ) -> dict[Value, Value]:
        onward: dict[Value, Value] = {}
        losses = losses or self._loss_set
        for op in reversed(self.recording.ops):
            for output in op.outputs:
                if output in onward or output in losses:
                    for value in inputs(op):
                        onward.setdefault(value, output)
                    break
        return onward

"""What several diagnoses need to know about a recording: its losses, and what is trained by them."""

from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeVar

from nbtensor.common import stats
from nbtensor.common.file_names import in_library
from nbtensor.common.stats import Kept
from nbtensor.common.words import capitalised
from nbtensor.findings import measures, words
from nbtensor.findings.finding import Finding
from nbtensor.recording import Op, Pass, Recording, Source, Value
from nbtensor.recording.index import index_of
from nbtensor.recording.op_facts import differentiable, is_linear, operands

T = TypeVar("T")


class BackwardCall(NamedTuple):
    """A call of `backward` or `autograd.grad`. One that reached no op has no `Pass`."""

    roots: list[Value]
    #: The tensors whose gradients were asked for; None for all.
    asked: set[Value] | None
    source: Source | None
    position: int


def is_trainable(value: Value) -> bool:
    return value.requires_grad and value.kind in ("parameter", "leaf")


def is_temporary(value: Value) -> bool:
    """Whether it is a leaf that a module makes in each call, such as an RNN's first state. None can learn."""
    return value.kind == "leaf" and value.op is not None and bool(value.op.module) and not operands(value.op)


class Context:
    """What `find` gives to each diagnosis. Each part is worked out at most once, when it is first read."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.index = recording, index_of(recording)
        #: A tensor that is written to has several values. Its first one stands for the tensor as a whole.
        self.tensor_of = self.index.first_states
        self.norm = cache(stats.norm)
        #: By line, an op and what could not be checked about it.
        self.unanswered: dict[object, tuple[Op | None, str]] = {}
        self._made: dict[object, Any] = {}

    def cached(self, make: Callable[["Context"], T]) -> T:
        """`make(self)`, worked out once."""
        if make not in self._made:
            self._made[make] = make(self)
        return self._made[make]  # type: ignore[no-any-return]

    def cannot_check(self, op: Op | None, question: str) -> None:
        """Note a question, such as "whether `x` changed", that needs numbers which are past `max_bytes`."""
        self.unanswered.setdefault(op.source or op.name if op else question, (op, question))

    def gradient_norm(self, value: Value, run: Pass) -> float | None:
        return self.norm(measures.gradient(value, run.index))

    def leaf_gradient(self, tensor: Value, run: Pass) -> Kept:
        """What a pass gave a tensor, in whichever state it was then."""
        state: Value | None = tensor
        while state is not None and run.index not in state.gradients:
            state = state.next
        return measures.gradient(state, run.index) if state else None

    def loss_norm(self, run: Pass) -> float:
        return max((self.norm(root.kept) or 0.0 for root in run.roots), default=0.0)

    def steps(self, run: Pass) -> dict[Op, int]:
        """The ops of a pass in the order it ran them, each with the position after its step."""
        return self.index.steps("backward", run.index)

    def readers(self, value: Value) -> list[Op]:
        """The ops that use a value's numbers, and not just its shape."""
        return [op for op in self.index.users[value] if value in operands(op)]

    @cached_property
    def whole_passes(self) -> list[Pass]:
        """All but those that began after `max_ops`, whose loss and other paths are not on the tape."""
        is_cut = self.recording.is_cut
        return [run for run in self.recording.passes if run.request or not is_cut]

    @cached_property
    def finished(self) -> list[Pass]:
        """The whole passes that neither failed nor are paused."""
        return [run for run in self.whole_passes if run.error is None and run.planned is None]

    @cached_property
    def leaves(self) -> dict[Pass, list[Value]]:
        """The values whose gradients each pass gave to the user: its leaves, or any `inputs` it named."""
        leaves = {}
        for run in self.recording.passes:
            reached = self.index.reached(run.index)
            found = [v for v in reached if v.op is None or (is_trainable(v) and not v.op.differentiable)]
            if asked := _inputs(run):
                tensors = {self.tensor_of[value] for value in asked}
                found += [value for value in asked if run.index in value.gradients]
                found = [value for value in dict.fromkeys(found) if self.tensor_of[value] in tensors]
            leaves[run] = found
        return leaves

    @cached_property
    def backward_calls(self) -> list[BackwardCall]:
        found = [(run.roots, run.request, run.source, run.position) for run in self.whole_passes]
        begun = {(source, position) for _, _, source, position in found}
        for event in self.recording.events:
            if event.kind == "backward" and event.request and (event.source, event.position) not in begun:
                roots = [root for root, _ in event.request.seeds]
                found.append((roots, event.request, event.source, event.position))
        every_leaf = {self.tensor_of[value] for value in self.differentiated if is_trainable(value)}
        calls = []
        for roots, request, source, position in sorted(found, key=lambda item: item[3]):
            given = request.asked if request else None
            asked = None if given is None else {self.tensor_of[value] for value in given if value}
            # `%%tape` asks for every leaf by name, which says no more than a plain `backward()` does.
            is_all = asked == every_leaf and None not in (given or ())
            calls.append(BackwardCall(roots, None if is_all else asked, source, position))
        return calls

    @cached_property
    def differentiated(self) -> set[Value]:
        """The values to which some op can send a gradient."""
        return {op.inputs[at] for op in self.recording.ops for at in op.differentiable}

    @cached_property
    def losses(self) -> list[Value]:
        """What was differentiated or, if nothing was, the last scalar that could be, if the tape is whole."""
        if self.backward_calls or self.recording.is_cut:
            return [root for call in self.backward_calls for root in call.roots]
        scalars = (v for v in reversed(self.recording.values) if v.shape.numel() == 1)
        return next(([v] for v in scalars if v.op is not None and v.op.differentiable), [])

    @cached_property
    def toward_loss(self) -> dict[Value, Value]:
        """For each value whose numbers go into a loss, the next value on the way."""
        return self._walk_back(self.losses, operands)

    def reaches_loss(self, value: Value) -> bool:
        return value in self.toward_loss or value in self.losses

    @cached_property
    def trained(self) -> set[Value]:
        """The tensors that autograd connects to a loss, whether or not a pass asked for their gradients."""
        connected = self._walk_back(self.losses, differentiable)
        reached = (value for run in self.recording.passes for value in self.index.reached(run.index))
        return {self.tensor_of[value] for value in (*connected, *reached)} - self._missed_by_outer_loss()

    @cached_property
    def loss_terms(self) -> set[Value]:
        """The losses, and the values that are only added up into one."""
        terms = self._walk_back(self.losses, lambda op: differentiable(op) if is_linear(op) else [])
        return {*terms, *self.losses}

    @cached_property
    def optimised(self) -> dict[Value, bool]:
        """The tensors whose `.grad` an optimiser's step looked at, and whether it ever found one."""
        tensors: dict[Value, bool] = {}
        step = None
        for event in self.recording.events:
            if event.kind == "optimizer":
                step = event.source
            elif event.kind == "grad-read" and event.value and step and event.source == step:
                tensor = self.tensor_of[event.value]
                tensors[tensor] = tensors.get(tensor, False) or event.detail != "none"
        return tensors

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
        source = None if source and words.is_shells(source) else source
        source, caller = source or (op.source if op else None), None
        if op and source and in_library(source.file):
            caller = next((s for s in (op.source, *op.callers) if s and not in_library(s.file)), None)
        if caller:
            message += f" Your code gets there through {words.quote(caller, 'its call')}."
        if step is None:
            step = self.index.position(op) if op else len(self.recording.steps)
        return Finding(kind, source, capitalised(message), fix, caller, op, step, tuple(path))

    def _missed_by_outer_loss(self) -> set[Value]:
        """The tensors that an inner `autograd.grad` reaches, as in meta-learning, and the outer loss misses.

        They count only if the inner call had `create_graph`, or an optimiser found their `.grad` empty.
        """
        inner = [run for run in self.recording.passes if run.request and not run.request.accumulates]
        meant = {
            self.tensor_of[value]
            for run in inner
            for value in _inputs(run)
            if (run.request and run.request.create_graph)
            or self.optimised.get(self.tensor_of[value]) is False
        }
        outer = set(self.losses).difference(root for run in inner for root in run.roots)
        if not meant or not outer:
            return set()
        return meant - {self.tensor_of[value] for value in self._walk_back(outer, differentiable)}

    def _walk_back(self, roots: Iterable[Value], inputs: Callable[[Op], list[Value]]) -> dict[Value, Value]:
        """Each value that leads to a root through the `inputs` of ops, and the next value on its way."""
        onward: dict[Value, Value] = {}
        roots = set(roots)
        for op in reversed(self.recording.ops):
            for output in op.outputs:
                if output in onward or output in roots:
                    for value in inputs(op):
                        onward.setdefault(value, output)
                    break
        return onward


def _inputs(run: Pass) -> list[Value]:
    """The values that were named as `inputs` of the call."""
    return [value for value in (run.request and run.request.asked) or () if value is not None]

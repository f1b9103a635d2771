"""Which gradient a question is about: that of which tensors, from which passes, and in which direction."""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from nbtensor.common.elements import add, dense
from nbtensor.common.stats import norm
from nbtensor.common.words import counted, shape_text
from nbtensor.recording import Pass, Recording, Value, lookup
from nbtensor.recording.index import index_of
from nbtensor.recording.op_facts import OVERWRITES, enclosing, is_recomputed
from nbtensor.replay.errors import ReplayError, describe_action

Index = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Source:
    """One tensor. Its gradient is the sum of those of its states, in their passes."""

    name: str
    #: By pass, the indices of the states that it reached.
    states: dict[int, list[int]]


@dataclass(frozen=True, slots=True)
class Question:
    #: The user's words for the sources.
    label: str
    sources: list[Source]
    #: The element that is explained. None for the norm.
    index: Index | None

    @property
    def passes(self) -> list[int]:
        return sorted({at for source in self.sources for at in source.states})


def ask(recording: Recording, label: str, values: Sequence[Value], index: Any, pass_index: Any) -> Question:
    if not recording.passes:
        raise ValueError(
            "No backward pass is on this tape, so there is no gradient to explain. "
            "Call backward() on the loss, or start one with tape.differentiate(key)."
        )
    chosen = None if pass_index is None else _pass(recording, pass_index)
    sources = [source for value in values if (source := _source(value, chosen)).states]
    if not sources:
        passes = "No backward pass reached" if chosen is None else f"Pass {chosen.index} did not reach"
        raise ValueError(
            f"{passes} {label}, so there is no gradient to explain. tape.diagnose() finds where a gradient "
            "is cut, and tape.differentiate(key) gives one to tensors that did not require it."
        )
    if index is not None and len(values) > 1:
        raise ValueError(f"index needs one tensor, but {label} stands for {len(values)}. Name one of them.")
    first = values[0]
    if index is not None and first.dtype.is_complex:
        raise TypeError(f"{label} is complex, so an element has no signed shares. Leave out index.")
    is_scalar = len(values) == 1 and first.shape.numel() == 1 and not first.dtype.is_complex
    element = (0,) * len(first.shape) if is_scalar and index is None else element_of(first, index)
    question = Question(label, sources, element)
    for run in map(recording.passes.__getitem__, question.passes):
        if run.error is not None or run.planned is not None:
            raise ReplayError(f"{describe_action(run)} did not finish, so its gradients are not whole.")
    if is_recomputed(first.op):
        raise ReplayError(f"{label} is inside a reentrant checkpoint. Give that use_reentrant=False.")
    return question


def element_of(value: Value, index: Any) -> Index | None:
    """The user's index as one position on each axis, counted from the start."""
    if index is None:
        return None
    is_several = isinstance(index, tuple | list) or getattr(index, "ndim", 0) > 0
    try:
        given = [*index] if is_several else [index]
        positions = [operator.index(at) for at in given if not isinstance(at, bool)]
    except TypeError:
        positions = []
    if len(positions) != len(given):
        raise TypeError(f"index must be an integer for each axis of {value.name}, not {index!r}.")
    shape = f"{value.name}, whose shape is {shape_text(value.shape)}"
    if len(positions) != len(value.shape):
        raise IndexError(f"index {index!r} has {counted(len(positions), 'position')}, for {shape}.")
    if not all(-size <= at < size for at, size in zip(positions, value.shape, strict=True)):
        raise IndexError(f"index {index!r} is out of range for {shape}.")
    return tuple(at % size for at, size in zip(positions, value.shape, strict=True))


def all_parameters(recording: Recording) -> tuple[str, list[Value]]:
    """Words for what a question with no key is about, and a state of each of those tensors."""
    reached = [value for value in recording.values if value.gradients and not is_recomputed(value.op)]
    for kind, label in ("parameter", "the parameters"), ("leaf", "the leaves"):
        if found := _newest_states([value for value in reached if value.kind == kind]):
            return label, found
    return "the inputs", _newest_states([value for value in reached if value.kind == "input"])


def parameters_of(recording: Recording, paths: list[str]) -> list[Value]:
    """A state of each of a module's parameters. A tied one has another path, but the module's ops use it."""
    prefixes = tuple(f"{path}." for path in paths)
    used = {
        value
        for op in recording.ops
        if any(group.kind == "module" and f"{group.name}.".startswith(prefixes) for group in enclosing(op))
        for value in op.inputs
    }
    parameters = (value for value in recording.values if value.kind == "parameter")
    return _newest_states([v for v in parameters if v.name.startswith(prefixes) or v in used])


def _newest_states(values: list[Value]) -> list[Value]:
    newest: dict[Value, Value] = {}
    for value in values:
        first = index_of(value.recording).first_states[value]
        if value.gradients or first not in newest:
            newest[first] = value
    return list(newest.values())


def _pass(recording: Recording, pass_index: Any) -> Pass:
    if isinstance(pass_index, bool) or not hasattr(pass_index, "__index__"):
        raise TypeError(f"pass_index must be an integer, not {type(pass_index).__name__}.")
    count = len(recording.passes)
    if not -count <= pass_index < count:
        has = counted(count, "backward pass", "backward passes")
        raise IndexError(f"pass_index is {pass_index}, but the tape has {has}.")
    return recording.passes[operator.index(pass_index)]


def _source(value: Value, chosen: Pass | None) -> Source:
    is_leaf = value.kind in ("parameter", "leaf")
    reached = defaultdict(list)
    for state in lookup.states(value) if is_leaf else [value]:
        for at in state.gradients if state.kind == value.kind else ():
            reached[at].append(state.index)
    if chosen is not None:
        passes = [chosen.index] if chosen.index in reached else []
    elif reached:
        newest = max(value.gradients or reached)
        passes = _accumulated(value, sorted(at for at in reached if at <= newest)) if is_leaf else [newest]
    else:
        passes = []
    return Source(value.name, {at: reached[at] for at in passes})


def _accumulated(leaf: Value, passes: list[int]) -> list[int]:
    """Those of these passes that add up to what the last left in `.grad`."""
    recording = leaf.recording
    runs = [recording.passes[at] for at in passes]
    adding = [run for run in runs if (run.request or run).accumulates]
    if runs[-1] not in adding:
        return passes[-1:]
    resets = recording.cached(_resets)[index_of(recording).first_states[leaf]]
    since = max((position for position in resets if position <= runs[-1].position), default=0)
    return [run.index for run in adding if run.position >= since]


def _resets(recording: Recording) -> dict[Value, list[int]]:
    """For the first state of each leaf, the positions at which its `.grad` started afresh."""
    index, resets = index_of(recording), defaultdict(list)
    for event in recording.events:
        is_empty = event.kind == "grad-set" or (event.kind == "grad-read" and event.detail == "none")
        if is_empty and event.value is not None:
            resets[index.first_states[event.value]].append(event.position)
    for value in recording.values:
        if value.grad_of and value.op and value.op.name.removeprefix("_foreach_") in OVERWRITES:
            resets[index.first_states[value.grad_of]].append(index.position(value.op))
        elif value.previous and value.op is None and value.gradients:
            # An optimiser stepped between two blocks, where the tape does not see `zero_grad` either.
            resets[index.first_states[value]].append(recording.passes[min(value.gradients)].position)
    return resets


def recorded_gradients(recording: Recording, question: Question) -> list[Tensor] | None:
    """Each source's gradient, unless the tape has only a sketch of some part of them."""
    sums: list[Tensor] = []
    for source in question.sources:
        parts = [
            recording.values[state].gradients[at].total
            for at, states in source.states.items()
            for state in states
        ]
        if (total := reduce(add, parts)) is None:
            return None
        sums.append(total)
    return sums


class Direction:
    """A unit vector over the sources, and the number that it picks out of their gradient."""

    def __init__(self, gradients: list[Tensor], index: Index | None) -> None:
        self._gradients, self._index = gradients, index
        if index is not None:
            self.total = float(dense(gradients[0])[index])
            return
        norms = [norm(gradient) or 0.0 for gradient in gradients]
        self.total = self._length = math.hypot(*norms) if all(map(math.isfinite, norms)) else sum(norms)
        if not math.isfinite(self.total):
            # Take the direction of the finite elements. Then only the shares at fault are not finite.
            self._gradients = [dense(gradient).nan_to_num(0, 0, 0) for gradient in gradients]
            self._length = math.hypot(*(norm(gradient) or 0.0 for gradient in self._gradients))

    def parts(self) -> list[Tensor]:
        """One for each source. They are as large as the model, so they are made anew for each use."""
        if self._index is None:
            return [dense(gradient) / (self._length or 1) for gradient in self._gradients]
        one_hot = torch.zeros_like(dense(self._gradients[0]), memory_format=torch.contiguous_format)
        one_hot[self._index] = 1
        return [one_hot]

    def probes(self) -> list[Tensor]:
        """Like `parts`, but a gradient of zero, which has no direction, gets an arbitrary one."""
        if self._index is not None:
            return self.parts()
        generator = torch.Generator().manual_seed(0)
        return [(torch.rand(g.shape, generator=generator, device="cpu") + 1).to(g) for g in self.parts()]

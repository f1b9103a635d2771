"""The tape that records a block of the user's code, with the methods of TensorFlow's."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from nbtensor.api.arguments import Nest, or_zeros, wants_zeros
from nbtensor.api.block_tape import BlockTape
from nbtensor.api.tape import origin_of
from nbtensor.api.why import asking
from nbtensor.autodiff.gradient import (
    Differentiator,
    Grads,
    computed_from_watched,
    differentiating_recorders,
    is_freed,
    name_gradients,
)
from nbtensor.capture import MAX_BYTES, MAX_OPS, Function, PausedReads, as_one_op, is_variable
from nbtensor.common.torch_state import torch_function_off, unobserved
from nbtensor.recording import Value, lookup
from nbtensor.recording.release import release
from nbtensor.why.differentiate import replayed_gradients

_JACOBIAN_NOTE = "A Jacobian takes one backward pass for each of its rows, all at once. They are not shown."


class GradientTape(BlockTape):
    """Records the torch code in its `with` block, and every backward pass through that code.

    Only a `persistent` tape allows more than one call of `gradient`, `jacobian` or `batch_jacobian`.
    Without `watch_accessed_variables`, those count only what was passed to `watch`. Recording stops
    after `max_ops` ops, and large tensors are no longer kept once the tape holds `max_bytes`.
    """

    _used: bool

    def __init__(
        self,
        persistent: bool = False,
        watch_accessed_variables: bool = True,
        *,
        max_ops: int = MAX_OPS,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        self._persistent, self._watch_accessed = persistent, watch_accessed_variables
        super().__init__(max_ops, max_bytes)

    def watch(self, tensor: Any) -> None:
        """Make a tensor, or a nest of them, require grad until the block ends."""
        tensors = Nest("tensor", tensor).tensors
        self._recorder.watched.add(tensors)

    def watched_variables(self) -> tuple[Tensor, ...]:
        """The watched leaves that require grad by themselves, such as a model's parameters."""
        if self._watch_accessed and self._recording.is_cut:
            raise RuntimeError(
                "Recording stopped at max_ops, so the tape does not know every variable that its block used. "
                "Raise max_ops, or name the sources yourself, as with model.parameters()."
            )
        # Autograd's graph leads to a bias before its weight, so the order is taken from the ops' arguments.
        inputs = set(map(id, self._recorder.graph_inputs() if self._watch_accessed else ()))
        accessed = [tensor for tensor in self._recorder.live_tensors() if id(tensor) in inputs]
        tensors = {id(tensor): tensor for tensor in accessed} | self._recorder.watched.tensors
        return tuple(filter(is_variable, tensors.values()))

    @contextmanager
    def stop_recording(self) -> Iterator[None]:
        """Leave a part of the block off the tape. It runs under `torch.no_grad()`."""
        if not self._recorder.is_recording:
            raise ValueError("stop_recording works only inside the tape's block.")
        with self._recorder.pause(as_event=True), torch.no_grad(), PausedReads(self._recorder.calls):
            yield

    def reset(self) -> None:
        """Forget all that was recorded and watched. Inside the block, recording goes on."""
        old, recording = self._recorder, weakref.ref(self._recording)
        self._start_afresh()
        old.hand_over(self._recorder)
        del old
        release(recording)

    def gradient(
        self, target: Any, sources: Any, output_gradients: Any = None, unconnected_gradients: str = "none"
    ) -> Any:
        """The gradient of `target` for each of `sources`, nested as they are. No `.grad` changes.

        A target that is no scalar, or several of them, are summed, each weighted by its entry in
        `output_gradients`. A source that is unwatched or unconnected gets None, or zeros with "zero".
        Any key may stand for a tensor. If `backward` has freed the graph, the tape's ops run again.
        """
        zeros, gone = wants_zeros(unconnected_gradients), dict[int, Value]()
        targets = Nest("target", self._as_tensors(target, gone), differentiable=False)
        wanted = _sources("sources", self._as_tensors(sources, gone))
        seeds = targets.seeds("output_gradients", output_gradients)
        differentiator = self._differentiator("gradient", wanted)
        if gone or is_freed(self._recorder, targets.tensors, wanted.tensors):
            grads = self._replayed_gradients(targets.tensors, seeds, wanted.tensors, gone)
        else:
            grads = differentiator.gradient(targets.tensors, seeds)
        return name_gradients(wanted.mirror(or_zeros(grads, wanted.tensors, zeros)))

    def jacobian(self, target: Tensor, sources: Any, unconnected_gradients: str = "none") -> Any:
        """For each source, the derivative of each element of `target`: target's shape, then source's."""
        zeros, wanted = wants_zeros(unconnected_gradients), _sources("sources", sources)
        shape = _one_tensor("target", target).shape

        def arrange(rows: Tensor, source: Tensor) -> Tensor:
            return rows.reshape((*shape, *source.shape))

        return self._jacobians("jacobian", target, wanted, zeros, arrange)

    def batch_jacobian(self, target: Tensor, source: Tensor, unconnected_gradients: str = "none") -> Any:
        """The Jacobian of each row of `target` by the same row of `source`, holding other rows fixed."""
        zeros = wants_zeros(unconnected_gradients)
        shape, source_shape = _one_tensor("target", target).shape, _one_tensor("source", source).shape
        if min(len(shape), len(source_shape)) < 2 or shape[0] != source_shape[0]:
            raise ValueError(
                "target and source must have the same first (batch) dimension and at least one more, "
                f"but their shapes are {tuple(shape)} and {tuple(source_shape)}."
            )

        def arrange(rows: Tensor, source: Tensor) -> Tensor:
            return rows.transpose(0, 1).reshape((*shape, *source_shape[1:]))

        return self._jacobians("batch_jacobian", target, _sources("source", source), zeros, arrange)

    def _as_tensors(self, nest: Any, gone: dict[int, Value]) -> Any:
        """Each key's tensor. A value that no tensor holds any more gets a placeholder, and goes in `gone`."""

        def tensor_of(key: Any) -> Any:
            is_called = isinstance(key, nn.Module) and key in self  # unlike a `ParameterList`
            if not is_called and not isinstance(key, str | Value):
                return key
            value = self[key]
            for tensor, newest in self._live_tensors():
                if newest is value and self._value_of(tensor) is value:
                    return tensor
            with unobserved():
                placeholder = torch.empty((), dtype=value.dtype, device=value.device).expand(value.shape)
            gone[id(placeholder)] = value
            return placeholder

        return pytree.tree_map(tensor_of, nest)

    def _replayed_gradients(
        self, targets: list[Tensor], seeds: Grads, sources: list[Tensor], gone: dict[int, Value]
    ) -> Grads:
        origin = origin_of(self)
        origin.check_replayable("Autograd no longer has this graph, so tape.gradient")
        if any(other is not self._recorder for other in differentiating_recorders()):
            raise RuntimeError(
                "Autograd no longer has this graph, so an enclosing tape could not differentiate the "
                "gradient. Pass tensors, and give backward() retain_graph=True."
            )
        starts = [value for target in targets if (value := gone.get(id(target)) or self._value_of(target))]
        if len(starts) < len(targets):
            raise RuntimeError(
                "backward() has freed the graph, and the target is not on the tape, so it cannot be computed "
                "again. Compute it inside the block, or give backward() retain_graph=True."
            )
        values = [gone.get(id(source)) or self._value_of(source) for source in sources]
        if not self._watch_accessed:
            watched = self._from_watched()
            values = [value if value in watched else None for value in values]
        with asking():
            each = [replayed_gradients(origin, *pair, values) for pair in zip(starts, seeds, strict=True)]
            found = ([part for part in parts if part is not None] for parts in zip(*each, strict=True))
            return [reduce(torch.add, parts) if parts else None for parts in found]

    def _jacobians(
        self,
        name: str,
        target: Tensor,
        wanted: Nest,
        zeros: bool,
        arrange: Callable[[Tensor, Tensor], Tensor],
    ) -> Any:
        if is_freed(self._recorder, [target], wanted.tensors):
            raise RuntimeError(
                f"backward() has freed the graph that {name} needs. Give it retain_graph=True, "
                "or ask for one row at a time with tape.gradient."
            )
        differentiator, batched = self._differentiator(name, wanted), name == "batch_jacobian"

        def run() -> Any:
            with torch_function_off():
                count = target.shape[batched:].numel()
                pairs = zip(differentiator.jacobian(target, batched), wanted.tensors, strict=True)
                filled = [
                    (source.new_zeros((count, *source.shape)) if rows is None and zeros else rows, source)
                    for rows, source in pairs
                ]
                return wanted.mirror(
                    [None if rows is None else arrange(rows, source) for rows, source in filled]
                )

        self._recording.add_note(_JACOBIAN_NOTE)
        function = Function(name, f"nbtensor.GradientTape.{name}", "opaque")
        return as_one_op(function, (target, *wanted.tensors), {}, run)

    def _differentiator(self, method: str, sources: Nest) -> Differentiator:
        if self._used:
            raise RuntimeError(
                f"This tape has been differentiated once already, so {method} cannot be called. "
                "Make it with GradientTape(persistent=True) to differentiate it several times."
            )
        self._used = not self._persistent
        return Differentiator(self._recorder, sources.tensors, self._count(sources.tensors), self._persistent)

    def _count(self, sources: list[Tensor]) -> list[bool]:
        """Which sources are watched, or were computed on the tape from something that is."""
        watched, state_of = self._recorder.watched.tensors, self._recorder.tracker.known_state
        if self._recording.is_cut:  # the tape has not met all that the block used, but autograd has
            return [
                self._watch_accessed or id(source) in watched or computed_from_watched(self._recorder, source)
                for source in sources
            ]
        if self._watch_accessed:
            return [id(source) in watched or state_of(source) is not None for source in sources]
        reached = self._from_watched()
        return [id(source) in watched or self._value_of(source) in reached for source in sources]

    def _from_watched(self) -> set[Value]:
        watched = self._recorder.watched.tensors.values()
        return lookup.downstream(self._read(), filter(None, map(self._value_of, watched)))

    def _prepare(self) -> None:
        if self._used:
            self.reset()

    def _start_afresh(self, passive: bool = False) -> None:
        super()._start_afresh(passive)
        self._used = False


def _sources(argument: str, sources: Any) -> Nest:
    """An integer source is no error: nothing is connected to it."""
    return Nest(argument, sources, differentiable=False)


def _one_tensor(argument: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{argument} must be one tensor, not {type(tensor).__name__}.")
    return tensor

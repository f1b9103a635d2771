"""Derivatives through the ops of one tape, with TensorFlow's rules for what is connected."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from nbtensor.capture import (
    Output,
    Recorder,
    active_modes,
    nodes_below,
    record_backward,
    record_unconnected,
)
from nbtensor.common.torch_state import torch_function_off

Grads = list[Tensor | None]

# How many numbers a Jacobian's seeds may hold at once.
_MAX_SEEDS = 2**24


def differentiating_recorders() -> list[Recorder]:
    """The tapes now recording that may be asked for a derivative of whatever is computed next."""
    with_grad = torch.is_grad_enabled()
    recorders = active_modes(Recorder)
    return [recorder for recorder in recorders if with_grad and not (recorder.passive or recorder.paused)]


def hand_back(grads: Any) -> Any:
    """Tell the tapes that recorded these gradients how the user's code gets them, so that it names them."""
    for recorder in differentiating_recorders():
        recorder.calls.log_returned(grads, recorder.calls.stack())
    return grads


@contextmanager
def through(recorder: Recorder, outputs: Sequence[Output]) -> Iterator[None]:
    """Set up for passes from `outputs` that stop where the tape's graph begins, and touch no `.grad`."""
    node_map = recorder.node_map
    with ExitStack() as stack:
        stack.enter_context(recorder.watched)
        stack.enter_context(_keep_grads(recorder.live_tensors()))
        if node_map.has_outside_nodes:
            stack.enter_context(
                _cut_at(list(filter(node_map.is_outside, nodes_below(outputs, node_map.is_outside))))
            )
        yield


@contextmanager
def _cut_at(nodes: list[Any]) -> Iterator[None]:
    """Let no gradient through these nodes."""
    with ExitStack() as stack:
        for node in nodes:
            stack.callback(node.register_prehook(lambda grads: (None,) * len(grads)).remove)
        yield


@contextmanager
def _keep_grads(tensors: list[Tensor]) -> Iterator[None]:
    """Even `autograd.grad` fills the `.grad` of a tensor that was told to `retain_grad`."""
    with torch_function_off():
        before = [(tensor, tensor.grad) for tensor in tensors if tensor.retains_grad]
    try:
        yield
    finally:
        with torch_function_off():
            for tensor, grad in before:
                tensor.grad = grad


def differentiate_all(recorder: Recorder, scalar: Tensor) -> None:
    """A whole backward pass from `scalar`, for the tape alone."""
    sources = recorder.graph_inputs()
    Differentiator(recorder, sources, [True] * len(sources), persistent=False).gradient([scalar], [None])


class Differentiator:
    """Holds one request: the sources that count, and whether the answer must be differentiable."""

    def __init__(
        self, recorder: Recorder, sources: list[Tensor], counts: list[bool], persistent: bool
    ) -> None:
        self._recorder, self._sources, self._counts = recorder, sources, counts
        recorders = differentiating_recorders()
        self._create_graph = any(other is not recorder or persistent for other in recorders)

    def gradient(self, targets: list[Tensor], seeds: Grads) -> Grads:
        with through(self._recorder, targets):
            return self._pull(targets, seeds)

    def jacobian(self, target: Tensor, batched: bool) -> Grads:
        """For each source, the gradient of each element of `target`, or of each element of a row."""
        with through(self._recorder, [target]):
            with torch_function_off():
                count = math.prod(target.shape[batched:])
                rows = max(1, _MAX_SEEDS // max(1, target.numel()))
            chunks = [self._rows(target, batched, range(count)[i : i + rows]) for i in range(0, count, rows)]
        if not chunks:
            return [source.new_zeros((0, *source.shape)) for source in self._sources]
        return _joined(torch.cat, chunks)

    def _rows(self, target: Tensor, batched: bool, rows: range) -> Grads:
        with torch_function_off():
            shape = target.shape[batched:]
            seeds = torch.zeros(len(rows), shape.numel(), dtype=target.dtype, device=target.device)
            seeds.diagonal(rows.start).fill_(1)
            seeds = seeds.reshape(len(rows), *[1] * batched, *shape).expand(len(rows), *target.shape)
            try:
                return self._pull([target], [seeds], is_grads_batched=True)
            except (RuntimeError, TypeError):
                pass  # A backward that leaves torch or branches on its numbers cannot be batched.
            return _joined(torch.stack, [self._pull([target], [seed]) for seed in seeds])

    def _pull(self, targets: list[Tensor], seeds: Grads, is_grads_batched: bool = False) -> Grads:
        node_map = self._recorder.node_map
        with torch_function_off():
            pairs = [
                (target, torch.ones_like(target) if seed is None else seed)
                for target, seed in zip(targets, seeds, strict=True)
                if target.requires_grad and not node_map.is_earlier(target.grad_fn)
            ]
            counts = [
                count and source.requires_grad
                for source, count in zip(self._sources, self._counts, strict=True)
            ]
        sources = [source for source, count in zip(self._sources, counts, strict=True) if count]
        if not pairs or not sources:
            record_unconnected(self._recorder.calls, targets, self._sources)
            return [None] * len(counts)
        self._recorder.records_derivatives = False
        try:
            grads = iter(
                self._grad(
                    [target for target, _ in pairs],
                    sources,
                    grad_outputs=[seed for _, seed in pairs],
                    # Another tape, or the user's own `backward`, may need the same graph.
                    retain_graph=True,
                    create_graph=self._create_graph,
                    allow_unused=True,
                    is_grads_batched=is_grads_batched,
                )
            )
        finally:
            self._recorder.records_derivatives = True
        return [next(grads) if count else None for count in counts]

    def _grad(self, *args: Any, **kwargs: Any) -> Any:
        # A target made after the block is no op of the tape's, so its pass is one from outside.
        outside = not all(map(self._recorder.tracker.known_state, args[0]))
        if self._recorder.is_recording or kwargs["is_grads_batched"] or outside:
            return torch.autograd.grad(*args, **kwargs)
        return record_backward(
            self._recorder.calls, torch.autograd.grad, args, kwargs, with_derivatives=False
        )


def _joined(join: Callable[[list[Tensor]], Tensor], pieces: list[Grads]) -> Grads:
    columns = [[part.to_dense() for part in parts if part is not None] for parts in zip(*pieces, strict=True)]
    return [join(parts) if parts else None for parts in columns]

"""Derivatives through the ops of one tape, with TensorFlow's rules for what is connected."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import compress, product
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from nbtensor.autodiff.recomputation import undoing_recomputation
from nbtensor.capture import (
    Output,
    Recorder,
    active_modes,
    muted,
    nodes_below,
    record_backward,
    record_unconnected,
    this_thread,
)
from nbtensor.common.nests import leaves
from nbtensor.common.torch_state import torch_function_off

Grads = list[Tensor | None]

#: How many numbers a Jacobian's seeds may hold at once.
_MAX_SEEDS = 2**24


def differentiating_recorders() -> list[Recorder]:
    """The tapes now recording that may be asked for a derivative of whatever is computed next."""
    with_grad = torch.is_grad_enabled()
    recorders = active_modes(Recorder)
    return [recorder for recorder in recorders if with_grad and not (recorder.passive or recorder.paused)]


def name_gradients(grads: Any) -> Any:
    """Return these gradients, having told each tape to name them after the variables that receive them."""
    for recorder in differentiating_recorders():
        recorder.calls.log_returned(grads, recorder.calls.stack())
    return grads


@contextmanager
def within_tape(recorder: Recorder, outputs: Sequence[Output], sources: list[Tensor]) -> Iterator[None]:
    """Set up for passes from `outputs` that stop where the tape's graph begins, and change nothing."""
    tensors = [*recorder.live_tensors(), *sources, *leaves(list(outputs), Tensor)]
    tensors += recorder.late_hooks.retaining.values()
    with recorder.watched, _keep_grads(tensors), undoing_recomputation(), ExitStack() as hooks:
        if recorder.node_map.has_outside_nodes or recorder.recording.is_cut:
            is_before = before_block(recorder)
            for node in filter(is_before, nodes_below(outputs, is_before)):
                hooks.callback(node.register_prehook(lambda grads: (None,) * len(grads)).remove)
        yield


def before_block(recorder: Recorder) -> Callable[[Any], bool]:
    """Tells the nodes at which the tape's graph ends. Past `max_ops`, the tape has not met them all."""
    node_map = recorder.node_map
    if recorder.recording.is_cut:
        return lambda node: node_map.is_outside(node) or node_map.is_earlier(node)
    return node_map.is_outside


def is_freed(recorder: Recorder, targets: list[Tensor], sources: list[Tensor]) -> bool:
    """Whether a backward pass has freed what a node between the sources and the targets saved."""
    recorder.recording.update()
    if not recorder.recording.passes:
        return False
    with recorder.watched, torch_function_off():
        nodes = nodes_below(targets, before_block(recorder))
        edges = (edge for node in nodes if _has_lost_tensors(node) for edge in node.next_functions)
        below = [GradientEdge(*edge) for edge in edges if edge[0] is not None]
        return any(connected(below, nodes, [source for source in sources if source.requires_grad]))


def _has_lost_tensors(node: Any) -> bool:
    """It unpacks nothing that is there, since that would run a checkpoint's function again."""
    try:
        for name in _saved_attributes(node.__class__):
            saved = getattr(node, name)  # for a list of tensors, this raises if they were freed
            if saved is not None and not isinstance(saved, tuple) and saved.data is None:
                getattr(node, name.removeprefix("_raw"))  # None for an argument that was left out
    except RuntimeError:
        return True
    return False


@cache
def _saved_attributes(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def connected(outputs: Sequence[Output], nodes: list[Any], starts: list[Tensor]) -> list[bool]:
    """Whether one of `starts` leads to each output, through `nodes`. A derivative of zero would not tell."""
    consumers: dict[Any, list[Any]] = {}
    known = set(nodes)
    ends = {_edge(start) for start in starts}
    pending = []
    for node in nodes:
        for edge in node.next_functions:
            if edge[0] in known:
                consumers.setdefault(edge[0], []).append(node)
                if edge in ends:
                    pending.append(node)
    reached = set(pending)
    while pending:
        new = set(consumers.get(pending.pop(), ())) - reached
        reached |= new
        pending += new
    return [_edge(output) in ends or _edge(output)[0] in reached for output in outputs]


def computed_from_watched(recorder: Recorder, tensor: Tensor) -> bool:
    """Read from autograd's graph, which goes on where a tape stopped at `max_ops`."""
    with recorder.watched, torch_function_off():
        nodes = nodes_below([tensor], before_block(recorder))
        return bool(nodes) and connected([tensor], nodes, list(recorder.watched.tensors.values()))[0]


def _edge(output: Output) -> tuple[Any, int]:
    return (torch.autograd.graph.get_gradient_edge(output) if isinstance(output, Tensor) else output)[:2]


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


def record_full_backward(recorder: Recorder, scalar: Tensor) -> None:
    """Record a backward pass from `scalar` to all of the tape's inputs, and change no `.grad`."""
    sources = recorder.graph_inputs()
    Differentiator(recorder, sources, [True] * len(sources), persistent=False).gradient([scalar], [None])


class Differentiator:
    """Derivatives by these sources. One that is not `watched` gets None, as an unconnected one does."""

    def __init__(
        self, recorder: Recorder, sources: list[Tensor], watched: list[bool], persistent: bool
    ) -> None:
        self._recorder, self._sources, self._watched = recorder, sources, watched
        # Build a graph for the result if a tape that is still recording may be asked to differentiate it.
        recorders = differentiating_recorders()
        self._create_graph = any(other is not recorder or persistent for other in recorders)

    def gradient(self, targets: list[Tensor], seeds: Grads) -> Grads:
        with within_tape(self._recorder, targets, self._sources):
            return self._vjp(targets, seeds)

    def jacobian(self, target: Tensor, batched: bool) -> Grads:
        """For each source, the gradient of each element of `target`, or of each element of a row."""
        with within_tape(self._recorder, [target], self._sources), torch_function_off():
            count = math.prod(target.shape[batched:])
            if not count:
                return [source.new_zeros((0, *source.shape)) for source in self._sources]
            if not (batched and self._rows_interact(target)):
                return self._elements(target, batched, range(count))
            # One pass cannot serve all rows, so each row has its own, and keeps its own part of the result.
            blocks = [
                [
                    None if grads is None else grads[:, row].clone()
                    for grads in self._elements(target, False, range(row * count, (row + 1) * count))
                ]
                for row in range(len(target))
            ]
            return _joined(partial(torch.stack, dim=1), blocks)

    def _rows_interact(self, target: Tensor) -> bool:
        """Whether a gradient that is given to some rows of `target` reaches any other row of a source.

        Any two rows differ in a bit of their index, so two passes for each bit try every pair. The seeds are
        random, since equal ones cancel out in a softmax or a normalisation.
        """
        if len(target) < 2:
            return False
        index, generator = torch.arange(len(target), device="cpu"), torch.Generator().manual_seed(0)
        for bit, side in product(range((len(target) - 1).bit_length()), (0, 1)):
            silent = ((index >> bit) % 2 == side).to(target.device)
            seed = torch.randn(target.shape, generator=generator, device="cpu").to(target)
            seed[silent] = 0
            with muted():
                grads = self._vjp([target], [seed])
            if any(grad is not None and grad.to_dense()[silent.to(grad.device)].any() for grad in grads):
                return True
        return False

    def _elements(self, target: Tensor, batched: bool, elements: range) -> Grads:
        size = max(1, _MAX_SEEDS // max(1, target.numel()))
        chunks = [self._rows(target, batched, elements[i : i + size]) for i in range(0, len(elements), size)]
        return _joined(torch.cat, chunks)

    def _rows(self, target: Tensor, batched: bool, rows: range) -> Grads:
        with torch_function_off():
            shape = target.shape[batched:]
            seeds = torch.zeros(len(rows), shape.numel(), dtype=target.dtype, device=target.device)
            seeds.diagonal(rows.start).fill_(1)
            seeds = seeds.reshape(len(rows), *[1] * batched, *shape).expand(len(rows), *target.shape)
            try:
                return self._vjp([target], [seeds], is_grads_batched=True)
            except (RuntimeError, TypeError):
                pass  # A backward that leaves torch or branches on its numbers cannot be batched.
            return _joined(torch.stack, [self._vjp([target], [seed]) for seed in seeds])

    def _vjp(self, targets: list[Tensor], seeds: Grads, is_grads_batched: bool = False) -> Grads:
        node_map = self._recorder.node_map
        with torch_function_off():
            pairs = [
                (target, torch.ones_like(target) if seed is None else seed)
                for target, seed in zip(targets, seeds, strict=True)
                if target.requires_grad and not node_map.is_earlier(target.grad_fn)
            ]
            asked = [ok and x.requires_grad for x, ok in zip(self._sources, self._watched, strict=True)]
        sources = list(compress(self._sources, asked))
        if not pairs or not sources:
            if not this_thread.muted:
                record_unconnected(self._recorder.calls, targets, self._sources)
            return [None] * len(asked)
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
        return [next(grads) if is_asked else None for is_asked in asked]

    def _grad(self, *args: Any, **kwargs: Any) -> Any:
        # After the block no mode sees this call, so record it here. But a target that was made after the
        # block is not on the tape, and the hooks record its pass as one from outside.
        outside = not all(map(self._recorder.tracker.known_state, args[0]))
        if self._recorder.is_recording or kwargs["is_grads_batched"] or this_thread.muted or outside:
            return torch.autograd.grad(*args, **kwargs)
        return record_backward(
            self._recorder.calls, torch.autograd.grad, args, kwargs, with_derivatives=False
        )


def _joined(join: Callable[[list[Tensor]], Tensor], pieces: list[Grads]) -> Grads:
    columns = [[part.to_dense() for part in parts if part is not None] for parts in zip(*pieces, strict=True)]
    return [join(parts) if parts else None for parts in columns]

"""Runs autograd's engine for the tape's own methods, leaving `.grad` and the graph as they were."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.autograd.graph import GradientEdge

Output = Tensor | GradientEdge


class _Local(threading.local):
    muted = False


local = _Local()


@contextmanager
def muted() -> Iterator[None]:
    """Keep the backward passes of this block, which only serve to compute something else, off all tapes."""
    before, local.muted = local.muted, True
    try:
        with torch.autograd.set_multithreading_enabled(False), DisableTorchFunction():
            yield
    finally:
        local.muted = before


def nodes_below(outputs: Sequence[Output], stop: Callable[[Any], bool] = lambda _: False) -> list[Any]:
    """Each node that a pass from `outputs` can reach, going no further than one at which `stop` holds."""
    with DisableTorchFunction():
        pending = [output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs]
    found: dict[Any, None] = {}
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found[node] = None
            if not stop(node):
                pending += [below for below, _ in node.next_functions]
    return list(found)


@contextmanager
def cut_at(nodes: list[Any]) -> Iterator[None]:
    """Let no gradient through these nodes."""
    with ExitStack() as stack:
        for node in nodes:
            stack.callback(node.register_prehook(lambda grads: (None,) * len(grads)).remove)
        yield


@contextmanager
def grads_kept(tensors: list[Tensor]) -> Iterator[None]:
    """Even `autograd.grad` fills the `.grad` of a tensor that was told to `retain_grad`."""
    with DisableTorchFunction():
        before = [(tensor, tensor.grad) for tensor in tensors if tensor.retains_grad]
    try:
        yield
    finally:
        with DisableTorchFunction():
            for tensor, grad in before:
                tensor.grad = grad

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
    #: On a live session's thread, how many nodes its caller's had made. Numbers below that may be either's.
    inherited_nodes = 0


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
def hooks_lifted(tensors: list[Tensor], nodes: list[Any]) -> Iterator[None]:
    """Keep the user's backward hooks out of a pass whose numbers are no gradients of theirs."""
    with DisableTorchFunction():
        tables = [tensor._backward_hooks for tensor in tensors]
    for node in nodes:
        # A node shows its table of hooks only to the handle of a new one.
        for handle in node.register_prehook(print), node.register_hook(print):
            tables.append(handle.hooks_dict_ref())
            handle.remove()
    lifted = [(table, dict(table)) for table in {id(table): table for table in tables if table}.values()]
    for table, _ in lifted:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in lifted:
            table.update(hooks)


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

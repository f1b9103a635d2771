"""What tapes and monitors share about autograd's engine: which passes to ignore, and a walk of its graph."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from nbtensor.common.interrupts import context_manager
from nbtensor.common.torch_state import torch_function_off

Output = Tensor | GradientEdge


class _ThisThread(threading.local):
    #: Whether backward passes on this thread are to stay off all tapes and monitors.
    muted = False
    #: On a live session's thread, how many nodes the thread that started it had made. Each thread numbers
    #: its nodes from 0, so a lower sequence number may belong to either.
    inherited_nodes = 0


this_thread = _ThisThread()


@context_manager
def muted() -> Iterator[None]:
    """Keep the backward passes of this block, which only serve to compute something else, off all tapes."""
    before, this_thread.muted = this_thread.muted, True
    try:
        with torch.autograd.set_multithreading_enabled(False), torch_function_off():
            yield
    finally:
        this_thread.muted = before


def nodes_below(outputs: Sequence[Output], stop: Callable[[Any], bool] = lambda _: False) -> list[Any]:
    """Each node that a pass from `outputs` can reach, going no further than one at which `stop` holds."""
    with torch_function_off():
        pending = [output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs]
    found: dict[Any, None] = {}
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found[node] = None
            if not stop(node):
                pending += [below for below, _ in node.next_functions]
    return list(found)

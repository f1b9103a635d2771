"""What tapes and monitors share about autograd's engine: which passes to ignore, and a walk of its graph."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from nbtensor.common.interrupts import context_manager
from nbtensor.common.torch_state import torch_function_off
from nbtensor.names.frames import Stack, is_users

Output = Tensor | GradientEdge
#: The class of a leaf's node.
AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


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


def waiting_stack(block: FrameType | None) -> Stack:
    """The user's frames that started the pass which this thread is running for another, out to `block`.

    Autograd runs an accelerator's nodes on a thread of its own, while the caller of `backward` waits.
    """
    node = torch._C._current_autograd_node()
    if node is None:
        return ()
    # Python did not start the engine's threads, and lists them as dummies if at all.
    threads = {thread.ident for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread"}
    if threading.get_ident() in threads:
        return ()
    frames = [frame for thread, frame in sys._current_frames().items() if thread in threads]
    calls = [call for frame in frames for call in _engine_calls(frame)[:1]]
    if len(calls) > 1:
        calls = [call for call in calls if node in nodes_below(call.f_locals["t_outputs"])]
    sites = []
    for frame in _outwards(calls[0] if len(calls) == 1 else None):
        if is_users(frame):
            sites.append((frame.f_code, frame.f_lasti, False))
        if frame is block:
            break
    return tuple(sites)


def _engine_calls(frame: FrameType) -> list[FrameType]:
    code = torch.autograd.graph._engine_run_backward.__code__
    return [outer for outer in _outwards(frame) if outer.f_code is code]


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back

"""The observer of a what-if. It records the replay, so gradients are found just as the original ones were."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from nbtensor.autodiff.jvp import push_forward
from nbtensor.capture import Recorder, State
from nbtensor.common.interrupts import context_manager
from nbtensor.common.torch_state import torch_function_off
from nbtensor.recording import Op, Pass, Recording, Value
from nbtensor.replay.errors import naming_failure
from nbtensor.replay.inputs import is_unwritten
from nbtensor.replay.observer import ReplayObserver
from nbtensor.replay.program import Program
from nbtensor.replay.tensors import set_requires_grad

#: The least `max_bytes` for the replay of a tape that was past its own.
_MIN_BYTES = 2**26


@context_manager
def recorded_by(recorder: Recorder, block: FrameType) -> Iterator[None]:
    """`block` is the frame that runs the replay."""
    try:
        recorder.start(block)
        yield
        recorder.stop(None)
    except BaseException as error:  # an interrupt may have come in `stop` itself
        recorder.stop(error if isinstance(error, KeyboardInterrupt) else None)
        raise


class ReplayRecorder(ReplayObserver):
    """Its tables are keyed by the program's values, ops and passes. Their numbers index its own recording."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._recorder = Recorder(sys.maxsize, _max_bytes(program.recording), passive=True)
        #: A state has its `value` after `read`, if an op made or used it.
        self.states: dict[Value, State] = {}
        self.ops: dict[Op, int] = {}
        self.passes: dict[int, int] = {}
        #: The ops that were recorded during each pass.
        self.made_by: dict[int, range] = {}
        self.errors: dict[Op | Pass, str] = {}
        self.tangents: dict[Value, Tensor | None] = {}
        #: For each value that had a tangent, its place in the graph before any later write, and a seed.
        self._edges: dict[Value, tuple[GradientEdge, Tensor]] = {}

    def read(self) -> Recording:
        self._recorder.recording.update()
        return self._recorder.recording

    def around_run(self) -> AbstractContextManager[None]:
        return recorded_by(self._recorder, sys._getframe(1))

    @contextmanager
    def around_op(self, op: Op) -> Iterator[None]:
        calls = self._recorder.calls
        before = calls.op_count
        yield
        if calls.op_count > before:
            self.ops[op] = calls.op_count - 1

    @contextmanager
    def around_pass(self, run: Pass) -> Iterator[None]:
        recorder = self._recorder
        # The graph that a pass builds becomes ops only if it did so before. That of `tape.gradient` does not.
        recorder.records_derivatives = any(op.kind == "derivative" for op in self._program.made_by[run.index])
        passes, ops = len(self.read().passes), recorder.calls.op_count
        yield
        self.made_by[run.index] = range(ops, recorder.calls.op_count)
        if len(self.read().passes) > passes:
            self.passes[run.index] = passes

    def paused(self) -> AbstractContextManager[None]:
        return self._recorder.pause()

    def on_value(self, value: Value, tensor: Tensor) -> None:
        if value.tangent is not None and tensor.requires_grad:
            ones = torch.ones(tensor.shape, dtype=value.dtype, device=value.device)
            self._edges[value] = get_gradient_edge(tensor), ones
        self.states[value] = self._recorder.state_of(tensor)

    def on_error(self, action: Op | Pass, message: str) -> None:
        self.errors[action] = message

    @naming_failure("Forward mode")
    def on_forward_mode(self, tensor_of: Callable[[Value], Tensor]) -> None:
        """Push the recorded tangents of the primals through the replay's graph."""
        recorded = {v: v.tangent for v in self._program.recording.values if v.tangent is not None}
        starts = {v: tangent for v, tangent in recorded.items() if not (v.op and v.op.differentiable)}
        primals = [*map(tensor_of, starts)]
        results = [value for value in recorded if value not in starts and value in self._edges]
        edges, seeds = [self._edges[v][0] for v in results], [self._edges[v][1] for v in results]
        with torch_function_off():
            for tensor in primals:
                set_requires_grad(tensor, True)
            found = push_forward(self._recorder, primals, [*starts.values()], edges, seeds, False)
        self.tangents = {**starts, **dict(zip(results, found, strict=True))}


def _max_bytes(recording: Recording) -> int:
    """No limit if every value was kept. Else three times what was kept, which leaves room for gradients."""
    kept = [v.shape.numel() * v.dtype.itemsize for v in recording.values if v.data is not None]
    is_whole = len(kept) + sum(map(is_unwritten, recording.values)) >= len(recording.values)
    return sys.maxsize if is_whole else max(_MIN_BYTES, 3 * sum(kept))

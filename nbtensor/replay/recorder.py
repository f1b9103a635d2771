"""A private tape for a replay, so that its gradients are found exactly as the recorded ones were."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from nbtensor.autodiff.jvp import push_forward
from nbtensor.capture import Recorder, State
from nbtensor.common.torch_state import torch_function_off
from nbtensor.recording import Recording

_NO_LIMIT = 2**62


class ReplayRecorder:
    def __init__(self, max_bytes: int | None) -> None:
        self._recorder = Recorder(_NO_LIMIT, _NO_LIMIT if max_bytes is None else max_bytes, passive=True)

    @contextmanager
    def watching(self, block: FrameType) -> Iterator[None]:
        self._recorder.start(block)
        try:
            yield
        finally:
            self._recorder.stop(None)

    @property
    def op_count(self) -> int:
        return self._recorder.calls.op_count

    def read(self) -> Recording:
        self._recorder.recording.update()
        return self._recorder.recording

    def see(self, tensor: Tensor) -> State:
        """The tensor as it is now. The state has its `value` after `read`, if an op made or used it."""
        return self._recorder.state_of(tensor)

    def looking_away(self) -> AbstractContextManager[None]:
        return self._recorder.pause()

    def expect_derivatives(self, expected: bool) -> None:
        """A tape makes no ops of the graph that its own `gradient` builds."""
        self._recorder.records_derivatives = expected

    def tangents(
        self, primals: list[Tensor], tangents: list[Tensor], edges: Sequence[GradientEdge], ones: list[Tensor]
    ) -> list[Tensor | None]:
        with torch_function_off(), torch.enable_grad():
            return push_forward(self._recorder, primals, tangents, edges, ones, False)

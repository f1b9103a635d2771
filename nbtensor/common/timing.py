"""How long an op takes. On CUDA that is known only later, from two events, so that nothing waits for it."""

from time import perf_counter

import torch
from torch import Tensor


class CudaTimer:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)
        self._start, self._end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._start.record(self._stream)

    def stop(self) -> None:
        self._end.record(self._stream)

    def __float__(self) -> float:
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end)) / 1000


#: `float` gives its seconds.
Timing = float | CudaTimer


def start(tensors: list[Tensor]) -> Timing:
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        for tensor in tensors:
            if tensor.is_cuda:
                return CudaTimer(tensor.device)
    return perf_counter()


def stop(started: Timing) -> Timing:
    if isinstance(started, float):
        return perf_counter() - started
    started.stop()
    return started

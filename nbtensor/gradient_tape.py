"""The tape that records a block of the user's code."""

from __future__ import annotations

import sys
from types import TracebackType
from typing import Self

from torch import Tensor

from nbtensor.capture.recorder import Recorder
from nbtensor.recording import Recording, Value
from nbtensor.tape import Tape


class GradientTape(Tape):
    def __init__(self, *, max_ops: int = 100_000, max_bytes: int = 2**30) -> None:
        self._recorder = Recorder(max_ops, max_bytes)
        super().__init__(self._recorder.recording)

    def __enter__(self) -> Self:
        self._recorder.start(sys._getframe(1))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._recorder.stop(error)

    def _read(self) -> Recording:
        self._recorder.name_variables()
        return super()._read()

    def _value_of(self, tensor: Tensor) -> Value | None:
        return self._recorder.value_of(tensor)

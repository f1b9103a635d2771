"""What tapes that record a `with` block have in common."""

from __future__ import annotations

import sys
from types import TracebackType
from typing import Self

from torch import Tensor

from nbtensor.api.arguments import limit
from nbtensor.api.tape import Tape
from nbtensor.capture.recorder import Recorder
from nbtensor.recording import Recording, Value

MAX_OPS = 100_000
MAX_BYTES = 2**30


class BlockTape(Tape):
    def __init__(self, max_ops: int = MAX_OPS, max_bytes: int = MAX_BYTES) -> None:
        self._limits = limit("max_ops", max_ops, 1), limit("max_bytes", max_bytes, 0)
        self._start_afresh()

    def __enter__(self) -> Self:
        if self._recorder.is_recording:
            raise ValueError("This tape is still recording. Leave its block first, or nest a new tape.")
        self._prepare()
        self._recorder.start(sys._getframe(1))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._recorder.stop(error)

    def _prepare(self) -> None:
        """Runs just before each block."""

    def _start_afresh(self) -> None:
        self._recorder = Recorder(*self._limits)
        self._recording = self._recorder.recording

    def _read(self) -> Recording:
        self._recorder.name_variables()
        return super()._read()

    def _value_of(self, tensor: Tensor) -> Value | None:
        return self._recorder.value_of(tensor)

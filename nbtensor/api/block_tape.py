"""What tapes that record a `with` block have in common."""

import sys
from functools import partial
from types import TracebackType
from typing import Self

from torch import Tensor

from nbtensor.api.arguments import limit
from nbtensor.api.tape import Tape
from nbtensor.capture import MAX_BYTES, MAX_OPS, Recorder
from nbtensor.common.interrupts import always_exits
from nbtensor.recording import Recording, Value


def checked_limits(max_ops: float = MAX_OPS, max_bytes: float = MAX_BYTES) -> tuple[int, int]:
    return limit("max_ops", max_ops, 1), limit("max_bytes", max_bytes, 0)


class BlockTape(Tape):
    def __init__(self, max_ops: int = MAX_OPS, max_bytes: int = MAX_BYTES, *, passive: bool = False) -> None:
        self._limits = checked_limits(max_ops, max_bytes)
        self._start_afresh(passive)

    def __enter__(self) -> Self:
        if self._recorder.is_recording:
            raise ValueError("This tape is still recording. Leave its block first, or nest a new tape.")
        self._prepare()
        self._recorder.start(sys._getframe(1))
        return self

    @always_exits(is_open=lambda self: self._recorder.is_recording)
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._recorder.stop(error)

    def _prepare(self) -> None:
        """Runs just before each block."""

    def _start_afresh(self, passive: bool = False) -> None:
        self._recorder = Recorder(*self._limits, passive=passive)
        recorder = self._recorder
        super().__init__(
            recorder.recording, find_value=recorder.value_of, live_tensors=partial(_live, recorder)
        )

    def _read(self) -> Recording:
        self._recorder.name_variables()
        return super()._read()


def _live(recorder: Recorder) -> list[tuple[Tensor, Value]]:
    found = ((tensor, recorder.value_of(tensor, refresh=False)) for tensor in recorder.live_tensors())
    return [(tensor, value) for tensor, value in found if value is not None]

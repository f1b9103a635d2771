"""The block of `%%tape` and `nt.interact`, which finds the gradients that its code did not ask for."""

import sys
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

from torch import Tensor

from nbtensor.api.gradient_tape import GradientTape
from nbtensor.autodiff.gradient import record_full_backward
from nbtensor.capture import MAX_BYTES, MAX_OPS, State
from nbtensor.common.interrupts import always_exits
from nbtensor.common.torch_state import keep_rng
from nbtensor.recording.timeline import OWN_PASS


class AutoBackward:
    """Records a `with` block on `tape`. If the block calls no backward, it differentiates the last scalar.

    Tensors are named after the variables in `namespace`. Notes call the block `subject`, such as "cell".
    """

    def __init__(
        self,
        namespace: Mapping[str, Any],
        subject: str,
        *,
        max_ops: int = MAX_OPS,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        self.tape = GradientTape(persistent=True, max_ops=max_ops, max_bytes=max_bytes)
        self.tape._start_afresh(passive=True)
        self.recorder = self.tape._recorder
        self._namespace, self._subject = namespace, subject
        #: The tensor to differentiate. The block may set it last, to choose another.
        self.scalar: Tensor | None = None

    def __enter__(self) -> Self:
        self.recorder.on_each_result(self._note_result)
        self.recorder.start(sys._getframe(1))
        return self

    @always_exits(is_open=lambda self: self.recorder.is_recording)
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.recorder.stop(error)
        self.recorder.on_each_result(None)
        self.recorder.name_variables(self._namespace)
        recording = self.tape._read()
        called = recording.passes or any(event.kind == "backward" for event in recording.events)
        if error is None and not called and (note := self._differentiate()):
            recording.add_note(note)
        self.scalar = None

    def _note_result(self, _: State, tensor: Tensor) -> None:
        if tensor.numel() == 1 and tensor.is_floating_point() and not tensor.is_nested:
            self.scalar = tensor

    def _differentiate(self) -> str | None:
        """Returns a note that says what was done."""
        scalar, subject = self.scalar, self._subject
        if self.recorder.recording.is_cut:  # the last scalar on the tape may not be the block's last
            return f"The tape stopped at max_ops, so it did not differentiate this {subject}."
        if scalar is None:
            if any(op.differentiable for op in self.recorder.recording.ops):
                return "No scalar here requires grad. To see gradients, end with one, such as y.sum()."
            return None
        name = self.tape[scalar].name
        if scalar.is_leaf:  # no op leads to it, so it is not among the graph's inputs
            self.tape.gradient(scalar, scalar)
            return f"This {subject} returns {name} itself, so its gradient is 1."
        try:
            with keep_rng():
                record_full_backward(self.recorder, scalar)
        except Exception as error:  # the user's code itself ran well, so it must not fail
            return f"This {subject} calls no backward, and differentiating {name} failed: {error}"
        return f"This {subject} {OWN_PASS} {name}. No .grad was changed."

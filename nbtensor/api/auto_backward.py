"""The tape behind `%%tape`, which finds the gradients that a cell did not ask for."""

from __future__ import annotations

from collections.abc import Mapping
from types import TracebackType
from typing import Any

import torch
from torch import Tensor

from nbtensor.api.gradient_tape import GradientTape
from nbtensor.autodiff.gradient import differentiate_all
from nbtensor.capture.log import State


class CellTape(GradientTape):
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        super().__init__(persistent=True)
        self._namespace = namespace
        self._last_scalar: list[Tensor] = []
        last_scalar = self._last_scalar

        def note(state: State, tensor: Tensor) -> None:
            if tensor.is_floating_point() and not tensor.is_nested and tensor.numel() == 1:
                last_scalar[:] = [tensor]

        self._recorder.ledger.on_result = note
        # Otherwise a tape inside the cell would return gradients that require grad.
        self._recorder.differentiates = False

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        super().__exit__(kind, error, trace)
        self._recorder.name_variables(self._namespace)
        self._recorder.ledger.on_result = None
        recording = self._read()
        called = recording.passes or any(event.kind == "backward" for event in recording.events)
        if error is None and not called and (note := self._differentiate()):
            recording.notes.append(note)
        self._last_scalar.clear()

    def _differentiate(self) -> str | None:
        if not self._last_scalar:
            if any(op.differentiable for op in self._recording.ops):
                return "No scalar here requires grad. To see gradients, end with one, such as y.sum()."
            return None
        (scalar,) = self._last_scalar
        name = self[scalar].name
        try:
            with torch.random.fork_rng(devices=[]):
                differentiate_all(self._recorder, scalar)
        except Exception as error:  # the cell itself ran well, so it must not fail
            return f"This cell calls no backward, and differentiating {name} failed: {error}"
        return f"This cell calls no backward, so the tape differentiated {name}. No .grad was changed."

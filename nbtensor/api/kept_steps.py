"""Keeps the tapes of a monitor's alarms, and of the steps that the user chose.

A light recorder logs each step that may be wanted. Once an update is judged, and before the weights move, a
wanted one is replayed under a full recorder.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from nbtensor.api.tape import Tape
from nbtensor.capture import MAX_OPS, user_depth
from nbtensor.common.torch_state import unobserved
from nbtensor.findings.unchecked import NOT_THE_RUN
from nbtensor.monitoring import patches
from nbtensor.monitoring.history import Alarm
from nbtensor.monitoring.sizes import is_distributed
from nbtensor.monitoring.steps import Steps, unmonitored
from nbtensor.replay.errors import ReplayError
from nbtensor.replay.full_tape import TOLERANCE, FullTape, full_tape, is_close
from nbtensor.sandbox.preserve_state import keep_attributes
from nbtensor.step_log import LightRecorder

_OTHER_LOSS = NOT_THE_RUN + (
    "It is step {} run again, and its loss is not the one that the run had. Something off the tape "
    "had a part in that, such as the random numbers of compiled code, or a write by NumPy."
)
_OTHER_GRADIENT = NOT_THE_RUN + (
    "It is step {} run again, and the gradient of `{}` is not the one that the run had. Perhaps `.grad` was "
    "not zeroed since an earlier step, or a hook changed it through `.data`, on a node or after accumulation."
)


@dataclass
class Shelf:
    """Which steps are wanted, and their tapes."""

    alarms: bool
    chosen: frozenset[int]
    max_tapes: int
    max_bytes: int
    #: Called with each tape as it is kept.
    on_tape: Callable[[int, Tape], None] = lambda step, tape: None
    tapes: dict[int, Tape] = field(default_factory=dict)
    _of_alarms: list[int] = field(default_factory=list)

    def add(self, step: int, tape: Tape, has_alarm: bool) -> None:
        """The chosen steps stay, and so do the first alarm's and the newest alarms'."""
        self.tapes[step] = tape
        if has_alarm and step not in self._of_alarms:
            self._of_alarms.append(step)
        if len(self._of_alarms) > self.max_tapes and (dropped := self._of_alarms.pop(1)) not in self.chosen:
            del self.tapes[dropped]
        if step in self.tapes:
            self.on_tape(step, tape)


class KeptSteps(Steps):
    def __init__(self, shelf: Shelf, block: FrameType, *arguments: Any) -> None:
        """`block` is the frame that holds the `with` statement. The rest is as for `Steps`."""
        super().__init__(*arguments)
        self._shelf, self._block = shelf, block
        self._recorder = LightRecorder(shelf.max_bytes, self._on_write)
        #: Whether the log goes on through the optimiser's step, and whether it already has through one.
        self._goes_on = self._went_on = False
        self._alarm_step: int | None = None

    def start(self) -> None:
        self._follow()

    def stop(self) -> None:
        self._recorder.detach()

    def finish(self) -> None:
        __tracebackhide__ = True
        try:
            super().finish()
        finally:
            self._recorder.stop(None)
            del self._block  # or the loop's variables would live until the next collection

    def before_forward(
        self,
    ) -> None:
        if self._recorder.paused and not patches.optimizers_running():  # an optimiser has raised
            self._after_update()
        elif not self._recorder.paused:
            self._follow()

    def on_optimizer(self, optimizer: Optimizer) -> None:
        __tracebackhide__ = True
        super().on_optimizer(optimizer)
        recorder = self._recorder
        recorder.set_paused(True)
        if recorder.is_recording:
            with unobserved():
                self._goes_on = id(optimizer) not in self.update.optimizers or self._awaits_another()
                if self._goes_on:
                    written = [tensor for group in optimizer.param_groups for tensor in group["params"]]
                    recorder.calls.before_writes(written)
                    recorder.calls.after_unlogged_writes(written)

    def after_optimizer(self, optimizer: Optimizer) -> None:
        self._after_update()

    def on_ended(self) -> None:
        if self._recorder.calls.has_pass:
            self._recorder.restart()
        self._follow()

    def on_judged(self, step: int, alarms: Sequence[Alarm]) -> None:
        has_alarm = bool(alarms) and self._shelf.alarms
        if not (has_alarm or step in self._shelf.chosen) or step == self._alarm_step:
            return
        try:
            tape = self._replay(step)
        except Exception as error:  # even running out of memory must not end the user's run
            message = f"Step {step} could not be kept. {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=user_depth())
        else:
            self._alarm_step = step if has_alarm else None
            self._shelf.add(step, tape, has_alarm)

    def _follow(self) -> None:
        """Record only if the next update may be wanted."""
        recorder = self._recorder
        is_wanted = self._shelf.alarms or bool(self._shelf.chosen & self.next_numbers())
        if not recorder.copies_parameters and self.is_distributed:
            recorder.copies_parameters = any(is_distributed(t) for t, _ in self.layers.parameters.values())
            if recorder.copies_parameters:
                recorder.calls.holds_parameters = False
        if is_wanted and not recorder.is_recording:
            recorder.start(self._block)
        elif recorder.is_recording and not is_wanted:
            recorder.stop(None)

    def _after_update(self) -> None:
        recorder = self._recorder
        if recorder.paused and recorder.is_recording and not (self._goes_on and recorder.calls.has_graph):
            recorder.restart()
            self._went_on = False
        recorder.set_paused(False)
        self._follow()

    def _awaits_another(self) -> bool:
        """Whether the log has used weights that no pass has reached, as in a GAN's `D(fake.detach())`.

        The next update may then differentiate a result that is in this log.
        """
        if self._went_on:
            return False
        update, find = self.update, self._recorder.tracker.find
        others = self.layers.parameters.keys() - update.stepped - update.norms.keys()
        tensors = [self.layers.parameters[key][0] for key in others]
        self._went_on = any(tensor.requires_grad and find(tensor) for tensor in tensors)
        return self._went_on

    def _on_write(self, parameters: list[Tensor]) -> bool:
        __tracebackhide__ = True
        if self.has_optimizer or not any(id(tensor) in self.update.norms for tensor in parameters):
            return False
        with unobserved():
            self.judge()
        return True

    def _replay(self, step: int) -> Tape:
        recorder = self._recorder
        if not recorder.calls.has_pass and recorder.is_whole:
            raise ReplayError("The monitor did not see its forward and backward passes on this thread.")
        if not recorder.is_whole:
            raise ReplayError(
                f"It has over {MAX_OPS:,} ops, or its weights and batch take over max_bytes, "
                f"which is {self._shelf.max_bytes:,}. Pass a larger max_bytes."
            )
        unmonitored.is_on = True
        try:
            with keep_attributes(layer.module for layer in self.layers.modules.values()):
                full = full_tape(recorder, self._shelf.max_bytes)
        finally:
            unmonitored.is_on = False
        if note := self._difference(step, full):
            full.recording.add_note(note)
        values = full.values
        return Tape(full.recording, find_value=lambda tensor: values.get(id(tensor), (None, None))[1])

    def _difference(self, step: int, full: FullTape) -> str | None:
        """What the replay did not reproduce. A rank's own gradients are not the ones that were measured."""
        if not full.has_same_losses:
            return _OTHER_LOSS.format(step)
        update = self.update
        total = math.hypot(*filter(math.isfinite, update.norms.values()))
        for key in () if self.is_distributed else update.grad_states.keys() & update.norms.keys():
            found = full.norms.get(key, 0.0)
            # The direction of a tiny gradient is only rounding.
            differs = key in full.other_direction and update.norms[key] > TOLERANCE * total
            if differs or not is_close(update.norms[key], found and found / update.scale, total):
                return _OTHER_GRADIENT.format(step, self.layers.parameters[key][1])
        return None

"""Moves a live program as the viewer's buttons ask. `ask` only sets a goal, so the kernel never waits."""

import math
import threading
import time

from nbtensor.recording import Step
from nbtensor.stepping.dropped_ops import is_dropped
from nbtensor.stepping.program import LiveProgram
from nbtensor.view.schema import Json

#: Seconds after which the viewer is told how things stand, even if there is more to do.
_REPORT_SECONDS = 0.3


class StepCommands:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: How many steps the program should have run, dropped ones too. The viewer names a total, so that no
        #: click is lost or doubled.
        self._goal: float = 0
        #: The pause that the program is leaving.
        self._from: Step | None = None

    def ask(self, program: LiveProgram, command: Json) -> None:
        stepper = program.stepper
        with self._lock:
            match command:
                case {"do": "step", "to": int(goal)}:
                    self._goal, self._from, stepper.stepping = goal, None, True
                case {"do": "resume"}:
                    self._goal, self._from, stepper.stepping = math.inf, stepper.step, False
                case {"do": "pause"}:
                    self._goal, stepper.stepping = 0, True
                case {"do": "close"}:
                    threading.Thread(target=program.close).start()
                case _:
                    raise ValueError(f"There is no command {command!r}.")

    @property
    def has_goal(self) -> bool:
        return self._goal > 0

    def move(self, program: LiveProgram) -> None:
        """Go toward the goal for a moment. Call it with the worker's lock held."""
        stepper, worker = program.stepper, program.worker
        deadline = time.monotonic() + _REPORT_SECONDS
        while worker.lock.wait_for(lambda: worker.status != "running", deadline - time.monotonic()):
            program.recording.update()
            steps = program.window.dropped_steps + len(program.recording.steps)
            with self._lock:
                if program.finished or worker.closing or steps >= self._goal or self._is_stopped(program):
                    self._goal = 0
                if not self._goal or time.monotonic() > deadline:
                    return
                stepper.condition_error, self._from = None, stepper.step
                stepping = self._goal < math.inf
                self._goal = self._goal if stepping else 0  # whatever pauses a run ends it
                program.resume(stepping)

    def _is_stopped(self, program: LiveProgram) -> bool:
        stepper = program.stepper
        is_hit = stepper.step is not self._from and (stepper.hit or stepper.condition_error) is not None
        if self._goal < math.inf:  # the step of a dropped op brings the goal no nearer
            return (
                is_hit and self._from is not None and stepper.step is not None and is_dropped(stepper.step.op)
            )
        return is_hit

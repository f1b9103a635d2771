"""A program that runs a step at a time: what a `Session` and the live viewer's buttons both drive."""

import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from nbtensor.capture import Recorder
from nbtensor.recording import Recording, Step, Value
from nbtensor.recording.shared_source import set_program
from nbtensor.stepping.breakpoints import Condition, unreached_lines
from nbtensor.stepping.lines import runs_no_step
from nbtensor.stepping.span import NewBlock
from nbtensor.stepping.stepper import BreakpointList, Stepper
from nbtensor.stepping.value_edits import Change
from nbtensor.stepping.window import Window

#: The file that holds a program, and its own lines in that.
Code = tuple[str, range]


class LiveProgram:
    """Runs `function` under the recorders that `new_block` makes. Dropping this ends the program."""

    def __init__(
        self, new_block: NewBlock, max_ops: int, function: Callable[[], Any], code: Code | None
    ) -> None:
        self.window, self.code = Window(partial(_with_source, new_block, code), max_ops), code
        self.breakpoints = BreakpointList()
        self.stepper = Stepper(self.window, function, self.breakpoints)
        self.worker = self.stepper.worker
        # This also runs at exit. A thread that was left paused inside the engine would abort the process.
        weakref.finalize(self, self.worker.close)

    @property
    def recording(self) -> Recording:
        """The newest steps. A long program's recording is replaced from time to time."""
        return self.stepper.recording

    @property
    def finished(self) -> bool:
        return self.worker.status == "finished"

    def resume(self, stepping: bool) -> int:
        """Run to the next step if `stepping`, else to a breakpoint. Pass the result to `worker.wait`."""
        if self.worker.is_current:
            raise RuntimeError("A session cannot be stepped from inside its own program or a breakpoint.")
        with self.worker.lock:
            self.stepper.stepping = stepping
            return self.worker.resume()

    def advance(self, stepping: bool) -> Step | None:
        """As `resume`, but wait for the pause and return its step. Raises what the program raised."""
        __tracebackhide__ = True
        stepper, worker = self.stepper, self.worker
        was_finished = self.finished
        with worker.waiting():
            worker.wait(self.resume(stepping))
        # In a plain variable, the exception would form a cycle with this frame and keep tensors alive.
        errors = [stepper.condition_error or worker.error]
        stepper.condition_error = worker.error = None
        if errors[0] is not None:
            raise errors.pop()  # type: ignore[misc]
        if not was_finished and worker.ending == "finished" and (idle := unreached_lines(self.breakpoints)):
            warnings.warn(f"The program has ended. {idle}", stacklevel=3)
        return None if self.finished else stepper.step

    def close(self) -> None:
        self.worker.close()
        self.worker.error = None

    def add_breakpoint(self, condition: Condition) -> None:
        line, lines = condition.line, self.recording.files.get(condition.file or "", [])
        if line and runs_no_step(lines, line):
            raise ValueError(
                f"Line {line} runs no op and no backward pass, so a breakpoint would never hold there. "
                "Choose a line that does."
            )
        self.breakpoints.append(condition)
        self.worker.notify()

    def edit_value(self, value: Value, change: Change) -> None:
        self._while_paused(partial(self.stepper.edit_value, value, change))

    def edit_gradient(self, value: Value, change: Change) -> None:
        self._while_paused(partial(self.stepper.edit_gradient, value, change))

    def require_pause(self) -> None:
        if self.finished or self.worker.closing:
            raise RuntimeError("It is too late to edit: the session has ended.")
        if self.worker.status != "paused":
            raise RuntimeError("The program is running. Pause it before editing.")

    def _while_paused(self, job: Callable[[], None]) -> None:
        with self.worker.lock:
            self.require_pause()
            done = self.worker.submit(job)
        done.result()
        self.worker.notify()


def _with_source(new_block: NewBlock, code: Code | None) -> tuple[Recorder, AbstractContextManager[Any]]:
    recorder, block = new_block()
    if code:
        set_program(recorder.recording, *code)
    return recorder, block

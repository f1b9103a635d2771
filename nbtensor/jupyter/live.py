"""The viewer of a live session. `extension/src/viewer/live/session.ts` describes what the two exchange.

A short-lived thread moves the program and sends the scene, so the kernel stays free whether it receives the
browser's messages on its main thread or on a subshell.
"""

import contextvars
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from nbtensor.api.tape import Tape
from nbtensor.common.file_names import shorten_paths
from nbtensor.common.torch_state import unobserved
from nbtensor.common.words import shorten
from nbtensor.export.notebook import full_outputs
from nbtensor.jupyter import between_cells, breakpoints
from nbtensor.jupyter.edits import change_of
from nbtensor.jupyter.request import ViewerRequest
from nbtensor.jupyter.step_commands import StepCommands
from nbtensor.jupyter.widget import TapeWidget
from nbtensor.recording import Recording, Step
from nbtensor.stepping.breakpoints import unreached_lines
from nbtensor.stepping.dropped_ops import is_dropped
from nbtensor.stepping.program import LiveProgram
from nbtensor.view.requests import answer
from nbtensor.view.scene import notes_of
from nbtensor.view.schema import Json, Scene, Session

#: The fewest seconds in which changes are gathered into one scene.
_MIN_DELAY = 0.02
_DROPPED = "No variable held this session. Keep it in one, as in `session = nt.live(f)`."

_STALE = "The program has run on, and these steps were dropped. Pause it to see the newest."


class SessionWidget(TapeWidget):
    """It holds the program weakly, so that dropping the session still ends the program."""

    def __init__(self, program: LiveProgram, tape: Tape, **options: Any) -> None:
        self._program = weakref.ref(program)
        self._commands = StepCommands()
        #: To send a scene, a kernel needs the message it is answering, which it keeps in context variables.
        self._context = contextvars.copy_context()
        self._is_scheduled = False
        self._scenes_sent = 0
        #: How many steps came before those of the last scene.
        self._dropped = program.window.dropped_steps
        self._is_kept = False
        #: How long the last scene took. A cell that steps in a loop gets at least as long between two.
        self._seconds = 0.0
        between_cells.watch_worker(program.worker)
        with program.worker.lock:
            super().__init__(tape, **options)
            program.worker.observers += [self._changed, self._outputs.changed]
            program.stepper.drop_observers.append(self._follow)

    def _follow(self) -> None:
        """Let go of the recording that the session has dropped. The scene is replaced at the next pause."""
        if (program := self._program()) is not None:
            self._point_at(program.recording, self._tape_of(program.recording))
            if self._is_kept:
                self._keep()

    def _keep(self) -> None:
        self._is_kept = True
        super()._keep()

    def _release(self) -> None:
        self._is_kept = False
        super()._release()

    def _is_stale(self) -> bool:
        """Whether the last scene is of dropped steps, so that its indices mean nothing in the recording."""
        program = self._program()
        return program is not None and program.window.dropped_steps != self._dropped

    def _queue_for(self, message: dict[str, Any]) -> between_cells.Queue | None:
        """A running program must hear Pause and Close at once, since a cell may be waiting for it."""
        if message.get("kind") == "command":
            program = self._program()
            return between_cells.user_code if program and program.worker.status == "paused" else None
        is_own = message.get("kind") in ("break", "unbreak", "edit", "too-late", "progress", "scene")
        return None if is_own else super()._queue_for(message)

    def _reply(self, message: dict[str, Any]) -> dict[str, Any]:
        kind, fields = message.get("kind"), message.get("request") or {}
        needs_no_step = kind in ("command", "unbreak", "progress") or (
            kind == "break" and not {"op", "first"} & {*fields}
        )
        return {"error": _STALE} if self._is_stale() and not needs_no_step else super()._reply(message)

    def _draw(self, recording: Recording) -> Scene:
        """A program that is running keeps its last scene, with a new report."""
        program = self._program()
        if program is None or (program.worker.status == "running" and self._scenes_sent):
            return self._with_report(self._scene)
        with program.worker.lock:
            start = time.monotonic()
            self._scenes_sent += 1
            self._dropped, recording = program.window.dropped_steps, program.recording
            scene = self._complete(super()._draw(recording))
            self._seconds = time.monotonic() - start
        return scene

    def saved_outputs(self, make: Callable[..., Json] = full_outputs) -> Json:
        program = self._program()
        if program is None:
            return {}
        with program.worker.lock:
            if program.worker.status == "running":
                return {}
            if self._is_scheduled:  # the scene is about to be replaced
                self._scene = self._draw(program.recording)
            return super().saved_outputs(make)

    def _complete(self, scene: Scene) -> Scene:
        program = self._program()
        if program is not None and not program.finished:  # it is too early for advice
            scene["notes"] = notes_of(program.recording)
        return self._with_report(scene)

    def _with_report(self, scene: Scene) -> Scene:
        return {**scene, "session": self._report(scene)}

    def _report(self, scene: Scene) -> Session:
        program = self._program()
        if program is None:
            last: Session = self._scene["session"]
            is_live = last["status"] in ("paused", "running")
            return {**last, "status": "closed", "reason": _DROPPED} if is_live else last
        stepper, worker = program.stepper, program.worker
        recording, paused = stepper.recording, worker.status == "paused"
        reason = shorten_paths(worker.failure or _condition_failure(stepper.condition_error))
        drawn: Any = {"nodes": [], "folds": []} if self._is_stale() else scene
        if drawn is not scene:
            reason = reason or _STALE
        if worker.ending == "finished":
            reason = reason or unreached_lines(program.breakpoints)
        return {
            "revision": self._scenes_sent,
            "status": worker.ending or worker.status,
            "reason": shorten(reason or _dropped_step(stepper.step if paused else None), 130),
            "dropped": self._dropped,
            "planned": {str(run.index): run.planned for run in recording.passes if run.planned},
            "editable": [value.index for value in stepper.editable_values()] if paused else [],
            "waiting": [value.index for value in stepper.waiting_edits()] if paused else [],
            "breakpoints": [
                {**breakpoints.describe(stop, drawn, recording), "hit": paused and stop is stepper.hit}
                for stop in list(program.breakpoints)
            ],
        }

    def _changed(self, at_once: bool = False) -> None:
        # No thread may start while Python is exiting.
        if not self._is_scheduled and self.comm is not None and threading.main_thread().is_alive():
            self._is_scheduled = True
            delay = _MIN_DELAY + (0 if at_once else self._seconds)
            timer = threading.Timer(delay, self._context.copy().run, [self._send_scene])
            timer.daemon = False
            timer.start()

    def _send_scene(self) -> None:
        program = self._program()
        if program is None:
            self._is_scheduled = False
            self._scene = self._with_report(self._scene)
            return
        with program.worker.lock, unobserved():
            try:
                self._commands.move(program)
            finally:
                self._is_scheduled = False
            self._scene = self._draw(program.recording)
            if self._commands.has_goal and program.worker.status != "running":
                self._changed(at_once=True)

    def _live_program(self) -> LiveProgram:
        program = self._program()
        if program is None:
            raise RuntimeError(_DROPPED)
        return program

    def _command(self, request: ViewerRequest) -> Json:
        self._context = contextvars.copy_context()
        self._commands.ask(self._live_program(), request.fields)
        self._changed(at_once=True)
        return {}

    def _add_breakpoint(self, request: ViewerRequest) -> Json:
        program, condition = self._live_program(), breakpoints.condition_at(request.fields, request.recording)
        if condition not in program.breakpoints:
            program.add_breakpoint(condition)
        return {}

    def _remove_breakpoints(self, request: ViewerRequest) -> Json:
        conditions = self._live_program().breakpoints
        conditions[:] = [stop for stop in conditions if breakpoints.id_of(stop) not in request.fields["ids"]]
        self._changed()
        return {}

    def _edit(self, request: ViewerRequest) -> Json:
        program, fields = self._live_program(), request.fields
        value = request.recording.values[fields["value"]]
        edit = {"data": program.edit_value, "gradient": program.edit_gradient}[fields["of"]]
        edit(value, change_of(fields, value))
        return {}

    def _is_too_late(self, request: ViewerRequest) -> bool:
        program = self._live_program()
        with program.worker.lock:
            program.require_pause()
            return program.stepper.is_too_late_for_gradient(request.recording.values[request.fields["value"]])

    def _progress(self, _request: ViewerRequest) -> Json:
        program = self._live_program()
        ops, passes = program.stepper.op_count, program.stepper.pass_count
        return {"ops": ops, "passes": passes, "unreached": unreached_lines(list(program.breakpoints))}

    def _unfold(self, request: ViewerRequest) -> Scene:
        if self._scene["session"]["status"] == "running":
            raise RuntimeError("The program is running. Pause it to open this group.")
        return self._complete(answer(request.recording, "scene", request.fields, request.explainer))

    HANDLERS: ClassVar[dict[str, Callable[[Any, ViewerRequest], object]]] = {
        **TapeWidget.HANDLERS,
        "command": _command,
        "break": _add_breakpoint,
        "unbreak": _remove_breakpoints,
        "edit": _edit,
        "too-late": _is_too_late,
        "progress": _progress,
        "scene": _unfold,
    }


def _condition_failure(error: Exception | None) -> str:
    if error is None:
        return ""
    return f"A breakpoint's condition raised {traceback.format_exception_only(error)[-1].strip()}"


def _dropped_step(step: Step | None) -> str:
    if step is None or not is_dropped(step.op):
        return ""
    line = f" (line {step.op.source.line})" if step.op.source else ""
    return f"after the backward of `{step.op.name}`{line}, an op that was dropped. Raise max_ops to see it."

"""The viewer of a live session. `extension/src/viewer/live/session.ts` describes what the two exchange.

A command only notes what is wanted. A short-lived thread then moves the program and sends the scene,
so the kernel is free whether it hears the browser on its main thread or on a subshell.
"""

import linecache
import math
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from nbtensor.capture.copies import unobserved
from nbtensor.jupyter import stops
from nbtensor.jupyter.edits import change_of
from nbtensor.jupyter.widget import TapeWidget
from nbtensor.recording import Recording, Step
from nbtensor.session import Session
from nbtensor.view.elements import Json
from nbtensor.view.labels import shorten
from nbtensor.view.scene import build_scene

#: Seconds in which changes are gathered into one scene, and after which a step counts as running.
_SETTLE, _SLOW = 0.02, 0.3
_MOST_LINES = 150
_DROPPED = "The session was closed, since no variable held it."


class SessionWidget(TapeWidget):
    """It holds its session weakly, so that dropping the session still ends the program."""

    def __init__(self, session: Session, **options: Any) -> None:
        self._session = weakref.ref(session)
        #: How many steps the browser wants the tape to have. With none, a pause is left alone.
        self._goal: float = 0
        self._left: Step | None = None
        self._timer: threading.Timer | None = None
        self._revision = 0
        with session._worker.lock:
            super().__init__(session.tape._read(), **options)
            self._scene = self._draw(session.tape._read())
            session._worker.observers.append(self._changed)

    def _draw(self, recording: Recording) -> Json:
        scene = build_scene(recording, depth=self._depth, explainer=self._explainer)
        session = self._session()
        if session is None:
            return {**scene, "session": self._dropped()}
        if not session.finished:
            scene["notes"] = list(recording.notes)  # it is too early for advice
        if session._code and all(excerpt["file"] != session._code[0] for excerpt in scene["excerpts"]):
            scene["excerpts"] += _excerpts(*session._code)
        self._revision += 1
        return {**scene, "session": self._report(session, scene)}

    def _report(self, session: Session, scene: Json) -> Json:
        director, worker = session._director, session._worker
        recording, paused = director.recording, worker.status == "paused"
        hit = director.hit if paused else None
        return {
            "revision": self._revision,
            "status": worker.ending or worker.status,
            "reason": shorten(worker.failure or _complaint(director.complaint), 600),
            "hit": None if hit is None else str(id(hit)),
            "owing": paused and self._is_owing(session),
            "planned": {run.index: run.planned for run in recording.passes if run.planned},
            "editable": [value.index for value in director.editable_values()] if paused else [],
            "waiting": [value.index for value in director.waiting_edits()] if paused else [],
            "breakpoints": [stops.describe(stop, scene, recording) for stop in list(session._conditions)],
        }

    def _dropped(self) -> Json:
        last: Json = self._scene["session"]
        ended = last["status"] not in ("paused", "running")
        return last if ended else {**last, "status": "closed", "reason": _DROPPED}

    def _changed(self) -> None:
        # No thread may start while Python is exiting.
        if self._timer is None and self.comm is not None and threading.main_thread().is_alive():
            self._timer = timer = threading.Timer(_SETTLE, self._catch_up)
            timer.daemon = False
            timer.start()

    def _catch_up(self) -> None:
        self._timer = None
        session = self._session()
        if session is None:
            self._scene = {**self._scene, "session": self._dropped()}
            return
        worker = session._worker
        with worker.lock, unobserved():
            self._move(session)
            if worker.status == "running":
                self._scene = {**self._scene, "session": self._report(session, self._scene)}
            else:
                self._scene = self._draw(session._director.recording)
                if self._is_owing(session):
                    self._changed()

    def _move(self, session: Session) -> None:
        """Many quick steps make one scene, and one slow step shows that the program is running."""
        director, worker = session._director, session._worker
        deadline = time.monotonic() + _SLOW
        while worker.lock.wait_for(lambda: worker.status != "running", deadline - time.monotonic()):
            if not self._is_owing(session):
                self._goal, self._left = 0, None
                return
            if time.monotonic() > deadline:
                return
            director.complaint, self._left = None, director.step
            stepping, self._goal = (False, 0) if self._goal == math.inf else (True, self._goal)
            session._go(stepping)

    def _is_owing(self, session: Session) -> bool:
        director = session._director
        if session.finished or session._worker.closing or len(session.tape._read().steps) >= self._goal:
            return False
        # A full tape makes no more steps, so its program pauses after the same one each time.
        return self._left is None or self._left is not director.step

    def _reply(self, message: Json) -> Json:
        if message.get("kind") not in self._REQUESTS:
            return super()._reply(message)
        session = self._session()
        if session is None:
            return {"error": _DROPPED}
        try:
            with unobserved():
                self._REQUESTS[message["kind"]](self, session, message["request"])
        except Exception as error:
            return {"error": str(error)}
        self._changed()
        return {"answer": None}

    def _command(self, session: Session, request: Json) -> None:
        running, director = session._worker.status == "running", session._director
        match request:
            case {"do": "step", "to": int(goal)}:
                self._goal, self._left, director.stepping = goal, None, True
            case {"do": "resume"} if running:
                self._goal, director.stepping = 0, False
            case {"do": "resume"}:
                self._goal, self._left = math.inf, None
            case {"do": "pause"}:
                self._goal, director.stepping = 0, True
            case {"do": "close"}:
                threading.Thread(target=session.close).start()
            case _:
                raise ValueError(f"There is no command {request!r}.")

    def _breakpoint(self, session: Session, request: Json) -> None:
        if "remove" in request:
            session._conditions[:] = [
                stop for stop in session._conditions if str(id(stop)) not in request["remove"]
            ]
        elif (
            condition := stops.condition_at(request, session._director.recording)
        ) not in session._conditions:
            session._add(condition)

    def _edit(self, session: Session, request: Json) -> None:
        value = session._director.recording.values[request["value"]]
        edit = {"data": session._edit_value, "gradient": session._edit_gradient}[request["of"]]
        edit(value, change_of(request, value))

    _REQUESTS: ClassVar[dict[str, Callable[["SessionWidget", Session, Json], None]]] = {
        "command": _command,
        "breakpoint": _breakpoint,
        "edit": _edit,
    }


def _complaint(error: Exception | None) -> str:
    if error is None:
        return ""
    return f"A breakpoint's condition raised {traceback.format_exception_only(error)[-1].strip()}"


def _excerpts(file: str, lines: range) -> list[Json]:
    """The program's own lines, while no op has brought them into the scene."""
    text = [line.rstrip("\r\n") for line in linecache.getlines(file)]
    if len(text) <= _MOST_LINES:
        lines = range(1, len(text) + 1)
    shown = text[lines.start - 1 : lines.stop - 1][:_MOST_LINES]
    return [{"file": file, "first": lines.start, "lines": shown}] if shown else []

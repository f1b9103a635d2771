"""Moves a live program as the viewer's buttons ask. Asking only notes the wish, and never waits."""

import math
import threading
import time

from nbtensor.api.session import Session
from nbtensor.recording import Step
from nbtensor.view.elements import Json

#: Seconds after which the viewer is told how things stand, even if there is more to do.
_PATIENCE = 0.3


class StepCommands:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: How many steps the tape should have. The viewer names a total, so that no click is lost or doubled.
        self._goal: float = 0
        #: The pause that the program is leaving.
        self._from: Step | None = None

    def ask(self, session: Session, command: Json) -> None:
        director = session._director
        with self._lock:
            match command:
                case {"do": "step", "to": int(goal)}:
                    self._goal, self._from, director.stepping = goal, None, True
                case {"do": "resume"}:
                    self._goal, self._from, director.stepping = math.inf, director.step, False
                case {"do": "pause"}:
                    self._goal, director.stepping = 0, True
                case {"do": "close"}:
                    threading.Thread(target=session.close).start()
                case _:
                    raise ValueError(f"There is no command {command!r}.")

    @property
    def has_goal(self) -> bool:
        return self._goal > 0

    def move(self, session: Session) -> None:
        """Go toward the goal for a moment. Call it with the worker's lock held."""
        director, worker = session._director, session._worker
        deadline = time.monotonic() + _PATIENCE
        while worker.lock.wait_for(lambda: worker.status != "running", deadline - time.monotonic()):
            steps = len(session.tape._read().steps)
            with self._lock:
                if session.finished or worker.closing or steps >= self._goal or self._is_stopped(session):
                    self._goal = 0
                if not self._goal or time.monotonic() > deadline:
                    return
                director.complaint, self._from = None, director.step
                stepping = self._goal < math.inf
                self._goal = self._goal if stepping else 0  # whatever pauses a run ends it
                session._go(stepping)

    def _is_stopped(self, session: Session) -> bool:
        director = session._director
        if self._goal < math.inf:  # a full tape makes no more steps, and pauses after its last again
            return self._from is not None and director.step is self._from
        return director.step is not self._from and (director.hit or director.complaint) is not None

"""Runs what a viewer asks for at a time when no other code of the user's runs.

The default dtype and the random generators belong to the whole process. A replay or a gradient check sets
them and puts them back, so code on another thread would get float64 tensors and repeated random numbers. A
kernel with subshells delivers a widget's messages while a cell runs, and a live program has its own thread.
"""

import contextvars
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import InteractiveShell

from nbtensor.stepping.worker import Worker

_POLL_SECONDS = 0.02

#: The thread of each running cell, by IPython's `ExecutionInfo`. If a cell's end is never announced, its
#: entry goes with that object.
_cells: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_workers: weakref.WeakSet[Worker] = weakref.WeakSet()
#: Held while a job runs, and to change `_cells`. So a cell that starts waits for the job.
_running = threading.RLock()


@dataclass(frozen=True)
class _Job:
    run: Callable[[], None]
    #: To send a reply, a kernel needs the message it is answering, which it keeps in context variables.
    context: contextvars.Context = field(default_factory=contextvars.copy_context, compare=False)


class Queue:
    """Jobs that run in order, each once no cell is running on another thread.

    With `sessions`, a job also waits for live programs to pause, and keeps them paused. The caller never
    waits, since its thread may have to deliver the click that pauses the program.
    """

    def __init__(self, *, sessions: bool) -> None:
        self._sessions = sessions
        self._jobs: deque[_Job] = deque()
        self._lock = threading.Lock()

    def run(self, job: Callable[[], None]) -> None:
        """Run `job` now if it may, or else later, on another thread."""
        if not self._jobs and self._try(job):
            return
        with self._lock:
            # The first may have started already. Any other that is equal will do this one's work.
            if _Job(job) not in list(self._jobs)[1:]:
                self._jobs.append(_Job(job))
                if len(self._jobs) == 1:
                    threading.Thread(target=self._drain, name="nbtensor requests").start()

    def _drain(self) -> None:
        while threading.main_thread().is_alive():
            job = self._jobs[0]
            try:
                if not job.context.run(self._try, job.run):
                    time.sleep(_POLL_SECONDS)
                    continue
            except Exception:
                job.context.run(traceback.print_exc)
            with self._lock:
                self._jobs.popleft()
                if not self._jobs:
                    return

    def _try(self, job: Callable[[], None]) -> bool:
        with ExitStack() as held:
            if not held.enter_context(_if_free(_running)) or set(_cells.values()) - {threading.get_ident()}:
                return False
            for worker in list(_workers) if self._sessions else ():
                if not held.enter_context(_if_free(worker.lock)) or worker.status == "running":
                    return False
            job()
            return True


#: For what sets the default dtype or the random state and puts it back: replays and checks.
replays = Queue(sessions=True)
#: For what runs the user's code as a cell would: a slider's function, or a live program's next steps.
user_code = Queue(sessions=False)
#: For making a saved copy again, which is slow, and must not delay the others by waiting before them.
saving = Queue(sessions=False)


def no_job() -> AbstractContextManager[object]:
    """Waits for the job that is running, if any, and lets no other start."""
    return _running


def watch_worker(worker: Worker) -> None:
    _workers.add(worker)


def watch_cells() -> None:
    if (shell := get_ipython()) is not None:
        _watch(shell)


@cache
def _watch(shell: InteractiveShell) -> None:
    with _running:
        shell.events.register("pre_run_cell", _cell_starts)
        shell.events.register("post_run_cell", _cell_ended)
        # The cell that shows the first viewer has started already.
        for thread, top in sys._current_frames().items():
            for frame, _ in traceback.walk_stack(top):
                is_cell = frame.f_code is InteractiveShell.run_cell_async.__code__
                if is_cell and (info := frame.f_locals.get("info")) and not info.silent:
                    _cells[info] = thread


def _cell_starts(info: Any) -> None:
    with _running:
        _cells[info] = threading.get_ident()


def _cell_ended(result: Any) -> None:
    if result is not None and result.info is not None:
        with _running:
            _cells.pop(result.info, None)


@contextmanager
def _if_free(lock: Any) -> Iterator[bool]:
    """Holds the lock unless another thread keeps it for more than a moment, and says which."""
    is_held = lock.acquire(timeout=_POLL_SECONDS)
    try:
        yield is_held
    finally:
        if is_held:
            lock.release()

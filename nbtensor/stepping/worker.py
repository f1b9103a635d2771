"""A thread that rests where its program says, goes on when told to, and can always be ended."""

import contextvars
import ctypes
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

Status = Literal["paused", "running", "finished"]
T = TypeVar("T")

#: Seconds for a closed program to reach its next step, and then to leave the Python that it is stuck in.
_GRACE, _PATIENCE = 0.25, 2.0
#: On Windows a wait with no timeout does not hear Ctrl-C.
_POLL = 0.1


class Closed(BaseException):
    """Unwinds the program of a session that was closed. `except Exception` lets it pass."""


class Worker:
    """The thread starts at the first `go`. While another holds `lock`, a paused program stays paused."""

    def __init__(self, run: Callable[[], Any]) -> None:
        self.lock = threading.Condition()
        self.status: Status = "paused"
        self.closing = False
        self.result: Any = None
        self.error: BaseException | None = None
        #: How it ended, and the last line of its traceback. These outlast `error`, which is handed over once.
        self.ending: Literal["finished", "raised", "closed"] | None = None
        self.failure = ""
        #: Called, on any thread, when the status has changed.
        self.observers: list[Callable[[], None]] = []
        # A notebook's kernel keeps the cell that output belongs to in context variables.
        self.context = contextvars.copy_context()
        #: How many callers are blocked until it pauses, and will be handed its exception.
        self.waiters = 0
        self._run: Callable[[], Any] | None = run
        self._thread: threading.Thread | None = None
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._stops = 0
        self._interruptible = False
        # Unlike `lock`, this is taken in C, so an exception cannot arrive half-way and leave it held.
        self._gate = threading.Lock()

    @property
    def is_current(self) -> bool:
        return self._thread is threading.current_thread()

    def go(self) -> int:
        """Let the program run. Returns a ticket for `wait`."""
        with self.lock:
            if self.status == "paused" and not self.closing:
                self.status = "running"
                if self._thread is None:
                    self._thread = threading.Thread(target=self._main, name="nbtensor live", daemon=True)
                    self._thread.start()
                self.lock.notify_all()
                self.notify()
            return self._stops

    @contextmanager
    def awaited(self) -> Iterator[None]:
        """Ctrl-C is heard only by the thread that waits, and is meant for the program."""
        self.waiters += 1
        try:
            yield
        except KeyboardInterrupt:
            self.close()
            raise
        finally:
            self.waiters -= 1

    def wait(self, ticket: int) -> None:
        """Block until the program has paused since that `go`, or has ended."""
        with self.lock:
            while self._stops == ticket and self.status != "finished":
                self.lock.wait(_POLL)
        if self.status == "finished":
            self._join(_PATIENCE)

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Have a paused program's own thread run `job`, since torch keeps much of its state per thread."""
        future: Future[T] = Future()
        with self.lock:
            self._jobs.append((job, future))
            self.lock.notify_all()
        return future

    def close(self) -> None:
        """End the program. One that is stuck in C code is left behind, and ends when that returns."""
        with self.lock:
            self.closing = True
            self.lock.notify_all()
        if not self._join(_GRACE):
            with self._gate:
                if self._interruptible:
                    self._interrupt()
            self._join(_PATIENCE)
        if not self.is_current:
            self._stop("finished")
            self._run = None

    def notify(self) -> None:
        for observer in list(self.observers):
            observer()

    def rest(self) -> None:
        """The program calls this to pause."""
        with self.lock:
            if not self.closing:
                self._stop("paused")
            while self._jobs or (self.status == "paused" and not self.closing):
                if self._jobs:
                    _fulfil(*self._jobs.popleft())
                else:
                    self.lock.wait()

    def allow_interruption(self, allowed: bool) -> None:
        """The program says whether it is in the user's code, and not in our setting up or tearing down."""
        with self._gate:
            self._interruptible = allowed

    def _main(self) -> None:
        __tracebackhide__ = True
        run, self._run = self._run, None
        try:
            self.result = run and self.context.copy().run(run)
        except BaseException as error:
            if not self.closing:
                self.error, self.failure = error, traceback.format_exception_only(error)[0].strip()
        finally:
            del run
            self._stop("finished")

    def _stop(self, status: Status) -> None:
        with self.lock:
            if self.status != "finished":
                self.status = status
                if status == "finished":
                    self.ending = "raised" if self.failure else "closed" if self.closing else "finished"
                self._stops += 1
                self.lock.notify_all()
                self.notify()

    def _join(self, seconds: float) -> bool:
        if self._thread is None or self.is_current:
            return True
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _interrupt(self) -> None:
        # It must never be taken back. Python 3.11 would then loop for ever under any profiler or debugger.
        assert self._thread is not None and self._thread.ident is not None
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(self._thread.ident), ctypes.py_object(Closed)
        )


def _fulfil(job: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(job())
    except Exception as error:
        # Its frames would lead back into the program, and keep that program's tensors alive.
        future.set_exception(error.with_traceback(None))

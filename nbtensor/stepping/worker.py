"""The thread of a live program. The program pauses it, and other threads resume or close it."""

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

#: How long `close` waits for the program to stop at its next torch call, before it interrupts it.
_SECONDS_TO_STOP = 0.25
#: How long to wait for the thread to exit, once the program has ended or been interrupted.
_SECONDS_TO_EXIT = 2.0
#: Waits are cut this short because, on Windows, Ctrl-C does not interrupt one with no timeout.
_POLL_SECONDS = 0.1


class Closed(BaseException):
    """Raised in the program of a session that was closed. `except Exception` does not catch it."""


class Worker:
    """The thread starts at the first `resume`. A paused program stays paused while `lock` is held."""

    def __init__(self, run: Callable[[], Any]) -> None:
        self.lock = threading.Condition()
        self.status: Status = "paused"
        self.closing = False
        self.result: Any = None
        self.error: BaseException | None = None
        #: How it ended, and the last line of its traceback. These stay after `error` is raised and cleared.
        self.ending: Literal["finished", "raised", "closed"] | None = None
        self.failure = ""
        #: Called, on any thread, when the status has changed.
        self.observers: list[Callable[[], None]] = []
        # The program runs in the caller's context variables, so that it prints under the caller's cell.
        self.context = contextvars.copy_context()
        #: How many callers are blocked until it pauses, and will raise its exception themselves.
        self.waiters = 0
        self._run: Callable[[], Any] | None = run
        self._thread: threading.Thread | None = None
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._stop_count = 0
        self._interruptible = False
        # Guards `_interruptible`. `lock` is entered in Python code, where an interrupt could leave it held.
        self._interrupt_lock = threading.Lock()

    @property
    def is_current(self) -> bool:
        return self._thread is threading.current_thread()

    def resume(self) -> int:
        """Let the program run. Returns how often it has stopped so far, to pass to `wait`."""
        with self.lock:
            if self.status == "paused" and not self.closing:
                self.status = "running"
                if self._thread is None:
                    self._thread = threading.Thread(target=self._main, name="nbtensor live", daemon=True)
                    self._thread.start()
                self.lock.notify_all()
                self.notify()
            return self._stop_count

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Wrap a wait in this, so that Ctrl-C closes the program. Python raises it in the waiting thread."""
        self.waiters += 1
        try:
            yield
        except KeyboardInterrupt:
            self.close()
            raise
        finally:
            self.waiters -= 1

    def wait(self, stop_count: int) -> None:
        """Block until the program has paused since the `resume` that returned this count, or has ended."""
        with self.lock:
            while self._stop_count == stop_count and self.status != "finished":
                self.lock.wait(_POLL_SECONDS)
        if self.status == "finished":
            self._join(_SECONDS_TO_EXIT)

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
        if not self._join(_SECONDS_TO_STOP):
            with self._interrupt_lock:
                if self._interruptible:
                    self._interrupt()
            self._join(_SECONDS_TO_EXIT)
        if not self.is_current:
            self._stop("finished")
            self._run = None

    def notify(self) -> None:
        for observer in list(self.observers):
            observer()

    def pause(self) -> None:
        """The program calls this. It runs submitted jobs until it is resumed or closed."""
        with self.lock:
            if not self.closing:
                self._stop("paused")
            while self._jobs or (self.status == "paused" and not self.closing):
                if self._jobs:
                    _run_job(*self._jobs.popleft())
                else:
                    self.lock.wait()

    def allow_interruption(self, allowed: bool) -> None:
        """Allow it only in the user's code. An interrupt in our own cleanup would leave torch patched."""
        with self._interrupt_lock:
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
                self._stop_count += 1
                self.lock.notify_all()
                self.notify()

    def _join(self, seconds: float) -> bool:
        if self._thread is None or self.is_current:
            return True
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _interrupt(self) -> None:
        # Raise `Closed` in the thread. Never cancel this: Python 3.11 would then hang under a profiler.
        assert self._thread is not None and self._thread.ident is not None
        thread_id = ctypes.c_ulong(self._thread.ident)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(Closed))


def _run_job(job: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(job())
    except Exception as error:
        # Drop the traceback. Its frames would keep the program's tensors alive.
        future.set_exception(error.with_traceback(None))

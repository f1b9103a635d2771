"""Ctrl-C raises KeyboardInterrupt between any two calls of the main thread. These make that harmless."""

import operator
import sys
import threading
from _thread import allocate_lock, start_new_thread
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ContextDecorator, contextmanager
from functools import partial, wraps
from typing import Any, Generic, ParamSpec, TypeVar, cast
from weakref import ref

P = ParamSpec("P")
T = TypeVar("T")


def always_exits(is_open: Callable[[Any], bool]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorates an `__exit__`, which is then called again if it or `__enter__` was interrupted.

    No `try` can do this, since an interrupt may come before the method's first line. So `__exit__` must be
    safe to call twice, and after any part of `__enter__`. `is_open` says whether the block has begun.
    """
    return lambda method: cast(Any, _AlwaysExits(method, is_open))


class _AlwaysExits:
    """A `with` statement looks `__exit__` up before it enters, and drops it however the block ends."""

    def __init__(self, method: Callable[..., Any], is_open: Callable[[Any], bool]) -> None:
        self._method, self._is_open = method, is_open

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self._method
        method = partial(self._method, instance)
        if self._is_open(instance):  # so this look-up is not by the `with` statement that began the block
            return method
        on_drop: list[object] = []

        def call(*error: object) -> Any:
            __tracebackhide__ = True
            result = method(*error)
            on_drop.clear()
            return result

        bound = partial(call)  # a traceback would keep `call` itself alive
        on_drop.append(ref(bound, lambda _: method(KeyboardInterrupt, KeyboardInterrupt(), None)))
        return bound


class Block(ContextDecorator, Generic[T]):
    """What a function that is decorated with `context_manager` returns."""

    def __init__(self, make: Callable[[], AbstractContextManager[T]]) -> None:
        self._make, self._inner = make, make()

    def _recreate_cm(self) -> "Block[T]":
        return Block(self._make)

    def __enter__(self) -> T:
        __tracebackhide__ = True
        return self._inner.__enter__()

    @always_exits(is_open=lambda _: False)
    def __exit__(self, *error: Any) -> bool | None:
        __tracebackhide__ = True
        return self._inner.__exit__(*error)


def context_manager(function: Callable[P, Iterator[T]]) -> Callable[P, Block[T]]:
    """As `contextlib.contextmanager`, whose generator an interrupt can leave without its clean-up."""
    make = contextmanager(function)
    return wraps(function)(lambda *args, **kwargs: Block(partial(make, *args, **kwargs)))


def c_context(make: Callable[[], Any]) -> Callable[[], Any]:
    """For a function that gives a context manager written in C, such as a lock.

    From Python 3.14, Ctrl-C can come between such an `__enter__` and its block, which then never exits.
    """
    return (lambda: _CBlock(make())) if sys.version_info >= (3, 14) else make


class _CBlock:
    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self._exits: list[Callable[[], object]] = []

    def __enter__(self) -> None:
        # One call into C both enters and notes it, so that no interrupt can come in between.
        leave = partial(self._inner.__exit__, None, None, None)
        list(map(operator.call, [self._inner.__enter__, partial(self._exits.append, leave)]))

    @always_exits(is_open=lambda _: False)
    def __exit__(self, *_: object) -> None:
        list(map(operator.call, [*self._exits, self._exits.clear]))


def run_uninterrupted(work: Callable[[threading.Event], None], lock: threading.Lock) -> None:
    """Do `work` under the lock, where no signal can stop it halfway: on another thread than the main one.

    An interrupt sets the event. `work` must then return at its next safe point, and the interrupt goes on.
    """
    stop, done, errors = threading.Event(), allocate_lock(), []

    def run() -> None:
        try:
            with lock:
                work(stop)
        except BaseException as error:
            errors.append(error)
        finally:
            done.release()

    done.acquire()
    try:
        if threading.get_ident() != threading.main_thread().ident or not _start_thread(run):
            run()
        done.acquire()
    except BaseException:
        stop.set()
        with lock:
            raise
    if errors:
        raise errors.pop()


def _start_thread(run: Callable[[], None]) -> bool:
    """False while Python exits. `threading.Thread` would take locks that a caller in `__del__` may hold."""
    try:
        return not sys.is_finalizing() and bool(start_new_thread(run, ()))
    except RuntimeError:
        return False

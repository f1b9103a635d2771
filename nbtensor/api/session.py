"""A live session: a program that is really stopped between two steps."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from nbtensor.api.block_tape import BlockTape, checked_limits
from nbtensor.api.notebook import jupyter
from nbtensor.api.tape import Tape
from nbtensor.capture import Recorder, is_users_file
from nbtensor.common.convert import as_tensor
from nbtensor.common.torch_state import unobserved
from nbtensor.recording import Step, Value
from nbtensor.stepping.breakpoints import NON_FINITE, Condition, makes_non_finite
from nbtensor.stepping.program import Code, LiveProgram
from nbtensor.stepping.span import NO_LIMIT
from nbtensor.stepping.stepper import BreakpointList
from nbtensor.stepping.value_edits import Change
from nbtensor.stepping.window import Window
from nbtensor.view.options import whole_number

if TYPE_CHECKING:
    from ipywidgets import DOMWidget  # type: ignore[import-untyped]

Key = Tensor | str | Value

_PHASES = ("forward", "backward")


def live(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Session:
    """A session that will run `fn(*args, **kwargs)` a step at a time. Nothing of it has run yet.

    Its tape keeps the newest turns of a loop, within the keywords `max_ops` and `max_bytes`. If `fn` itself
    takes such a keyword, as it does with `**kwargs`, it gets it. Then write `live(lambda: fn(x), max_ops=n)`.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}. Write live(f, x), not live(f(x)).")
    if any(test(fn) for test in (inspect.iscoroutinefunction, inspect.isgeneratorfunction)):
        raise TypeError("fn must be a plain function: calling a generator or async one runs none of it.")
    own = [name for name in ("max_ops", "max_bytes") if name in kwargs and not _takes_keyword(fn, name)]
    max_ops, max_bytes = checked_limits(**{name: kwargs.pop(name) for name in own})
    function = partial(fn, *args, **kwargs)
    return Session(LiveProgram(partial(_new_block, max_bytes), max_ops, function, _code_of(fn)))


class _SessionTape(Tape):
    """It goes on to each recording that the session keeps in place of the last."""

    def __init__(self, window: Window) -> None:
        self._window = window
        self._follow()

    def _follow(self) -> None:
        # Any thread may read this tape, so unlike a block's own it never looks at the program's tensors.
        recorder = self._window.recorder
        super().__init__(recorder.recording, find_value=partial(recorder.value_of, refresh=False))


class Breakpoint:
    """What `break_at` returns."""

    def __init__(self, conditions: BreakpointList, condition: Condition, removed: Callable[[], None]) -> None:
        self._conditions, self._condition, self._removed = conditions, condition, removed

    def remove(self) -> None:
        self._conditions[:] = [other for other in self._conditions if other is not self._condition]
        self._removed()

    def __repr__(self) -> str:
        return f"<Breakpoint: {self._condition}>"


class Session:
    """Made by `nbtensor.live` or `%%tape --live`. It displays as a viewer whose buttons run the program."""

    def __init__(self, program: LiveProgram) -> None:
        self._program, self._worker = program, program.worker
        self._tape = _SessionTape(program.window)
        program.stepper.drop_observers.append(self._tape._follow)
        if sys.modules.get("IPython"):
            jupyter().track_worker(program.worker)

    @property
    def tape(self) -> Tape:
        """What has happened so far. Past `max_ops` or `max_bytes` it has the newest turns, and says so."""
        return self._tape

    @property
    def finished(self) -> bool:
        """Whether the program has returned, raised or been closed."""
        return self._program.finished

    @property
    def result(self) -> Any:
        """What the program returned; None until it has."""
        return self._worker.result

    def step(self) -> Step | None:
        """Run one step, and return it with nothing after it run. None means that the program has ended."""
        __tracebackhide__ = True
        return self._program.advance(stepping=True)

    def resume(self) -> Step | None:
        """Run on to a breakpoint and return its step, or to the end and return None."""
        __tracebackhide__ = True
        return self._program.advance(stepping=False)

    def break_at(
        self,
        op: str | None = None,
        *,
        phase: str | None = None,
        line: int | None = None,
        module: str | nn.Module | None = None,
        when: Callable[[Step], object] | str | None = None,
    ) -> Breakpoint:
        """Pause after each step that matches all that is given.

        `op` is an op's name, and `module` a module or its path, which takes in the modules inside it.
        A `line` that starts a backward pass, such as `loss.backward()`, has the first step of that pass.
        `when` is a function of the step, or "nonfinite" for a step that makes a NaN or an infinity.
        An infinity that the program wrote on purpose, as in a mask, does not count.
        """
        if not isinstance(op, str | None):
            raise TypeError(f'op must be the name of an op, such as "relu", not {type(op).__name__}.')
        if not isinstance(module, str | nn.Module | None):
            raise TypeError(f"module must be a module or its path, not {type(module).__name__}.")
        if phase is not None and str(phase).lower() not in _PHASES:
            raise ValueError(f'phase must be "forward" or "backward", not {phase!r}.')
        if when == NON_FINITE:
            when = makes_non_finite
        if not (when is None or callable(when)):
            raise TypeError(f'when must be a function of a step, or "{NON_FINITE}", not {when!r}.')
        if all(given is None for given in (op, phase, line, module, when)):
            raise TypeError("break_at needs at least one of op, phase, line, module and when.")
        paths = None
        if isinstance(module, nn.Module):
            paths, module = partial(_paths_of, self._program.window, module), None
        line = None if line is None else whole_number("line", line, 1)
        code = self._program.code
        file = code[0] if code and line in code[1] else None
        condition = Condition(op, phase and phase.lower(), line, file, module, None, when, paths)  # type: ignore[arg-type]
        self._program.add_breakpoint(condition)
        return Breakpoint(self._program.breakpoints, condition, self._worker.notify)

    def set_value(self, key: Key, new: Any) -> None:
        """Replace the result just made, before the program gets it. Its gradient passes straight through."""
        value = self._find(key)
        self._program.edit_value(value, _constant(f"The new value of `{value.name}`", new, value))

    def set_grad(self, key: Key, new: Any) -> None:
        """Replace a gradient that has not been passed on yet, as a hook on its tensor would, once."""
        value = self._find(key)
        self._program.edit_gradient(value, _constant(f"The new gradient of `{value.name}`", new, value))

    def close(self) -> None:
        """End the program where it is. Its `finally` blocks run, and the tape stays."""
        self._program.close()

    def show(
        self, *, depth: int | None = None, tab: str | None = None, precision: int | None = None
    ) -> DOMWidget:
        """The viewer, as an ipywidgets widget. The options are those of `Tape.show`."""
        with unobserved():
            return jupyter().SessionWidget(
                self._program, self._tape, depth=depth, tab=tab, precision=precision
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        step, status = self._program.stepper.step, self._worker.status
        where = f"after {step.phase} {step.op.name}" if step else "before the first op"
        return f"<Session, {status} {where}>" if status == "paused" else f"<Session, {status}>"

    def _repr_mimebundle_(self, **options: Any) -> Any:
        data, metadata = self.show()._repr_mimebundle_(**options) or ({}, {})
        return {**data, "text/plain": repr(self)}, metadata

    def _ipython_display_(self) -> None:
        self.show().display(text=repr(self))

    def _find(self, key: Key) -> Value:
        self._program.require_pause()
        if not isinstance(key, Value):
            return self._tape[key]
        if key.recording is not self._program.recording:
            raise ValueError(f"{key!r} is from another tape, or from steps that this session has dropped.")
        return key


def _constant(label: str, new: Any, value: Value) -> Change:
    with unobserved(), torch.no_grad():
        like = torch.empty((), dtype=value.dtype, device=value.device).expand(value.shape)
        numbers = as_tensor(label, new, like).detach().clone()
    return lambda _: numbers.clone()


def _new_block(max_bytes: int) -> tuple[Recorder, BlockTape]:
    block = BlockTape(NO_LIMIT, max_bytes, passive=True)
    return block._recorder, block


def _takes_keyword(fn: Callable[..., Any], name: str) -> bool:
    try:
        inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn).bind_partial(**{name: None})
    except (TypeError, ValueError):  # the second is for a built-in function, which has no signature
        return False
    return True


def _paths_of(window: Window, module: nn.Module) -> list[str]:
    return window.recorder.calls.paths.all_of(module)


def _code_of(fn: Callable[..., Any]) -> Code | None:
    while isinstance(fn, partial):
        fn = fn.func
    code = getattr(inspect.unwrap(fn.forward if isinstance(fn, nn.Module) else fn), "__code__", None)
    if code is None or not is_users_file(code.co_filename):
        return None
    last = max((end for _, end, _, _ in code.co_positions() if end), default=code.co_firstlineno)
    return code.co_filename, range(code.co_firstlineno, last + 1)

"""The recorder with a `LightLog`. It stays on through a training loop, and starts afresh after each update.

It leaves out what need not or must not run again. A result of that is an input, and is copied.
"""

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.overrides import _get_current_function_mode_stack

from nbtensor.capture import patches
from nbtensor.capture.functions import Function, describe, written_tensors
from nbtensor.capture.log import BlockEntered
from nbtensor.capture.modes import active_modes, push_mode, replace_mode
from nbtensor.capture.recorder import MAX_OPS, Args, Kwargs, Recorder
from nbtensor.capture.tracker import is_parameter
from nbtensor.common.interrupts import context_manager
from nbtensor.common.nests import leaves
from nbtensor.common.torch_state import is_transforming, storage_of, torch_function_off
from nbtensor.copies.bits import is_wrapper
from nbtensor.names.frames import is_users
from nbtensor.names.off_tape import entrance
from nbtensor.names.syntax import Places
from nbtensor.step_log.call_log import LightLog, views

#: A tensor of more bytes that is only indexed is taken for a data set, and is not copied.
_DATA_SET_BYTES = 2**20
_ZERO_GRAD = ("zero_", "_foreach_zero_", "requires_grad_", "detach_")
_LOADING = "enumerate(DataLoader)"
_PARALLEL = ("torch.distributed.", "torch.nn.parallel.")
#: Functions that pass their tensors on unchanged, so as to run hooks in the backward pass.
_HOOK_FUNCTIONS = ("RegisterPostBackwardFunction", "_DDPSink", "backward_hook")


class LightRecorder(Recorder):
    """`on_write` is given the parameters that a call is about to write to after a backward pass. It says
    whether that is the update.
    """

    calls: LightLog

    def __init__(self, max_bytes: int, on_write: Callable[[list[Tensor]], bool]) -> None:
        super().__init__(MAX_OPS, max_bytes, passive=True)
        self._max_bytes, self._on_write, self._places = max_bytes, on_write, Places()
        #: Set this where the memory of parameters may be freed during a step, as FSDP2 does.
        self.copies_parameters = False
        #: The profiler's record of the `DataLoader` call that is running.
        self._loading: object = None
        self._is_off = False
        self.restart()
        _recorders.add(self)

    @property
    def is_whole(self) -> bool:
        """Whether the log has all of its calls, and their inputs fit in `max_bytes`."""
        return not (self._full or self.calls.is_over_budget) and self.calls.bytes_left() >= 0

    def restart(self) -> None:
        block = self.calls.block
        self.use_log(LightLog(self._places, self._max_bytes, not self.copies_parameters))
        self.calls.block, self._full = block, False
        #: The entries that the builder has taken from the log.
        self.entries: list[Any] = []
        if block is not None:
            self.calls.log.append(BlockEntered(self.calls.stack()[-1:], entrance(block)))

    def set_paused(self, paused: bool) -> None:
        """While it is paused, as through an optimiser's step, torch does not even hand it calls."""
        if paused:
            replace_mode(self, None)
        elif self.paused and self.is_recording:
            self._push()
        self.paused = paused

    def detach(self) -> None:
        """See no more calls, but keep the log."""
        self._detach(self)

    def stop(self, error: BaseException | None) -> None:
        self._detach(self)
        self.calls.block = None
        self.restart()

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        __tracebackhide__ = True
        function, kwargs = describe(func), kwargs or {}
        if function.role == "profile":
            return self._follow_loader(func, args, kwargs)
        if function.role == "query" or self.paused or self._loading is not None or self._is_off:
            if function.prints and self.calls.op_count and not self._full:
                self.calls.log_printed(function.prints, args[0])
            return func(*args, **kwargs)
        if not self.calls.op_count and function.role in ("get_grad", "set_grad"):  # as in `zero_grad`
            return func(*args, **kwargs)
        if self._inside is not None or is_transforming():
            return super().__torch_function__(func, types, args, kwargs)
        with torch_function_off():
            written = [args[0]] if function.role == "set_data" else written_tensors(function, args, kwargs)
            is_logged = not (written and self._before_writes(written)) and self._is_logged(
                function, args, kwargs
            )
        if not is_logged:
            result = func(*args, **kwargs)
            self.calls.after_unlogged_writes(written)
            return result
        if function.role == "backward":
            with self.calls.hook_edits.around_pass():
                return super().__torch_function__(func, types, args, kwargs)
        result = super().__torch_function__(func, types, args, kwargs)
        if function.role == "hook":
            with torch_function_off():
                if (state := self.tracker.known_state(args[0])) is not None:
                    self.calls.hook_edits.watch_tensor(args[0], state)
        return result

    def on_module(self, module: nn.Module, run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        if self._loading is not None or self._is_off:
            return run()
        if not (self.paused or torch.is_grad_enabled() or self.calls.scope or self._inside):
            # An evaluation between two steps could fill the log, and is no part of either.
            if not self.calls.has_graph:
                self.restart()
            with self._suspended():
                return run()
        is_compiled = "_orig_mod" in module._modules and not self.copies_parameters
        if is_compiled and not (self.paused or self._full or self._inside) and (given := _arguments(run)):
            return self._call_compiled(module, *given, run)
        return super().on_module(module, run)

    def on_opaque(self, function: Function, args: Args, kwargs: Kwargs, run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        if self._loading is not None or self._is_off:
            return run()
        if function.name in _HOOK_FUNCTIONS:
            function = Function("view_as", "torch.Tensor.view_as", "torch", views)
            args, kwargs = tuple(arg for arg in args if isinstance(arg, Tensor)), {}
        return super().on_opaque(function, args, kwargs, run)

    def _call_compiled(self, module: nn.Module, args: Args, kwargs: Kwargs, run: Callable[[], Any]) -> Any:
        """Let a compiled module run compiled, and log one op that calls the module behind it."""
        __tracebackhide__ = True
        if self.calls.paths.of_module(module) is None:
            self._find_model(module)
        plain: Any = module._orig_mod
        plain = plain.module if isinstance(plain, nn.parallel.DistributedDataParallel) else plain
        function = Function(type(plain).__name__, "", "custom", partial(_call_module, plain), random=True)

        def run_compiled() -> Any:
            with self._suspended():
                return run()

        given = (args, kwargs, [*plain.parameters(), *plain.buffers()])
        return self._record_op(function, run_compiled, given, {}, opaque=True)

    def _add_reached_inputs(self, args: Args, kwargs: Kwargs) -> None:
        """Buffers count too. The replay of a custom function would else read them as the step left them."""
        with torch_function_off():
            for tensor in leaves((args, kwargs), Tensor):
                if (
                    self._inside is not None
                    and self.calls.paths.of_tensor(tensor)
                    and not self.tracker.find(tensor)
                ):
                    self.calls.state_of(tensor)
        super()._add_reached_inputs(args, kwargs)

    def _before_writes(self, written: list[Tensor]) -> bool:
        """Returns whether the call is part of an update by hand. The log then begins after it."""
        calls = self.calls
        held = [parameter for tensor in written for _, parameter in calls.held.get(storage_of(tensor), ())]
        parameters = held + list(filter(is_parameter, written))
        if parameters and (self._on_write(parameters) if calls.has_pass else not calls.has_graph):
            self.restart()
            return True
        calls.before_writes(written)
        return False

    def _is_logged(self, function: Function, args: Args, kwargs: Kwargs) -> bool:
        if (self._full or self.calls.is_over_budget) and not self.calls.has_graph:
            self.restart()
        calls, tensors = self.calls, leaves((args, kwargs), Tensor)
        if torch.is_inference_mode_enabled() or function.call is None or any(map(is_wrapper, tensors)):
            return False
        if function.role == "backward":
            calls.has_pass = True
            for root in leaves(args[0], Tensor):
                calls.copy_now(root)
        elif function.name == "numpy":
            calls.copy_now(args[0])
        elif function.name in _ZERO_GRAD and not calls.has_pass:
            return any(map(calls.tracker.find, tensors))  # else `zero_grad` would have each gradient copied
        elif (
            function.picks is not None
            and len(args) > function.picks
            and self._is_data_set(args[function.picks])
        ):
            return False
        if function.role != "backward" and _is_called_by_parallel_code():
            return torch.is_grad_enabled() and any(t.requires_grad and not t.is_leaf for t in tensors)
        return True

    def _is_data_set(self, source: object) -> bool:
        if not isinstance(source, Tensor) or is_parameter(source) or source.requires_grad:
            return False
        return source.numel() * source.itemsize > _DATA_SET_BYTES and not self.tracker.find(source)

    def _follow_loader(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """A `DataLoader` makes each batch inside a profiler record. The batch is an input."""
        result = func(*args, **kwargs)
        if self._loading is None and args and isinstance(args[0], str) and args[0].startswith(_LOADING):
            self._loading = result
        elif args and args[0] is self._loading:
            self._loading = None
        return result

    @context_manager
    def _suspended(self) -> Iterator[None]:
        """Unlike a pause, this lets compiled code and torch's fast paths run as they would with no tape."""
        self._detach(self)
        try:
            yield
        finally:
            self._attach(self)
            self.tracker.mark_all_unverified()

    def _attach(self, user: object) -> None:
        patches.acquire(user)
        self._push()

    def _push(self) -> None:
        """Go under the modes of the program's open `with` blocks, each of which will pop the top one."""
        default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)  # it must stay lowest
        above = [mode for mode in _get_current_function_mode_stack() if mode not in (default_device, self)]
        replace_mode(self, None)
        for mode in above:
            replace_mode(mode, None)
        for mode in self, *above:
            push_mode(mode)

    def _give_up(self) -> None:
        self._full = True


def _arguments(run: Any) -> tuple[Args, Kwargs] | None:
    """Those of the module call that `run` makes. None if another tape records it, and so runs it eagerly."""
    return (run.args[1:], run.keywords) if len(active_modes(Recorder)) == 1 else None


def _call_module(module: nn.Module, args: Args, kwargs: Kwargs, _: list[Tensor]) -> Any:
    return module(*args, **kwargs)


def _is_called_by_parallel_code() -> bool:
    """Whether DDP or FSDP2 made this call for its own ends, as in gathering a parameter."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame):
        module: str = frame.f_globals.get("__name__", "")
        if module.startswith(_PARALLEL) or module == "torch.nn.modules.module":
            return module.startswith(_PARALLEL)
        frame = frame.f_back
    return False


_recorders: weakref.WeakSet[LightRecorder] = weakref.WeakSet()


def _turn_off_in_child() -> None:
    """A `DataLoader`'s worker inherits the mode, and would log for ever."""
    for recorder in _recorders:
        recorder._is_off = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_turn_off_in_child)

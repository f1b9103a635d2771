"""Notes which tensors the code under `stop_recording` reads, so that a replay knows what it cannot redo."""

from typing import Any, Self

from torch import Tensor
from torch.overrides import TorchFunctionMode

from nbtensor.capture.call_log import CallLog
from nbtensor.capture.functions import describe, written_tensors
from nbtensor.capture.log import EventEntry
from nbtensor.capture.modes import push_mode, replace_mode
from nbtensor.common.interrupts import always_exits
from nbtensor.common.nests import leaves
from nbtensor.common.torch_state import is_transforming, storage_of, torch_function_off


class PausedReads(TorchFunctionMode):
    """Logs a "pause" event for each tensor from before the pause, at each expression that leads to a read.

    The event's `detail` is "grad" for a gradient, and else the number of the tensor's storage, as in
    `Value.memory`. That identifies a tensor which comes onto the tape only later. A write has "write "
    before the number.
    """

    def __init__(self, calls: CallLog) -> None:
        self._calls, self._depth = calls, len(calls.stack())
        #: The storages of the tensors that were made during the pause.
        self._made: set[int] = set()
        self._logged: set[tuple[Any, ...]] = set()

    def __enter__(self) -> Self:
        push_mode(self)
        return self

    @always_exits(is_open=lambda _: False)
    def __exit__(self, *_: object) -> None:
        replace_mode(self, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        function = describe(func)
        if function.role == "query" or is_transforming():
            if function.prints:
                self._calls.log_printed(function.prints, args[0])
            return func(*args, **(kwargs or {}))
        with torch_function_off():
            given = leaves((args, kwargs), Tensor)
            storages = set(map(storage_of, given))
            for tensor in given:
                if storage_of(tensor) not in self._made:
                    self._log(tensor, "grad" if function.role in ("get_grad", "backward") else "{}")
            for tensor in written_tensors(function, args, kwargs or {}):
                if storage_of(tensor) not in self._made:
                    self._log(tensor, "write {}")
        result = func(*args, **(kwargs or {}))
        self._made |= set(map(storage_of, leaves(result, Tensor))) - storages - {0}
        return result

    def _log(self, tensor: Tensor, detail: str) -> None:
        """`detail` has `{}` for the number of the storage."""
        calls = self._calls
        # The place is in the frame that holds the `with` statement, and not in a function that it calls.
        stack = calls.stack()[-self._depth :]
        state = calls.state_if_known(tensor)
        if state is not None and state.origin is not None:
            detail = "grad"
        else:
            detail = detail.format(calls.tracker.storage_number(tensor) if storage_of(tensor) else 0)
        if (key := (stack[:1], state, detail)) not in self._logged:
            self._logged.add(key)
            calls.log.append(EventEntry("pause", stack, state, detail))

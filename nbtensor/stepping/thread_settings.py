"""The settings of torch under which a session was started, for its own thread to run under."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from nbtensor.autodiff.overrides import Overrides
from nbtensor.capture import active_modes, patches_suspended, this_thread
from nbtensor.common.torch_state import torch_function_off

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


class ThreadSettings:
    def __init__(self) -> None:
        self._grad, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._autocast = [
            (device, torch.get_autocast_dtype(device), torch.is_autocast_cache_enabled())
            for device in _AUTOCAST_DEVICES
            if torch.is_autocast_enabled(device)
        ]
        self._overrides = active_modes(Overrides)
        self._device = torch.get_default_device()
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        self._nodes_made = torch._C._autograd._get_sequence_nr()
        self._dtype = torch.get_default_dtype()
        #: The default dtype of everybody else, while the program has its own.
        self._displaced: torch.dtype | None = None

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            # Asking makes torch give this thread its count of threads, on which the rounding of sums depends.
            torch.get_num_threads()
            this_thread.inherited_nodes = self._nodes_made
            # Otherwise a pause would hold up the thread that runs every backward pass of a device.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            if self._inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for device, dtype, cache in self._autocast:
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=cache))
            if self._device.type != "cpu":
                stack.enter_context(self._device)
            for overrides in self._overrides:
                stack.enter_context(overrides)
            if self._stream is not None:
                torch.cuda.set_stream(self._stream)
            self._take_dtype()
            stack.callback(self._give_dtype_back)
            yield

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """While the program is paused, the rest of the process has torch as it was."""
        self._give_dtype_back()
        try:
            with patches_suspended():
                yield
        finally:
            self._take_dtype()

    def _take_dtype(self) -> None:
        # The default dtype is one for the whole process, so it is the program's only while that runs.
        if torch.get_default_dtype() != self._dtype:
            self._displaced = torch.get_default_dtype()
            with torch_function_off():
                torch.set_default_dtype(self._dtype)

    def _give_dtype_back(self) -> None:
        self._dtype = torch.get_default_dtype()
        if self._displaced is not None:
            with torch_function_off():
                torch.set_default_dtype(self._displaced)
            self._displaced = None

"""Copies torch's settings, such as grad mode and autocast, from a session's caller to its thread."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from nbtensor.autodiff.overrides import Overrides
from nbtensor.capture import active_modes, patches_suspended, this_thread
from nbtensor.common.devices import autocast_devices
from nbtensor.common.torch_state import accelerator_in_use, torch_function_off


class ThreadSettings:
    def __init__(self) -> None:
        self._grad, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._autocast = [
            (device, torch.get_autocast_dtype(device), torch.is_autocast_cache_enabled())
            for device in autocast_devices()
        ]
        self._overrides = active_modes(Overrides)
        self._device = torch.get_default_device()
        self._stream = torch.accelerator.current_stream() if accelerator_in_use() else None
        self._nodes_made = torch._C._autograd._get_sequence_nr()
        self._dtype = torch.get_default_dtype()
        #: The default dtype to restore when the program pauses, if the program's is different.
        self._outer_dtype: torch.dtype | None = None

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            # This sets the new thread's intra-op thread count. Otherwise sums would round differently.
            torch.get_num_threads()
            this_thread.inherited_nodes = self._nodes_made
            # Run backward on this thread. A pause on a device's own thread would block all other passes.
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
                torch.accelerator.set_stream(self._stream)
            self._set_program_dtype()
            stack.callback(self._restore_outer_dtype)
            yield

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Undo the process-wide changes during a pause, so that they do not affect other cells."""
        self._restore_outer_dtype()
        try:
            with patches_suspended():
                yield
        finally:
            self._set_program_dtype()

    def _set_program_dtype(self) -> None:
        # The default dtype is one for the whole process, so it is the program's only while that runs.
        if torch.get_default_dtype() != self._dtype:
            self._outer_dtype = torch.get_default_dtype()
            with torch_function_off():
                torch.set_default_dtype(self._dtype)

    def _restore_outer_dtype(self) -> None:
        self._dtype = torch.get_default_dtype()
        if self._outer_dtype is not None:
            with torch_function_off():
                torch.set_default_dtype(self._outer_dtype)
            self._outer_dtype = None

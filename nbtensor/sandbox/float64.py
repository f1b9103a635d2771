"""Runs the user's code in double precision, on copies of its tensors.

The CPU stands in for a device that has no float64.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode

from nbtensor.capture import Function, Recorder, active_modes
from nbtensor.common.devices import CPU, default_device, float64_device, has_float64
from nbtensor.common.elements import is_inexact
from nbtensor.common.interrupts import context_manager
from nbtensor.common.nests import leaves, map_leaves
from nbtensor.common.torch_state import torch_function_off
from nbtensor.sandbox.on_copies import CopySubstitution

_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
_CASTS |= {"cfloat": torch.complex64, "chalf": torch.complex32}


def _double(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def double_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to(float64_device(tensor.device)).to(_double(tensor.dtype), copy=True)


@context_manager
def gradient_check_settings() -> Iterator[None]:
    """Autograd on and tapes paused. Gradient overrides stay: they are under test."""
    with ExitStack() as stack:
        for recorder in active_modes(Recorder):
            stack.enter_context(recorder.pause())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def float64_default_device() -> AbstractContextManager[object]:
    return nullcontext() if has_float64(default_device()) else CPU


class _DoubleResults(TorchDispatchMode):
    """For TorchScript, whose calls no function mode sees."""

    _error: Exception | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            with torch_function_off():
                return _with_double_default(func, args, kwargs or {})
        except Exception as error:
            self._error = error
            raise

    def run(self, script: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        try:
            with self:
                return script()
        except RuntimeError as error:  # TorchScript drops the message of an error that came through Python
            if self._error is None:
                raise
            raise self._error from error


def _with_double_default(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a call as if the default dtype were float64. Setting that would set it for every thread."""
    __tracebackhide__ = True
    result = func(*args, **kwargs)
    if not isinstance(result, Tensor) or result.dtype == _double(result.dtype):
        return result
    has_floats = any(is_inexact(tensor.dtype) for tensor in leaves((args, kwargs), Tensor))
    if has_floats or leaves((args, kwargs), torch.dtype):  # then the default has not decided its dtype
        return result
    if func in _device_constructors():  # its arguments may have more digits than its result has kept
        return func(*args, **kwargs | {"dtype": _double(result.dtype)})
    return result.to(_double(result.dtype))


class DoublePrecision(CopySubstitution):
    """The copies are in float64, and so is each tensor that the run makes."""

    def __init__(self) -> None:
        super().__init__()
        self._generators: dict[int, torch.Generator] = {}
        self._accelerator = torch.accelerator.current_accelerator()
        #: The dtypes that the code asked for and did not get.
        self.refused: set[torch.dtype] = set()
        #: The least precise dtype that it computed in all the same.
        self.coarsest = torch.float64

    def copy(self, tensor: Tensor) -> Tensor:
        return double_copy(tensor)

    def moves(self, tensor: Tensor) -> bool:
        return not has_float64(tensor.device)

    def _start_run(self) -> None:
        super()._start_run()
        self._generators.clear()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        name = getattr(func, "__name__", "")
        args, kwargs = self._substituted(args, kwargs)
        if self._accelerator is not None:
            if name == self._accelerator.type and not has_float64(self._accelerator):  # as `x.mps()`
                return args[0]
            args, kwargs = self._on_cpu(name, args, kwargs)
        if name in _CASTS:
            return args[0].to(self._widen(_CASTS[name]), **kwargs)
        if name != "view":  # which takes a dtype to reinterpret the bits
            args, kwargs = map_leaves((args, kwargs), torch.dtype, self._widen)
        # A tensor that no mode saw being made, as by `from_numpy`, may still be float32. Many ops refuse
        # mixed dtypes, so convert it, unless the op writes: the write would go to the converted copy.
        dtypes = {tensor.dtype for tensor in leaves((args, kwargs), Tensor)}
        if narrow := {dtype for dtype in dtypes if dtype != _double(dtype)}:
            self.coarsest = max(self.coarsest, *narrow, key=lambda dtype: torch.finfo(dtype).eps)
            writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            if dtypes & {torch.float64, torch.complex128} and not writes:
                args, kwargs = map_leaves((args, kwargs), Tensor, lambda item: item.to(_double(item.dtype)))
        return _with_double_default(func, args, kwargs)

    def on_opaque(self, function: Function, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        """Autograd converts a custom function's gradients to its inputs' dtypes, but not their devices."""
        __tracebackhide__ = True
        if function.kind == "custom":
            return super().on_opaque(function, args, kwargs, run)
        return _DoubleResults().run(run) if function.is_torchscript else run()

    def _on_cpu(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """The arguments, with the CPU in place of a device that has no float64, however that is given."""

        def moved(device: Any) -> Any:
            return (
                float64_device(torch.device(device)) if type(device) in (str, int, torch.device) else device
            )

        if name == "to" and args[1:]:
            args = args[0], moved(args[1]), *args[2:]
        if "device" in kwargs:
            kwargs = kwargs | {"device": moved(kwargs["device"])}
        return map_leaves((args, kwargs), torch.Generator, self._cpu_generator)

    def _cpu_generator(self, generator: torch.Generator) -> torch.Generator:
        if has_float64(generator.device):
            return generator
        seeded = torch.Generator().manual_seed(generator.initial_seed())
        return self._generators.setdefault(id(generator), seeded)

    def _widen(self, dtype: torch.dtype) -> torch.dtype:
        if dtype != _double(dtype):
            self.refused.add(dtype)
        return _double(dtype)

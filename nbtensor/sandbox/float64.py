"""Runs the user's code in double precision, on copies of its tensors.

The CPU stands in for a device that has no float64.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from nbtensor.capture import Function, Recorder, active_modes
from nbtensor.common.devices import CPU, default_device, float64_device, has_float64
from nbtensor.common.interrupts import context_manager
from nbtensor.common.nests import leaves, map_leaves
from nbtensor.sandbox.new_objects import NewObjects
from nbtensor.sandbox.preserve_state import keep_attributes, preserve_state
from nbtensor.sandbox.substitution import DeepSubstitution

_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
_CASTS |= {"cfloat": torch.complex64, "chalf": torch.complex32}


def _double(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def double_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to(float64_device(tensor.device)).to(_double(tensor.dtype), copy=True)


def refuse_lazy(module: nn.Module) -> None:
    if any(map(nn.parameter.is_lazy, (*module.parameters(False), *module.buffers(False)))):
        name = type(module).__name__
        raise ValueError(f"fn uses a {name} that has no parameters yet. Call it once, then check it.")


@context_manager
def gradient_check_settings() -> Iterator[None]:
    """Autograd on, tapes paused and float64 the default. Gradient overrides stay: they are under test."""
    with ExitStack() as stack:
        for recorder in active_modes(Recorder):
            stack.enter_context(recorder.pause())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if not has_float64(default_device()):
            stack.enter_context(CPU)
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        yield


class DoublePrecision(DeepSubstitution):
    """Substitutes a float64 copy for each tensor that existed before the run."""

    def __init__(self) -> None:
        super().__init__()
        self._objects = NewObjects()
        self._copies: dict[int, Tensor] = {}
        self._generators: dict[int, torch.Generator] = {}
        self._accelerator = torch.accelerator.current_accelerator()
        self._thread = threading.get_ident()
        #: The dtypes that the code asked for and did not get.
        self.refused: set[torch.dtype] = set()
        #: The least precise dtype that it computed in all the same.
        self.coarsest = torch.float64

    @context_manager
    def active(self, exempt: Iterable[Tensor], modules: Iterable[nn.Module] = ()) -> Iterator[None]:
        """One run, on new copies of all tensors but the `exempt` ones.

        It restores the generators, these modules and any other that is called.
        """
        self._copies.clear()
        self._generators.clear()
        with (
            preserve_state(modules),
            self._objects.watching(counted_as_new=exempt),
            self.undo,
            register_module_forward_pre_hook(self._before_module),
            self,
        ):
            yield

    def substitute(self, tensor: Tensor) -> Tensor:
        key = id(tensor)
        if key not in self._copies and self._objects.existed(tensor):
            self._copies[key] = double_copy(tensor).requires_grad_(tensor.requires_grad)
        return self._copies.get(key, tensor)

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
        return func(*args, **kwargs)

    def on_opaque(self, function: Function, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        """Autograd converts a custom function's gradients to its inputs' dtypes, but not their devices."""
        __tracebackhide__ = True
        return super().on_opaque(function, args, kwargs, run) if function.kind == "custom" else run()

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

    def _before_module(self, module: nn.Module, _: object) -> None:
        if threading.get_ident() == self._thread:  # the hook is process-wide
            if isinstance(module, nn.modules.lazy.LazyModuleMixin):
                refuse_lazy(module)
            self.undo.enter_context(keep_attributes([module]))

"""Runs the user's code in double precision, and undoes whatever it does to the world around it."""

import gc
import random
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from nbtensor.capture import Recorder, active_modes
from nbtensor.common.nests import leaves, map_leaves

_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
_CASTS |= {"cfloat": torch.complex64, "chalf": torch.complex32}


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def wide_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to(wide(tensor.dtype), copy=True)


def refuse_lazy(module: nn.Module) -> None:
    if any(map(nn.parameter.is_lazy, (*module.parameters(False), *module.buffers(False)))):
        name = type(module).__name__
        raise ValueError(f"fn uses a {name} that has no parameters yet. Call it once, then check it.")


@contextmanager
def off_the_record() -> Iterator[None]:
    """Autograd on, tapes paused and float64 the default. Gradient overrides stay: they are under test."""
    with ExitStack() as stack:
        for observer in active_modes(Recorder):
            if isinstance(observer, Recorder):
                stack.enter_context(observer.pause())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        yield


class DoublePrecision(TorchFunctionMode):
    """Hands torch a float64 copy in place of each tensor that is older than this mode, except its own."""

    def __init__(self, own: Iterable[Tensor]) -> None:
        # Only age tells a tensor that a function closes over from one that it makes out of a mode's sight,
        # as `from_numpy` and the autograd engine do. Copying the latter would lose writes to it.
        self._older = {id(item): item for item in gc.get_objects() if issubclass(type(item), Tensor)}
        for tensor in own:
            del self._older[id(tensor)]
        self._copies: dict[int, Tensor] = {}
        self._undo = ExitStack()
        self._thread = threading.get_ident()
        #: The dtypes that the code asked for and did not get.
        self.refused: set[torch.dtype] = set()
        #: The coarsest dtype that it computed in all the same.
        self.coarsest = torch.float64

    @contextmanager
    def trial(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """One run, after which random generators and modules are as they were before it."""
        self._copies.clear()
        with self._undo as undo:
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
            for module in modules:
                self._keep_attributes(module)
            undo.enter_context(register_module_forward_pre_hook(self._before_module))
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        name = getattr(func, "__name__", "")
        args, kwargs = map_leaves((args, kwargs or {}), Tensor, self._stand_in)
        if name in _CASTS:
            return args[0].to(self._widen(_CASTS[name]), **kwargs)
        if name != "view":  # which takes a dtype to reinterpret the bits
            args, kwargs = map_leaves((args, kwargs), torch.dtype, self._widen)
        if (generator := kwargs.get("generator")) is not None:
            self._undo.callback(generator.set_state, generator.get_state())
        dtypes = {tensor.dtype for tensor in leaves((args, kwargs), Tensor)}
        if narrow := {dtype for dtype in dtypes if dtype != wide(dtype)}:
            self.coarsest = max(self.coarsest, *narrow, key=lambda dtype: torch.finfo(dtype).eps)
            writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            if dtypes & {torch.float64, torch.complex128} and not writes:
                args, kwargs = map_leaves(
                    (args, kwargs), Tensor, lambda tensor: tensor.to(wide(tensor.dtype))
                )
        return func(*args, **kwargs)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        key = id(tensor)
        if key in self._older and key not in self._copies:
            self._copies[key] = wide_copy(tensor).requires_grad_(tensor.requires_grad)
        return self._copies.get(key, tensor)

    def _widen(self, dtype: torch.dtype) -> torch.dtype:
        if dtype != wide(dtype):
            self.refused.add(dtype)
        return wide(dtype)

    def _before_module(self, module: nn.Module, _: object) -> None:
        if threading.get_ident() == self._thread:
            if isinstance(module, nn.modules.lazy.LazyModuleMixin):
                refuse_lazy(module)
            self._keep_attributes(module)

    def _keep_attributes(self, module: nn.Module) -> None:
        """Copies absorb writes to a buffer, but not `self.mean = ...`."""
        for attributes in vars(module), module._buffers:
            if isinstance(attributes, dict):  # a scripted module's buffers are not
                self._undo.callback(_restore, attributes, dict(attributes))


def _restore(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(before)

"""Patches on torch for the calls that a function mode does not see, applied while any of our modes is active.

Those are modules, `autograd.Function`, TorchScript, `torch.func` and `nn.Parameter`. A patch passes the call
to each `Observer` among the calling thread's modes, and so does nothing on a thread that has no tape.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial, wraps
from typing import Any, Self

import torch
from torch import nn
from torch._functorch import apis, eager_transforms
from torch.autograd import Function as AutogradFunction
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import TorchFunctionMode, handle_torch_function
from torch.utils import checkpoint

from nbtensor.capture.functions import Function
from nbtensor.capture.modes import active_modes, push_mode, replace_mode, under_modes
from nbtensor.common import torch_versions
from nbtensor.common.c_methods import ClassMethod, class_method_patches
from nbtensor.common.interrupts import always_exits, context_manager
from nbtensor.common.patching import Patch, Patches
from nbtensor.common.torch_state import torch_function_off

_TORCHS_BACKWARD = torch.autograd.backward
_OP_NAMES = {"CheckpointFunction": "checkpoint", "BackwardHookFunction": "backward_hook"}


class Observer:
    """A function mode that is also given the patched calls. It calls `run` once, and returns its result."""

    def on_module(self, module: nn.Module, run: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def on_opaque(self, function: Function, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def on_swap(self, tensor: torch.Tensor) -> None:
        """Torch is about to swap this tensor's contents, and will refuse if it has a weak reference."""
        raise NotImplementedError


class CheckpointSafeMode(TorchFunctionMode):
    """A mode that must also hold when a checkpoint runs its function again, during the backward pass."""

    def __enter__(self) -> Self:
        acquire(self)
        push_mode(self)
        return self

    @always_exits(is_open=lambda self: self in active_modes(CheckpointSafeMode))
    def __exit__(self, *_: object) -> None:
        replace_mode(self, None)
        release(self)


def as_one_op(function: Function, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
    """Call `run`, which the active tapes record as one op with these arguments."""
    __tracebackhide__ = True
    for observer in active_modes(Observer):
        run = partial(observer.on_opaque, function, args, kwargs, run)
    return run()


def _module_call(original: Callable[..., Any]) -> Any:
    # Torch's global module hooks miss KeyboardInterrupt, leave state behind, and make compiled modules warn.
    @wraps(original)
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        run = partial(original, module, *args, **kwargs)
        for observer in active_modes(Observer):
            run = partial(observer.on_module, module, run)
        return run()

    return call


def _function_apply(original: ClassMethod) -> ClassMethod:
    def apply(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        name = _OP_NAMES.get(cls.__name__, cls.__name__)
        function = Function(name, f"{cls.__module__}.{cls.__qualname__}", "custom", cls.apply, random=True)
        return as_one_op(function, args, kwargs, partial(original, cls, args, kwargs))

    return apply


def _apply_patches() -> list[Patch]:
    """Patch what lies behind `Function.apply`, so that an alias of it from before the block is seen too."""
    if torch_versions.FUNCTION_APPLY_IS_C:
        return class_method_patches(AutogradFunction.apply, _function_apply)

    def original(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        return super(_SingleLevelFunction, cls).apply(*args, **kwargs)

    replacement = _function_apply(original)

    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return replacement(cls, args, kwargs)

    return [(_SingleLevelFunction, "apply", lambda _: classmethod(apply))]


def _parameter_new(original: Any) -> Any:
    function = Function("Parameter", "torch.nn.Parameter", "torch", nn.Parameter)

    def new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return as_one_op(function, args, kwargs, partial(original, cls, *args, **kwargs))

    return staticmethod(new)


def _script_call(original: Any) -> Any:
    def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        function = Function(script.name, f"torch.jit.{script.name}", "opaque", script, random=True)
        return as_one_op(function, args, kwargs, partial(original.__get__(script), *args, **kwargs))

    return call


def _transform(name: str, original: Callable[..., Any]) -> Any:
    function = Function(name, f"torch.func.{name}", "opaque", original, random=True)

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return as_one_op(function, args, kwargs, partial(original, *args, **kwargs))

    return call


def _reentrant_checkpoint(original: Any) -> Any:
    def forward(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
        __tracebackhide__ = True
        return original(ctx, under_modes(active_modes(CheckpointSafeMode), function), *args)

    return staticmethod(forward)


def _plain_checkpoint(original: Callable[..., Any]) -> Any:
    def generator(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        steps = original(under_modes(active_modes(CheckpointSafeMode), function), *args, **kwargs)
        return _with_hidden_set_up(steps) if torch_versions.CHECKPOINT_SET_UP_RUNS_OPS else steps

    return generator


def _with_hidden_set_up(steps: Iterator[None]) -> Iterator[None]:
    """A checkpoint's generator sets up, yields while the user's function runs, and then cleans up."""
    with torch_function_off():
        next(steps)
    yield
    yield from steps


@wraps(_TORCHS_BACKWARD)
def _backward(*args: Any, **kwargs: Any) -> Any:
    """Hands the call to the modes as later versions do: the outputs first, and all else by keyword."""
    __tracebackhide__ = True
    if not active_modes(Observer):
        return _TORCHS_BACKWARD(*args, **kwargs)
    named = inspect.signature(_TORCHS_BACKWARD).bind(*args, **kwargs).arguments
    for name in "tensors", "grad_tensors", "inputs":
        if isinstance(given := named.get(name), Iterable) and not isinstance(given, torch.Tensor | tuple):
            named[name] = tuple(given)  # it may be a generator, which the mode would use up
    return handle_torch_function(_backward, (), named.pop("tensors"), **named)


def _swap_tensors(original: Callable[..., None]) -> Any:
    @wraps(original)
    def swap(t1: torch.Tensor, t2: torch.Tensor) -> None:
        for observer in active_modes(Observer):
            observer.on_swap(t1)
            observer.on_swap(t2)
        with torch_function_off():
            original(t1, t2)

    return swap


def _compiler_init(original: Callable[..., None]) -> Any:
    @wraps(original)
    def init(*args: Any, **kwargs: Any) -> None:
        _force_eager()
        original(*args, **kwargs)

    return init


_TABLE: list[Patch] = [
    (nn.Module, "_call_impl", _module_call),
    *_apply_patches(),
    (nn.Parameter, "__new__", _parameter_new),
    (checkpoint.CheckpointFunction, "forward", _reentrant_checkpoint),
    (checkpoint, torch_versions.CHECKPOINT_GENERATOR, _plain_checkpoint),
    (torch.utils, "swap_tensors", _swap_tensors),
    (torch._C.ScriptFunction, "__call__", _script_call),
    (torch._C.ScriptMethod, "__call__", _script_call),
    (apis, "vmap_impl", partial(_transform, "vmap")),
    (eager_transforms, "grad_impl", partial(_transform, "grad")),
    (eager_transforms, "grad_and_value_impl", partial(_transform, "grad_and_value")),
    (eager_transforms, "_vjp_with_argnums", partial(_transform, "vjp")),
    (eager_transforms, "_jvp_with_argnums", partial(_transform, "jvp")),
    # Importing the compiler takes seconds, so that is left to a program that calls `torch.compile`.
    (torch._TorchCompileInductorWrapper, "__init__", _compiler_init),
    (torch._TorchCompileWrapper, "__init__", _compiler_init),
]
if not torch_versions.MODES_SEE_BACKWARD:
    _TABLE.append((torch.autograd, "backward", lambda _: _backward))

_patches = Patches(_TABLE)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.users: set[object] = set()


_this_thread = _ThisThread()


def acquire(user: object) -> None:
    _this_thread.users.add(user)
    _patches.acquire((threading.get_ident(), user))
    if "torch._dynamo" in sys.modules:
        _force_eager()


def release(user: object) -> None:
    _this_thread.users.discard(user)
    _patches.release((threading.get_ident(), user))


@context_manager
def patches_suspended() -> Iterator[None]:
    """Release all that this thread has acquired, until the block ends."""
    users = list(_this_thread.users)
    for user in users:
        release(user)
    try:
        yield
    finally:
        for user in users:
            acquire(user)


def _force_eager() -> None:
    """Otherwise `torch.compile` would trace the recorder along with the user's code."""
    with _patches.locked(), torch_function_off():
        from torch._dynamo import eval_frame

        if _patches.users and eval_frame._stance.stance != "force_eager":
            _patches.keep(eval_frame, "_stance")
            torch.compiler.set_stance("force_eager")

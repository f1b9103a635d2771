"""Stand-ins for the few calls that torch hides from a function mode, in place while any of ours is active.

They are process-wide, so they are counted, and they do nothing on a thread whose modes include no tape.
"""

import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, Self

import torch
from torch import nn
from torch._functorch import apis, eager_transforms
from torch.autograd import Function as AutogradFunction
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from nbtensor.capture import modes
from nbtensor.capture.functions import Function

_ABSENT = object()
_SPOKEN = {"CheckpointFunction": "checkpoint", "BackwardHookFunction": "backward_hook"}


class Observer:
    """A function mode that is also told of the calls below. It must call `run` once, and return that."""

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
        acquire()
        modes.push(self)
        return self

    def __exit__(self, *_: object) -> None:
        modes.replace(self, None)
        release()


def as_one_op(function: Function, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
    __tracebackhide__ = True
    for observer in modes.active(Observer):
        run = partial(observer.on_opaque, function, args, kwargs, run)
    return run()


def _module_call(original: Callable[..., Any]) -> Any:
    # Torch's global module hooks miss KeyboardInterrupt, leave residue, and make compiled modules warn.
    @wraps(original)
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        run = partial(original, module, *args, **kwargs)
        for observer in modes.active(Observer):
            run = partial(observer.on_module, module, run)
        return run()

    return call


def _function_apply(_: object) -> Any:
    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        name = _SPOKEN.get(cls.__name__, cls.__name__)
        function = Function(name, f"{cls.__module__}.{cls.__qualname__}", "custom", cls.apply, random=True)
        run = partial(super(_SingleLevelFunction, cls).apply, *args, **kwargs)
        return as_one_op(function, args, kwargs, run)

    return classmethod(apply)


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
        return original(ctx, modes.under(modes.active(CheckpointSafeMode), function), *args)

    return staticmethod(forward)


def _plain_checkpoint(original: Callable[..., Any]) -> Any:
    def generator(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return original(modes.under(modes.active(CheckpointSafeMode), function), *args, **kwargs)

    return generator


def _swap_tensors(original: Callable[..., None]) -> Any:
    @wraps(original)
    def swap(t1: torch.Tensor, t2: torch.Tensor) -> None:
        for observer in modes.active(Observer):
            observer.on_swap(t1)
            observer.on_swap(t2)
        with torch._C.DisableTorchFunction():
            original(t1, t2)

    return swap


def _compiler_init(original: Callable[..., None]) -> Any:
    @wraps(original)
    def init(*args: Any, **kwargs: Any) -> None:
        _force_eager()
        original(*args, **kwargs)

    return init


# Up to torch 2.13, `Function.apply` ends in `super().apply`, where even an alias of it is seen.
_APPLY_OWNER = _SingleLevelFunction if inspect.ismethod(AutogradFunction.apply) else AutogradFunction
_SHADOWS: list[tuple[Any, str, Callable[[Any], Any]]] = [
    (nn.Module, "_call_impl", _module_call),
    (_APPLY_OWNER, "apply", _function_apply),
    (nn.Parameter, "__new__", _parameter_new),
    (checkpoint.CheckpointFunction, "forward", _reentrant_checkpoint),
    (checkpoint, "_checkpoint_without_reentrant_generator", _plain_checkpoint),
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

_lock = threading.RLock()
_users = 0
_eager = ExitStack()
_OWNERS, _NAMES, _MAKERS = zip(*_SHADOWS, strict=True)
_PLACES = [(vars(owner), name) for owner, name, _ in _SHADOWS]
#: What was last found in each shadow's place, and the stand-ins made for those.
_originals: list[Any] = []
_stand_ins: list[Any] = []


class _Held(threading.local):
    count = 0


_held = _Held()


def acquire() -> None:
    global _users
    with _lock:
        _users += 1
        _held.count += 1
        if "torch._dynamo" in sys.modules:
            _force_eager()
        if _users == 1:
            found = [namespace.get(name, _ABSENT) for namespace, name in _PLACES]
            if found != _originals:
                _stand_ins[:] = [make(original) for make, original in zip(_MAKERS, found, strict=True)]
                _originals[:] = found
            list(map(setattr, _OWNERS, _NAMES, _stand_ins))


def release() -> None:
    global _users
    with _lock:
        _users -= 1
        _held.count -= 1
        if _users == 0:
            for owner, name, original in zip(_OWNERS, _NAMES, _originals, strict=True):
                if original is _ABSENT:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)
            if "torch._dynamo" in sys.modules:
                _eager.close()


def set_aside() -> int:
    """Release all that this thread has acquired, and say how much that was."""
    count = _held.count
    for _ in range(count):
        release()
    return count


def take_up(count: int) -> None:
    for _ in range(count):
        acquire()


def _force_eager() -> None:
    """Otherwise the compiler would trace the recorder along with the user's code."""
    with _lock, torch._C.DisableTorchFunction():
        from torch._dynamo import eval_frame

        if _users and eval_frame._stance.stance != "force_eager":
            _eager.enter_context(torch.compiler.set_stance("force_eager"))

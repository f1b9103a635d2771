"""Tells listeners of module calls, backward passes, optimiser steps and loss scaling.

Nothing is put on the model, so it pickles and copies as usual. The patches are process-wide and counted.
They replace none of the attributes that a tape patches, so monitors and tapes may end in any order.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from types import FrameType
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch.amp import grad_scaler
from torch.amp.grad_scaler import GradScaler
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nbtensor.capture import this_thread
from nbtensor.common.patching import Patch, Patches
from nbtensor.common.proofs import Proof, running_code
from nbtensor.common.torch_state import is_transforming, unobserved

Function = TypeVar("Function", bound=Callable[..., Any])

#: The key under which the node of a scaled loss holds its `GradScaler`.
SCALER = "nbtensor.scaler"
_STEP_CODE = Optimizer.profile_hook_step(print).__code__


class Listener(Protocol):
    def on_module(self, module: nn.Module, args: Sequence[Any], run: Callable[[], Any]) -> Any: ...

    def on_pass(self, roots: Sequence[Any], asked: Sequence[Any] | None, run: Callable[[], Any]) -> Any:
        """`asked` is what `autograd.grad` differentiates by, and None for `backward`."""

    def on_optimizer(self, optimizer: Optimizer) -> None:
        """It is about to use the gradients. If it was given a closure, that has returned once."""

    def after_optimizer(self, optimizer: Optimizer) -> None:
        """Its step has returned. This is not called if it raised."""

    def on_scaler_update(self, scaler: GradScaler) -> None: ...


_listeners: tuple[Listener, ...] = ()


def add(listener: Listener) -> None:
    _STEPS.require()
    _SCALING.holds()  # before there are listeners, which would hear the probe
    _add(listener)


def _add(listener: Listener) -> None:
    global _listeners
    with _patches.locked():
        _patches.acquire(listener)
        if not _listeners:
            _patches.undo.append(_remove_optimizer_hooks)
            register_optimizer_step_pre_hook(_optimizer_hook)
            register_optimizer_step_post_hook(_after_optimizer)
        _listeners += (listener,)


def remove(listener: Listener) -> None:
    global _listeners
    with _patches.locked():
        _listeners = tuple(other for other in _listeners if other is not listener)
        _patches.release(listener)


def _remove_optimizer_hooks() -> None:
    """They are found in torch's tables, since an interrupt may have lost their handles."""
    for table in _global_optimizer_pre_hooks, _global_optimizer_post_hooks:
        for key in [key for key, hook in table.items() if hook in (_optimizer_hook, _after_optimizer)]:
            del table[key]


def optimizers_running() -> int:
    """How many `Optimizer.step` calls are on the stack. Hooks would miscount: errors skip the post-hook."""
    frame: FrameType | None = sys._getframe(1)
    count = 0
    while frame is not None:
        count += frame.f_code is _STEP_CODE
        frame = frame.f_back
    return count


def _uncompiled(*, callees: bool) -> Callable[[Function], Function]:
    """Have `torch.compile` skip a function. It would otherwise compile ours too, after a graph break."""

    def mark(function: Function) -> Function:
        actions = eval_frame._FrameAction
        strategy = eval_frame._FrameExecStrategy(actions.SKIP, actions.SKIP if callees else actions.DEFAULT)
        eval_frame.set_code_exec_strategy(function.__code__, strategy)
        return function

    return mark


@_uncompiled(callees=False)
def _call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    # Under `torch.compile`, tell no listener, so that it builds the same graphs as without a monitor.
    __tracebackhide__ = True
    if torch.compiler.is_dynamo_compiling() or eval_frame.get_eval_frame_callback():
        return module._call_impl(*args, **kwargs)
    run = partial(module._call_impl, *args, **kwargs)
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        for listener in _listeners:
            run = partial(listener.on_module, module, args, run)
    return run()


def _run_backward(original: Callable[..., Any]) -> Any:
    @_uncompiled(callees=True)
    def run_backward(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        run = partial(original, roots, *args, **kwargs)
        nested = torch._C._current_graph_task_id() != -1  # a reentrant checkpoint's pass, say
        if not (nested or this_thread.muted or torch.compiler.is_compiling() or is_transforming()):
            for listener in _listeners:
                run = partial(listener.on_pass, roots, None if kwargs["accumulate_grad"] else args[3], run)
        return run()

    return run_backward


@_uncompiled(callees=True)
def _optimizer_hook(optimizer: Optimizer, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    # An inner call is that of a subclass's `super().step()`, or of a wrapper's own optimiser.
    if torch.compiler.is_compiling() or optimizers_running() > 1:
        return None
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _reporting(optimizer, kwargs["closure"])}
    if args[1:] and callable(args[1]):
        return (args[0], _reporting(optimizer, args[1]), *args[2:]), kwargs
    return _report(optimizer)


def _reporting(optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
    """A closure computes the gradients inside `step`, so listeners are told when it first returns."""
    waiting = [optimizer]

    @_uncompiled(callees=False)
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        loss = closure(*args, **kwargs)
        if waiting:
            _report(waiting.pop())
        return loss

    return call


@_uncompiled(callees=True)
def _report(optimizer: Optimizer) -> None:
    __tracebackhide__ = True
    _SCALING.require_if(lambda: any(running_code(grad_scaler.__file__)))
    for listener in _listeners:
        listener.on_optimizer(optimizer)


@_uncompiled(callees=True)
def _after_optimizer(optimizer: Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling() and optimizers_running() == 1:
        for listener in _listeners:
            listener.after_optimizer(optimizer)


def _scale(original: Callable[..., Any]) -> Any:
    @wraps(original)
    @_uncompiled(callees=False)
    def scale(scaler: GradScaler, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if not torch.compiler.is_dynamo_compiling():
            _mark_scaled(scaler, scaled)
        return scaled

    return scale


@_uncompiled(callees=True)
def _mark_scaled(scaler: GradScaler, scaled: Any) -> None:
    with unobserved():
        for loss in scaled if isinstance(scaled, list | tuple) else [scaled]:
            if scaler.is_enabled() and isinstance(loss, Tensor) and loss.grad_fn is not None:
                node: Any = loss.grad_fn
                node.metadata[SCALER] = scaler


def _update(original: Callable[..., None]) -> Any:
    @wraps(original)
    @_uncompiled(callees=True)
    def update(scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            for listener in _listeners:
                listener.on_scaler_update(scaler)

    return update


_TABLE: list[Patch] = [
    # `Module.__call__` calls this attribute if it is set. Module hooks would get compiled and pickled.
    (nn.Module, "_compiled_call_impl", lambda _: _call_module),
    (torch.autograd, "_engine_run_backward", _run_backward),
    (GradScaler, "scale", _scale),
    (GradScaler, "update", _update),
]
_patches = Patches(_TABLE)


class _Probe:
    """Lists what it is told of."""

    def __init__(self, program: Callable[[Tensor], object]) -> None:
        self.heard: set[str] = set()
        _add(self)
        try:
            self.result: Any = program(torch.ones((), requires_grad=True))
        finally:
            remove(self)

    def on_module(self, module: nn.Module, args: Sequence[Any], run: Callable[[], Any]) -> Any:
        self.heard.add("module")
        return run()

    def on_pass(self, roots: Sequence[Any], asked: Sequence[Any] | None, run: Callable[[], Any]) -> Any:
        self.heard.add("backward" if asked is None else f"grad by {len(asked)}")
        return run()

    def on_optimizer(self, optimizer: Optimizer) -> None:
        """This comes by a public hook, which needs no proof."""

    after_optimizer = on_optimizer

    def on_scaler_update(self, scaler: GradScaler) -> None:
        self.heard.add("update")


def _hears_a_step() -> bool:
    def step(x: Tensor) -> None:
        nn.Tanh()(x).backward()
        torch.autograd.grad(x.sin(), x)

    return _Probe(step).heard >= {"module", "backward", "grad by 1"}


def _hears_a_scaler() -> bool:
    def scale(x: Tensor) -> Tensor:
        scaler = GradScaler("cpu")
        scaled = scaler.scale(x)
        scaler.update(new_scale=1.0)
        return scaled

    probe = _Probe(scale)
    return "update" in probe.heard and SCALER in probe.result.grad_fn.metadata


_STEPS = Proof("monitor a model", _hears_a_step)
_SCALING = Proof("monitor a model that is trained with a `GradScaler`", _hears_a_scaler)

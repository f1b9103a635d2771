"""Torch's thread-wide switches and counters, most of which have no public API."""

import operator
import random
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch.overrides import _get_current_function_mode_stack

from nbtensor.common.interrupts import c_context, context_manager
from nbtensor.common.nests import leaves

#: A context in which no function mode, and so no tape, sees torch calls. It costs far less than `unobserved`.
torch_function_off = c_context(torch._C.DisableTorchFunction)
#: A context that undoes an enclosing `torch_function_off`.
torch_function_on = torch._C._EnableTorchFunction
#: A context with no autocast, on any device.
autocast_off = torch._C._DisableAutocast


@context_manager
def unobserved() -> Iterator[None]:
    """Hide nbtensor's own torch calls from function modes, dispatch modes and `torch.func`.

    Otherwise a tape would record them, a FLOP counter would count them, and selective checkpointing would
    save their results as if they were the program's.
    """
    before = torch.is_grad_enabled(), autocast_depth()
    with torch_function_off(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        try:
            yield
        except KeyboardInterrupt as interrupt:
            _finish_blocks(interrupt, *before)
            raise


@context_manager
def restored_on_interrupt() -> Iterator[None]:
    """For code that changes this thread's modes and switches, as a replay does."""
    is_grad_enabled, is_multithreaded = torch.is_grad_enabled(), torch._C._is_multithreading_enabled()
    modes, depth = _get_current_function_mode_stack(), autocast_depth()
    try:
        yield
    except KeyboardInterrupt as interrupt:
        _finish_blocks(interrupt, is_grad_enabled, depth)
        torch._C._set_multithreading_enabled(is_multithreaded)
        while torch._C._len_torch_function_stack():
            torch._C._pop_torch_function_stack()
        for mode in modes:
            torch._C._push_on_torch_function_stack(mode)
        raise


def autocast_depth() -> int:
    """How many `torch.autocast` blocks are open. With one too many, casts of weights are never renewed."""
    # One call into C does both, so that no interrupt can come in between.
    _, depth = map(operator.call, (torch.autocast_increment_nesting, torch.autocast_decrement_nesting))
    return int(depth)


def _finish_blocks(interrupt: KeyboardInterrupt, is_grad_enabled: bool, depth: int) -> None:
    """Ctrl-C can stop `torch.no_grad` or an `ExitStack` as it enters or leaves, so that it undoes nothing."""
    traceback.clear_frames(interrupt.__traceback__)  # this frees torch's guards, which then undo themselves
    with torch_function_off():
        torch._C._set_grad_enabled(is_grad_enabled)
    for _ in range(autocast_depth() - depth):
        torch.autocast_decrement_nesting()


def accelerator_in_use() -> Any:
    """The accelerator's module, such as `torch.cuda`. None until it starts: asking more would start it."""
    if (device := torch.accelerator.current_accelerator()) is None:
        return None
    module = torch.get_device_module(device.type)
    return module if getattr(module, "is_initialized", module.is_available)() else None


def generators_in(arguments: Any) -> list[torch.Generator]:
    """Each generator among a call's arguments, once."""
    return list({id(generator): generator for generator in leaves(arguments, torch.Generator)}.values())


def random_state(
    generators: Sequence[torch.Generator] = (), defaults: Literal["none", "cpu", "all"] = "all"
) -> Tensor:
    """The states of these generators, then of the CPU's default one and each device's, joined as bytes."""
    with unobserved():
        states = [generator.get_state() for generator in generators]
        if defaults != "none":
            states.append(torch.get_rng_state())
        if defaults == "all" and (module := accelerator_in_use()) is not None:
            states += map(module.get_rng_state, range(module.device_count()))
        return states[0] if len(states) == 1 else torch.cat(states)


def set_random_state(state: Tensor, generators: Sequence[torch.Generator] = ()) -> None:
    """Restore all that `random_state` joined, given the same generators or their clones."""
    with unobserved():
        for generator in *generators, torch.default_generator:
            if len(state):
                size = len(generator.get_state())
                generator.set_state(state[:size].clone())
                state = state[size:]
        if len(state):
            module = accelerator_in_use()
            for index, part in enumerate(state.chunk(module.device_count())):
                module.set_rng_state(part.clone(), index)


@context_manager
def keep_rng(*, python_too: bool = True) -> Iterator[None]:
    """Afterwards torch's random generators are as they were, and by default Python's and NumPy's too."""
    with ExitStack() as undo:
        undo.callback(set_random_state, random_state())
        if python_too:
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
        yield


def is_transforming() -> bool:
    """Whether `torch.func` or `torch.jit.trace` is running. The first wraps tensors; the second traces us."""
    return torch._C._are_functorch_transforms_active() or torch._C._is_tracing()


def version_of(tensor: Tensor) -> int | None:
    """Torch's count of in-place writes; None for an inference tensor, which has none."""
    try:
        return tensor._version
    except RuntimeError:
        return None


def storage_of(tensor: Tensor) -> int:
    """A number that is equal for live tensors that share memory; 0 for one with no single block of it."""
    try:
        return torch._C._storage_address(tensor)  # type: ignore[attr-defined,no-any-return]
    except RuntimeError:
        return 0


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of, if any."""
    return tensor._base


def custom_op_named(name: str) -> object | None:
    """What `torch.library.custom_op` made under a name such as "mylib::scale"."""
    return OPDEFS.get(name)

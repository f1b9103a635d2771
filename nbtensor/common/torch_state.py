"""Torch's thread-wide switches and counters, most of which have no public API."""

import random
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from nbtensor.common.interrupts import c_context, context_manager

#: A context in which no function mode, and so no tape, sees torch calls. It costs far less than `unobserved`.
torch_function_off = c_context(torch._C.DisableTorchFunction)
#: A context that undoes an enclosing `torch_function_off`.
torch_function_on = torch._C._EnableTorchFunction


@context_manager
def unobserved() -> Iterator[None]:
    """Hide nbtensor's own torch calls from function modes, dispatch modes and `torch.func`.

    Otherwise a tape would record them, a FLOP counter would count them, and selective checkpointing would
    save their results as if they were the program's.
    """
    with torch_function_off(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        yield


@context_manager
def keep_rng(*, python_too: bool = True) -> Iterator[None]:
    """Afterwards torch's random generators are as they were, and by default Python's and NumPy's too."""
    with ExitStack() as undo:
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        undo.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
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

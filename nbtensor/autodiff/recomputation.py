"""Undoes what a checkpoint's second run changes, when the backward pass is the tape's and not the program's.

A non-reentrant checkpoint runs its function again in each pass. That updates BatchNorm's buffers once more,
and may draw random numbers. Torch refuses a reentrant one in `autograd.grad` before it runs anything.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from nbtensor.capture import muted
from nbtensor.common.interrupts import context_manager
from nbtensor.common.nests import leaves
from nbtensor.common.patching import Patches
from nbtensor.common.proofs import Proof, is_in_checkpoint
from nbtensor.common.torch_state import keep_rng, storage_of, unobserved, version_of

#: Normalisations write to these arguments, although their schemas do not say so.
_RUNNING_STATISTICS = ("running_mean", "running_var")


class _WriteLog(TorchDispatchMode):
    """Adds to `undo` a way back from each write. Muted passes would turn a function mode off."""

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()
        self._undo = undo
        #: The storages that the second runs made. A graph may have saved those, so they stay as they are.
        self._made: set[int] = set()
        self._has_rng = False

    @context_manager
    def around_run(self) -> Iterator[None]:
        if not self._has_rng:
            self._has_rng = True
            self._undo.enter_context(keep_rng())
        with register_module_forward_pre_hook(self._save_attributes), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, parameters = kwargs or {}, func._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        with unobserved():
            for parameter in parameters:
                argument, alias = given.get(parameter.name), parameter.alias_info
                if isinstance(argument, torch.Generator):
                    self._undo.callback(argument.set_state, argument.get_state())
                elif (alias and alias.is_write) or parameter.name in _RUNNING_STATISTICS:
                    for tensor in leaves(argument, Tensor):
                        self._save(tensor)
        result = func(*args, **kwargs)
        self._made |= _storages(result) - _storages(given)
        return result

    def _save(self, tensor: Tensor) -> None:
        if storage_of(tensor) and storage_of(tensor) not in self._made:
            self._undo.callback(_restore, tensor, tensor.detach().clone(), version_of(tensor))

    def _save_attributes(self, module: nn.Module, _: Any) -> None:
        """A module may assign a new tensor to a buffer, or count its calls."""
        if _this_thread.log is self:
            for table in vars(module), module._buffers:
                self._undo.callback(table.update, dict(table))


class _ThisThread(threading.local):
    log: _WriteLog | None = None


_this_thread = _ThisThread()


def _storages(nest: Any) -> set[int]:
    return set(map(storage_of, leaves(nest, Tensor)))


def _restore(tensor: Tensor, numbers: Tensor, version: int | None) -> None:
    with unobserved():
        tensor.data.resize_(numbers.shape).copy_(numbers)
        if version is not None:  # else the program's own pass would refuse the tensor as modified in place
            torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def _logging_writes(original: Any) -> Any:
    """Torch enters `_recomputation_hook` around each second run."""

    @context_manager
    def hook(*args: Any, **kwargs: Any) -> Iterator[None]:
        with original(*args, **kwargs), ExitStack() as stack:
            if _this_thread.log is not None:
                stack.enter_context(_this_thread.log.around_run())
            yield

    return hook


_patches = Patches([(checkpoint, "_recomputation_hook", _logging_writes)])


def _undoes_a_write() -> bool:
    runs, x = torch.zeros(()), torch.ones((), requires_grad=True)
    y = checkpoint.checkpoint(
        lambda x: (runs.add_(1) + x).sin(), x, use_reentrant=False, preserve_rng_state=False
    )
    with muted(), _undoing():
        y.backward()
    return runs.item() == 1


_PROOF = Proof("take a tape's own gradient through a checkpoint", _undoes_a_write)


class _RefuseSecondRuns(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _PROOF.require_if(lambda: is_in_checkpoint(reentrant=False))
        return func(*args, **(kwargs or {}))


def undoing_recomputation() -> AbstractContextManager[object]:
    """Afterwards, all that checkpoints changed by running again in this block's passes is as it was."""
    # A checkpoint imports the compiler, which takes seconds. Until then there is nothing to prove.
    return _undoing() if "torch._dynamo" not in sys.modules or _PROOF.holds() else _RefuseSecondRuns()


@context_manager
def _undoing() -> Iterator[None]:
    with ExitStack() as undo:
        # Otherwise a GPU's checkpoints would run on another thread.
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        undo.callback(_patches.release, undo)
        _patches.acquire(undo)
        undo.callback(setattr, _this_thread, "log", _this_thread.log)
        _this_thread.log = _WriteLog(undo)
        yield

"""Keeps a replay apart from the caller's modes, and from the tensors that the user's functions capture."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode

from nbtensor.capture import AccumulateGrad, describe, nodes_below, push_mode, replace_mode, written_tensors
from nbtensor.common.devices import autocast_devices, default_device
from nbtensor.common.interrupts import context_manager
from nbtensor.common.torch_state import (
    keep_rng,
    restored_on_interrupt,
    storage_of,
    torch_function_on,
    unobserved,
    version_of,
)
from nbtensor.sandbox.preserve_state import keep_attributes
from nbtensor.sandbox.substitution import DeepSubstitution


@context_manager
def isolated(runs_users_code: bool) -> Iterator[None]:
    """Plain torch with no modes. Afterwards the caller's modes and random generators are as they were.

    The user's own code keeps the default device, since it may make tensors without naming one.
    """
    default = default_device()
    with restored_on_interrupt(), ExitStack() as undo:
        for _ in _get_current_function_mode_stack():
            undo.callback(_push_mode, _pop_mode())
        if runs_users_code and default.type not in ("cpu", "meta"):
            undo.enter_context(default)
        if torch._C._len_torch_dispatch_stack():
            undo.enter_context(torch.utils._python_dispatch._disable_current_modes())
        undo.enter_context(torch_function_on())
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        for device in autocast_devices():
            undo.callback(torch.set_autocast_enabled, device, True)
            torch.set_autocast_enabled(device, False)
        undo.enter_context(keep_rng(python_too=runs_users_code))
        yield


@context_manager
def autocast(device: str, dtype: torch.dtype) -> Iterator[None]:
    """Unlike `torch.autocast`, this leaves the cached casts of weights for the next op to use."""
    before = torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, True)
    torch.set_autocast_dtype(device, dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, before)


class ReplaySubstitution(DeepSubstitution):
    """`find` gives the replay's tensor for one that is on the tape. `undo` reverts writes to any other."""

    def __init__(self, find: Callable[[Tensor], Tensor | None]) -> None:
        super().__init__()
        self._find = find
        self._saved: set[tuple[Any, ...]] = set()
        #: Marks, in their metadata, the nodes that `extend_to_backward` has visited.
        self._mark = f"nbtensor replay {id(self)}"

    def substitute(self, tensor: Tensor) -> Tensor:
        return tensor if (found := self._find(tensor)) is None else found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        args, kwargs = self._substituted(args, kwargs)
        with unobserved():
            for tensor in written_tensors(describe(func), args, kwargs):
                self._save(tensor)
        return func(*args, **kwargs)

    def on_module(self, module: nn.Module, run: Callable[[], Any]) -> Any:
        """A module may assign a tensor of the replay to its own attribute, as spectral norm does."""
        __tracebackhide__ = True
        self.undo.enter_context(keep_attributes([module]))
        return run()

    def extend_to_backward(self, outputs: list[Tensor]) -> bool:
        """Turn this mode on in each Python `backward` of the graph, since the engine turns modes off.

        Returns False if the graph reaches one of the user's own leaves, whose `.grad` a pass would change.
        """
        for node in nodes_below(outputs, stop=lambda node: self._mark in node.metadata):
            if isinstance(node, AccumulateGrad):
                if self._find(node.variable) is not None:
                    return False
            elif self._mark not in node.metadata:
                node.metadata[self._mark] = True
                if isinstance(node, torch._C._FunctionBase):
                    # Push a copy. A checkpoint that found this mode active would not enter it again, above
                    # the recorder of its second run.
                    mode = copy.copy(self)
                    node.register_prehook(lambda _, mode=mode: push_mode(mode))
                    node.register_hook(lambda *_, mode=mode: replace_mode(mode, None))
        return True

    def _save(self, tensor: Tensor) -> None:
        if not storage_of(tensor) or tensor.is_nested or is_functorch_wrapped_tensor(tensor):
            return
        place = storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
        if place not in self._saved:
            self._saved.add(place)
            self.undo.callback(_restore, tensor, tensor.data, tensor.detach().clone(), version_of(tensor))


def _restore(tensor: Tensor, memory: Tensor, numbers: Tensor, version: int | None) -> None:
    with unobserved(), torch.inference_mode(memory.is_inference()):
        if 0 not in memory.stride():
            memory.copy_(numbers)
        if version is not None:  # else the user's own graph would refuse the tensor as modified in place
            torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))

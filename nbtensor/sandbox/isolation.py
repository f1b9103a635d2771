"""Runs recorded calls again, away from the caller's modes and the program's own tensors."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode

from nbtensor.capture import CheckpointSafeMode, Function, Observer, describe, push_mode, replace_mode
from nbtensor.common.nests import leaves, map_leaves
from nbtensor.common.torch_state import storage_of, torch_function_off, unobserved, version_of


@contextmanager
def isolated(runs_users_code: bool) -> Iterator[None]:
    """Plain torch with no modes. Afterwards the caller's modes and random generators are as they were."""
    with ExitStack() as undo:
        for _ in _get_current_function_mode_stack():
            undo.callback(_push_mode, _pop_mode())
        if torch._C._len_torch_dispatch_stack():
            undo.enter_context(torch.utils._python_dispatch._disable_current_modes())
        undo.enter_context(torch._C._EnableTorchFunction())
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        for device in "cpu", "cuda":
            undo.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, False)
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        if runs_users_code:
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
        yield


@contextmanager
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


class StandIns(CheckpointSafeMode, Observer):
    """Keeps the user's functions off the tensors that they capture.

    A tensor that is on the tape is exchanged for the replay's own, which `find` gives. Writes to any
    other are taken back by `undo`.
    """

    def __init__(self, find: Callable[[Tensor], Tensor | None], undo: ExitStack) -> None:
        self._find, self._undo = find, undo
        self._saved: set[tuple[Any, ...]] = set()
        self._generators: dict[torch.Generator, torch.Generator] = {}
        self._scripts: dict[Any, Any] = {}
        self._key = f"nbtensor replay {id(self)}"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        args, kwargs = self._exchanged(args, kwargs or {})
        function = describe(func)
        if function.targets is not None:
            written = function.targets(args, kwargs)
        else:
            written = args[:1] if kwargs.get("inplace") is True else kwargs.get("out")
        with unobserved():
            for tensor in leaves(written, Tensor):
                self._save(tensor)
        return func(*args, **kwargs)

    def on_module(self, module: torch.nn.Module, run: Callable[[], Any]) -> Any:
        return run()

    def on_swap(self, tensor: Tensor) -> None:
        """It holds no weak references."""

    def on_opaque(self, function: Function, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        call = function.call
        if isinstance(call, torch._C.ScriptMethod):
            call = self._script(call)
        captures = any(self._find(tensor) is not None for tensor in leaves((args, kwargs), Tensor))
        if call is None or (call is function.call and not captures):
            return run()
        args, kwargs = self._exchanged(args, kwargs)
        return call(*args, **kwargs)

    def guard(self, outputs: list[Tensor]) -> Tensor | None:
        """Extend to each backward written in Python. Returns a leaf of the user's that the graph reaches."""
        with torch_function_off():
            pending: list[Any] = [output.grad_fn for output in outputs]
        while pending:
            node = pending.pop()
            if node is None or self._key in node.metadata:
                continue
            if isinstance(node, torch._C._functions.AccumulateGrad):  # type: ignore[attr-defined]
                if self._find(node.variable) is not None:
                    return node.variable  # type: ignore[no-any-return]
                continue
            node.metadata[self._key] = True
            if isinstance(node, torch._C._FunctionBase):
                # A copy, so that a checkpoint still puts this mode above the tape that it starts.
                twin = copy.copy(self)
                node.register_prehook(lambda _, twin=twin: push_mode(twin))
                node.register_hook(lambda *_, twin=twin: replace_mode(twin, None))
            pending += [below for below, _ in node.next_functions]
        return None

    def _exchanged(self, args: Any, kwargs: dict[str, Any]) -> Any:
        nest = map_leaves(
            (args, kwargs), Tensor, lambda given: given if (own := self._find(given)) is None else own
        )
        return map_leaves(nest, torch.Generator, self._generator)

    def _generator(self, given: torch.Generator) -> torch.Generator:
        if given not in self._generators:
            own = self._generators[given] = given.clone_state()
            self._generators[own] = own
        return self._generators[given]

    def _save(self, tensor: Tensor) -> None:
        if (
            not storage_of(tensor)
            or tensor.is_nested
            or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        ):
            return
        place = storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
        if place not in self._saved:
            self._saved.add(place)
            self._undo.callback(_put_back, tensor, tensor.data, tensor.detach().clone(), version_of(tensor))

    def _script(self, method: Any) -> Any:
        """The same method of a copy of the module. No mode sees inside TorchScript."""
        owner = method.owner
        if owner not in self._scripts:
            with unobserved():
                own = copy.deepcopy(owner)
            pending = [(owner, own)]
            while pending:
                theirs, ours = pending.pop()
                for name, tensor in (
                    *torch._C.ParameterDict(theirs).items(),  # type: ignore[attr-defined]
                    *torch._C.BufferDict(theirs).items(),  # type: ignore[attr-defined]
                ):
                    if isinstance(tensor, Tensor):
                        found = self._find(tensor)
                        with unobserved():
                            ours.setattr(name, tensor.detach().clone() if found is None else found)
                pending += [
                    (inner, ours.getattr(name)) for name, inner in torch._C.ModuleDict(theirs).items()
                ]
            self._scripts[owner] = self._scripts[own] = own
        own = self._scripts[owner]
        return method if own == owner else own._get_method(method.name)


def _put_back(tensor: Tensor, memory: Tensor, numbers: Tensor, version: int | None) -> None:
    with unobserved(), torch.inference_mode(memory.is_inference()):
        if 0 not in memory.stride():
            memory.copy_(numbers)
        if version is not None:  # else the user's own graph would refuse to use the tensor
            torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))

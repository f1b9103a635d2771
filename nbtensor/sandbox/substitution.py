"""Runs a function on understudies for the user's tensors, so that it changes none of them."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from nbtensor.capture import Function, Operands, Recorder, active_modes, describe
from nbtensor.common.nests import leaves
from nbtensor.common.torch_state import torch_function_off, unobserved
from nbtensor.sandbox.isolation import StandIns
from nbtensor.sandbox.preserve_state import STATEFUL, preserve_state

_FROZEN_AT_IMPORT = gc.get_freeze_count()


class TensorSubstitution(StandIns):
    """Sits above a recorder, which so meets only understudies. They go by their originals' names."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(self._understudy, ExitStack())
        self._recorder, self._calls = recorder, recorder.calls
        #: Each original and its understudy, by the former's identity.
        self.cast: dict[int, tuple[Tensor, Tensor]] = {}
        #: The name that each original was given, by its identity.
        self._names: dict[int, str] = {}
        self._older: dict[int, Tensor] = {}

    def imitate(self, tensor: Tensor) -> Tensor:
        """A new tensor to play its part, with no history."""
        raise NotImplementedError

    @contextmanager
    def performing(self) -> Iterator[None]:
        """Records the block on our recorder alone. Afterwards modules and generators are as they were."""
        if gc.get_freeze_count() > _FROZEN_AT_IMPORT:
            raise RuntimeError("gc.freeze() hides tensors that must be kept from change. Call gc.unfreeze().")
        with self._undo as undo:
            for outer in active_modes(Recorder):
                undo.enter_context(outer.pause())
            # Only age tells the user's tensors from those that the engine makes out of a mode's sight.
            older = _instances(Tensor, *STATEFUL)
            self._older = {id(item): item for item in older if isinstance(item, Tensor)}
            undo.callback(self._older.clear)
            undo.enter_context(preserve_state(item for item in older if isinstance(item, STATEFUL)))
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            yield

    def introduce(self, tensor: Tensor, name: str) -> Tensor:
        """The understudy for one of the function's inputs."""
        self._names.setdefault(id(tensor), name)
        understudy = self._understudy(tensor)
        self._name([tensor])
        return tensor if understudy is None else understudy

    def introduce_model(self, module: nn.Module, name: str) -> None:
        with unobserved():
            self._recorder.add_model(module, name)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        function = describe(func)
        if function.name in ("data", "set_data") and is_lazy(args[0]):  # `materialize` does both
            if function.role == "set_data":
                self._enlist(args[0], args[1])
                return None
            with unobserved():
                return func(*args)
        given, named = self._exchanged(args, kwargs or {})
        if function.role != "query":
            self._name(leaves((args, kwargs), Tensor))
        result = func(*given, **named)
        # Or `total += x` would leave an understudy in the user's variable.
        return args[0] if function.targets and args and result is given[0] else result

    def on_module(self, module: nn.Module, run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        if isinstance(module, LazyModuleMixin):
            self._undo.callback(setattr, module, "__class__", type(module))
            members: Any
            for members in module._parameters, module._buffers:
                with unobserved():
                    for name, tensor in members.items():
                        if is_lazy(tensor):
                            kind: Any = type(tensor)
                            members[name] = kind(tensor.requires_grad, tensor.device, tensor.dtype)
                            self._older[id(members[name])] = members[name]
        return run()

    def on_opaque(self, function: Function, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        self._name(leaves((args, kwargs), Tensor))
        return super().on_opaque(function, args, kwargs, run)

    def name_members(self) -> None:
        """A parameter may have been used before its model was called, or where no mode could see."""
        with torch_function_off():
            for tensor, understudy in self.cast.values():
                path = self._calls.paths.of_tensor(tensor)
                if path and self._names.get(id(tensor)) != path[0]:
                    self._recorder.name(understudy, *path)

    def _understudy(self, tensor: Tensor) -> Tensor | None:
        if id(tensor) not in self.cast:
            if id(tensor) not in self._older or is_lazy(tensor):
                return None
            with torch_function_off(), temporarily_clear_interpreter_stack(), torch.inference_mode(False):
                understudy = self._enlist(tensor, self.imitate(tensor))
                if tensor.is_leaf and tensor.grad is not None:
                    understudy.grad = self.imitate(tensor.grad)
        return self.cast[id(tensor)][1]

    def _enlist(self, tensor: Tensor, imitation: Tensor) -> Tensor:
        with torch_function_off(), torch.enable_grad():
            understudy = imitation.requires_grad_(tensor.requires_grad)
            if isinstance(tensor, nn.Parameter):
                understudy = nn.Parameter(imitation.detach(), tensor.requires_grad)
            elif not tensor.is_leaf:  # which may be written to, as a leaf may not
                understudy = understudy.clone()
                self._calls.node_map.start()
        self.cast[id(tensor)] = tensor, understudy
        return understudy

    def _name(self, tensors: list[Tensor]) -> None:
        calls = self._calls
        operands = Operands(calls.block, calls.places)
        for tensor in tensors:
            understudy = self._understudy(tensor)
            if understudy is not None and calls.tracker.known_state(understudy) is None:
                with torch_function_off():
                    state = calls.state_of(understudy)
                    state.hint, state.kind = calls.paths.of_tensor(tensor) or (
                        self._names.get(id(tensor)) or operands.name(tensor),
                        None,
                    )
                self._names[id(tensor)] = state.hint


def _instances(*kinds: type) -> list[Any]:
    everything = gc.get_objects()
    wanted = {kind for kind in set(map(type, everything)) if issubclass(kind, kinds)}
    return [item for item in everything if type(item) in wanted]

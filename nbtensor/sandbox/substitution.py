"""The function mode that gives torch substitutes for the user's tensors, which so stay unchanged."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import BufferDict, ModuleDict, ParameterDict
from torch.overrides import TorchFunctionMode

from nbtensor.capture import CheckpointSafeMode, Function, Observer, check_second_run, check_substitution
from nbtensor.common.nests import leaves, map_leaves
from nbtensor.common.torch_state import unobserved


class TensorSubstitution(TorchFunctionMode):
    """A subclass defines `substitute`, and passes each call's arguments through `_substituted`."""

    def __init__(self) -> None:
        #: Close it after a run, to undo the changes that substitution does not prevent.
        self.undo = ExitStack()

    def substitute(self, tensor: Tensor) -> Tensor:
        """The tensor that torch gets in place of this one. It is the same one if that needs no substitute."""
        raise NotImplementedError

    def _substituted(self, args: Any, kwargs: dict[str, Any] | None) -> Any:
        kwargs = kwargs or {}
        for arg in (*args, *kwargs.values()):
            if issubclass(type(arg), torch.Generator):
                self.undo.callback(arg.set_state, arg.get_state())
        return map_leaves((args, kwargs), Tensor, self.substitute)


class DeepSubstitution(TensorSubstitution, CheckpointSafeMode, Observer):
    """Also covers what a function mode does not see: `autograd.Function`, TorchScript and `torch.func`."""

    def __init__(self) -> None:
        check_substitution()
        super().__init__()
        self._script_copies: dict[Any, Any] = {}

    def _substituted(self, args: Any, kwargs: dict[str, Any] | None) -> Any:
        check_second_run()
        return super()._substituted(args, kwargs)

    def on_module(self, module: nn.Module, run: Callable[[], Any]) -> Any:
        return run()

    def on_swap(self, tensor: Tensor) -> None:
        """There is nothing to do, since this mode holds no weak reference to a tensor."""

    def on_opaque(self, function: Function, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        call = function.call
        if isinstance(call, torch._C.ScriptMethod):
            call = self._method_of_copy(call)
        has_original = any(self.substitute(tensor) is not tensor for tensor in leaves((args, kwargs), Tensor))
        if call is None or (call is function.call and not has_original):
            return run()
        args, kwargs = self._substituted(args, kwargs)
        return call(*args, **kwargs)

    def _method_of_copy(self, method: Any) -> Any:
        """A scripted module reads its tensors in C++. So run a copy of it, which holds their substitutes."""
        owner = method.owner
        if owner not in self._script_copies:
            with unobserved():
                copied = copy.deepcopy(owner)
            self._substitute_members(owner, copied)
            self._script_copies[owner] = self._script_copies[copied] = copied
        copied = self._script_copies[owner]
        return method if copied == owner else copied._get_method(method.name)

    def _substitute_members(self, original: Any, copied: Any) -> None:
        parameters, buffers = ParameterDict(original), BufferDict(original)
        for name, tensor in (*parameters.items(), *buffers.items()):  # type: ignore[attr-defined]
            if isinstance(tensor, Tensor):
                substitute = self.substitute(tensor)
                with unobserved():
                    copied.setattr(name, tensor.detach().clone() if substitute is tensor else substitute)
        for name, child in ModuleDict(original).items():
            self._substitute_members(child, copied.getattr(name))

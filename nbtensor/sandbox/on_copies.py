"""Runs the user's code on copies of the tensors that it had before."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from nbtensor.common.interrupts import context_manager
from nbtensor.sandbox.new_objects import NewObjects
from nbtensor.sandbox.preserve_state import keep_attributes, preserve_state
from nbtensor.sandbox.substitution import DeepSubstitution


def refuse_lazy(module: nn.Module) -> None:
    if any(map(nn.parameter.is_lazy, (*module.parameters(False), *module.buffers(False)))):
        name = type(module).__name__
        raise ValueError(f"fn uses a {name} that has no parameters yet. Call it once, then check it.")


class CopySubstitution(DeepSubstitution):
    """Substitutes a copy for each tensor that existed before the run."""

    def __init__(self) -> None:
        super().__init__()
        self._objects = NewObjects()
        self._copies: dict[int, Tensor] = {}
        self._thread = threading.get_ident()

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.detach().clone()

    def moves(self, tensor: Tensor) -> bool:
        """Whether its copy is on the CPU although it is not."""
        return False

    @context_manager
    def active(self, exempt: Iterable[Tensor], modules: Iterable[nn.Module] = ()) -> Iterator[None]:
        """One run, on new copies of all tensors but the `exempt` ones.

        It restores the generators, these modules and any other that is called.
        """
        self._start_run()
        with (
            preserve_state(modules),
            self._objects.watching(counted_as_new=exempt),
            self.undo,
            register_module_forward_pre_hook(self._before_module),
            self,
        ):
            yield

    def substitute(self, tensor: Tensor) -> Tensor:
        key = id(tensor)
        if key not in self._copies and self._objects.existed(tensor):
            self._copies[key] = self.copy(tensor).requires_grad_(tensor.requires_grad)
        return self._copies.get(key, tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        args, kwargs = self._substituted(args, kwargs)
        return func(*args, **kwargs)

    def _start_run(self) -> None:
        self._copies.clear()

    def _before_module(self, module: nn.Module, _: object) -> None:
        if threading.get_ident() == self._thread:  # the hook is process-wide
            if isinstance(module, nn.modules.lazy.LazyModuleMixin):
                refuse_lazy(module)
            self.undo.enter_context(keep_attributes([module]))

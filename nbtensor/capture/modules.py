"""The paths of the modules that the program calls, and of their parameters and buffers."""

import sys
from typing import Any

from torch import Tensor, nn

from nbtensor.recording.graph import Member, ValueKind

#: A module's tensor, and its path.
Owned = tuple[Tensor, str, ValueKind]


class Paths:
    """Keyed by identity, so each entry holds its module or tensor to keep that identity its own."""

    def __init__(self) -> None:
        self._modules: dict[int, tuple[nn.Module, str]] = {}
        self._roots: dict[str, int] = {}
        self._tensors: dict[int, Owned] = {}

    def of_module(self, module: nn.Module) -> str | None:
        found = self._modules.get(id(module))
        return found and found[1]

    def of_tensor(self, tensor: Tensor) -> tuple[str, ValueKind] | None:
        if id(tensor) not in self._tensors and isinstance(tensor, nn.Parameter):
            for module, path in self._modules.values():  # it may have been put in since
                self._add_tensors(module, path)
        found = self._tensors.get(id(tensor))
        return found and found[1:]

    def add(self, root: nn.Module, name: str) -> tuple[dict[str, Member], list[Owned]]:
        """Learn a model's paths, and give its modules and new tensors. Of two paths, the first counts."""
        if id(root) not in self._modules and next(root.parameters(), None) is not None:
            count = self._roots[name] = self._roots.get(name, 0) + 1
            name += f"#{count}" * (count > 1)  # one variable held two models
        members, new = {}, []
        for path, module in root.named_modules(prefix=name):
            path = path.replace("._orig_mod", "")  # `torch.compile`'s wrapper is not the user's word
            trainable: tuple[str, ...] = ()
            if module._parameters or module._buffers:
                new += self._add_tensors(module, path)
                for tensor in module._parameters.values():
                    if tensor is not None and tensor.requires_grad:
                        trainable += (self._tensors[id(tensor)][1],)
            kind, (_, path) = type(module), self._modules.setdefault(id(module), (module, path))
            file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
            members[path] = Member(kind.__name__, file, module.training, trainable)
        return members, new

    def _add_tensors(self, module: nn.Module, path: str) -> list[Owned]:
        new: list[Owned] = []
        kinds: Any = ("parameter", module._parameters), ("buffer", module._buffers)
        for kind, tensors in kinds:
            for key, tensor in tensors.items():
                if tensor is not None and id(tensor) not in self._tensors:
                    self._tensors[id(tensor)] = owned = tensor, f"{path}.{key}", kind
                    new.append(owned)
        return new

"""The paths of the modules that the program calls, and of their parameters and buffers."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping

from torch import Tensor, nn
from torch._C import DisableTorchFunction

from nbtensor.recording.graph import Member, ValueKind


class Paths:
    """Keyed by identity, so each entry holds its module or tensor to keep that identity its own."""

    def __init__(self) -> None:
        self._modules: dict[int, tuple[nn.Module, str]] = {}
        self._roots: Counter[str] = Counter()
        self._tensors: dict[int, tuple[Tensor, str, ValueKind]] = {}

    def of_module(self, module: nn.Module) -> str | None:
        found = self._modules.get(id(module))
        return found and found[1]

    def of_tensor(self, tensor: Tensor) -> tuple[str, ValueKind] | None:
        if isinstance(tensor, nn.Parameter) and id(tensor) not in self._tensors:
            for module, path in self._modules.values():  # it may have been put in since
                self._add_members(module, path)
        found = self._tensors.get(id(tensor))
        return found and found[1:]

    def add(self, root: nn.Module, name: str) -> Iterator[tuple[Tensor, str, ValueKind]]:
        """Learn a model's paths, and yield its tensors. What has two paths goes by the first."""
        if id(root) not in self._modules and next(root.parameters(), None) is not None:
            self._roots[name] += 1
            name += f"#{self._roots[name]}" * (self._roots[name] > 1)  # one variable held two models
        for path, module in root.named_modules(prefix=name):
            path = path.replace("._orig_mod", "")  # `torch.compile`'s wrapper is not the user's word
            self._modules.setdefault(id(module), (module, path))
            yield from self._add_members(module, path)

    def members(self, root: nn.Module) -> dict[str, Member]:
        """What to record of a model whose paths have been added."""
        members = {}
        with DisableTorchFunction():
            for module in root.modules():
                file = getattr(sys.modules.get(type(module).__module__), "__file__", None) or ""
                own = [tensor for tensor in module._parameters.values() if tensor is not None]
                trainable = tuple(self._tensors[id(tensor)][1] for tensor in own if tensor.requires_grad)
                path = self._modules[id(module)][1]
                members[path] = Member(type(module).__name__, file, module.training, trainable)
        return members

    def _add_members(self, module: nn.Module, path: str) -> list[tuple[Tensor, str, ValueKind]]:
        members: dict[ValueKind, Mapping[str, Tensor | None]] = {
            "parameter": module._parameters,
            "buffer": module._buffers,
        }
        new = [
            (tensor, f"{path}.{key}", kind)
            for kind, tensors in members.items()
            for key, tensor in tensors.items()
            if tensor is not None and id(tensor) not in self._tensors
        ]
        for entry in new:
            self._tensors.setdefault(id(entry[0]), entry)
        return new

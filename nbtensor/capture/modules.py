"""The paths of the modules that the program calls, and of their parameters and buffers."""

from collections.abc import Iterator

from torch import Tensor, nn

from nbtensor.recording.graph import ValueKind


class Paths:
    """Keyed by identity, so each entry holds its module or tensor to keep that identity its own."""

    def __init__(self) -> None:
        self._modules: dict[int, tuple[nn.Module, str]] = {}
        self._tensors: dict[int, tuple[Tensor, str, ValueKind]] = {}

    def of_module(self, module: nn.Module) -> str | None:
        found = self._modules.get(id(module))
        return found and found[1]

    def of_tensor(self, tensor: Tensor) -> tuple[str, ValueKind] | None:
        found = self._tensors.get(id(tensor))
        return found and found[1:]

    def add(self, root: nn.Module, name: str) -> Iterator[tuple[Tensor, str, ValueKind]]:
        """Learn a model's paths, and yield its tensors. What has two paths goes by the first."""
        for path, module in root.named_modules(prefix=name):
            path = path.replace("._orig_mod", "")  # `torch.compile`'s wrapper is not the user's word
            self._modules.setdefault(id(module), (module, path))
            members: list[tuple[ValueKind, dict[str, Tensor | None]]] = [
                ("parameter", dict(module._parameters)),
                ("buffer", module._buffers),
            ]
            for kind, tensors in members:
                for key, tensor in tensors.items():
                    if tensor is not None and id(tensor) not in self._tensors:
                        self._tensors[id(tensor)] = tensor, f"{path}.{key}", kind
                        yield self._tensors[id(tensor)]

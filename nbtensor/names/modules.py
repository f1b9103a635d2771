"""The paths of the modules that the program calls, and of their parameters and buffers."""

from typing import Any

from torch import Tensor, nn

from nbtensor.recording.graph import ValueKind

#: A module's tensor, and its path.
Owned = tuple[Tensor, str, ValueKind]
#: Modules by path: each one's class, whether it is training, and the paths of its trainable parameters.
Members = dict[str, tuple[type, bool, tuple[str, ...]]]


class Paths:
    """Keyed by `id`. Each entry holds its module or tensor, so that no other object gets that `id`."""

    def __init__(self) -> None:
        self._modules: dict[int, tuple[nn.Module, str]] = {}
        self._roots: dict[str, int] = {}
        self._tensors: dict[int, Owned] = {}
        #: For a module that several use, its path under each that has called it, by that one's path.
        self._shared: dict[int, dict[str, str | None]] = {}
        #: The names of modules that another calls without holding them.
        self.outsiders: dict[int, str] = {}

    def of_module(self, module: nn.Module) -> str | None:
        found = self._modules.get(id(module))
        return found and found[1]

    def all_of(self, module: nn.Module) -> list[str]:
        return list(filter(None, (self.of_module(module), *self._shared.get(id(module), {}).values())))

    def under(self, caller: int, prefix: str, module: nn.Module) -> str | None:
        """A shared module's path under its caller. None if it has tensors, which keep their first path."""
        paths = self._shared.setdefault(id(module), {})
        if prefix not in paths:
            held = (path for path, part in self._modules[caller][0].named_modules() if part is module)
            is_bare = not any(part._parameters or part._buffers for part in module.modules())
            own = next(held, self.outsiders.get(id(module))) if is_bare else None
            paths[prefix] = own and _as_written(f"{prefix}.{own}")
        return paths[prefix]

    def of_tensor(self, tensor: Tensor) -> tuple[str, ValueKind] | None:
        if (found := self._tensors.get(id(tensor))) is None and isinstance(tensor, nn.Parameter):
            for module, path in self._modules.values():  # it may have been put in since
                self._add_tensors(module, path)
            found = self._tensors.get(id(tensor))
        return found and found[1:]

    def known_path(self, tensor: Tensor) -> str:
        """As `of_tensor`, with no search for one that was put in later. Empty if it has no path."""
        found = self._tensors.get(id(tensor))
        return found[1] if found else ""

    def add_substitute(self, substitute: Tensor, path: tuple[str, ValueKind]) -> None:
        """Give a trace's substitute its original's path. Else each would cost a search of every module."""
        self._tensors[id(substitute)] = substitute, *path

    def add(self, root: nn.Module, name: str) -> tuple[Members, list[Owned]]:
        """Return a model's modules, and its new tensors. What has two paths goes by the first."""
        modules = list(root.named_modules())
        if id(root) not in self._modules and _has_parameters(modules):
            count = self._roots[name] = self._roots.get(name, 0) + 1
            name += f"#{count}" * (count > 1)  # one variable held two models
        members, new = {}, []
        for path, module in modules:
            path = _as_written(f"{name}.{path}" if name and path else name or path)
            trainable: tuple[str, ...] = ()
            if module._parameters or module._buffers:
                new += self._add_tensors(module, path)
                for tensor in module._parameters.values():
                    if tensor is not None and tensor.requires_grad:
                        trainable += (self._tensors[id(tensor)][1],)
            _, path = self._modules.setdefault(id(module), (module, path))
            members[path] = type(module), module.training, trainable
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


def _as_written(path: str) -> str:
    return path.replace("._orig_mod", "")  # `torch.compile`'s wrapper is in no path that the user wrote


def _has_parameters(modules: list[tuple[str, nn.Module]]) -> bool:
    return any(tensor is not None for _, module in modules for tensor in module._parameters.values())

"""Which modules of a model count as layers, and what they are called."""

import re
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

#: Parts of a path that torch's wrappers add, and the user never wrote.
_WRAPPING = re.compile(r"(^|\.)(_orig_mod|_checkpoint_wrapped_module|parametrizations(\..*)?)(?=\.|$)")


@dataclass(frozen=True, slots=True)
class Layer:
    """A module of the model, and its name on the charts."""

    module: nn.Module
    name: str
    #: Whether it has submodules and no parameters of its own. A container's output is not measured.
    is_container: bool


class Layers:
    """A model's modules and parameters, by `id`. One that is shared is named after its first path."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.modules: dict[int, Layer] = {}
        self.parameters: dict[int, tuple[Tensor, str]] = {}
        #: Each name in the model's order, with its module's class.
        self.types: dict[str, str] = {}
        self.size = 0
        self._structure: list[int] = []
        self.refresh()

    def refresh(self) -> None:
        """List them again if the training loop has added or replaced any."""
        modules = list(self._model.named_modules())
        structure = [id(part) for _, module in modules for part in (module, *module._parameters.values())]
        if structure == self._structure:
            return
        self._structure, self.modules, self.parameters = structure, {}, {}
        for path, module in modules:
            self._add(module, path)
        self.size = sum(tensor.numel() for tensor, _ in self.parameters.values() if not is_lazy(tensor))

    def _add(self, module: nn.Module, path: str) -> None:
        name = _WRAPPING.sub("", path).lstrip(".")
        own = {key: tensor for key, tensor in module._parameters.items() if tensor is not None}
        kind = type(getattr(module, "_orig_mod", module)).__name__
        if "parametrizations" not in path.split("."):
            is_container = not own and bool(module._modules.keys() - {"parametrizations"})
            self.modules[id(module)] = Layer(module, name or kind, is_container)
            self.types.setdefault(name or kind, kind)
        # Chart each parameter of a list, a dict or the model itself separately. They form no one layer.
        is_separate = not name or isinstance(module, nn.ParameterDict) or type(module) is nn.ParameterList
        for key, tensor in own.items():
            layer = f"{name}.{key}".lstrip(".") if is_separate else name
            self.parameters.setdefault(id(tensor), (tensor, layer))
            self.types.setdefault(layer, "")

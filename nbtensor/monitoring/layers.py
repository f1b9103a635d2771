"""Which modules of a model count as layers, and what they are called."""

import re
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

#: Parts of a path that torch's wrappers add, and the user never wrote.
_WRAPPING = re.compile(r"(^|\.)(_orig_mod|_checkpoint_wrapped_module|parametrizations(\..*)?)(?=\.|$)")


@dataclass(frozen=True, slots=True)
class Layer:
    """A module of the model. A layer has parameters of its own, or no modules below it."""

    module: nn.Module
    name: str
    is_layer: bool


class Layers:
    """Keyed by identity. What has two paths goes by the first."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.members: dict[int, Layer] = {}
        self.parameters: dict[int, tuple[Tensor, str]] = {}
        #: Each name in the model's order, with its module's class.
        self.types: dict[str, str] = {}
        self.size = 0
        self._structure: list[int] = []
        self.refresh()

    def refresh(self) -> None:
        """The loop may add or replace layers."""
        modules = list(self._model.named_modules())
        structure = [id(part) for _, module in modules for part in (module, *module._parameters.values())]
        if structure == self._structure:
            return
        self._structure, self.members, self.parameters = structure, {}, {}
        for path, module in modules:
            self._add(module, path)
        self.size = sum(tensor.numel() for tensor, _ in self.parameters.values() if not is_lazy(tensor))

    def _add(self, module: nn.Module, path: str) -> None:
        name = _WRAPPING.sub("", path).lstrip(".")
        own = {key: tensor for key, tensor in module._parameters.items() if tensor is not None}
        kind = type(getattr(module, "_orig_mod", module)).__name__
        if "parametrizations" not in path.split("."):
            is_layer = bool(own) or not module._modules.keys() - {"parametrizations"}
            self.members[id(module)] = Layer(module, name or kind, is_layer)
            self.types.setdefault(name or kind, kind)
        # A bare list of weights, or the model's own, would otherwise be one line on the charts.
        apart = not name or isinstance(module, nn.ParameterDict) or type(module) is nn.ParameterList
        for key, tensor in own.items():
            layer = f"{name}.{key}".lstrip(".") if apart else name
            self.parameters.setdefault(id(tensor), (tensor, layer))
            self.types.setdefault(layer, "")

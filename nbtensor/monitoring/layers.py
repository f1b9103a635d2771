"""Which modules of a model count as layers, and what they are called."""

import re
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.dropout import _DropoutNd

from nbtensor.capture import Places, name_model

#: Parts of a path that torch's wrappers add, and the user never wrote.
_WRAPPING = re.compile(r"(^|\.)(_orig_mod|_checkpoint_wrapped_module|parametrizations(\..*)?)(?=\.|$)")
#: So many models are found at most. A loop may make a new one at every step.
_MAX_FOUND = 16


@dataclass(frozen=True, slots=True)
class Layer:
    """A module of the model, and its name on the charts."""

    module: nn.Module
    name: str
    has_weights: bool
    #: Whether it has submodules and no parameters of its own. A container's output is not measured.
    is_container: bool
    is_dropout: bool
    has_channels_first: bool
    #: Whether it is one of torch's own.
    is_builtin: bool

    @property
    def tells_of_nan(self) -> bool:
        """Whether its parameters' gradients are not finite just when that of its output is not."""
        weight = self.module._parameters.get("weight")
        return self.is_builtin and weight is not None and weight.requires_grad

    def holds(self, parameter: object) -> bool:
        return parameter is not None and any(own is parameter for own in self.module._parameters.values())


class Layers:
    """A model's modules and parameters, by `id`. One that is shared is named after its first path.

    With no model, it has those that `meet` is given, each under the name of its variable.
    """

    def __init__(self, model: nn.Module | None) -> None:
        self._models = {} if model is None else {"": model}
        self._finds_models = model is None
        self.modules: dict[int, Layer] = {}
        self.parameters: dict[int, tuple[Tensor, str]] = {}
        #: Each name in the model's order, with its module's class.
        self.types: dict[str, str] = {}
        #: By the name of a module such as `nn.ReLU`, the layer that feeds it. None if several do.
        self.feeders: dict[str, str | None] = {}
        self._structure: list[int] = []
        self.refresh()

    def meet(self, module: nn.Module) -> None:
        """The program is calling this module, from outside any model that is known."""
        if not self._finds_models or id(module) in self.modules or len(self._models) >= _MAX_FOUND:
            return
        if any(parameter.requires_grad for parameter in module.parameters()):
            model, name = name_model(module, None, Places())
            self._models[f"{name}#{len(self._models) + 1}" if name in self._models else name] = model
            self.refresh()

    def refresh(self) -> None:
        """List them again if the training loop has added or replaced any."""
        modules = [pair for name, model in self._models.items() for pair in model.named_modules(prefix=name)]
        structure = [id(part) for _, module in modules for part in (module, *module._parameters.values())]
        if structure == self._structure:
            return
        self._structure, self.modules, self.parameters = structure, {}, {}
        for path, module in modules:
            if id(module) not in self.modules:
                self._add(module, path)

    def _add(self, module: nn.Module, path: str) -> None:
        name = _WRAPPING.sub("", path).lstrip(".")
        own = {key: tensor for key, tensor in module._parameters.items() if tensor is not None}
        kind = type(getattr(module, "_orig_mod", module)).__name__
        if "parametrizations" not in path.split("."):
            is_container = not own and bool(module._modules.keys() - {"parametrizations"})
            has_weights = bool(own) or "parametrizations" in module._modules
            self.modules[id(module)] = Layer(
                module,
                name or kind,
                has_weights,
                is_container,
                isinstance(module, _DropoutNd),
                isinstance(module, _ConvNd | _NormBase | nn.GroupNorm),
                type(module).__module__.startswith("torch.nn."),
            )
            self.types.setdefault(name or kind, kind)
        # Chart each parameter of a list, a dict or the model itself separately. They form no one layer.
        is_separate = not name or isinstance(module, nn.ParameterDict) or type(module) is nn.ParameterList
        for key, tensor in own.items():
            layer = f"{name}.{key}".lstrip(".") if is_separate else name
            self.parameters.setdefault(id(tensor), (tensor, layer))
            self.types.setdefault(layer, "")

"""Measures what layers return. A forward call's measurements count only if a backward pass reaches it.

That leaves out evaluation, even without `no_grad`. Only node hooks hold the measurements until then, so
unused ones are freed with the graph.
"""

import math
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from nbtensor.common.torch_state import is_transforming, unobserved
from nbtensor.monitoring.layers import Layer, Layers
from nbtensor.monitoring.sizes import elements, has_numbers

#: An output with more elements is measured on a sample.
_MAX_EXACT = 16_384
#: About how many evenly spaced elements that sample has.
_SAMPLE_SIZE = 2_048
#: How many autograd nodes are searched for an activation function between two modules.
_MAX_SEARCHED = 24
_SATURATED = 0.99
_monitor_numbers = count()
_CHANNELS_FIRST = (_ConvNd, _NormBase, nn.GroupNorm)

#: From an activation function's outputs and their axis of units: the fraction that is dead or saturated.
_UnitMeasure = Callable[[Tensor, int], Tensor]


def _dead(outputs: Tensor, unit_axis: int) -> Tensor:
    """The fraction of units that are positive for no example. A function's inputs give the same answer."""
    others = [axis for axis in range(outputs.ndim) if axis != unit_axis % outputs.ndim]
    highest = outputs.amax(others) if others else outputs
    return _fraction(highest <= 0, highest)


def _saturated(middle: float, outputs: Tensor, _: int) -> Tensor:
    distances = (_sample(outputs) - middle).abs()
    return _fraction(distances > _SATURATED * (1 - middle), distances)


def _fraction(mask: Tensor, numbers: Tensor) -> Tensor:
    """The mean of `mask`, or NaN if any number is. NaN compares as false, so it would pass for healthy."""
    return mask.float().masked_fill_(numbers.isnan(), math.nan).mean()


#: Each activation function's module, its autograd node, and its measure.
_FUNCTIONS: list[tuple[type[nn.Module], str, _UnitMeasure]] = [
    (nn.ReLU, "ReluBackward0", _dead),
    (nn.ReLU6, "", _dead),
    (nn.LeakyReLU, "LeakyReluBackward0", _dead),
    (nn.ELU, "EluBackward0", _dead),
    (nn.GELU, "GeluBackward0", _dead),
    (nn.SiLU, "SiluBackward0", _dead),
    (nn.Mish, "MishBackward0", _dead),
    (nn.Tanh, "TanhBackward0", partial(_saturated, 0.0)),
    (nn.Sigmoid, "SigmoidBackward0", partial(_saturated, 0.5)),
]
_BY_MODULE = {module: measure for module, _, measure in _FUNCTIONS}
_BY_NODE = {node: measure for _, node, measure in _FUNCTIONS}


@dataclass(eq=False, slots=True)
class LayerCall:
    """One call of a layer. The numbers stay on their device. A sum serves only to detect NaN and infinity."""

    order: int
    layer: Layer
    #: The call whose output was this one's input. If there is none, `input_sum` is measured instead.
    source: "LayerCall | None" = None
    input_sum: Tensor | None = None
    output_sum: Tensor | None = None
    gradient_sum: Tensor | None = None
    std: Tensor | None = None


@dataclass(eq=False, slots=True)
class ForwardCall:
    """What was measured during one outermost call of the model, or of a part of it."""

    calls: list[LayerCall] = field(default_factory=list)
    fractions: list[tuple[str, Tensor]] = field(default_factory=list)
    #: The newest layer's output, weakly, and its call.
    last: tuple[Callable[[], Tensor | None], LayerCall] | None = None

    @property
    def last_name(self) -> str | None:
        return self.last[1].layer.name if self.last else None


class _Local(threading.local):
    forward: ForwardCall | None = None
    unit_axis = -1


class Activations:
    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        self._local = _Local()
        self._order = count()
        #: The model calls that the running backward pass has gone through. None between passes.
        self.reached: dict[ForwardCall, None] | None = None
        #: While this is set, layers run unmeasured.
        self.paused = False
        #: Marks the nodes that were searched, in their `metadata`. A layer's output node gets its name.
        self._key = f"nbtensor.monitor.{next(_monitor_numbers)}"

    def on_module(self, module: nn.Module, args: Sequence[Any], run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        layer = self._layers.modules.get(id(module))
        if layer is None or self.paused or is_transforming():
            return run()
        outer = self._local.forward
        forward = self._local.forward = outer or ForwardCall()
        try:
            with unobserved():
                call = self._before(forward, layer, _first_tensor(args))
            result = run()
            with unobserved():
                if (output := _first_tensor(result)) is not None:
                    self._after(forward, call, output, outermost=outer is None)
            return result
        finally:
            self._local.forward = outer

    def _before(self, forward: ForwardCall, layer: Layer, given: Tensor | None) -> LayerCall:
        call = LayerCall(0, layer)
        if given is None:
            return call
        self._find_functions(forward, given, forward.last_name)
        if forward.last is not None and forward.last[0]() is given:
            call.source = forward.last[1]
        elif not layer.is_container:
            call.input_sum = _sum(given)
        return call

    def _after(self, forward: ForwardCall, call: LayerCall, output: Tensor, outermost: bool) -> None:
        layer, kind = call.layer, type(call.layer.module)
        if layer.module._parameters:
            self._local.unit_axis = 1 if isinstance(layer.module, _CHANNELS_FIRST) else -1
        if kind in _BY_MODULE:
            self._measure_units(forward, layer.name, _BY_MODULE[kind], output)
        elif layer.is_container:
            self._find_functions(forward, output, forward.last_name)
        elif not kind.__module__.startswith("torch.nn."):
            self._find_functions(forward, output, layer.name)
        if not layer.is_container:
            numbers = elements(output)
            call.order, call.output_sum = next(self._order), _sum(numbers)
            if output.numel() > 1:
                call.std = _sample(numbers).std()
            forward.calls.append(call)
            # A weak reference to a parameter would make `swap_tensors` refuse it.
            forward.last = (type(None) if isinstance(output, nn.Parameter) else weakref.ref(output)), call
        node: Any = output.grad_fn
        if node is not None and (outermost or not layer.is_container):
            if not layer.is_container:
                node.metadata.setdefault(self._key, layer.name)
            node.register_prehook(partial(_on_gradient, weakref.ref(self), forward, call, output.output_nr))

    def _find_functions(self, forward: ForwardCall, tensor: Tensor, layer_name: str | None) -> None:
        """Measure calls such as `F.relu(x)`, which are no modules, from what their nodes have saved."""
        nodes: list[Any] = [tensor.grad_fn]
        for node in nodes:
            if node is None or not node.next_functions or self._key in node.metadata:
                continue
            node.metadata[self._key] = None
            below = [below for below, _ in node.next_functions]
            if (measure := _BY_NODE.get(node.name())) and (saved := _saved(node)) is not None:
                name = (below[0] and below[0].metadata.get(self._key)) or layer_name
                if name is not None:
                    self._measure_units(forward, name, measure, saved)
            if len(nodes) < _MAX_SEARCHED:
                nodes += below

    def _measure_units(self, forward: ForwardCall, name: str, measure: _UnitMeasure, outputs: Tensor) -> None:
        if has_numbers(outputs) and outputs.layout is torch.strided and not outputs.is_complex():
            forward.fractions.append((name, measure(outputs.detach(), self._local.unit_axis)))


def _on_gradient(
    ref: weakref.ref[Activations], forward: ForwardCall, call: LayerCall, at: int, grads: Any
) -> None:
    activations = ref()
    if activations is not None and activations.reached is not None:
        activations.reached[forward] = None
        with unobserved():
            call.gradient_sum = _sum(grads[at]) if has_numbers(grads[at]) else None


def _saved(node: Any) -> Tensor | None:
    raw = getattr(node, "_raw_saved_result", None) or node._raw_saved_self
    # Unpacking what a checkpoint saved would run the user's code again.
    saved: Tensor | None = raw.data if raw.unpack_hook is None else None
    return saved


def _first_tensor(nest: Any) -> Tensor | None:
    """The first that can be measured. Unlike `nests.leaves`, this also enters mappings that are no dicts."""
    if isinstance(nest, tuple | list | Mapping):
        items = nest.values() if isinstance(nest, Mapping) else nest
        return next((tensor for tensor in map(_first_tensor, items) if tensor is not None), None)
    return nest if has_numbers(nest) else None


def _sum(tensor: Tensor) -> Tensor:
    numbers = elements(tensor)
    return numbers.sum(dtype=torch.float32 if numbers.element_size() < 4 else None)


def _sample(tensor: Tensor) -> Tensor:
    numbers = elements(tensor)
    if numbers.numel() > _MAX_EXACT:
        # Use a stride that shares no factor with any axis. Otherwise it would sample only a few units.
        strides = count(math.ceil(numbers.numel() / _SAMPLE_SIZE))
        numbers = numbers.reshape(-1)[:: next(n for n in strides if math.gcd(n, numbers.numel()) == 1)]
    return numbers.float() if numbers.element_size() < 4 else numbers

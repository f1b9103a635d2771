"""Measures what layers return. A forward call's measurements count only if a backward pass reaches it.

That leaves out evaluation, even without `no_grad`. Only node hooks hold the measurements until then, so
unused ones are freed with the graph.
"""

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nbtensor.common.stats import in_pieces
from nbtensor.common.torch_state import is_transforming, torch_function_off
from nbtensor.monitoring.history import Row
from nbtensor.monitoring.layers import Layer, Layers
from nbtensor.monitoring.sizes import elements, fetch, has_numbers

#: The saturated share of an output with more elements is measured on a sample.
_MAX_EXACT = 16_384
#: How many evenly spaced elements that sample has.
_SAMPLE_SIZE = 2_048
#: How many autograd nodes are searched for an activation function between two modules.
_MAX_SEARCHED = 24
#: With `torch_function_off`, this does what `unobserved` does outside `torch.func`, in far less time.
_dispatch_off = torch._C._DisableTorchDispatch
_SATURATED = 0.99
_monitor_numbers = count()

#: Each activation function's module and autograd node. One that saturates has the middle of its range, and
#: one that dies has None.
_FUNCTIONS: list[tuple[type[nn.Module], str, float | None]] = [
    (nn.ReLU, "ReluBackward0", None),
    (nn.ReLU6, "", None),
    (nn.LeakyReLU, "LeakyReluBackward0", None),
    (nn.ELU, "EluBackward0", None),
    (nn.GELU, "GeluBackward0", None),
    (nn.SiLU, "SiluBackward0", None),
    (nn.Mish, "MishBackward0", None),
    (nn.Tanh, "TanhBackward0", 0.0),
    (nn.Sigmoid, "SigmoidBackward0", 0.5),
]
_BY_MODULE = {module: middle for module, _, middle in _FUNCTIONS}
_BY_NODE = {node: middle for _, node, middle in _FUNCTIONS}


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
    is_reached: bool = False
    std: Tensor | None = None


@dataclass(eq=False, slots=True)
class ForwardCall:
    """What was measured during one outermost call of the model, or of a part of it."""

    calls: list[LayerCall] = field(default_factory=list)
    #: For each use of a function like ReLU: the layer that feeds it, and each unit's highest output.
    highest: list[tuple[str, Tensor]] = field(default_factory=list)
    #: For each use of tanh or sigmoid: the layer that feeds it, and the fraction that is saturated.
    saturated: list[tuple[str, Tensor]] = field(default_factory=list)
    #: The newest layer's output, weakly, and its call.
    last: tuple[Callable[[], Tensor | None], LayerCall] | None = None
    #: The newest layer that has weights.
    last_weighted: Layer | None = None


class Totals:
    """The measurements of all the forward calls of one update."""

    def __init__(self) -> None:
        self._stds: list[tuple[str, float]] = []
        self._saturated: list[tuple[str, float]] = []
        #: By layer and number of units. A unit is dead only if no micro-batch and no time step turns it on.
        self._highest: dict[tuple[str, int], Tensor] = {}

    def add(self, forwards: Iterable[ForwardCall]) -> None:
        stds: list[tuple[str, Tensor]] = []
        saturated: list[tuple[str, Tensor]] = []
        for forward in forwards:
            stds += [(call.layer.name, call.std) for call in forward.calls if call.std is not None]
            saturated += forward.saturated
            for layer, highest in forward.highest:
                before = self._highest.get(key := (layer, len(highest)))
                self._highest[key] = highest if before is None else before.maximum(highest.to(before.device))
        numbers = iter(fetch([tensor for _, tensor in stds + saturated]))
        self._stds += [(layer, next(numbers)) for layer, _ in stds]
        self._saturated += [(layer, next(numbers)) for layer, _ in saturated]

    def fill(self, row: Row) -> None:
        dead = _dead_shares(list(self._highest.values()))
        shares = [(layer, share) for (layer, _), share in zip(self._highest, dead, strict=True)]
        row.numbers["activation_std"] |= _means(self._stds)
        row.numbers["dead_or_saturated"] |= _means(self._saturated + shares)
        row.highest |= {layer: highest for (layer, _), highest in self._highest.items()}


def _dead_shares(highest: list[Tensor]) -> list[float]:
    """NaN where any unit is, since NaN compares as false, and would pass for healthy."""
    if not highest:
        return []
    units = torch.cat([part.to(highest[0].device) for part in highest]).cpu().double().numpy()
    sizes = np.array([len(part) for part in highest])
    counts = np.add.reduceat(np.where(np.isnan(units), np.nan, units <= 0), np.cumsum(sizes) - sizes)
    return list(counts / sizes)


def _std(numbers: Tensor, total: Tensor) -> Tensor:
    """Of all the elements, since a sample would miss the few outliers that can make most of it."""
    if numbers.numel() <= _MAX_EXACT:
        return numbers.to(total.dtype).std()
    # On a CPU, `std` takes several times as long as this.
    mean = total / numbers.numel()
    norms = [(piece.to(mean.dtype) - mean).norm() for piece in in_pieces(numbers)]
    return torch.stack(norms).square().sum().div(numbers.numel() - 1).sqrt()


def _means(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    """By layer. NaN becomes infinity."""
    numbers: dict[str, list[float]] = {}
    for layer, number in pairs:
        numbers.setdefault(layer, []).append(math.inf if math.isnan(number) else number)
    return {layer: sum(own) / len(own) for layer, own in numbers.items()}


def _fraction(mask: Tensor, numbers: Tensor) -> Tensor:
    """The mean of `mask`, or NaN if any number is. NaN compares as false, so it would pass for healthy."""
    return mask.float().masked_fill_(numbers.isnan(), math.nan).mean()


class _Local(threading.local):
    forward: ForwardCall | None = None


class Activations:
    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        self._local = _Local()
        self._order = count()
        #: The model calls that the running backward pass has gone through. None between passes.
        self.reached: dict[ForwardCall, None] | None = None
        #: Whether every layer's gradient is summed. Else a built-in layer's parameters tell of a NaN in it.
        self.sums_all = False
        number = next(_monitor_numbers)
        #: Keys in a node's `metadata`: that it was searched, and the layer with weights whose output it made.
        self._searched, self._made_by = (f"nbtensor.monitor.{number}.{key}" for key in ("searched", "layer"))

    @property
    def is_idle(self) -> bool:
        """Whether neither the model nor a backward pass is running."""
        return self._local.forward is None and self.reached is None

    def on_module(self, module: nn.Module, args: Sequence[Any], run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        layer = self._layers.modules.get(id(module))
        if layer is None or is_transforming():
            return run()
        outer = self._local.forward
        forward = self._local.forward = outer or ForwardCall()
        try:
            with torch_function_off(), _dispatch_off():
                call = self._before(forward, layer, args)
            result = run()
            with torch_function_off(), _dispatch_off():
                if (output := _first_tensor(result)) is not None:
                    self._after(forward, call, output, outermost=outer is None)
            return result
        finally:
            self._local.forward = outer

    def _before(self, forward: ForwardCall, layer: Layer, args: Sequence[Any]) -> LayerCall:
        call, given = LayerCall(0, layer), args[0] if args else None
        if forward.last is not None and given is not None and forward.last[0]() is given:
            call.source = forward.last[1]
        elif (given := _first_tensor(args)) is not None and not layer.is_container:
            call.input_sum = _sum(elements(given))
        if given is not None:
            self._find_functions(forward, given)
        return call

    def _after(self, forward: ForwardCall, call: LayerCall, output: Tensor, outermost: bool) -> None:
        layer, kind = call.layer, type(call.layer.module)
        node: Any = output.grad_fn
        if layer.has_weights:
            forward.last_weighted = layer
        if kind in _BY_MODULE:
            feeder, feeders = self._feeder(forward, node) or layer, self._layers.feeders
            if feeders.setdefault(layer.name, feeder.name) != feeder.name:
                feeders[layer.name] = None
            self._measure_units(forward, feeder, _BY_MODULE[kind], output)
        elif layer.is_container or not layer.is_builtin:
            self._find_functions(forward, output, layer if layer.has_weights else None)
        if not layer.is_container:
            numbers = elements(output)
            call.order, call.output_sum, size = next(self._order), _sum(numbers), numbers.numel()
            if size > 1 and not layer.is_dropout:
                call.std = _std(numbers, call.output_sum)
            forward.calls.append(call)
            # A weak reference to a parameter would make `swap_tensors` refuse it.
            forward.last = (type(None) if isinstance(output, nn.Parameter) else weakref.ref(output)), call
        if node is not None and (outermost or not layer.is_container):
            node.metadata[self._searched] = True
            if layer.has_weights:
                node.metadata.setdefault(self._made_by, id(layer.module))
            node.register_prehook(partial(_on_gradient, weakref.ref(self), forward, call, output.output_nr))

    def _find_functions(self, forward: ForwardCall, tensor: Tensor, owner: Layer | None = None) -> None:
        """Measure calls such as `F.relu(x)`, which are no modules, from what their nodes have saved.

        `owner` is the layer in whose own code they are, if that has weights.
        """
        nodes: list[Any] = [tensor.grad_fn]
        for node in nodes:
            if node is None or self._searched in node.metadata or not node.next_functions:
                continue
            node.metadata[self._searched] = True
            if node.name() in _BY_NODE and (saved := _saved(node)) is not None:
                layer = self._feeder(forward, node, owner)
                if layer is not None:
                    self._measure_units(forward, layer, _BY_NODE[node.name()], saved)
            if len(nodes) < _MAX_SEARCHED:
                nodes += [below for below, _ in node.next_functions]

    def _feeder(self, forward: ForwardCall, start: Any, owner: Layer | None = None) -> Layer | None:
        """The nearest layer with weights before a node. A frozen one makes no node, so it is the newest."""
        nodes = [start]
        for node in filter(None, nodes):
            if layer := self._layers.modules.get(node.metadata.get(self._made_by)):
                return layer
            if owner is not None and owner.holds(getattr(node, "variable", None)):
                return owner
            if len(nodes) < _MAX_SEARCHED:
                nodes += [below for below, _ in node.next_functions]
        return owner or forward.last_weighted

    def _measure_units(self, forward: ForwardCall, layer: Layer, middle: float | None, given: Tensor) -> None:
        """A function like ReLU is positive where its input is, so either may be given."""
        if not has_numbers(given) or given.layout is not torch.strided or given.is_complex():
            return
        outputs = given.detach()
        if middle is None:
            units = 1 if layer.has_channels_first and outputs.ndim > 1 else outputs.ndim - 1
            others = [axis for axis in range(outputs.ndim) if axis != units]
            highest = outputs.amax(others) if others else outputs.reshape(-1).clone()
            forward.highest.append((layer.name, highest))
        else:
            distances = (_sample(elements(outputs)) - middle).abs()
            forward.saturated.append(
                (layer.name, _fraction(distances > _SATURATED * (1 - middle), distances))
            )


def _on_gradient(
    ref: weakref.ref[Activations], forward: ForwardCall, call: LayerCall, at: int, grads: Any
) -> None:
    activations = ref()
    if activations is not None and activations.reached is not None:
        activations.reached[forward] = None
        call.is_reached = True
        if activations.sums_all or not (call.layer.is_container or call.layer.tells_of_nan):
            with torch_function_off(), _dispatch_off():
                call.gradient_sum = _sum(elements(grads[at])) if has_numbers(grads[at]) else None


def _saved(node: Any) -> Tensor | None:
    raw = getattr(node, "_raw_saved_result", None) or node._raw_saved_self
    # Unpacking what a checkpoint saved would run the user's code again.
    saved: Tensor | None = raw.data if raw.unpack_hook is None else None
    return saved


def _first_tensor(nest: Any) -> Tensor | None:
    """The first that can be measured. Unlike `nests.leaves`, this also enters mappings that are no dicts."""
    if type(nest) is tuple and nest and has_numbers(nest[0]):
        return nest[0]  # type: ignore[no-any-return]
    if type(nest) is not Tensor and isinstance(nest, tuple | list | Mapping):
        items = nest.values() if isinstance(nest, Mapping) else nest
        return next((tensor for tensor in map(_first_tensor, items) if tensor is not None), None)
    return nest if has_numbers(nest) else None


def _sum(numbers: Tensor) -> Tensor:
    return numbers.sum(dtype=torch.float32) if numbers.itemsize < 4 else numbers.sum()


def _sample(numbers: Tensor) -> Tensor:
    if numbers.numel() > _MAX_EXACT:
        numbers = numbers.take(_sampled_places(numbers.numel(), numbers.device))
    return numbers.float() if numbers.element_size() < 4 else numbers


@lru_cache(maxsize=64)
def _sampled_places(size: int, device: torch.device) -> Tensor:
    # Use a stride that shares no factor with any axis. Otherwise it would sample only a few units.
    stride = next(n for n in count(size // _SAMPLE_SIZE) if math.gcd(n, size) == 1)
    return torch.arange(_SAMPLE_SIZE, device=device) * stride % size

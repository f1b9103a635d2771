"""Measures what layers return, and keeps the measurements only if a backward pass then comes through.

That is what leaves evaluation out, however it is written. Until then, they belong to the autograd graph.
"""

import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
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

#: The spread of an output larger than the first is that of as many evenly spaced elements as the second.
_MAX_WHOLE, _MAX_SAMPLED = 1 << 14, 1 << 11
#: How many autograd nodes are searched for an activation function between two modules.
_MAX_SEARCHED = 24
_SATURATED = 0.99
_CHANNELS_FIRST = (_ConvNd, _NormBase, nn.GroupNorm)

Share = Callable[[Tensor, int], Tensor]


def _dead(outputs: Tensor, unit_axis: int) -> Tensor:
    """The share of units that no example turns on. These functions keep signs, so their inputs do too."""
    others = [axis for axis in range(outputs.ndim) if axis != unit_axis % outputs.ndim]
    highest = outputs.amax(others) if others else outputs
    return _share(highest <= 0, highest)


def _saturated(middle: float, outputs: Tensor, _: int) -> Tensor:
    distances = (_sample(outputs) - middle).abs()
    return _share(distances > _SATURATED * (1 - middle), distances)


def _share(marks: Tensor, numbers: Tensor) -> Tensor:
    """NaN fails every comparison, which would make a ruined layer look like a healthy one."""
    return marks.float().masked_fill_(numbers.isnan(), math.nan).mean()


#: Each activation function's module, its autograd node, and its measure.
_FUNCTIONS: list[tuple[type[nn.Module], str, Share]] = [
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
_BY_MODULE = {module: share for module, _, share in _FUNCTIONS}
_BY_NODE = {node: share for _, node, share in _FUNCTIONS}


@dataclass(eq=False, slots=True)
class LayerCall:
    """One call of a layer. The numbers stay on their device, and a sum only says whether all is finite."""

    order: int
    member: Layer
    #: The call whose output was this one's input, if any was. Otherwise the input has its own sum.
    source: "LayerCall | None" = None
    input_sum: Tensor | None = None
    output_sum: Tensor | None = None
    gradient_sum: Tensor | None = None
    spread: Tensor | None = None


@dataclass(eq=False, slots=True)
class Trace:
    """What was measured during one outermost call of the model, or of a part of it."""

    calls: list[LayerCall] = field(default_factory=list)
    shares: list[tuple[str, Tensor]] = field(default_factory=list)
    #: The newest layer's output, weakly, and its call.
    last: tuple[Callable[[], Tensor | None], LayerCall] | None = None


class _Local(threading.local):
    trace: Trace | None = None
    unit_axis = -1


class Activations:
    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        self._local = _Local()
        self._order = count()
        #: The traces that the running backward pass has come through; None between passes.
        self.reached: dict[Trace, None] | None = None
        #: While this is set, layers run unmeasured.
        self.resting = False
        self._mark = f"nbtensor.monitor.{next(_marks)}"

    def on_module(self, module: nn.Module, args: Sequence[Any], run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        member = self._layers.members.get(id(module))
        if member is None or self.resting or is_transforming():
            return run()
        outer = self._local.trace
        trace = self._local.trace = outer or Trace()
        try:
            with unobserved():
                call = self._before(trace, member, next(_tensors(args), None))
            result = run()
            with unobserved():
                if (output := next(_tensors(result), None)) is not None:
                    self._after(trace, call, output, outermost=outer is None)
            return result
        finally:
            self._local.trace = outer

    def _before(self, trace: Trace, member: Layer, given: Tensor | None) -> LayerCall:
        call = LayerCall(0, member)
        if given is None:
            return call
        self._find_functions(trace, given, trace.last[1].member.name if trace.last else None)
        if trace.last is not None and trace.last[0]() is given:
            call.source = trace.last[1]
        elif member.is_layer:
            call.input_sum = _total(given)
        return call

    def _after(self, trace: Trace, call: LayerCall, output: Tensor, outermost: bool) -> None:
        member, node = call.member, output.grad_fn
        kind = type(member.module)
        if member.module._parameters:
            self._local.unit_axis = 1 if isinstance(member.module, _CHANNELS_FIRST) else -1
        if kind in _BY_MODULE:
            self._note_share(trace, member.name, _BY_MODULE[kind], output)
        elif not member.is_layer:
            self._find_functions(trace, output, trace.last[1].member.name if trace.last else None)
        elif not kind.__module__.startswith("torch.nn."):
            self._find_functions(trace, output, member.name)
        if member.is_layer:
            numbers = elements(output)
            call.order, call.output_sum = next(self._order), _total(numbers)
            if output.numel() > 1:
                call.spread = _sample(numbers).std()
            trace.calls.append(call)
            # A weak reference to a parameter would make `swap_tensors` refuse it.
            trace.last = (type(None) if isinstance(output, nn.Parameter) else weakref.ref(output)), call
        if node is not None and (member.is_layer or outermost):
            if member.is_layer:
                _metadata(node).setdefault(self._mark, member.name)
            node.register_prehook(partial(_arrived, weakref.ref(self), trace, call, output.output_nr))

    def _find_functions(self, trace: Trace, tensor: Tensor, layer: str | None) -> None:
        """`F.relu(x)` is no module, but its node in the autograd graph has saved what it saw."""
        nodes: list[Any] = [tensor.grad_fn]
        for node in nodes:
            if node is None or not node.next_functions or self._mark in node.metadata:
                continue
            node.metadata[self._mark] = None
            below = [below for below, _ in node.next_functions]
            if (share := _BY_NODE.get(node.name())) and (saved := _saved(node)) is not None:
                name = (below[0] and below[0].metadata.get(self._mark)) or layer
                if name is not None:
                    self._note_share(trace, name, share, saved)
            if len(nodes) < _MAX_SEARCHED:
                nodes += below

    def _note_share(self, trace: Trace, layer: str, share: Share, outputs: Tensor) -> None:
        if has_numbers(outputs) and outputs.layout is torch.strided and not outputs.is_complex():
            trace.shares.append((layer, share(outputs.detach(), self._local.unit_axis)))


_marks = count()


def _arrived(owner: weakref.ref[Activations], trace: Trace, call: LayerCall, at: int, grads: Any) -> None:
    activations = owner()
    if activations is not None and activations.reached is not None:
        activations.reached[trace] = None
        with unobserved():
            call.gradient_sum = _total(grads[at]) if has_numbers(grads[at]) else None


def _metadata(node: Any) -> dict[str, Any]:
    metadata: dict[str, Any] = node.metadata
    return metadata


def _saved(node: Any) -> Tensor | None:
    raw = getattr(node, "_raw_saved_result", None) or node._raw_saved_self
    # Unpacking what a checkpoint saved would run the user's code again.
    saved: Tensor | None = raw.data if raw.unpack_hook is None else None
    return saved


def _tensors(nest: object) -> Iterator[Tensor]:
    if isinstance(nest, Tensor):
        if has_numbers(nest):
            yield nest
    elif isinstance(nest, tuple | list | Mapping):
        for item in nest.values() if isinstance(nest, Mapping) else nest:
            yield from _tensors(item)


def _total(tensor: Tensor) -> Tensor:
    numbers = elements(tensor)
    return numbers.sum(dtype=torch.float32 if numbers.element_size() < 4 else None)


def _sample(tensor: Tensor) -> Tensor:
    numbers = elements(tensor)
    if numbers.numel() > _MAX_WHOLE:
        # A stride that shared a factor with an axis would meet the same few units again and again.
        strides = count(math.ceil(numbers.numel() / _MAX_SAMPLED))
        numbers = numbers.reshape(-1)[:: next(n for n in strides if math.gcd(n, numbers.numel()) == 1)]
    return numbers.float() if numbers.element_size() < 4 else numbers

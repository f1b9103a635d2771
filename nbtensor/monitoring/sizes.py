"""Norms of many tensors at once, with one wait for each device. Call all of this inside `unobserved`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch._C import DispatchKey, _dispatch_keys
from torch._C._functorch import is_legacy_batchedtensor
from torch.nn.parameter import is_lazy

from nbtensor.common.elements import as_real, is_inexact

#: The updates of a model with more elements are measured on evenly spaced rows of each parameter.
_MAX_EXACT = 262_144
#: About how many elements those rows have, and the fewest rows.
_SAMPLE_SIZE, _MIN_ROWS = 8_192, 64


def has_numbers(tensor: object) -> bool:
    if not isinstance(tensor, Tensor) or is_lazy(tensor):
        return False
    if type(tensor) not in (Tensor, torch.nn.Parameter) and _dispatch_keys(tensor).has(DispatchKey.Python):
        return False
    absent = tensor.is_meta or tensor.is_nested or tensor.is_mkldnn or is_legacy_batchedtensor(tensor)
    return not absent and is_inexact(tensor.dtype) and tensor.numel() > 0


def elements(tensor: Tensor) -> Tensor:
    """Real numbers with the same norm as the tensor."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    return as_real(tensor)


def fetch(scalars: Sequence[Tensor]) -> list[float]:
    """The scalars as Python floats. `.item()` would wait for the device once for each."""
    numbers = [0.0] * len(scalars)
    for places in _by_device(scalars):
        for place, number in zip(places, torch.stack([scalars[at] for at in places]).tolist(), strict=True):
            numbers[place] = number
    return numbers


def norms(tensors: Sequence[Tensor]) -> list[float]:
    wide = [tensor.float() if tensor.element_size() < 4 else tensor for tensor in tensors]
    found = _norms(wide)
    # The squares of a tiny or infinite norm may not fit in the dtype, so divide by the largest element first.
    again = [at for at, norm in enumerate(found) if not 1e-15 < norm < math.inf and wide[at].numel()]
    largest = [wide[at].abs().amax() for at in again]
    scaled = _norms([wide[at] / size for at, size in zip(again, largest, strict=True)])
    for at, size, norm in zip(again, fetch(largest), scaled, strict=True):
        found[at] = size * norm if 0 < size < math.inf else size
    return found


def _norms(tensors: Sequence[Tensor]) -> list[float]:
    found = list(tensors)
    for places in _by_device(tensors):
        for place, norm in zip(places, torch._foreach_norm([tensors[at] for at in places]), strict=True):
            found[place] = norm
    return fetch(found)


def by_layer(parts: Iterable[tuple[str, float]]) -> dict[str, float]:
    """The norm of each layer's tensors together, from the norm of each. NaN becomes infinity."""
    totals: dict[str, float] = {}
    for layer, norm in parts:
        totals[layer] = math.inf if math.isnan(norm) else math.hypot(totals.get(layer, 0.0), norm)
    return totals


def _by_device(tensors: Sequence[Tensor]) -> Iterable[list[int]]:
    places = defaultdict(list)
    for place, tensor in enumerate(tensors):
        places[tensor.device].append(place)
    return places.values()


class Weights:
    """A copy of the trainable parameters. Version counters would miss an update such as `p.data -= ...`."""

    def __init__(self, parameters: Mapping[int, tuple[Tensor, str]]) -> None:
        trainable = [pair for pair in parameters.values() if pair[0].requires_grad and has_numbers(pair[0])]
        self._limit = _MAX_EXACT if sum(pair[0].numel() for pair in trainable) <= _MAX_EXACT else _SAMPLE_SIZE
        self._copies = [(tensor, layer, _sample(tensor, self._limit).clone()) for tensor, layer in trainable]

    def update_ratios(self) -> dict[str, float]:
        """For each layer, the norm of its change since the copy, over the norm of the copy."""
        layers, olds, news = [], [], []
        for tensor, layer, old in self._copies:
            new = _sample(tensor, self._limit)
            if new.shape == old.shape and new.device == old.device:
                layers.append(layer)
                olds.append(old)
                news.append(new)
        found = norms([*torch._foreach_sub(news, olds), *olds]) if olds else []
        change, sizes = (by_layer(zip(layers, found[at:], strict=False)) for at in (0, len(layers)))
        return {layer: _ratio(change[layer], sizes[layer]) for layer in change}


def _ratio(change: float, size: float) -> float:
    if math.isinf(change):
        return math.inf
    # Weights that start at zero have no size to compare with, but have changed entirely.
    return change / size if size else float(change > 0)


def _sample(parameter: Tensor, limit: int) -> Tensor:
    numbers = elements(parameter)
    # Rows differ in size, as an embedding's do, so a sample needs many of them.
    stride = min(math.ceil(numbers.numel() / limit), len(numbers) // _MIN_ROWS) if numbers.ndim else 1
    return numbers[::stride] if stride > 1 else numbers

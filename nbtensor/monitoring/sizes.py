"""Norms of many tensors at once, with one wait for each device. Call all of this inside `unobserved`."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch._C import DispatchKey, _dispatch_keys
from torch._C._functorch import is_legacy_batchedtensor
from torch.nn.parameter import is_lazy

from nbtensor.common.elements import as_real, is_inexact

_PLAIN = Tensor, torch.nn.Parameter
_readable: dict[tuple[int, torch.dtype], bool] = {}


def is_distributed(tensor: object) -> bool:
    """Whether it is a `DTensor`, as the parameters of a model under FSDP2 are."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local(tensor: Tensor) -> Tensor:
    """The part of the tensor that this process holds."""
    is_plain = type(tensor) in _PLAIN or not is_distributed(tensor)
    return tensor if is_plain else tensor._local_tensor  # type: ignore[attr-defined]


def has_numbers(tensor: object) -> bool:
    if type(tensor) not in _PLAIN and (not isinstance(tensor, Tensor) or is_lazy(tensor)):
        return False
    assert isinstance(tensor, Tensor)
    # The answer depends only on these, and a monitor asks hundreds of times in a step.
    kind = _dispatch_keys(tensor).raw_repr(), tensor.dtype
    if (is_readable := _readable.get(kind)) is None:
        absent = tensor.is_meta or tensor.is_nested or tensor.is_mkldnn or is_legacy_batchedtensor(tensor)
        is_wrapper = _dispatch_keys(tensor).has(DispatchKey.Python)
        is_readable = _readable[kind] = not (absent or is_wrapper) and is_inexact(tensor.dtype)
    return is_readable and tensor.numel() > 0


def elements(tensor: Tensor) -> Tensor:
    """Real numbers with the same norm as the tensor."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    return tensor if tensor.dtype is torch.float32 else as_real(tensor)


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

"""How far each layer's weights move in a step. Version counters would miss `p.data -= ...`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from nbtensor.copies.bits import checksum, is_freed
from nbtensor.monitoring.sizes import elements, has_numbers, local

#: The updates of a model with more elements are measured on evenly spaced elements of each parameter.
_MAX_EXACT = 262_144
#: About the fewest elements in such a sample, and the fewest from each row and each column.
_SAMPLE_SIZE, _PER_LINE = 4_096, 16
#: Norms are taken of blocks of so many elements, all in one call, and each block belongs to one layer.
_BLOCK = 256


class Weights:
    """A copy of the trainable parameters, as they were at the last `remember`."""

    def __init__(self, parameters: Mapping[int, tuple[Tensor, str]]) -> None:
        self._layout = _layout(parameters)
        trainable = [(tensor, layer) for tensor, layer in parameters.values() if _is_trainable(tensor)]
        limit = _MAX_EXACT if sum(pair[0].numel() for pair in trainable) <= _MAX_EXACT else _SAMPLE_SIZE
        groups = defaultdict(list)
        for tensor, layer in trainable:
            groups[tensor.device, tensor.dtype].append((tensor, layer))
        self._copies = [_Copy(group, limit) for group in groups.values()]

    def fits(self, parameters: Mapping[int, tuple[Tensor, str]]) -> bool:
        """Whether these are still the parameters that it was made for."""
        return _layout(parameters) == self._layout

    def remember(self) -> None:
        for copy in self._copies:
            copy.remember()

    def update_ratios(self, remember: bool = False) -> dict[str, float]:
        """For each layer, the norm of its change since the copy, over the norm of the copy."""
        squares: dict[str, tuple[float, float]] = {}
        for copy in self._copies:
            for layer, change, size in copy.compare(remember):
                before = squares.get(layer, (0.0, 0.0))
                squares[layer] = before[0] + change, before[1] + size
        return {
            layer: _ratio(math.sqrt(change), math.sqrt(size)) for layer, (change, size) in squares.items()
        }


class _Copy:
    """Samples of parameters of one device and dtype, in one tensor, so that few calls handle them."""

    def __init__(self, parameters: list[tuple[Tensor, str]], limit: int) -> None:
        self._tensors, self._layers = [pair[0] for pair in parameters], [pair[1] for pair in parameters]
        self._limit = limit
        self._addresses, self._samples = self._find_samples()
        blocks = [math.ceil(sample.numel() / _BLOCK) for sample in self._samples]
        self._starts = np.cumsum([0, *blocks[:-1]])
        first = self._samples[0]
        dtype = torch.float64 if first.dtype is torch.float64 else torch.float32
        with torch.inference_mode(False):
            #: The weights as they are now, and as they were.
            self._both = torch.zeros(2, sum(blocks), _BLOCK, dtype=dtype, device=first.device)
            now = self._both[0].view(-1)
            places = zip(self._starts * _BLOCK, self._samples, strict=True)
            self._places = [now[start : start + part.numel()].view(part.shape) for start, part in places]
        self.remember()

    def remember(self) -> None:
        if self._read():
            self._both[1] = self._both[0]

    def compare(self, remember: bool) -> Iterable[tuple[str, float, float]]:
        """Each parameter's layer, and the squared norms of its change and of its copy."""
        if not self._read():
            return ()
        now, before = self._both
        sizes = before.norm(dim=1)
        change = before.sub_(now) if remember else before - now
        norms = torch.stack([change.norm(dim=1), sizes]).cpu().double()
        if remember:
            before.copy_(now)
        changes, squares = np.add.reduceat(norms.square_().numpy(), self._starts, axis=1).tolist()
        return zip(self._layers, changes, squares, strict=True)

    def _read(self) -> bool:
        """False if a parameter has changed its shape or device, or has been freed."""
        if [_address(tensor) for tensor in self._tensors] != self._addresses:
            if not all(map(_is_readable, self._tensors)):
                return False
            addresses, samples = self._find_samples()
            if [(new.shape, new.device) for new in samples] != [
                (old.shape, old.device) for old in self._places
            ]:
                return False
            self._addresses, self._samples = addresses, samples
        torch._foreach_copy_(self._places, self._samples)
        return True

    def _find_samples(self) -> tuple[list[object], list[Tensor]]:
        """They share their parameters' memory, and so stay current for as long as that does not move."""
        return [*map(_address, self._tensors)], [_sample(tensor, self._limit) for tensor in self._tensors]


def _address(parameter: Tensor) -> object:
    """Never the same twice for a sparse parameter, whose values are not sampled in place."""
    own = local(parameter)
    return own.data_ptr() if own.layout is torch.strided else object()


def _layout(parameters: Mapping[int, tuple[Tensor, str]]) -> list[object]:
    return [
        (key, tensor.shape, tensor.dtype, tensor.device)
        for key, (tensor, _) in parameters.items()
        if tensor.requires_grad and not is_lazy(tensor)
    ]


def fingerprint(parameters: Iterable[Tensor]) -> list[int]:
    """Numbers that almost any update changes, even one that misses the elements which `Weights` copies."""
    return [int(checksum(elements(local(tensor)))) for tensor in parameters if _is_trainable(tensor)]


def _is_trainable(parameter: Tensor) -> bool:
    return parameter.requires_grad and _is_readable(parameter)


def _is_readable(parameter: Tensor) -> bool:
    """Sharded training frees the memory of the whole parameters that it gathers, so those are left out."""
    own = local(parameter)
    return has_numbers(own) and not (own.layout is torch.strided and is_freed(own))


def _ratio(change: float, size: float) -> float:
    if not math.isfinite(change):
        return math.inf
    # Weights that start at zero have no size to compare with, but have changed entirely.
    return change / size if size else float(change > 0)


def _sample(parameter: Tensor, limit: int) -> Tensor:
    """A view of some elements of every row and column. An update may move only one, as in an embedding."""
    numbers = elements(local(parameter).data)
    if numbers.numel() <= limit:
        return numbers
    strides = numbers.stride()
    numbers = numbers.permute(sorted(range(numbers.ndim), key=lambda axis: -strides[axis]))
    rows, columns = len(numbers), numbers.numel() // len(numbers)
    widest = min(numbers.numel() // limit, rows // _PER_LINE, columns // _PER_LINE)
    if widest <= 1 or not numbers.is_contiguous():
        return numbers
    # A stride that shared a factor with a row's length would meet the same columns in every row.
    return numbers.view(-1)[:: next(n for n in range(widest, 0, -1) if math.gcd(n, columns) == 1)]

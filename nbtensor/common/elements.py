"""A tensor's elements in forms that can be measured and drawn, whatever its dtype and layout.

The work is done on the tensor's own device, unless a function says otherwise.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nbtensor.common.devices import has_float64

#: The dtypes that torch can compare and reduce on every device.
_ORDERED = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_ORDERED |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
#: The dtypes whose elements are less than a byte, or are no numbers.
_PACKED = re.compile(r"torch\.(bits.*|float4.*|u?int[1-7])")
_MAX_DENSIFIED = 1 << 16
THUMBNAIL = (20, 24)


def is_inexact(dtype: torch.dtype) -> bool:
    """Whether it is floating point or complex, as a tensor must be to have a gradient."""
    return dtype.is_floating_point or dtype.is_complex


def is_half_complex(dtype: torch.dtype) -> bool:
    return dtype.is_complex and dtype.itemsize < 8


def why_unreadable(tensor: Tensor) -> str | None:
    """Why a tensor has no elements to draw, if it has none."""
    if tensor.is_meta:
        return "no data"
    if tensor.is_nested:
        return "nested"
    if not tensor.numel():
        return "empty"
    is_packed = tensor.dtype not in _ORDERED and _PACKED.fullmatch(str(tensor.dtype))
    return "packed" if is_packed else None


def readable(tensor: Tensor) -> Tensor:
    """The same elements as a strided tensor or, if it is sparse and large, a coalesced COO one."""
    tensor = tensor.detach()
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout == torch.strided:
        return tensor.resolve_conj().resolve_neg()
    if tensor.is_mkldnn or tensor.numel() <= _MAX_DENSIFIED:
        return tensor.to_dense()
    coordinates: Tensor = tensor.to_sparse_coo()
    return coordinates.coalesce()


def dense(tensor: Tensor) -> Tensor:
    """The same elements as a strided tensor, however large that is."""
    return readable(tensor).to_dense()


def stored(tensor: Tensor) -> Tensor:
    """The elements that a readable tensor holds in memory. Any others are zero."""
    return tensor.values() if tensor.is_sparse else tensor


def unexpanded(tensor: Tensor) -> Tensor:
    """The tensor with each expanded axis cut to length 1. Expanded, it may be too large to copy or read."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def ordered(tensor: Tensor) -> Tensor:
    """Elements that can be compared: complex ones become their magnitudes."""
    if tensor.is_complex():
        return (tensor.to(torch.complex64) if is_half_complex(tensor.dtype) else tensor).abs()
    if tensor.dtype in _ORDERED:
        return tensor
    return tensor.to(torch.uint8 if tensor.dtype == torch.bool else widest_float(tensor))


def as_real(tensor: Tensor) -> Tensor:
    """A strided tensor as real numbers: a complex one gains a last axis for its two parts."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def add(total: object, part: object) -> Tensor | None:
    """The sum of two contributions to a gradient, or None unless both were kept as tensors."""
    if not isinstance(total, Tensor) or not isinstance(part, Tensor) or total.shape != part.shape:
        return None
    # Torch adds a sparse tensor to a dense one, but not the other way round.
    return total + part if total.layout == torch.strided else part + total


def widest_float(tensor: Tensor) -> torch.dtype:
    return torch.float64 if has_float64(tensor.device) else torch.float32


def where_float64_is(tensor: Tensor) -> Tensor:
    """A readable tensor as it is or, if its device has no float64, on the CPU. That waits for the device."""
    if has_float64(tensor.device):
        return tensor
    return tensor.cpu() if tensor.is_sparse else unexpanded(tensor).cpu().expand(tensor.shape)


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """The last two axes. A vector is one row."""
    rows, columns = (1, 1, *shape)[-2:]
    return rows, columns


@dataclass(frozen=True)
class Grid:
    """Part of a tensor. A cell is the element of greatest magnitude in its `block`."""

    cells: Tensor
    block: tuple[int, int]


def grid(tensor: Tensor, index: Sequence[int], rows: range, columns: range, most: tuple[int, int]) -> Grid:
    """The matrix `tensor[*index, rows, columns]` of a readable tensor, in at `most` so many cells."""
    block = (math.ceil(len(rows) / most[0]), math.ceil(len(columns) / most[1]))
    if tensor.is_sparse:
        return Grid(_sparse_cells(tensor, index, rows, columns, block), block)
    matrix = torch.atleast_2d(tensor[tuple(index)])[rows.start : rows.stop, columns.start : columns.stop]
    return Grid(pooled(matrix, block), block)


def pooled(matrices: Tensor, block: tuple[int, int]) -> Tensor:
    """The element of greatest magnitude in each block of the last two axes."""
    if block == (1, 1):
        return matrices
    sides = [math.ceil(length / size) for length, size in zip(matrices.shape[-2:], block, strict=True)]
    distinct = ordered(unexpanded(matrices))
    high, low = (_pool(distinct, block, extreme) for extreme in (torch.amax, torch.amin))
    return _greater_magnitude(high, low).expand(*matrices.shape[:-2], *sides)


def largest(tensor: Tensor, axes: Iterable[int]) -> Tensor:
    """The element of greatest magnitude along these axes of a strided tensor, which stay with size 1."""
    long = tuple(axis for axis in axes if tensor.size(axis) > 1)
    if not long:
        return ordered(tensor)
    distinct = ordered(unexpanded(tensor))
    found = _greater_magnitude(distinct.amax(long, keepdim=True), distinct.amin(long, keepdim=True))
    return found.expand([1 if axis in long else size for axis, size in enumerate(tensor.shape)])


def thumbnail(tensor: Tensor) -> Grid:
    """The first matrix of a tensor. Axes of length 1 are skipped, or pooled features would be one cell."""
    if tensor.dim() > 2 and not tensor.is_sparse:
        tensor = tensor.squeeze()
    rows, columns = matrix_shape(tensor.shape)
    return grid(tensor, [0] * (tensor.dim() - 2), range(rows), range(columns), THUMBNAIL)


def whole_thumbnail(tensor: Tensor) -> Tensor:
    """As `thumbnail`, but a cell is the element of greatest magnitude in its block of every matrix."""
    tensor = torch.atleast_2d(tensor.squeeze() if tensor.dim() > 2 else tensor)
    rows, columns = matrix_shape(tensor.shape)
    block = (math.ceil(rows / THUMBNAIL[0]), math.ceil(columns / THUMBNAIL[1]))
    distinct, leading = ordered(unexpanded(tensor)), tuple(range(tensor.dim() - 2))
    high, low = (
        _pool(extreme(distinct, leading) if leading else distinct, block, extreme)
        for extreme in (torch.amax, torch.amin)
    )
    return _greater_magnitude(high, low).expand(math.ceil(rows / block[0]), math.ceil(columns / block[1]))


def _pool(matrices: Tensor, block: tuple[int, int], reduce: Callable[..., Tensor]) -> Tensor:
    for size in block:
        if size > 1:
            count, rest = divmod(matrices.shape[-2], size)
            whole, *last = matrices.split((count * size, rest), -2) if rest else (matrices,)
            matrices = reduce(whole.unflatten(-2, (count, size)), -2)
            if last:
                matrices = torch.cat([matrices, reduce(last[0], -2, keepdim=True)], -2)
        matrices = matrices.mT
    return matrices


def _greater_magnitude(high: Tensor, low: Tensor) -> Tensor:
    # A comparison with NaN is false, and amax has carried any NaN into `high`.
    if high.is_floating_point():
        return torch.where(-low > high, low, high)
    wide = widest_float(high)  # the least integer has no negative
    return torch.where(low.to(wide).abs() > high.to(wide).abs(), low, high)


def _sparse_cells(
    tensor: Tensor, index: Sequence[int], rows: range, columns: range, block: tuple[int, int]
) -> Tensor:
    values = tensor.values()
    found = values.nonzero().T
    elements = values[tuple(found)]
    *leading, column = torch.cat([tensor.indices()[:, found[0]], found[1:]])
    row = leading.pop() if leading else torch.zeros_like(column)
    inside = (row >= rows.start) & (row < rows.stop) & (column >= columns.start) & (column < columns.stop)
    for axis, position in zip(leading, index, strict=True):
        inside &= axis == position
    height, width = math.ceil(len(rows) / block[0]), math.ceil(len(columns) / block[1])
    cell = (row[inside] - rows.start) // block[0] * width + (column[inside] - columns.start) // block[1]
    elements = elements[inside] if block == (1, 1) else ordered(elements[inside])
    cells = elements.new_zeros(height * width)
    if block == (1, 1):
        return cells.index_put((cell,), elements).view(height, width)
    high, low = (cells.scatter_reduce(0, cell, elements, extreme) for extreme in ("amax", "amin"))
    return _greater_magnitude(high, low).view(height, width)

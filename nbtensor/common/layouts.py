"""Turns a tensor of any rank into matrices to draw, by a layout that says what to do with each axis."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nbtensor.common.elements import largest, ordered, pooled, stored, unexpanded, widest_float

#: For each axis: a position to slice it at, one of `PLACES`, or one of `REDUCTIONS`.
Layout = tuple[int | str, ...]
Number = TypeVar("Number", bound=np.generic)

PLACES = ("tiles", "colour", "rows", "columns")
REDUCTIONS = ("norm", "mean", "greatest")
#: So many elements are widened to float64 at once.
_PIECE = 1 << 22
_SAMPLE = 1 << 14
#: The share of cells that may be beyond the ends of a colour scale.
_TRIMMED = 0.02


def matrix_layout(rank: int) -> Layout:
    """The first matrix."""
    return (*[0] * (rank - 2), *("rows", "columns")[max(2 - rank, 0) :])


def checked(layout: Sequence[object], shape: Sequence[int]) -> Layout:
    if len(layout) != len(shape):
        raise ValueError(f"the layout {list(layout)} must have one entry for each axis of {list(shape)}")
    uses: list[int | str] = []
    for use, size in zip(layout, shape, strict=True):
        if not isinstance(use, int | str) or (isinstance(use, str) and use not in PLACES + REDUCTIONS):
            raise ValueError(f"an axis takes an index or one of {PLACES + REDUCTIONS}, not {use!r}")
        if isinstance(use, int) and not 0 <= use < size:
            raise IndexError(f"index {use} is outside an axis of size {size}")
        if use == "colour" and size not in (1, 3):
            raise ValueError(f"colour needs an axis of size 1 or 3, not {size}")
        uses.append(use)
    if any(uses.count(place) > 1 for place in PLACES) or len(set(uses).intersection(REDUCTIONS)) > 1:
        raise ValueError(f"the layout {uses} puts two axes in one place, or reduces in two ways")
    return tuple(uses)


def sliced(tensor: Tensor, layout: Layout) -> Tensor:
    """The elements that a layout draws or reduces. Each sliced axis stays, with size 1."""
    return tensor[tuple(slice(use, use + 1) if isinstance(use, int) else slice(None) for use in layout)]


def with_reductions(tensor: Tensor, layout: Layout) -> Tensor:
    """Each axis that the layout reduces stays, with size 1."""
    axes = [axis for axis, use in enumerate(layout) if use in REDUCTIONS]
    return reduced(tensor, axes, str(layout[axes[0]])) if axes else tensor


def arranged(tensor: Tensor, layout: Layout) -> Tensor:
    """A strided tensor with an axis for each of `PLACES`, which has size 1 if the layout puts none there."""
    tensor = with_reductions(sliced(tensor, layout), layout)
    tensor = tensor[tuple(slice(None) if use in PLACES else 0 for use in layout)]
    placed = [use for use in layout if use in PLACES]
    tensor = tensor.permute([placed.index(place) for place in PLACES if place in placed])
    return tensor[tuple(slice(None) if place in placed else None for place in PLACES)]


def every_cell(tensor: Tensor, layout: Layout, block: tuple[int, int]) -> Tensor:
    """The cells of all slices, in any order, if each is the largest of a block and of all colours."""
    cells = largest(tensor, [layout.index("colour")]) if "colour" in layout else tensor
    for place, size in zip(("rows", "columns"), block, strict=True):
        if size > 1:
            axis = layout.index(place)
            cells = pooled(cells.movedim(axis, -1)[None], (1, size))[0].movedim(-1, axis)
    return cells


def reduced(tensor: Tensor, axes: Sequence[int], how: str) -> Tensor:
    """One of `REDUCTIONS` along these axes, which stay with size 1. Complex elements count by magnitude."""
    distinct = unexpanded(tensor)
    shape = [1 if axis in axes else size for axis, size in enumerate(tensor.shape)]
    kept = [axis for axis in range(tensor.dim()) if axis not in axes]
    if kept and distinct.numel() > _PIECE:
        along = max(kept, key=distinct.size)
        pieces = distinct.chunk(math.ceil(distinct.numel() / _PIECE), along)
        result = torch.cat([_reduce(piece, axes, how) for piece in pieces], along)
    else:
        result = _reduce(distinct, axes, how)
    if how == "norm" and distinct is not tensor:
        result = result * math.sqrt(math.prod(tensor.size(axis) / distinct.size(axis) for axis in axes))
    return result.expand(shape)


def _reduce(tensor: Tensor, axes: Sequence[int], how: str) -> Tensor:
    if how == "greatest":
        return ordered(tensor).amax(tuple(axes), keepdim=True)
    wide = ordered(tensor).to(widest_float(tensor))
    if not axes:
        return wide.abs() if how == "norm" else wide
    if how == "mean":
        return wide.mean(tuple(axes), keepdim=True)
    if tensor.dtype not in (wide.dtype, wide.dtype.to_complex()):
        return torch.linalg.vector_norm(wide, dim=tuple(axes), keepdim=True)  # type: ignore[no-any-return]
    # There is no wider type, so divide by the largest element, or squares could overflow or round to zero.
    unit = wide.abs().amax(tuple(axes), keepdim=True)
    unit = unit.where((unit > 0) & unit.isfinite(), 1)
    return unit * torch.linalg.vector_norm(wide / unit, dim=tuple(axes), keepdim=True)  # type: ignore[no-any-return]


def along(tensor: Tensor, layout: Layout, axis: int, how: str) -> Tensor:
    """A number for each position of one axis, over the slice that the layout takes of the other axes."""
    others = [other for other in range(tensor.dim()) if other != axis]
    part = sliced(tensor, (*layout[:axis], "rows", *layout[axis + 1 :]))
    return (part if part.numel() == part.size(axis) else reduced(part, others, how)).flatten()


def dead_positions(tensor: Tensor, axis: int) -> list[int]:
    """The positions of an axis at which every element of the whole tensor is zero."""
    others = [other for other in range(tensor.dim()) if other != axis]
    peaks = largest(tensor, others).flatten()
    return (peaks == 0).nonzero().flatten().tolist()


def colour_limit(tensor: Tensor) -> float:
    """The magnitude that gets the strongest colour.

    It is the largest element, unless that is an outlier which would leave the rest pale.
    """
    elements = unexpanded(stored(tensor))
    if not elements.numel():
        return 0.0
    sample = elements
    if elements.numel() > _SAMPLE:
        # Places at a fixed stride could all fall in one column. These are the same each time.
        places = np.random.default_rng(0).integers(elements.numel(), size=_SAMPLE)
        sample = elements[tuple(map(torch.as_tensor, np.unravel_index(places, elements.shape)))]
    peak = abs(float(largest(elements, range(elements.dim()))))
    if not math.isfinite(peak):
        peak = float(ordered(elements).nan_to_num(0, 0, 0).abs().max())
    return trimmed_limit(ordered(sample.cpu()).double().numpy(), peak)


def trimmed_limit(numbers: NDArray[np.float64], peak: float = 0.0) -> float:
    """`colour_limit` of an array. If that is only a sample, `peak` is the largest finite magnitude of all."""
    sizes = np.abs(numbers[np.isfinite(numbers) & (numbers != 0)])
    peak = float(sizes.max(initial=peak))
    if sizes.size < 20:
        return peak
    place = sizes.size - 1 - math.ceil(sizes.size * _TRIMMED)
    usual = float(np.partition(sizes, place)[place])
    return usual if peak > 1.5 * usual else peak


def as_grid(tiles: NDArray[Number], across: int, gap: float) -> NDArray[Number]:
    """Matrices or images in rows of so many, with a line of `gap` between them."""
    count, height, width, *colour = tiles.shape
    down = math.ceil(count / across)
    sheet = np.full((down * (height + 1) - 1, across * (width + 1) - 1, *colour), gap, tiles.dtype)
    for at, tile in enumerate(tiles):
        top, left = at // across * (height + 1), at % across * (width + 1)
        sheet[top : top + height, left : left + width] = tile
    return sheet


def pixel_range(low: float, high: float) -> tuple[float, float]:
    """The numbers that are black and white in an image whose elements lie between these."""
    if low >= 0 and 0.2 < high <= 1:
        return 0.0, 1.0
    return (0.0, 255.0) if low >= 0 and 50 < high <= 255 else (low, high)


def pixels(tiles: Tensor, black: float, white: float, most: int) -> NDArray[np.uint8]:
    """Tiles from `arranged`, as RGB bytes with at most so many to a side. NaN and infinity are yellow."""
    step = math.ceil(max(tiles.shape[-2:]) / (4 * most))
    image = ordered(tiles[..., ::step, ::step].cpu()).double()
    if (block := math.ceil(max(image.shape[-2:]) / most)) > 1:
        sides = [min(block, side) for side in image.shape[-2:]]
        image = torch.nn.functional.avg_pool2d(image, sides, ceil_mode=True)
    numbers = image.expand(-1, 3, -1, -1).movedim(1, -1).numpy()
    with np.errstate(all="ignore"):
        levels = np.clip((numbers - black) / ((white - black) or 1), 0, 1) * 255
    is_finite = np.isfinite(numbers).all(-1, keepdims=True)
    return np.rint(np.where(is_finite, levels, (255, 214, 0))).astype(np.uint8)

"""New tensors for those that the program was given, sharing memory just as they did."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from nbtensor.recording import Value
from nbtensor.replay.errors import ReplayError, not_kept


def is_input(value: Value) -> bool:
    return value.op is None and value.previous is None and value.origin is None


def _is_rewired_view(value: Value) -> bool:
    """A view from outside gets a node, out of the tape's sight, when an op writes to its base."""
    unseen = value.op is not None and value.op.call is None and value.origin is None
    return unseen and value.memory is not None and value.memory[3]


def make_inputs(values: list[Value], changes: Mapping[Value, Tensor]) -> dict[Value, Tensor]:
    blocks: dict[object, list[Value]] = defaultdict(list)
    for value in filter(is_input, values):
        blocks[(value.memory[0], value.device) if value.memory and value.shape.numel() else value].append(
            value
        )
    for value in filter(_is_rewired_view, values):
        if value.memory and (block := (value.memory[0], value.device)) in blocks:
            blocks[block].append(value)
    tensors: dict[Value, Tensor] = {}
    for members in blocks.values():
        tensors |= _sharing(members, changes) if len(members) > 1 else _alone(members[0], changes)
    return tensors


def numbers_of(value: Value, changes: Mapping[Value, Tensor]) -> Tensor:
    numbers = changes.get(value, value.data)
    if numbers is None:
        raise not_kept(value)
    return numbers


def _alone(value: Value, changes: Mapping[Value, Tensor]) -> dict[Value, Tensor]:
    """Strides decide whether `reshape` gives a view, and in which order sums are rounded."""
    numbers = numbers_of(value, changes)
    if value.memory is None or numbers.is_quantized or (value in changes and _overlaps_itself(value)):
        return {value: _connected(value, numbers.clone())}
    tensor = torch.empty_strided(value.shape, value.memory[2], dtype=value.dtype, device=value.device)
    _fill(tensor, numbers)
    return {value: _connected(value, tensor, keep_strides=True)}


def _sharing(members: list[Value], changes: Mapping[Value, Tensor]) -> dict[Value, Tensor]:
    spans = {value: _span(value) for value in members}
    start = min(low for low, _ in spans.values()) // 64 * 64
    size = max(high for _, high in spans.values()) - start
    storage = torch.empty(-(-size // 64) * 64, dtype=torch.uint8, device=members[0].device).untyped_storage()

    def place(value: Value) -> tuple[torch.Size, tuple[int, ...], int]:
        assert value.memory is not None
        return value.shape, value.memory[2], (spans[value][0] - start) // value.dtype.itemsize

    tensors = {}
    for value in members:
        shape, strides, offset = place(value)
        empty = torch.empty(0, dtype=value.dtype, device=value.device)
        tensors[value] = empty.set_(storage, offset, shape, strides)
    # A tensor that the tape met later may show writes that the replay has yet to make.
    for value in reversed(members):
        _fill(tensors[value], numbers_of(value, changes if value.data is None else {}))
    for value in filter(changes.__contains__, members):
        _fill(tensors[value], changes[value])
        if not torch.allclose(tensors[value], changes[value], 0, 0, equal_nan=True):
            raise ReplayError(
                f"Elements of {value.name} share memory, so they cannot be given different numbers."
            )

    # Autograd must know a view for one, or a write to it would give its base no gradient.
    views = [value for value in members if value.memory and value.memory[3] and value.kind != "leaf"]
    bases = sorted(set(members).difference(views), key=lambda value: (not value.requires_grad, value.index))
    for value in bases:
        tensors[value] = _connected(value, tensors[value], keep_strides=True)
    whole = {
        value.dtype: torch.empty(0, dtype=value.dtype, device=value.device).set_(storage) for value in views
    }
    for value in views:
        low, high = spans[value]
        fitting = (
            tensors[base]
            for base in bases
            if base.dtype == value.dtype
            and (base.requires_grad == value.requires_grad or value.op is not None)
            and spans[base][0] <= low
            and high <= spans[base][1]
        )
        base = next(fitting, whole[value.dtype])
        tensors[value] = _connected(value, base.as_strided(*place(value)), keep_strides=True)
    return tensors


def _connected(value: Value, tensor: Tensor, keep_strides: bool = False) -> Tensor:
    """A tensor that was computed before the block is no leaf, so it may be written to."""
    if not value.requires_grad or tensor.requires_grad or value.op is not None:
        return tensor
    tensor = tensor.detach().requires_grad_()
    if value.kind != "input":
        return tensor
    result = tensor.clone()
    if keep_strides:
        result.data = tensor.data
    return result


def _fill(tensor: Tensor, numbers: Tensor) -> None:
    if 0 in tensor.stride():
        core = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
        tensor, numbers = tensor[core], numbers[core]
    tensor.copy_(numbers)


def _span(value: Value) -> tuple[int, int]:
    """In bytes."""
    assert value.memory is not None
    _, offset, strides, _ = value.memory
    last = sum((size - 1) * stride for size, stride in zip(value.shape, strides, strict=True))
    return offset * value.dtype.itemsize, (offset + last + 1) * value.dtype.itemsize


def _overlaps_itself(value: Value) -> bool:
    assert value.memory is not None
    reach = 0
    for stride, size in sorted(zip(value.memory[2], value.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False

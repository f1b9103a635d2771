"""Makes a replay's input tensors, with the strides and the shared memory that the recorded ones had."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nbtensor.common.convert import as_tensor
from nbtensor.common.elements import is_inexact, unexpanded
from nbtensor.recording import Value
from nbtensor.replay.errors import ReplayError, not_kept

#: New numbers for some of a program's values.
Changes = Mapping[Value, Tensor]

#: In bytes. A shared storage starts and ends at a multiple of it, so that it suits tensors of any dtype.
_ALIGNMENT = 64


def convert_change(label: str, given: Any, old: Value | Tensor, device: torch.device) -> Tensor:
    """The user's new numbers, in the shape and dtype of `old`. An integer dtype must hold them exactly."""
    like = torch.empty((), dtype=old.dtype, device=device).expand(old.shape)
    numbers = as_tensor(label, given, like).detach()
    if not is_inexact(old.dtype):
        exact = as_tensor(label, given, torch.empty((), dtype=torch.float64, device="cpu").expand(old.shape))
        if not torch.equal(numbers.cpu().to(exact), exact):
            raise TypeError(f"{label} does not fit its dtype, {old.dtype}.")
    return numbers


def is_unwritten(value: Value) -> bool:
    """Whether nothing had written any of its elements, so that no numbers are missing."""
    return 0 < value.uninitialised == value.shape.numel()


def numbers_of(value: Value, changes: Changes) -> Tensor:
    numbers = changes.get(value, value.data)
    if numbers is None and is_unwritten(value):
        return torch.zeros(value.shape, dtype=value.dtype, device=value.device)
    if numbers is None:
        raise not_kept(value)
    return numbers


def make_inputs(values: list[Value], changes: Changes) -> dict[Value, Tensor]:
    by_storage: dict[object, list[Value]] = defaultdict(list)
    for value in values:
        if value.op is None and value.previous is None and value.origin is None:
            key = (value.memory[0], value.device) if value.memory and value.shape.numel() else value
            by_storage[key].append(value)
    for value in filter(_is_view_with_new_node, values):
        if value.memory and (key := (value.memory[0], value.device)) in by_storage:
            by_storage[key].append(value)
    tensors: dict[Value, Tensor] = {}
    for group in by_storage.values():
        tensors |= _make_shared(group, changes) if len(group) > 1 else {group[0]: _make(group[0], changes)}
    return tensors


def _is_input_view(value: Value) -> bool:
    return value.memory is not None and value.memory[3]


def _is_view_with_new_node(value: Value) -> bool:
    """A write to its base gives an input view a new node, which the tape shows as an op with no `call`."""
    return value.op is not None and value.op.call is None and value.origin is None and _is_input_view(value)


def _make(value: Value, changes: Changes) -> Tensor:
    """Keep the strides: they decide whether `reshape` gives a view, and in which order sums are rounded."""
    numbers = numbers_of(value, changes)
    if value.memory is None or numbers.is_quantized or (value in changes and _overlaps_itself(value)):
        return _with_history(value, numbers.clone(), keep_memory=False)
    tensor = torch.empty_strided(value.shape, value.memory[2], dtype=value.dtype, device=value.device)
    _fill(tensor, numbers)
    return _with_history(value, tensor)


def _make_shared(group: list[Value], changes: Changes) -> dict[Value, Tensor]:
    """Tensors in one storage, which overlap as the recorded ones did."""
    spans = {value: _byte_span(value) for value in group}
    start = min(low for low, _ in spans.values()) // _ALIGNMENT * _ALIGNMENT
    size = math.ceil((max(high for _, high in spans.values()) - start) / _ALIGNMENT) * _ALIGNMENT
    storage = torch.empty(size, dtype=torch.uint8, device=group[0].device).untyped_storage()

    def whole(value: Value) -> Tensor:
        return torch.empty(0, dtype=value.dtype, device=value.device).set_(storage)

    def place(value: Value) -> tuple[int, torch.Size, tuple[int, ...]]:
        assert value.memory is not None
        return (spans[value][0] - start) // value.dtype.itemsize, value.shape, value.memory[2]

    tensors = {value: whole(value).set_(storage, *place(value)) for value in group}
    # The earliest copy goes in last, since a later one may show writes that the replay has yet to make.
    for value in sorted(group, key=lambda value: (is_unwritten(value), value.index), reverse=True):
        _fill(tensors[value], numbers_of(value, changes if value.data is None else {}))
    for value in filter(changes.__contains__, group):
        _fill(tensors[value], changes[value])
        if not torch.allclose(tensors[value], changes[value], 0, 0, equal_nan=True):
            raise ReplayError(
                f"Elements of {value.name} share memory, so they cannot be given different numbers."
            )

    # Make each view from its base. Otherwise a write to the view would give the base no gradient.
    views = [value for value in group if _is_input_view(value) and value.kind != "leaf"]
    bases = sorted(set(group).difference(views), key=lambda value: (not value.requires_grad, value.index))
    for value in bases:
        tensors[value] = _with_history(value, tensors[value])
    default_bases = {value.dtype: whole(value) for value in views}
    for value in views:
        (low, high), (offset, shape, strides) = spans[value], place(value)
        candidates = (
            tensors[base]
            for base in bases
            if base.dtype == value.dtype
            and (base.requires_grad == value.requires_grad or value.op is not None)
            and spans[base][0] <= low
            and high <= spans[base][1]
        )
        base = next(candidates, default_bases[value.dtype])
        tensors[value] = _with_history(value, base.as_strided(shape, strides, offset))
    return tensors


def _with_history(value: Value, tensor: Tensor, keep_memory: bool = True) -> Tensor:
    """Require grad as the value did. A result from before the block gets a node, so ops may write to it."""
    if not value.requires_grad or tensor.requires_grad or value.op is not None:
        return tensor
    tensor = tensor.detach().requires_grad_()
    if value.kind != "input":
        return tensor
    result = tensor.clone()
    if keep_memory:
        result.data = tensor.data
    return result


def _fill(tensor: Tensor, numbers: Tensor) -> None:
    """Like `copy_`, which refuses to write to an expanded tensor."""
    core = unexpanded(tensor)
    core.copy_(numbers if core is tensor else numbers[tuple(map(slice, core.shape))])


def _byte_span(value: Value) -> tuple[int, int]:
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

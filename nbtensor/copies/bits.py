"""The bits in a tensor's memory: whether they can be read, and whether they are still the same."""

from operator import mul

import numpy as np
import torch
from torch import Tensor
from torch._C import DispatchKey, _dispatch_keys

from nbtensor.common.elements import as_real, unexpanded
from nbtensor.copies.small import INTEGERS, as_array, is_plain_cpu

_PLAIN = Tensor, torch.nn.Parameter


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is of a subclass that handles its own ops, and so has no plain numbers to copy."""
    return type(tensor) not in _PLAIN and _dispatch_keys(tensor).has(DispatchKey.Python)


def is_freed(tensor: Tensor) -> bool:
    """Whether its storage was freed or shrunk, as sharded training does. Reading it would crash the process.

    The tensor must have a storage: see `storage_of`.
    """
    if tensor.is_nested:
        return False
    room = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
    if tensor.is_contiguous():
        needed = tensor.numel()
    else:
        needed = 1 + sum(map(mul, tensor.size(), steps := tensor.stride())) - sum(steps)
    return room < needed and tensor.numel() > 0 and not (tensor._is_zerotensor() or tensor.is_quantized)


def equal_bits(tensor: Tensor, other: Tensor) -> bool:
    """Whether two strided tensors are alike in every bit. On a GPU, this waits for it."""
    if (tensor.size(), tensor.dtype, tensor.device) != (other.size(), other.dtype, other.device):
        return False
    if 0 in other.stride() and [not step for step in tensor.stride()] == [
        not step for step in other.stride()
    ]:
        tensor, other = unexpanded(tensor.data), unexpanded(other)
    if is_plain_cpu(tensor) and is_plain_cpu(other) and tensor.numel() and tensor.itemsize <= 8:
        integers = f"i{tensor.itemsize}"  # NumPy compares about five times as fast as `torch.equal`
        return not np.count_nonzero(as_array(tensor).view(integers) != as_array(other).view(integers))
    return torch.equal(bits(tensor), bits(other))


def checksum(tensor: Tensor) -> Tensor:
    """A number that almost any write to a strided tensor changes. It stays on the tensor's device."""
    integers = unexpanded(bits(tensor))
    return integers.sum(dtype=torch.int32 if integers.itemsize == 4 else torch.int64)


def bits(tensor: Tensor) -> Tensor:
    """The tensor as integers. Then NaN equals itself."""
    tensor = as_real(tensor.data.resolve_neg())
    return tensor.view(INTEGERS[tensor.itemsize])

"""Tensors made without numbers, which hold whatever their memory held before."""

import torch

from nbtensor.recording.graph import Op

_MAKERS = ("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided")


def leaves_uninitialised(op: Op) -> bool:
    if op.name == "new":  # it takes either a shape or the numbers themselves
        return all(isinstance(arg, int | torch.Size) for arg in op.args[1:])
    return op.name in _MAKERS

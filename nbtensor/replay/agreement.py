"""Compares a replay's numbers with those that the tape kept."""

import torch
from torch import Tensor

from nbtensor.common.elements import is_inexact
from nbtensor.common.stats import Kept, Sketch


def holds(tensor: Tensor, kept: Kept) -> bool:
    """Whether it has exactly these numbers, or this sketch. True if the tape kept nothing."""
    if kept is None:
        return True
    if (tensor.shape, tensor.dtype) != (kept.shape, kept.dtype):
        return False
    if isinstance(kept, Sketch):
        found = Sketch.of(tensor.detach())
        return holds(found.numbers, kept.numbers) and holds(found.thumbnail, kept.thumbnail)
    if (tensor.device, tensor.layout) != (kept.device, kept.layout):
        return False
    tensor, kept = tensor.detach().to_dense(), kept.to_dense()
    return torch.equal(tensor, kept) or bool(((tensor == kept) | (tensor.isnan() & kept.isnan())).all())


def agree(recorded: Kept, found: Kept, least_scale: float = 0) -> bool:
    """Equal but for rounding, which varies between runs on a GPU. True if either was not kept at all.

    Rounding is measured against the largest element, or `least_scale` if that is larger.
    """
    if recorded is None or found is None:
        return True
    if (recorded.shape, recorded.dtype) != (found.shape, found.dtype):
        return False
    margin = torch.finfo(recorded.dtype).eps ** (2 / 3) if is_inexact(recorded.dtype) else 0
    if isinstance(recorded, Sketch) or isinstance(found, Sketch):
        old, new = (kept if isinstance(kept, Sketch) else Sketch.of(kept) for kept in (recorded, found))
        # The counts come first, and rounding may change them.
        recorded, found = old.numbers[3:], new.numbers[3:]
    recorded, found = recorded.to_dense(), found.to_dense()
    if torch.equal(recorded, found):
        return True
    if not margin:
        return False
    wide = torch.promote_types(recorded.dtype, torch.float32) if recorded.itemsize > 1 else torch.float32
    recorded, found = recorded.to(wide), found.to(wide)
    scale = max(least_scale, float(recorded.abs().nan_to_num(0, 0, 0).max()))
    return torch.allclose(recorded, found, 0, margin * scale, equal_nan=True)

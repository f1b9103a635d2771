"""The last guard: whether a formula's result is the number that torch computed."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from nbtensor.recording import Value


def precision(values: Iterable[Value], autocast: torch.dtype | None = None) -> float:
    """The relative rounding error of the coarsest arithmetic that torch may have used on these values."""
    dtypes = [autocast] if autocast else []
    for value in values:
        # A GPU may multiply float32 as TF32, which has float16's digits.
        tf32 = value.dtype == torch.float32 and value.device.type == "cuda"
        dtypes.append(torch.float16 if tf32 else value.dtype)
    return max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point or dtype.is_complex)


def agrees(computed: Tensor, recorded: Tensor, summands: Iterable[Tensor | None], eps: float) -> bool:
    """Whether the two differ by no more than rounding explains.

    Half the digits of the largest element must match. A result that cancels to nearly nothing has no
    digits to match, so the rounding of the `summands` that went into it is allowed too.
    """
    computed, recorded = _components(computed), _components(recorded).to(computed.device)
    if computed.shape != recorded.shape:
        return False
    noise = sum(
        _largest(part) * math.sqrt(max(1, part.numel() / max(1, recorded.numel())))
        for part in summands
        if part is not None
    )
    # Even in float64, a few of torch's kernels use a float32 constant, such as hardsigmoid's 1/6.
    allowed = max(math.sqrt(eps), 1e-7) * _largest(recorded) + 4 * eps * noise
    return torch.allclose(computed, recorded.to(computed.dtype), rtol=0, atol=allowed, equal_nan=True)


def _components(tensor: Tensor) -> Tensor:
    tensor = tensor.to_dense().resolve_conj()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _largest(tensor: Tensor) -> float:
    return _components(tensor).abs().nan_to_num(0, 0).max().item() if tensor.numel() else 0

"""Which device torch would use, whether that has float64, and whether autocast is on for it."""

from collections.abc import Iterable
from functools import cache

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from nbtensor.common.torch_state import unobserved

CPU = torch.device("cpu")


@cache
def float64_device(device: torch.device) -> torch.device:
    """Where to compute in float64: on this device or, if it has none, as Apple's MPS, on the CPU."""
    try:
        with unobserved():
            torch.ones(1, dtype=torch.float64, device=device).add(1)
    except (TypeError, RuntimeError):
        return CPU
    return device


def has_float64(device: torch.device) -> bool:
    return float64_device(device) == device


def default_device() -> torch.device:
    """`torch.get_default_device` may make a tensor, which a tape would record."""
    modes = reversed(_get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, DeviceContext)), CPU)


def computing_device(devices: Iterable[torch.device]) -> torch.device:
    """Where an op on tensors of these devices runs. Torch lets CPU scalars and indices mix with any."""
    return next((device for device in devices if device.type != "cpu"), CPU)


def autocast_devices() -> list[str]:
    """The types of device for which this thread has autocast on."""
    kinds = ["cpu", *([found.type] if (found := torch.accelerator.current_accelerator()) else [])]
    return [kind for kind in kinds if autocast_dtype(kind) is not None]


def autocast_dtype(kind: str) -> torch.dtype | None:
    """None unless autocast is on for this type of device."""
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None

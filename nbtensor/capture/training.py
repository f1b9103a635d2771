"""What no op shows of a training step: an optimiser's parameters, a module's mode, and who reads `.grad`."""

import os
import weakref
from numbers import Real
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from nbtensor.capture.log import HeldState, OptimizerEntry
from nbtensor.capture.tracker import Tracker
from nbtensor.names.frames import calling_frames, variables
from nbtensor.names.modules import Paths
from nbtensor.recording.optimizers import Held
from nbtensor.recording.timeline import GradReader

_OPTIMIZER_FILE = os.path.join("torch", "optim", "optimizer.py")
_CLIP_FILE = os.path.join("torch", "nn", "utils", "clip_grad.py")
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


class Optimizers:
    """Numbers the optimisers that step, without keeping any alive."""

    def __init__(self, tracker: Tracker, paths: Paths) -> None:
        self._tracker, self._paths = tracker, paths
        self._seen: list[weakref.ref[Optimizer]] = []

    def stepping(self, block: FrameType | None) -> OptimizerEntry | None:
        """The optimiser whose step is beginning. Torch's wrapper of `step` has it in a variable."""
        frames = (f for f in calling_frames(block) if f.f_code.co_filename.endswith(_OPTIMIZER_FILE))
        frame = next(frames, None)
        optimizer = variables(frame).get("self") if frame else None
        if not isinstance(optimizer, Optimizer):
            return None
        number = next((at for at, seen in enumerate(self._seen) if seen() is optimizer), len(self._seen))
        if number == len(self._seen):
            self._seen.append(weakref.ref(optimizer))
        groups = optimizer.param_groups
        # A schedule written by hand leaves no `initial_lr`, but it lowers every group's rate.
        default = _number(getattr(optimizer, "defaults", {}).get("lr")) or 0.0
        all_lowered = all((_number(group.get("lr")) or 0.0) < default for group in groups)
        held = []
        for group in groups:
            rate, decay = _number(group.get("lr")), _number(group.get("weight_decay")) or 0.0
            full = _number(group.get("max_lr", group.get("initial_lr")))
            is_reduced = all_lowered if full is None else rate is not None and rate < full
            held += [self._held(tensor, rate, is_reduced, decay) for tensor in group["params"]]
        return number, held

    def _held(self, tensor: Tensor, rate: float | None, is_reduced: bool, decay: float) -> HeldState:
        state = self._tracker.known_state(tensor)
        path = self._paths.known_path(tensor)
        has_grad = tensor.is_leaf and tensor.grad is not None
        return state, Held(None, path, tensor.requires_grad, has_grad, rate, is_reduced, decay)


def grad_reader(block: FrameType | None) -> GradReader:
    """Which of torch's own functions is reading a `.grad`."""
    for frame in calling_frames(block):
        code = frame.f_code
        if code.co_filename.endswith(_CLIP_FILE):
            return "clip"
        if code.co_name != "__torch_function__":
            is_optimizers = code.co_filename.endswith(_OPTIMIZER_FILE)
            return "zero_grad" if is_optimizers and code.co_name == "zero_grad" else ""
    return ""


def has_dropout(module: nn.Module) -> bool:
    """Whether this module itself drops elements when it is in training mode."""
    if isinstance(module, _DROPOUTS):
        return isinstance(module.p, Real) and module.p > 0
    if isinstance(module, nn.RNNBase):
        return module.num_layers > 1 and module.dropout > 0
    return isinstance(module, nn.MultiheadAttention) and module.dropout > 0


def _number(given: Any) -> float | None:
    """Reading a tensor on another device would wait for that device."""
    is_readable = type(given) is Tensor and given.is_cpu and given.numel() == 1
    return float(given.detach()) if is_readable else float(given) if isinstance(given, Real) else None

"""Two kinds of understudy: torch's fake tensors, which have a shape and no numbers, and real copies."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from nbtensor.capture import Recorder, describe, is_users
from nbtensor.common.torch_state import torch_function_off, unobserved
from nbtensor.sandbox.substitution import TensorSubstitution

#: How torch says that an op cannot go on without numbers: for its result's shape, or for Python.
NEEDS_SHAPE, NEEDS_NUMBER = fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException


class _FakeModeOnDevice(FakeTensorMode):
    """Torch will not mix meta tensors with others, nor autocast them, so here they are on `home`."""

    def __init__(self, home: torch.device) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.home = home

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and kwargs.get("device") == torch.device("meta"):
            kwargs = {**kwargs, "device": self.home}
        # Called from C++, as by TorchScript, the calls that work out a shape would reach the recorder.
        with torch_function_off():
            return super().dispatch(func, types, args, kwargs or {})


class FakeSubstitution(TensorSubstitution):
    def __init__(self, recorder: Recorder, home: torch.device) -> None:
        super().__init__(recorder)
        self._fake = _FakeModeOnDevice(home)

    @contextmanager
    def performing(self) -> Iterator[None]:
        with super().performing(), self._fake:
            # Torch logs a shape error, with a traceback, as well as raising it.
            logging.getLogger(fake_tensor.__name__).addFilter(self._is_news)
            self._undo.callback(logging.getLogger(fake_tensor.__name__).removeFilter, self._is_news)
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        name = describe(func).name
        if name == "numpy" or (name == "format" and args[1]):
            raise NEEDS_NUMBER(func)
        if name == "lift_fresh":  # which `from_numpy` calls only under a dispatch mode
            with torch_function_off():
                return func(*args)
        return super().__torch_function__(func, types, args, kwargs)

    def imitate(self, tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided or tensor.is_nested:
            with unobserved():
                detached = tensor.detach()
            return self._fake.from_tensor(detached)
        if (
            tensor.numel() == 1
            and tensor.is_cpu
            and not tensor.requires_grad
            and id(tensor) not in self._names
        ):
            # A captured counter or flag, such as batch norm's or an optimiser's, may be read.
            with unobserved():
                number = tensor.clone()
            converter = self._fake.fake_tensor_converter
            return converter.from_real_tensor(self._fake, number, make_constant=True)
        with self._fake:
            return torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
            )

    def _is_news(self, record: logging.LogRecord) -> bool:
        return record.exc_info is None


class RealSubstitution(TensorSubstitution):
    """`numbers` replaces some originals' own, by their identity."""

    def __init__(self, recorder: Recorder, home: torch.device, numbers: Mapping[int, Tensor]) -> None:
        super().__init__(recorder)
        self._home, self._numbers = home, numbers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        if kwargs and str(kwargs.get("device")) == "meta":
            kwargs = {**kwargs, "device": self._home}
        return super().__torch_function__(func, types, args, kwargs)

    def imitate(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta and id(tensor) not in self._numbers:  # only its shape or device was asked for
            return torch.zeros((), dtype=tensor.dtype, device=self._home).expand(tensor.shape)
        return self._numbers.get(id(tensor), tensor).detach().clone()

    def _enlist(self, tensor: Tensor, imitation: Tensor) -> Tensor:
        understudy = super()._enlist(tensor, imitation)
        with torch_function_off():
            for hook in (tensor._backward_hooks or {}).values():
                understudy.register_hook(hook)
        return understudy


def users_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """Each frame of the user's that the error passed through, and its instruction, outermost first."""
    frames, entry = [], error.__traceback__
    while entry is not None:
        if is_users(entry.tb_frame):
            frames.append((entry.tb_frame, entry.tb_lasti))
        entry = entry.tb_next
    return frames

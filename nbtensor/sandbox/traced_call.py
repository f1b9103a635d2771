"""The call that `nt.trace` records: first on fake tensors, then on real copies for each `what_if`."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from nbtensor.capture import Places, name_model
from nbtensor.common.torch_state import random_state, set_random_state, unobserved
from nbtensor.sandbox.arguments import flatten_arguments, module_of
from nbtensor.sandbox.trace_substitution import TraceSubstitution


class TracedCall:
    """It keeps the caller's grad mode, autocast and random state, so that each run is the same call."""

    def __init__(self, fn: Callable[..., Any], inputs: Any, keywords: Any, caller: FrameType) -> None:
        places = Places()
        self._fn, self.place = fn, places.find(caller.f_code, caller.f_lasti)
        self._items, self._spec = flatten_arguments(fn, inputs, keywords)
        self._models = [(item, name) for name, item in self._items if isinstance(item, nn.Module)]
        if (owner := module_of(fn)) is not None:
            self._models.insert(0, name_model(owner, caller, places))
        #: The tensors that it is given, used or not. A model's are there with and without the model's name.
        self.tensors: dict[str, Tensor] = {}
        for model, name in reversed(self._models):
            for members in model.named_parameters, model.named_buffers:
                for path, tensor in members(remove_duplicate=False):
                    self.tensors[path] = self.tensors[f"{name}.{path}"] = tensor
        with unobserved():
            self._separate_meta_inputs()
            self.tensors |= {name: item for name, item in self._items if isinstance(item, Tensor)}
            devices = [tensor.device for tensor in self.tensors.values()]
        #: Where a meta tensor counts as being.
        self.device = next((d for d in devices if d.type not in ("meta", "cpu")), torch.device("cpu"))
        self._random_state, self._grad_enabled = random_state(), torch.is_grad_enabled()
        kind = self.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def record(self, mode: TraceSubstitution) -> None:
        """Make the call on the mode's substitutes, into the recording of the mode's recorder."""
        __tracebackhide__ = True
        recorder, source = mode.recorder, self.place.source
        with mode.active(), torch.set_grad_enabled(self._grad_enabled), torch.autocast(*self._autocast):
            set_random_state(self._random_state)
            with unobserved():
                for model, name in self._models:
                    recorder.add_model(model, name)
            items = [mode.add_argument(name, item) for name, item in self._items]
            inputs, keywords = pytree.tree_unflatten(items, self._spec)
            with ExitStack() as block:
                recorder.start(sys._getframe())
                block.push(lambda _, error, __: recorder.stop(error))
                with mode:
                    self._fn(*inputs, **keywords)
            mode.name_members()
        recording = recorder.recording
        recording.update()
        # A model made of torch's own layers runs no line of the user's, so its ops get that of the call.
        for op in recording.ops:
            if op.source is None:
                op.source = source
                recording.files.setdefault(source.file, self.place.file.lines)

    def _separate_meta_inputs(self) -> None:
        """A meta tensor is only a shape, so one that is passed twice stands for two inputs."""
        seen = set()
        for at, (name, item) in enumerate(self._items):
            if isinstance(item, Tensor) and item.is_meta and id(item) in seen:
                self._items[at] = name, item.detach().requires_grad_(item.requires_grad)
            seen.add(id(item))

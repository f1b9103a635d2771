"""The substitutes of `nt.trace`: torch's fake tensors, which have no numbers, and real copies."""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses import fake_tensor
from torch.nn.parameter import is_lazy

from nbtensor.capture import Function, Operands, Recorder, active_modes, describe
from nbtensor.common.interrupts import context_manager
from nbtensor.common.nests import leaves
from nbtensor.common.torch_state import keep_rng, torch_function_off, unobserved
from nbtensor.recording import Value
from nbtensor.sandbox.new_objects import NewObjects
from nbtensor.sandbox.preserve_state import keep_attributes
from nbtensor.sandbox.substitution import DeepSubstitution
from nbtensor.sandbox.used_objects import reporting_uses

#: How torch says that an op cannot go on without numbers: for its result's shape, or for Python.
NEEDS_SHAPE, NEEDS_NUMBER = fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException


class TraceSubstitution(DeepSubstitution):
    """Runs above a recorder of its own, which sees only substitutes and gives them their originals' names.

    A meta tensor counts as being on `device`, since torch will not mix it with others, nor autocast it.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.recorder, self._device = Recorder(), device
        #: Each original and its substitute, by the original's `id`.
        self.substitutes: dict[int, tuple[Tensor, Tensor]] = {}
        #: The name of each original, by its `id`.
        self._names: dict[int, str] = {}
        self._objects = NewObjects()
        #: The `id` of each module, optimiser and the like whose attributes will be put back.
        self._preserved: set[int] = set()

    def make_substitute(self, tensor: Tensor) -> Tensor:
        """A new tensor like this one, with no autograd history."""
        raise NotImplementedError

    @context_manager
    def active(self) -> Iterator[None]:
        """Pause all other tapes. Afterwards every module, optimiser and generator is as it was."""
        with self._objects.watching(), self.undo as undo:
            for outer in active_modes(Recorder):
                undo.enter_context(outer.pause())
            undo.enter_context(keep_rng())
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            with reporting_uses(self._preserve):
                yield

    def _preserve(self, owner: object) -> None:
        if id(owner) not in self._preserved and self._objects.existed(owner):
            self._preserved.add(id(owner))
            self.undo.enter_context(keep_attributes([owner]))

    def substitute(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.substitutes:
            if not self._objects.existed(tensor) or is_lazy(tensor):
                return tensor
            with torch_function_off(), temporarily_clear_interpreter_stack(), torch.inference_mode(False):
                substitute = self._register(tensor, self.make_substitute(tensor))
                if tensor.is_leaf and tensor.grad is not None:
                    substitute.grad = self.make_substitute(tensor.grad)
        return self.substitutes[id(tensor)][1]

    def value_of(self, tensor: Tensor) -> Value | None:
        """After the run, the recorded value for one of the user's tensors."""
        return self.recorder.value_of(self.substitute(tensor))

    def add_argument(self, name: str, item: Any) -> Any:
        """What the function is given in place of this argument."""
        if not isinstance(item, Tensor):
            return item
        self._names.setdefault(id(item), name)
        self._name([item])
        return self.substitute(item)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        function = describe(func)
        # A lazy parameter's `materialize` reads its `.data`, then sets it. The new data is its substitute.
        if function.name in ("data", "set_data") and is_lazy(args[0]):
            if function.role == "set_data":
                self._register(args[0], args[1])
                return None
            with unobserved():
                return func(*args)
        given, named = self._substituted(args, kwargs)
        if function.role != "query":
            self._name(leaves((args, kwargs), Tensor))
        result = func(*given, **named)
        # An in-place op returns the original, or `total += x` would put a substitute in the user's variable.
        return args[0] if function.targets and args and result is given[0] else result

    def on_module(self, module: nn.Module, run: Callable[[], Any]) -> Any:
        """A lazy module's first call changes its class and its parameters, so give it new ones to change."""
        __tracebackhide__ = True
        if isinstance(module, nn.modules.lazy.LazyModuleMixin):
            self.undo.callback(setattr, module, "__class__", type(module))
            members: Any
            for members in module._parameters, module._buffers:
                with unobserved():
                    for name, tensor in members.items():
                        if is_lazy(tensor):
                            kind: Any = type(tensor)
                            members[name] = kind(tensor.requires_grad, tensor.device, tensor.dtype)
        return run()

    def on_opaque(self, function: Function, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        self._name(leaves((args, kwargs), Tensor))
        return super().on_opaque(function, args, kwargs, run)

    def name_members(self) -> None:
        """Name by its path each parameter or buffer used before its model was called, or in TorchScript."""
        with torch_function_off():
            for tensor, substitute in self.substitutes.values():
                path = self.recorder.calls.paths.of_tensor(tensor)
                if path and self._names.get(id(tensor)) != path[0]:
                    self.recorder.name(substitute, *path)

    def _register(self, tensor: Tensor, data: Tensor) -> Tensor:
        """Make `data` the tensor's substitute: a parameter, a leaf or a result, as the tensor is."""
        with torch_function_off(), torch.enable_grad():
            substitute = data.requires_grad_(tensor.requires_grad)
            if isinstance(tensor, nn.Parameter):
                substitute = nn.Parameter(data.detach(), tensor.requires_grad)
            elif not tensor.is_leaf:  # the code may write to it, which torch would refuse for a leaf
                substitute = substitute.clone()
                self.recorder.node_map.start()  # so that the clone's node counts as made before the block
        self.substitutes[id(tensor)] = tensor, substitute
        return substitute

    def _name(self, tensors: list[Tensor]) -> None:
        """Name new substitutes. The recorder cannot, since the user's variables hold the originals."""
        calls = self.recorder.calls
        operands = Operands(calls.block, calls.places)
        for tensor in tensors:
            substitute = self.substitute(tensor)
            if substitute is not tensor and calls.tracker.known_state(substitute) is None:
                with torch_function_off():
                    if path := calls.paths.of_tensor(tensor):
                        calls.paths.add_substitute(substitute, path)
                    state = calls.state_of(substitute)
                    name, kind = path or (self._names.get(id(tensor)) or operands.name(tensor), None)
                state.hint, state.kind, self._names[id(tensor)] = name, kind, name


class FakeSubstitution(TraceSubstitution):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._fake = _FakeModeOnDevice(device)

    @context_manager
    def active(self) -> Iterator[None]:
        with super().active(), self._fake:
            # Torch logs a shape error, with a traceback, as well as raising it.
            logger = logging.getLogger(fake_tensor.__name__)
            logger.addFilter(without_errors := lambda record: record.exc_info is None)
            self.undo.callback(logger.removeFilter, without_errors)
            self.undo.callback(setattr, self._fake, "has_ended", True)
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        name = describe(func).name
        if name == "numpy" or (name == "format" and args[1]):
            raise NEEDS_NUMBER(func)
        if name == "lift_fresh":  # `from_numpy` calls it only under a dispatch mode, so it is not an op
            with torch_function_off():
                return func(*args)
        return super().__torch_function__(func, types, args, kwargs)

    def make_substitute(self, tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided or tensor.is_nested:
            with unobserved():
                detached = tensor.detach()
            return self._fake.from_tensor(detached)
        is_captured = id(tensor) not in self._names
        if is_captured and tensor.numel() == 1 and not (tensor.is_meta or tensor.requires_grad):
            # It keeps its number, since batch norm and optimisers read their counters in Python.
            with unobserved():
                number = tensor.clone()
            return self._fake.fake_tensor_converter.from_real_tensor(self._fake, number, make_constant=True)
        with self._fake:
            strides = tensor.stride()
            return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)


class _FakeModeOnDevice(fake_tensor.FakeTensorMode):
    """Puts on `device` the tensors that are asked for on the meta device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self._device, self.has_ended = device, False

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Torch would go on with no numbers, and every result after this one would be fake too.
        if self.has_ended and not all(map(fake_tensor.is_fake, leaves((args, kwargs), Tensor))):
            raise RuntimeError(
                "One of these tensors was made during nt.trace, so it has no numbers. The traced function "
                "stored it, as in a cache. Clear that, and call the function once for real before tracing it."
            )
        # When TorchScript calls this, modes are on, and the calls that work out a shape would be recorded.
        with torch_function_off():
            return super().dispatch(func, types, args, _off_meta(kwargs, self._device))


class RealSubstitution(TraceSubstitution):
    """Substitutes are copies of their originals, or of the `numbers` that are given for them by `id`."""

    def __init__(self, device: torch.device, numbers: Mapping[int, Tensor]) -> None:
        super().__init__(device)
        self._numbers = numbers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        return super().__torch_function__(func, types, args, _off_meta(kwargs, self._device))

    def make_substitute(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta and id(tensor) not in self._numbers:  # the code reads only its shape or device
            return torch.zeros((), dtype=tensor.dtype, device=self._device).expand(tensor.shape)
        return self._numbers.get(id(tensor), tensor).detach().clone()

    def _register(self, tensor: Tensor, data: Tensor) -> Tensor:
        substitute = super()._register(tensor, data)
        with torch_function_off():
            for hook in (tensor._backward_hooks or {}).values():
                substitute.register_hook(hook)
        return substitute


def _off_meta(kwargs: dict[str, Any] | None, device: torch.device) -> dict[str, Any]:
    return {**kwargs, "device": device} if kwargs and str(kwargs.get("device")) == "meta" else kwargs or {}

"""A function with a backward of the user's own, as TensorFlow's `custom_gradient` defines it."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from nbtensor.autodiff.returned_gradients import match_gradients
from nbtensor.capture import Function, as_one_op, describe
from nbtensor.common.elements import is_inexact
from nbtensor.common.nests import leaves
from nbtensor.common.torch_state import torch_function_off


def call_custom(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    name = getattr(forward, "__name__", type(forward).__name__)
    replay = lambda *args, **kwargs: call_custom(forward, args, kwargs)  # noqa: E731
    function = Function(name, f"{forward.__module__}.{name}", "custom", replay, random=True)
    return as_one_op(function, args, kwargs, partial(_run, name, forward, args, kwargs))


def _run(name: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # It runs with autograd on, so that what `grad_fn` closes over has a graph for second derivatives.
    __tracebackhide__ = True
    inputs = leaves(args, Tensor)
    with _UseTracker(inputs) as uses:
        returned = forward(*args, **kwargs)
    if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
        raise TypeError(f"{name} must return (result, grad_fn), not {type(returned).__name__}.")
    result, grad_fn = returned
    outputs, spec = pytree.tree_flatten(result)
    if not outputs or not all(isinstance(output, Tensor) for output in outputs):
        raise TypeError(f"The result of {name} must be a tensor or a nest of them.")
    uses.note_use(outputs)
    if not torch.is_grad_enabled():
        return result
    variables = list(uses.captured.values())
    parameters = inspect.signature(grad_fn).parameters
    takes_variables = "variables" in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    if variables and not takes_variables:
        kind = "a parameter" if isinstance(variables[0], torch.nn.Parameter) else "a tensor"
        raise TypeError(
            f"{name} captures {kind} of shape {tuple(variables[0].shape)}, which requires grad but is not "
            "one of its positional arguments, so it would lose its gradient. Pass it as one, or write "
            "grad_fn(upstream, variables=None) and return (input_gradients, variable_gradients)."
        )
    rule = _Rule(name, grad_fn, args, variables, uses)
    attached = _Custom.apply(rule, lambda: tuple(output.detach() for output in outputs), *inputs, *variables)
    return pytree.tree_unflatten(attached, spec)


class _UseTracker(TorchFunctionMode):
    """Notes the tensors that the function captures, and those that it derives with no autograd history."""

    def __init__(self, inputs: list[Tensor]) -> None:
        #: The inputs, and the tensors that the function has made.
        self._own = {id(tensor): tensor for tensor in inputs}
        self._detached: dict[int, Tensor] = {}
        self.captured: dict[int, Tensor] = {}
        #: After either of these, autograd's derivative of `grad_fn` would lack a term.
        self.used_detached = self.left_torch = False

    def note_use(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._own and tensor.requires_grad and torch.is_grad_enabled():
                self.captured[id(tensor)] = tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        function = describe(func)
        reads_only_shape = function.name.endswith("_like") or function.name.startswith("new_")
        if reads_only_shape or function.role not in ("op", "escape"):
            return result
        with torch_function_off():
            given, made = leaves((args, kwargs), Tensor), leaves(result, Tensor)
            detached = any(id(tensor) in self._detached for tensor in given)
            varies = detached or any(tensor.requires_grad for tensor in given)
            self.used_detached |= detached
            self.left_torch |= varies and function.role == "escape" and function.name != "bool"
            if any(tensor.requires_grad for tensor in made):
                self.note_use(given)
            for tensor in made:
                if not any(tensor is other for other in given):
                    self._own[id(tensor)] = tensor
                if is_inexact(tensor.dtype) and (detached or (varies and not tensor.requires_grad)):
                    self._detached[id(tensor)] = tensor
        return result


class _Rule:
    """The user's `grad_fn` as a backward: one gradient for each input, then one for each variable."""

    def __init__(
        self, name: str, grad_fn: Callable[..., Any], args: Any, variables: list[Tensor], uses: _UseTracker
    ) -> None:
        self._name, self._args, self._variables, self._uses = name, args, variables, uses
        self._sources = [*leaves(args, Tensor), *variables]
        self._grad_fn = partial(grad_fn, variables=variables) if variables else grad_fn

    def __call__(self, upstream: tuple[Tensor, ...]) -> list[Tensor | None]:
        if not torch.is_grad_enabled():
            return self._gradients(upstream)
        self._uses.used_detached = False
        with self._uses as uses:
            grads = self._gradients(upstream)
        if not (uses.used_detached or uses.left_torch):
            return grads
        return [None if grad is None else _Refuse.apply(self._name, grad, *self._sources) for grad in grads]

    def _gradients(self, upstream: tuple[Tensor, ...]) -> list[Tensor | None]:
        returned, label = self._grad_fn(*upstream), f"The grad_fn of {self._name}"
        if not self._variables:
            return match_gradients(label, returned, self._args)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise ValueError(
                f"{label} takes variables, so it must return (input_gradients, variable_gradients)."
            )
        for_variables = match_gradients(label, returned[1], tuple(self._variables), "variable")
        return match_gradients(label, returned[0], self._args) + for_variables


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: _Rule, outputs: Callable[[], tuple[Tensor, ...]], *_: Tensor) -> Any:
        ctx.rule = rule
        return outputs()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        return None, None, *ctx.rule(upstream)


class _Refuse(torch.autograd.Function):
    """Passes a gradient on, and raises if that gradient is differentiated in its turn."""

    @staticmethod
    def forward(ctx: Any, name: str, grad: Tensor, *_: Tensor) -> Tensor:
        ctx.of = name
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise RuntimeError(
            f"The second derivative of {ctx.of} would be wrong: its grad_fn uses numbers that were "
            "detached from its inputs, or left torch. Compute them from the inputs with torch ops."
        )

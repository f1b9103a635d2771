"""The user's function and inputs, copied, as a function from one vector of real numbers to another."""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.dlpack import from_dlpack

from nbtensor.common.torch_state import unobserved
from nbtensor.sandbox.float64 import DoublePrecision, refuse_lazy, wide_copy

Array = NDArray[np.float64]

#: Each number going in costs several calls of the function, and each coming out a backward pass.
MAX_NUMBERS = 5_000
MAX_ENTRIES = 1_000_000


@dataclass
class Variable:
    """A floating input or parameter. `leaf` is what the function sees, and `start` what it held at first."""

    name: str
    leaf: Tensor
    start: Tensor
    is_python_number: bool = False


class FlatFunction:
    """Python floats become variables, except those named in `settings`."""

    def __init__(self, fn: Callable[..., Any], inputs: tuple[Any, ...], settings: Collection[str]) -> None:
        self._specs, given = [], []
        for name, argument in zip(argument_names(fn, inputs), inputs, strict=True):
            found, spec = pytree.tree_flatten_with_path(argument, lambda item: isinstance(item, torch.Size))
            self._specs.append(spec)
            given += [(name + pytree.keystr(path), item) for path, item in found]
        self.python_numbers = [name for name, item in given if type(item) in (float, complex)]
        given = [(name, item if name in settings else _as_tensor(name, item)) for name, item in given]
        owner = fn if isinstance(fn, nn.Module) else getattr(fn, "__self__", None)
        _check_size(_variables(given, owner))

        memo: dict[int, Any] = {}
        if isinstance(owner, nn.Module):
            owner = _copy_module("fn", owner, memo)
            fn = copy.deepcopy(fn, memo)
        given = [(name, _copy_input(name, item, memo)) for name, item in given]
        self.variables = [
            Variable(name, leaf.requires_grad_(), leaf.detach().clone(), name in self.python_numbers)
            for name, leaf in _variables(given, owner)
        ]
        self._fn, self._items = fn, [item for _, item in given]
        self._modules = [item for item in (owner, *self._items) if isinstance(item, nn.Module)]
        self.mode = DoublePrecision(own=[variable.leaf for variable in self.variables])

    @contextmanager
    def run(self, moved: Variable | None = None, at: int = 0, to: float = 0) -> Iterator[dict[str, Tensor]]:
        """Yields the floating outputs by name, after setting real number `at` of `moved`."""
        for variable in self.variables:
            variable.leaf.data = variable.start.clone()
        if moved is not None:
            _as_real(moved.leaf.data).view(-1)[at] = to
        with self.mode.trial(self._modules):
            # Clones, because a function may not write to a leaf.
            items = (item.clone() if isinstance(item, Tensor) else item for item in self._items)
            result = self._fn(
                *[spec.unflatten([next(items) for _ in range(spec.num_leaves)]) for spec in self._specs]
            )
            found, _ = pytree.tree_flatten_with_path(result)
            outputs = {"output" + pytree.keystr(path): _as_tensor("output", item) for path, item in found}
            floating = {name: item.to_dense().clone() for name, item in outputs.items() if _is_floating(item)}
            if not any(output.numel() for output in floating.values()):
                what = f"a tensor of {result.dtype}" if isinstance(result, Tensor) else type(result).__name__
                raise TypeError(
                    "fn must return floating point or complex numbers, as a tensor or in lists, tuples "
                    f"and dicts of them. It returned {what} with none."
                )
            yield floating


@unobserved()
def real_numbers(tensors: Collection[Tensor]) -> Array:
    """All their elements in one row, a complex one as its real and imaginary parts."""
    rows = [_as_real(tensor.detach().resolve_conj()).numpy(force=True).ravel() for tensor in tensors]
    return np.concatenate(rows, dtype=np.float64)


def count(tensor: Tensor) -> int:
    return tensor.numel() * (1 + tensor.is_complex())


def _as_real(tensor: Tensor) -> Tensor:
    tensor = tensor if tensor.dtype in (torch.float64, torch.complex128) else wide_copy(tensor)
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _is_floating(item: object) -> bool:
    return isinstance(item, Tensor) and (item.is_floating_point() or item.is_complex())


def argument_names(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> list[str]:
    owner, context = getattr(fn, "__self__", None), 0
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        fn, context = owner.forward, int(owner.setup_context is torch.autograd.Function.setup_context)
    try:
        signature = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn)
    except (TypeError, ValueError):  # torch's built-in functions have none
        return ["input"] if len(inputs) == 1 else [f"inputs[{at}]" for at in range(len(inputs))]
    try:
        bound = signature.bind_partial(*[None] * context, *inputs).arguments
    except TypeError:
        raise TypeError(f"inputs must fit fn{signature}, but there are {len(inputs)} of them.") from None
    names = []
    for name, argument in bound.items():
        starred = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}[{at}]" for at in range(len(argument))] if starred else [name]
    return names[len(names) - len(inputs) :]


def _as_tensor(name: str, item: Any) -> Any:
    if isinstance(item, float | complex | np.inexact | np.ndarray):
        array = np.array(item, order="C")
        if array.dtype.kind not in "biufc":
            raise TypeError(f"{name} must be an array of numbers, not of {array.dtype}.")
        dtype = {"f": np.float64, "c": np.complex128}.get(array.dtype.kind, array.dtype.newbyteorder("="))
        return torch.from_numpy(array.astype(dtype))
    return from_dlpack(item) if hasattr(item, "__dlpack__") and not isinstance(item, Tensor) else item


def _variables(given: list[tuple[str, Any]], owner: object) -> list[tuple[str, Tensor]]:
    found = [(name, item) for name, item in given if isinstance(item, Tensor)]
    taken = {name for name, _ in found}
    parameters: dict[int, tuple[str, Tensor]] = {}
    for prefix, module in ("", owner), *given:
        if isinstance(module, nn.Module):
            for part in module.modules():
                refuse_lazy(part)
            for name, parameter in module.named_parameters(prefix):
                parameters.setdefault(id(parameter), (f"self.{name}" if name in taken else name, parameter))
    return [
        (name, item) for name, item in (*found, *parameters.values()) if _is_floating(item) and item.numel()
    ]


def _check_size(variables: list[tuple[str, Tensor]]) -> None:
    if not variables:
        raise TypeError(
            "inputs must include a floating point or complex tensor, array or number to differentiate by, "
            "unless fn is a module with parameters."
        )
    for name, tensor in variables:
        if tensor.is_meta or tensor.is_nested or tensor.layout is not torch.strided:
            raise TypeError(
                f"{name} must be a dense tensor that holds numbers, not a sparse, nested or meta one."
            )
    if (total := sum(count(tensor) for _, tensor in variables)) > MAX_NUMBERS:
        name, largest = max(variables, key=lambda variable: count(variable[1]))
        raise ValueError(
            f"inputs and parameters hold {total:,} numbers ({name} has {count(largest):,}), and at most "
            f"{MAX_NUMBERS:,} can be checked, since each takes several calls of fn. Use smaller ones, "
            "or close over those that need no check, as in check_gradients(lambda x: model(x), x)."
        )


def _copy_input(name: str, item: Any, memo: dict[int, Any]) -> Any:
    if isinstance(item, nn.Module):
        return _copy_module(name, item, memo)
    return wide_copy(item).resolve_conj().contiguous() if isinstance(item, Tensor) else item


def _copy_module(name: str, module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    for part in module.modules():
        # `deepcopy` refuses a tensor with a history, such as an activation that the module kept.
        for item in pytree.tree_leaves(vars(part)):
            if isinstance(item, Tensor) and not item.is_leaf:
                memo[id(item)] = item.detach()
    try:
        module = copy.deepcopy(module, memo)
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"{name} must be a module that copy.deepcopy can copy ({error}). To check it by its inputs "
            "alone, close over it, as in check_gradients(lambda x: model(x), x)."
        ) from error
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.grad = None
        tensor.data = wide_copy(tensor).contiguous() if tensor.layout is torch.strided else wide_copy(tensor)
    return module

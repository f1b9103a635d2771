"""The user's function and inputs, copied, as a function from one vector of real numbers to another."""

import copy
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from nbtensor.checks.gradcheck.verdicts import Array
from nbtensor.common.convert import to_tensor
from nbtensor.common.devices import has_float64
from nbtensor.common.elements import as_real, is_inexact
from nbtensor.common.interrupts import context_manager
from nbtensor.common.torch_state import unobserved
from nbtensor.sandbox.arguments import flatten_arguments, module_of
from nbtensor.sandbox.float64 import double_copy
from nbtensor.sandbox.on_copies import CopySubstitution, refuse_lazy

#: Each number going in costs several calls of the function, and each coming out a backward pass.
MAX_NUMBERS = 5_000


@dataclass
class Variable:
    """A floating input or parameter. `leaf` is what the function sees, and `start` what it held at first."""

    name: str
    leaf: Tensor
    start: Tensor
    is_python_number: bool = False


def python_numbers(arguments: list[tuple[str, Any]]) -> list[str]:
    return [name for name, item in arguments if type(item) in (float, complex)]


class FlatFunction:
    """Python floats become variables, except those named in `settings`, which are passed on as they are.

    `mode` makes the copies, and so decides their precision.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        inputs: tuple[Any, ...],
        settings: Collection[str],
        mode: CopySubstitution,
    ) -> None:
        given, self._spec = flatten_arguments(fn, inputs, {})
        numbers = python_numbers(given)
        given = [(name, item if name in settings else _as_tensor(name, item)) for name, item in given]
        owner = module_of(fn)
        _check_size(_variables(given, owner))

        #: The types of device that have no float64, so that the CPU stands in for them.
        self.moved = {t.device.type for _, t in _variables(given, owner) if not has_float64(t.device)}

        memo: dict[int, Any] = {}
        if owner is not None:
            owner = _copy_module("fn", owner, memo, mode)
            fn = copy.deepcopy(fn, memo)
        given = [(name, _copy_input(name, item, memo, mode)) for name, item in given]
        self.variables = [
            Variable(name, leaf.requires_grad_(), leaf.detach().clone(), name in numbers)
            for name, leaf in _variables(given, owner)
        ]
        self._fn, self._items = fn, [item for _, item in given]
        self._modules = [item for item in (owner, *self._items) if isinstance(item, nn.Module)]
        self.mode = mode

    @context_manager
    def run(self, changed: Variable | None = None, at: int = 0, to: float = 0) -> Iterator[dict[str, Tensor]]:
        """Yields the floating outputs by name, with real number `at` of the `changed` variable set."""
        for variable in self.variables:
            variable.leaf.data = variable.start.clone()
        if changed is not None:
            as_real(changed.leaf.data).view(-1)[at] = to
        with self.mode.active([variable.leaf for variable in self.variables], self._modules):
            # Clones, because a function may not write to a leaf.
            items = [item.clone() if isinstance(item, Tensor) else item for item in self._items]
            inputs, _ = pytree.tree_unflatten(items, self._spec)
            result = self._fn(*inputs)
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
    rows = [as_real(double_copy(tensor)).numpy(force=True).ravel() for tensor in tensors]
    return np.concatenate(rows, dtype=np.float64)


def real_numel(tensor: Tensor) -> int:
    return tensor.numel() * (1 + tensor.is_complex())


def _is_floating(item: object) -> bool:
    return isinstance(item, Tensor) and is_inexact(item.dtype)


def _as_tensor(name: str, item: Any) -> Any:
    """A tensor for a float, an array or a DLPack producer. Anything else is returned as it is."""
    if isinstance(item, float | complex | np.inexact | np.ndarray):
        array = np.asarray(item)
        if array.dtype.kind not in "biufc":
            raise TypeError(f"{name} must be an array of numbers, not of {array.dtype}.")
        item = array.astype({"f": np.float64, "c": np.complex128}.get(array.dtype.kind, array.dtype))
    return to_tensor(name, item) if hasattr(item, "__dlpack__") else item


def _variables(given: list[tuple[str, Any]], owner: nn.Module | None) -> list[tuple[str, Tensor]]:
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
    if (total := sum(real_numel(tensor) for _, tensor in variables)) > MAX_NUMBERS:
        name, largest = max(variables, key=lambda variable: real_numel(variable[1]))
        raise ValueError(
            f"inputs and parameters hold {total:,} numbers ({name} has {real_numel(largest):,}), and at most "
            f"{MAX_NUMBERS:,} can be checked, since each takes several calls of fn. Use smaller ones, "
            "or close over those that need no check, as in check_gradients(lambda x: model(x), x)."
        )


def _copy_input(name: str, item: Any, memo: dict[int, Any], mode: CopySubstitution) -> Any:
    if isinstance(item, nn.Module):
        return _copy_module(name, item, memo, mode)
    return mode.copy(item).resolve_conj().contiguous() if isinstance(item, Tensor) else item


def _copy_module(name: str, module: nn.Module, memo: dict[int, Any], mode: CopySubstitution) -> nn.Module:
    for part in module.modules():
        # `deepcopy` refuses a tensor with a history, such as an activation that the module kept.
        for item in pytree.tree_leaves(vars(part)):
            if isinstance(item, Tensor) and not item.is_leaf:
                memo[id(item)] = item.detach()
    # Torch may refuse `.data` from another device, and `module.cpu()` would then untie shared weights.
    for tensor in (*module.parameters(), *module.buffers()):
        if mode.moves(tensor):
            moved = tensor.detach().cpu()
            is_parameter = isinstance(tensor, nn.Parameter)
            memo.setdefault(id(tensor), nn.Parameter(moved, tensor.requires_grad) if is_parameter else moved)
    try:
        module = copy.deepcopy(module, memo)
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"{name} must be a module that copy.deepcopy can copy ({error}). To check it by its inputs "
            "alone, close over it, as in check_gradients(lambda x: model(x), x)."
        ) from error
    for part in module.modules():  # TorchScript copies a module's tensors without a look at `memo`
        for key, tensor in (*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)):
            if mode.moves(tensor):
                setattr(part, key, tensor.detach().cpu().requires_grad_(tensor.requires_grad))
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.grad = None
        tensor.data = mode.copy(tensor).contiguous() if tensor.layout is torch.strided else mode.copy(tensor)
    return module

"""Checks and converts what users pass to the tape's methods, with errors that name the argument."""

from collections.abc import Iterator, ValuesView
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from nbtensor.common.convert import as_tensor
from nbtensor.common.elements import is_inexact
from nbtensor.common.torch_state import unobserved
from nbtensor.common.words import counted

_UNCONNECTED = ("none", "zero")


class Nest:
    """Tensors in any nesting of lists, tuples and dicts. An iterator counts as a list."""

    def __init__(self, argument: str, nest: Any, differentiable: bool = True) -> None:
        self._argument = argument
        listed = pytree.tree_map(_listed, nest)
        found, self._spec = pytree.tree_flatten_with_path(listed)
        self.labels = [argument + pytree.keystr(path) for path, _ in found]
        self.tensors: list[Tensor] = [tensor for _, tensor in found]
        for label, tensor in zip(self.labels, self.tensors, strict=True):
            if not isinstance(tensor, Tensor):
                advice = " Pass its .parameters()." if isinstance(tensor, nn.Module) else ""
                raise TypeError(
                    f"{label} must be a tensor or a nest of them, not {type(tensor).__name__}.{advice}"
                )
            with unobserved():
                dtype = tensor.dtype
            if differentiable and not is_inexact(dtype):
                raise TypeError(
                    f"{label} has dtype {dtype}, and integer and boolean tensors have no gradient. "
                    "Expected a floating point or complex tensor: convert it with .float()."
                )

    def mirror(self, results: list[Any]) -> Any:
        return pytree.tree_unflatten(results, self._spec)

    def seeds(self, argument: str, given: Any) -> list[Tensor | None]:
        """One tensor from `given` for each of ours, of its shape, dtype and device. None stays None."""
        with unobserved():
            return [
                None if seed is None else as_tensor(f"{argument} for {label}", seed, tensor)
                for label, tensor, seed in zip(
                    self.labels, self.tensors, self._match(argument, given), strict=True
                )
            ]

    def _match(self, argument: str, given: Any) -> list[Any]:
        count, given = len(self.tensors), _listed(given)
        if given is None:
            return [None] * count
        if self._spec.is_leaf():
            # TensorFlow also takes `[seed]` for a single target.
            wrapped = isinstance(given, list | tuple) and len(given) == 1
            if wrapped and (
                self.tensors[0].dim() == 0 or not isinstance(given[0], int | float | complex | list)
            ):
                return list(given)
            if not isinstance(given, list | tuple) or self.tensors[0].dim() > 0:
                return [given]
        else:
            try:
                return list(self._spec.flatten_up_to(given))
            except ValueError:
                if isinstance(given, list | tuple) and len(given) == count:
                    return list(given)
        found = len(given) if isinstance(given, list | tuple | dict) else 1
        raise ValueError(
            f"{argument} must be nested like {self._argument}, with one entry for each of its "
            f"{counted(count, 'tensor')}. It has {found}."
        )


def _listed(nest: Any) -> Any:
    if isinstance(nest, nn.ParameterDict):
        return dict(nest)
    return list(nest) if isinstance(nest, Iterator | ValuesView | nn.ParameterList) else nest


def wants_zeros(unconnected_gradients: str) -> bool:
    choice = unconnected_gradients.lower() if isinstance(unconnected_gradients, str) else None
    if choice not in _UNCONNECTED:
        raise ValueError(f'unconnected_gradients must be "none" or "zero", not {unconnected_gradients!r}.')
    return choice == "zero"


def or_zeros(results: list[Tensor | None], likes: list[Tensor], zeros: bool) -> list[Tensor | None]:
    with unobserved():
        pairs = zip(results, likes, strict=True)
        return [torch.zeros_like(like) if result is None and zeros else result for result, like in pairs]


def limit(argument: str, number: float, least: int) -> int:
    if isinstance(number, bool) or not isinstance(number, (int, float, np.integer)):
        raise TypeError(f"{argument} must be a number, not {type(number).__name__}.")
    if not number >= least:
        raise ValueError(f"{argument} must be at least {least}, not {number}.")
    return int(min(number, 2**63))


def tolerance(argument: str, number: float | None) -> float | None:
    if number is not None:
        limit(argument, number, 0)
    return number

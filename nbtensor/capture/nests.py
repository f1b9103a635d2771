"""Walks over a call's arguments and results. Torch's pytrees cost more than a small op does."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")

_ATOMS = frozenset({int, float, bool, str, type(None), torch.Size, torch.dtype, torch.device})


def swap(nest: Any, kind: type[T], replace: Callable[[T], Any]) -> Any:
    """A copy of `nest`, safe from later changes to it, with each instance of `kind` replaced."""
    if isinstance(nest, kind):
        return replace(nest)
    cls = type(nest)
    if cls in _ATOMS:
        return nest
    if isinstance(nest, tuple):
        items = [swap(item, kind, replace) for item in nest]
        return cls(items) if cls.__module__ == "torch.return_types" else tuple(items)
    if isinstance(nest, list):
        return [swap(item, kind, replace) for item in nest]
    if isinstance(nest, dict):
        return {key: swap(item, kind, replace) for key, item in nest.items()}
    if cls is slice:
        return slice(*swap((nest.start, nest.stop, nest.step), kind, replace))
    return nest.copy() if cls is np.ndarray else nest


def leaves(nest: Any, kind: type[T]) -> list[T]:
    """Each instance of `kind` in `nest`, in order."""
    if isinstance(nest, kind):
        return [nest]
    if isinstance(nest, dict):
        nest = tuple(nest.values())
    return [leaf for item in nest for leaf in leaves(item, kind)] if isinstance(nest, tuple | list) else []

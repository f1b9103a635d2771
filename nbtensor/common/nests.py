"""Walks over a call's arguments and results. Torch's pytrees cost more than a small op does."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")

# A container may hold itself.
_DEEPEST = 8
ATOMS = frozenset({int, float, bool, str, type(None), torch.Size, torch.dtype, torch.device})


def swap(nest: Any, kind: type[T], replace: Callable[[T], Any], depth: int = _DEEPEST) -> Any:
    """A copy of `nest`, safe from later changes to it, with each instance of `kind` replaced."""
    if isinstance(nest, kind):
        return replace(nest)
    cls = type(nest)
    if cls in ATOMS:
        return nest
    if not depth:
        return ...
    if isinstance(nest, tuple):
        items = [swap(item, kind, replace, depth - 1) for item in nest]
        return cls(items) if cls.__module__ == "torch.return_types" else tuple(items)
    if isinstance(nest, list):
        return [swap(item, kind, replace, depth - 1) for item in nest]
    if isinstance(nest, dict):
        return {key: swap(item, kind, replace, depth - 1) for key, item in nest.items()}
    if cls is slice:
        return slice(*swap((nest.start, nest.stop, nest.step), kind, replace, depth - 1))
    return nest.copy() if cls is np.ndarray else nest


def leaves(nest: Any, kind: type[T], depth: int = _DEEPEST) -> list[T]:
    """Each instance of `kind` in `nest`, in order."""
    if isinstance(nest, kind):
        return [nest]
    if isinstance(nest, dict):
        nest = tuple(nest.values())
    found: list[T] = []
    if depth and isinstance(nest, (tuple, list)):
        for item in nest:
            if isinstance(item, kind):
                found.append(item)
            elif type(item) not in ATOMS:
                found += leaves(item, kind, depth - 1)
    return found

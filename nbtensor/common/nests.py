"""Walks over nested tuples, lists, dicts and slices, such as a call's arguments and results.

Torch's pytrees do not enter slices, do not stop at a container that holds itself, and cost more than a
small op does.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")

#: Bounds the walk, since a container may hold itself.
_MAX_DEPTH = 8

_ATOMS = frozenset({int, float, bool, str, type(None), torch.Size, torch.dtype, torch.device})


def map_leaves(nest: Any, kind: type[T], replace: Callable[[T], Any], depth: int = _MAX_DEPTH) -> Any:
    """A copy of `nest` with each instance of `kind` replaced. Later changes to `nest` do not reach it."""
    if isinstance(nest, kind):
        return replace(nest)
    cls = type(nest)
    if cls in _ATOMS:
        return nest
    if not depth:
        return ...
    if isinstance(nest, tuple):
        items = [map_leaves(item, kind, replace, depth - 1) for item in nest]
        return cls(items) if cls.__module__ == "torch.return_types" else tuple(items)
    if isinstance(nest, list):
        return [map_leaves(item, kind, replace, depth - 1) for item in nest]
    if isinstance(nest, dict):
        return {key: map_leaves(item, kind, replace, depth - 1) for key, item in nest.items()}
    if cls is slice:
        return slice(*map_leaves((nest.start, nest.stop, nest.step), kind, replace, depth - 1))
    return nest.copy() if cls is np.ndarray else nest


def leaves(nest: Any, kind: type[T], depth: int = _MAX_DEPTH) -> list[T]:
    """Each instance of `kind` in nested tuples, lists and dicts, in order. It skips the bounds of slices."""
    if isinstance(nest, kind):
        return [nest]
    if isinstance(nest, dict):
        nest = tuple(nest.values())
    found: list[T] = []
    if depth and isinstance(nest, (tuple, list)):
        for item in nest:
            if isinstance(item, kind):
                found.append(item)
            elif type(item) not in _ATOMS:
                found += leaves(item, kind, depth - 1)
    return found

"""Torch's dtypes, layouts and memory formats by name. A name from a file is only ever a key into these."""

from typing import Any, TypeVar

import torch

T = TypeVar("T")


def name_of(constant: object) -> str:
    return str(constant).removeprefix("torch.")


_KINDS = (torch.dtype, torch.layout, torch.memory_format)
_BY_NAME: dict[type, dict[str, Any]] = {
    kind: {name_of(item): item for item in vars(torch).values() if type(item) is kind} for kind in _KINDS
}


def named(kind: type[T], name: str) -> T:
    if name not in _BY_NAME[kind]:
        raise ValueError(f"torch {torch.__version__} has no {kind.__name__} named {name!r}")
    constant: T = _BY_NAME[kind][name]
    return constant

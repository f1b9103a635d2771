"""Torch's dtypes, layouts and memory formats by name. A file's names are looked up here, never in torch."""

from typing import Any, TypeVar

import torch

T = TypeVar("T")


def constant_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


_KINDS = (torch.dtype, torch.layout, torch.memory_format)
_BY_NAME: dict[type, dict[str, Any]] = {
    kind: {constant_name(item): item for item in vars(torch).values() if type(item) is kind}
    for kind in _KINDS
}


def constant_named(kind: type[T], name: str) -> T:
    if name not in _BY_NAME[kind]:
        raise ValueError(f"torch {torch.__version__} has no {kind.__name__} named {name!r}")
    constant: T = _BY_NAME[kind][name]
    return constant

"""The arguments of a call of the user's function, under the names of its parameters."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree


def module_of(fn: Callable[..., Any]) -> nn.Module | None:
    """The module that `fn` is, or is a method of."""
    owner = fn if isinstance(fn, nn.Module) else getattr(fn, "__self__", None)
    return owner if isinstance(owner, nn.Module) else None


def flatten_arguments(
    fn: Callable[..., Any], inputs: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[list[tuple[str, Any]], pytree.TreeSpec]:
    """Each leaf with a name such as `batch['x']`, and the spec that rebuilds `(inputs, keywords)`."""
    names = _positional_names(fn, inputs), {name: name for name in keywords}
    found, spec = pytree.tree_flatten_with_path((inputs, keywords), lambda item: isinstance(item, torch.Size))
    return [(pytree.key_get(names, path[:2]) + pytree.keystr(path[2:]), item) for path, item in found], spec


def _positional_names(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> list[str]:
    owner, takes_ctx = getattr(fn, "__self__", None), False
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        fn, takes_ctx = owner.forward, owner.setup_context is torch.autograd.Function.setup_context
    try:
        signature = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn)
    except (TypeError, ValueError):  # torch's built-in functions have none
        return ["input"] if len(inputs) == 1 else [f"inputs[{at}]" for at in range(len(inputs))]
    try:
        bound = signature.bind_partial(*[None] * takes_ctx, *inputs).arguments
    except TypeError:
        raise TypeError(f"inputs must fit fn{signature}, but there are {len(inputs)} of them.") from None
    names = []
    for name, argument in bound.items():
        starred = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}[{at}]" for at in range(len(argument))] if starred else [name]
    return names[len(names) - len(inputs) :]

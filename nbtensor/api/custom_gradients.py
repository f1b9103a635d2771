"""Backward rules of the user's own, for their functions and for torch's. They work with or without a tape."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from difflib import get_close_matches
from functools import wraps
from typing import Any

from nbtensor.autodiff.custom_gradient import call_custom
from nbtensor.autodiff.overrides import Overrides, op_names


def custom_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function that returns `(result, grad_fn)`, making it one op that returns `result`.

    `grad_fn(*upstream)` gives a gradient for each tensor among the positional arguments. If the function
    captures tensors that require grad, it is called as `grad_fn(*upstream, variables=[...])` and must
    return `(input_gradients, variable_gradients)`.
    """
    if not callable(function):
        raise TypeError(f"custom_gradient decorates a function, not {type(function).__name__}.")

    @wraps(function)
    def op(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return call_custom(function, args, kwargs)

    return op


def override_gradient(rules: Mapping[str, Callable[..., Any]]) -> AbstractContextManager[Any]:
    """Ops that run in this block, named as on a tape, get `rule(upstream, *op_arguments)` as backward.

    A rule returns a gradient for each tensor argument, and also covers the op's in-place form.
    """
    if not isinstance(rules, Mapping):
        raise TypeError(f"rules must be a dict from op names to functions, not {type(rules).__name__}.")
    for name, rule in rules.items():
        if not isinstance(name, str):
            raise TypeError(f'rules must have op names such as "round" for keys, not {name!r}.')
        if name not in op_names():
            nearest = get_close_matches(name.lower(), op_names(), n=1)
            advice = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise ValueError(f"rules names {name!r}, which is no torch op.{advice}")
        if not callable(rule):
            raise TypeError(f"rules[{name!r}] must be a function, not {type(rule).__name__}.")
    return Overrides(rules)

"""`interact`: sliders that run a function again under a tape."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from nbtensor.api.notebook import jupyter


def interact(function: Callable[..., Any] | None = None, /, **abbreviations: Any) -> Any:
    """Show a control for each parameter, and the viewer of a call. Each change calls the function again.

    The abbreviations are those of `ipywidgets.interact`, such as `x=(-3.0, 3.0)`. A float is passed as a
    tensor that requires grad, unless it is `fixed`. If the function calls no backward, the tape
    differentiates its result. It comes back unchanged but for `.widget`, whose `.tape` is the newest call's.
    """
    if function is None:
        return partial(interact, **abbreviations)
    if not callable(function):
        raise TypeError(
            f"interact takes a function, not {type(function).__name__}. "
            "Name each range after its parameter, as in @nt.interact(x=(-3.0, 3.0))."
        )
    widget = jupyter().show_interaction(function, abbreviations)
    # A bound method or a builtin takes no attribute.
    with suppress(AttributeError):
        function.widget = widget  # type: ignore[attr-defined]
    return function

"""`interact`: sliders that run a function again under a tape."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from nbtensor.api.auto_backward import CellTape
from nbtensor.capture.log import Named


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
    from nbtensor.jupyter.interact import show_interaction

    widget = show_interaction(function, abbreviations)
    # A bound method or a builtin takes no attribute.
    with suppress(AttributeError):
        function.widget = widget  # type: ignore[attr-defined]
    return function


class CallTape(CellTape):
    """The tape of one call. Like a cell's, it finds the gradients that the function did not ask for."""

    def record(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        with self:
            try:
                result = function(**arguments)
            finally:
                self._name(arguments)
            if isinstance(result, Tensor) and result.requires_grad and result.numel() == 1 and result in self:
                self._last_scalar[:] = [result]
        return result

    def _name(self, arguments: Mapping[str, Any]) -> None:
        """A slider's tensor goes by the slider's name, even if its first use is as `h` after `h = x`."""
        ledger = self._recorder.ledger
        for name, given in arguments.items():
            if isinstance(given, Tensor) and given.requires_grad and given.is_leaf:
                tracked = ledger.tracker.find(given)
                if tracked is not None:
                    ledger.log.append(Named(tracked.state, name, "leaf"))

    def _differentiate(self) -> str | None:
        if self._last_scalar and self._last_scalar[0].is_leaf:
            # No op leads to an argument that is returned as it is, so no pass would look for it.
            (leaf,) = self._last_scalar
            self.gradient(leaf, leaf)
            return f"This function returns {self[leaf].name} itself, so its gradient is 1."
        note = super()._differentiate()
        return note and note.replace("This cell", "This function", 1)

"""The controls of `nt.interact`, over one viewer."""

import inspect
import traceback
from collections.abc import Callable
from typing import Any

import ipywidgets  # type: ignore[import-untyped]
import torch
from IPython.display import display
from ipywidgets.widgets.interaction import show_inline_matplotlib_plots  # type: ignore[import-untyped]

from nbtensor.api.auto_backward import AutoBackward
from nbtensor.jupyter.widget import TapeWidget


class Interaction(ipywidgets.interactive):  # type: ignore[misc]
    """ipywidgets makes the controls, and calls `update` at first and after each change."""

    viewer: TapeWidget | None = None

    def __init__(self, function: Callable[..., Any], abbreviations: dict[str, Any]) -> None:
        self._error = ipywidgets.Output()
        super().__init__(function, **abbreviations)
        controls = [control for control in self.kwargs_widgets if isinstance(control, ipywidgets.DOMWidget)]
        # What the function prints goes last, where it moves nothing.
        self.children = [*controls, self._error, self.viewer, self.out]

    def _repr_mimebundle_(self, **options: Any) -> Any:
        """A saved notebook keeps the tape of the controls' first settings."""
        return {
            **super()._repr_mimebundle_(**options),
            **(self.viewer.saved_outputs() if self.viewer else {}),
        }

    def update(self, *_: object) -> None:
        self.kwargs = {control._kwarg: _argument(control) for control in self.kwargs_widgets}
        block = AutoBackward(self.kwargs, "function")
        self.tape, self.result, failure = block.tape, None, []
        with self.out:
            self.out.clear_output()
            try:
                self.result = _record(block, self.f, self.kwargs)
            except Exception as error:
                failure = [{"output_type": "stream", "name": "stderr", "text": _described(error)}]
            show_inline_matplotlib_plots()
        self._error.outputs = failure
        if self.viewer is None:
            self.viewer = self.tape.show()
        else:
            self.viewer.rerun(self.tape)


def show_interaction(function: Callable[..., Any], abbreviations: dict[str, Any]) -> Interaction:
    signature = inspect.signature(function)
    try:
        signature.bind_partial(**abbreviations)
    except TypeError as error:
        raise TypeError(
            f"interact cannot call {getattr(function, '__name__', 'it')}{signature}: {error}"
        ) from None
    interaction = Interaction(function, abbreviations)
    display(interaction)
    return interaction


def _record(block: AutoBackward, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    with block:
        try:
            result = function(**arguments)
        finally:
            # A slider's tensor goes by the slider's name, even if its first use is as `h` after `h = x`.
            for name, given in arguments.items():
                if isinstance(given, torch.Tensor) and given.requires_grad and given.is_leaf:
                    block.recorder.name(given, name, "leaf")
        is_scalar = isinstance(result, torch.Tensor) and result.requires_grad and result.numel() == 1
        if is_scalar and result in block.tape:
            block.scalar = result
    return result


def _argument(control: Any) -> Any:
    given = control.get_interact_value()
    if isinstance(given, float) and not isinstance(control, ipywidgets.fixed):
        return torch.tensor(given, requires_grad=True)
    return given


def _described(error: Exception) -> str:
    """The error, and the line of the user's function that it came through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = next((frame for frame in frames if frame.filename != __file__), None)
    where = f"Line {own.lineno}: {own.line}\n" if own and own.line else ""
    return where + "".join(traceback.format_exception_only(error))

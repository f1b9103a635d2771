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
from nbtensor.common.words import shorten
from nbtensor.jupyter import between_cells
from nbtensor.jupyter.outputs import WIDGET
from nbtensor.jupyter.widget import TapeWidget
from nbtensor.view.schema import Json


class Interaction(ipywidgets.interactive):  # type: ignore[misc]
    """ipywidgets makes the controls, and calls `update` after each change."""

    viewer: TapeWidget | None = None

    def __init__(self, function: Callable[..., Any], abbreviations: dict[str, Any]) -> None:
        self._error = ipywidgets.Output()
        super().__init__(function, **abbreviations)
        if self.viewer is None:  # ipywidgets 8 has called `update` by now, and 7 has not
            self._call()
        controls = [control for control in self.kwargs_widgets if isinstance(control, ipywidgets.DOMWidget)]
        # What the function prints goes last, where it moves nothing.
        self.children = [*controls, self._error, self.viewer, self.out]

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return {**self._live_outputs(), **(self.viewer.saved_outputs() if self.viewer else {})}

    def _ipython_display_(self) -> None:
        assert self.viewer is not None
        self.viewer.display(inside=self._live_outputs())

    def _live_outputs(self) -> Json:
        return {WIDGET: {"version_major": 2, "version_minor": 0, "model_id": self.model_id}}

    def update(self, *_: object) -> None:
        if self.viewer is None:
            self._call()
        else:
            between_cells.user_code.run(self._call)

    def _call(self) -> None:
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
            self.viewer.rerun(self.tape, _settings(self.kwargs_widgets))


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


def _settings(controls: list[Any]) -> str:
    """Only what the controls show, so not a fixed argument, nor the object behind a menu's label."""
    shown = {
        control._kwarg: getattr(control, "label", control.value)
        for control in controls
        if isinstance(control, ipywidgets.DOMWidget)
    }
    texts = (
        f"{name} = {it:.6g}" if isinstance(it, float) else f"{name} = {it}" for name, it in shown.items()
    )
    return f"The controls were at {', '.join(shorten(text) for text in texts)}."


def _described(error: Exception) -> str:
    """The error, and the line of the user's function that it came through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = next((frame for frame in frames if frame.filename != __file__), None)
    where = f"Line {own.lineno}: {own.line}\n" if own and own.line else ""
    return where + "".join(traceback.format_exception_only(error))

"""A monitor's charts, as one output that the training loop keeps replacing.

The loop holds the kernel's main thread, so it draws them itself. They are a picture and not a widget, so
the saved notebook keeps them. If the run has kept tapes, a widget then takes the picture's place for as long
as the kernel lives, so that a click on a mark opens that step's viewer.
"""

import time
import uuid
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import ipywidgets  # type: ignore[import-untyped]
from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle, display

from nbtensor.api.tape import Tape
from nbtensor.monitoring.history import History
from nbtensor.reports import charts, charts_svg

_PERIOD = 0.3
#: The largest share of the loop's time that drawing may take.
_BUDGET = 0.025
_HINT = "Click a round mark above the loss to open that step's tape."
_GONE = "This run is no longer in memory. Run its cell again."
#: Has our JupyterLab extension show nothing, in place of an error, once the widget's kernel has gone.
_LIVE_ONLY = "application/vnd.nbtensor.live-only+json"


class LiveCharts:
    def __init__(self, history: History, tapes: Mapping[int, Tape]) -> None:
        self._history, self._tapes = history, tapes
        self._name = f"nbt-run-{uuid.uuid4().hex}"
        self._output = DisplayHandle()
        self._output.display(self._bundle(), raw=True)
        self._due = 0.0

    def draw_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.draw()

    def draw(self) -> None:
        start = time.thread_time()
        self._output.update(self._bundle(), raw=True)
        self._due = time.monotonic() + max(_PERIOD, (time.thread_time() - start) / _BUDGET)

    def finish(self) -> None:
        self.draw()
        if self._tapes:
            display(ClickableCharts(self._history, self._tapes, self._name))

    def _bundle(self) -> dict[str, str]:
        html = charts_svg.html(self._history, self._tapes, self._name)
        return {"text/html": html, "text/plain": charts_svg.text(self._history)}


class ClickableCharts(ipywidgets.VBox):  # type: ignore[misc]
    """The charts, and under them the viewer of the step whose mark was last clicked.

    ipywidgets holds every open widget for ever, so this one refers to the tapes weakly.
    """

    def __init__(self, history: History, tapes: Mapping[int, Tape], name: str) -> None:
        self._tapes = weakref.WeakValueDictionary(tapes)
        self._buttons = {}
        for mark in charts.marks(history, tapes):
            if mark.is_kept:
                button = ipywidgets.Button(description=f"Open step {mark.step}", tooltip=mark.words)
                button.add_class(f"nbt-step-{mark.step}").on_click(partial(self._toggle, mark))
                self._buttons[mark.step] = button
        html = charts_svg.buttons_style(history, tapes, name) + charts_svg.html(history, tapes)
        self._box = ipywidgets.Box([ipywidgets.HTML(html), *self._buttons.values()]).add_class(f"{name}-box")
        self._caption = ipywidgets.Label(_HINT)
        self._open: int | None = None
        self._viewers: tuple[Any, ...] = ()
        super().__init__([self._box, self._caption])

    def _repr_mimebundle_(self, **options: Any) -> Any:
        text = f"Kept steps: {sorted(self._buttons)}"
        return {**super()._repr_mimebundle_(**options), _LIVE_ONLY: {}, "text/plain": text}

    def _toggle(self, mark: charts.Mark, _: object) -> None:
        self._open = None if self._open == mark.step else mark.step
        tape, old = None if self._open is None else self._tapes.get(mark.step), self._viewers
        for step, button in self._buttons.items():
            (button.add_class if step == self._open else button.remove_class)("nbt-open")
        (self._box.remove_class if tape is None else self._box.add_class)("nbt-cropped")
        if tape is None:
            self._caption.value, self._viewers = _HINT if self._open is None else _GONE, ()
        else:
            self._caption.value = f"{mark.words} (click its mark again to close it)"
            self._viewers = (tape.show(tab="findings" if tape.diagnose() else None),)
        self.children = (self._box, self._caption, *self._viewers)
        for viewer in old:
            viewer.close()


def live_charts(history: History, tapes: Mapping[int, Tape]) -> LiveCharts | None:
    """None in a terminal, which cannot replace an output."""
    return LiveCharts(history, tapes) if hasattr(get_ipython(), "kernel") else None

"""A monitor's charts, as one output that the training loop keeps replacing.

The loop holds the kernel's main thread, so it draws them itself. They are a picture and not a widget, so
the saved notebook keeps them.
"""

import time

from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle

from nbtensor.monitoring.history import History
from nbtensor.reports import charts, charts_svg

_PERIOD = 0.3
#: The largest share of the loop's time that drawing may take.
_BUDGET = 0.025


class LiveCharts:
    def __init__(self, history: History) -> None:
        self._history = history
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

    def _bundle(self) -> dict[str, str]:
        text = " · ".join(filter(None, charts.headline(self._history)))
        return {"text/html": charts_svg.html(self._history), "text/plain": text}


def live_charts(history: History) -> LiveCharts | None:
    """None in a terminal, which cannot replace an output."""
    return LiveCharts(history) if hasattr(get_ipython(), "kernel") else None

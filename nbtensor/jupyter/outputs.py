"""A viewer is two outputs: its saved copy, and then its widget.

A page prefers a widget to all else in the same output, even when the widget's kernel has gone, and would
show an error where the picture should be. With two outputs the picture is always there, and a live viewer
hides it. Our JupyterLab extension draws either kind of viewer in the first output, and hides the second.
A page that was reloaded ignores updates of the first, so `extension/src/hosts/lab/updates.ts` applies them.
"""

import contextvars
import sys
import threading
import time
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle, display

from nbtensor.export.notebook import full_outputs, quick_outputs
from nbtensor.jupyter import between_cells
from nbtensor.jupyter.front_end import in_jupyter
from nbtensor.view.saved.bundle import MIME
from nbtensor.view.schema import Json

WIDGET = "application/vnd.jupyter.widget-view+json"
#: Marks the second output for `extension/src/hosts/lab/mime.ts`.
_HOSTED = "application/vnd.nbtensor.widget+json"
#: A saved copy is made again once its viewer has not changed for so long, or when a cell ends.
_QUIET_SECONDS = 1.5

_outdated: weakref.WeakSet["ViewerOutputs"] = weakref.WeakSet()
_lock = threading.RLock()


class ViewerOutputs:
    """The places where one viewer was displayed. `last_seen` makes a saved copy of it as it is now."""

    def __init__(self, last_seen: Callable[[], Json]) -> None:
        self._last_seen = last_seen
        #: Each saved copy, and the metadata that names its widget.
        self._copies: list[tuple[DisplayHandle, Json]] = []
        #: To send an output, a kernel needs a message to answer, which it keeps in context variables.
        self._context = contextvars.copy_context()
        self._changed_at = 0.0
        self._is_timing = False

    def display(self, live: Json, metadata: Json, saved: Callable[[Callable[..., Json]], Json]) -> None:
        """Show the widget whose own output is `live` at once, and then the copy that `saved` makes.

        Both happen before the cell ends, so that Run All and nbconvert get all of it.
        """
        if not in_jupyter():  # a terminal cannot replace an output
            display({**live, **saved(full_outputs)}, metadata=metadata, raw=True)
            return
        quick = saved(quick_outputs)
        if MIME not in quick:
            display({**live, **quick}, metadata=metadata, raw=True)
            return
        copy, link = DisplayHandle(), {MIME: {"widget": live[WIDGET]}}
        copy.display(quick, metadata=link, raw=True)
        display({WIDGET: live[WIDGET], _HOSTED: {}, "text/plain": ""}, metadata=metadata, raw=True)
        self._copies.append((copy, link))
        _renew_after_cells(get_ipython())
        # This waits until the kernel's other thread has sent the messages, which our work would delay.
        sys.stdout.flush()
        copy.update({**quick, **saved(full_outputs)}, metadata=link, raw=True)

    def changed(self) -> None:
        """Any thread may call this, as often as it likes."""
        if self._copies:
            with _lock:
                self._changed_at = time.monotonic()
                _outdated.add(self)
                # No thread may start while Python is exiting.
                if not self._is_timing and threading.main_thread().is_alive():
                    self._is_timing = True
                    threading.Thread(target=self._context.copy().run, args=[self._wait], daemon=True).start()

    def send_again(self) -> None:
        """For a page that has just opened, and so may have missed the last change."""
        if self._changed_at:
            self.changed()

    def renew(self) -> None:
        with _lock:
            if self not in _outdated:
                return
            _outdated.discard(self)
        if saved := self._last_seen():
            for copy, link in self._copies:
                copy.update(saved, metadata=link, raw=True)

    def _wait(self) -> None:
        while True:
            with _lock:
                left = self._changed_at + _QUIET_SECONDS - time.monotonic()
                self._is_timing = left > 0
            if left <= 0:
                break
            time.sleep(left)
        between_cells.saving.run(self.renew)


@cache
def _renew_after_cells(shell: Any) -> None:
    """nbconvert may have finished, and Run All been saved, before a viewer has been quiet for long."""

    def renew_all(_result: object) -> None:
        with between_cells.no_job():
            with _lock:
                outdated = list(_outdated)
            for outputs in outdated:
                outputs.renew()

    shell.events.register("post_run_cell", renew_all)

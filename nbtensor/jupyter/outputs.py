"""A viewer is two outputs: its saved copy, and then its widget.

A page prefers a widget to all else in the same output, even when the widget's kernel has gone, and would
show an error where the picture should be. With two outputs the picture is always there, and a live viewer
hides it. Our JupyterLab extension draws either kind of viewer in the first output, and hides the second.
"""

import sys
from collections.abc import Callable

from IPython.display import DisplayHandle, display

from nbtensor.export.notebook import full_outputs, quick_outputs
from nbtensor.jupyter.front_end import in_jupyter
from nbtensor.view.saved.bundle import MIME
from nbtensor.view.schema import Json

WIDGET = "application/vnd.jupyter.widget-view+json"
#: Marks the second output for `extension/src/hosts/lab/mime.ts`.
_HOSTED = "application/vnd.nbtensor.widget+json"

#: Given `quick_outputs` or `full_outputs`, returns the saved copy by MIME type.
SavedOutputs = Callable[[Callable[..., Json]], Json]


def display_viewer(live: Json, metadata: Json, saved: SavedOutputs) -> None:
    """Show the widget whose own output is `live` at once, and then make the full saved copy.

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
    # This waits until the kernel's other thread has sent the messages, which our work would delay.
    sys.stdout.flush()
    copy.update({**quick, **saved(full_outputs)}, metadata=link, raw=True)

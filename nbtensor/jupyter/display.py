"""All that the public objects need of a notebook. `nbtensor.api.notebook` imports this on first use."""

from nbtensor.jupyter.charts import live_charts
from nbtensor.jupyter.interact import show_interaction
from nbtensor.jupyter.kernel import track_worker
from nbtensor.jupyter.live import SessionWidget
from nbtensor.jupyter.widget import TapeWidget

__all__ = ["SessionWidget", "TapeWidget", "live_charts", "show_interaction", "track_worker"]

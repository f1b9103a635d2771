"""Python's garbage collector."""

import gc
from collections.abc import Iterator

from nbtensor.common.interrupts import context_manager


@context_manager
def collector_paused() -> Iterator[None]:
    """For work that makes very many objects and keeps them.

    The collector would otherwise search the whole heap again each time that it has grown by a quarter, which
    takes about as long as the work itself.
    """
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()

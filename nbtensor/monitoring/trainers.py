"""The step counter of a Hugging Face or Lightning trainer, which does not start at 0 when it resumes."""

import sys
import weakref
from collections.abc import Callable
from operator import attrgetter
from types import FrameType

from nbtensor.capture import variables

#: By the module that defines a `Trainer`: how many updates it has made so far.
_COUNTERS = {
    "transformers.trainer": attrgetter("state.global_step"),
    "lightning.pytorch.trainer.trainer": attrgetter("global_step"),
    "pytorch_lightning.trainer.trainer": attrgetter("global_step"),
}


def find_counter() -> Callable[[], int | None] | None:
    """Reads the counter of the trainer that is among the callers, if one is."""
    if not any(module in sys.modules for module in _COUNTERS):
        return None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module in _COUNTERS and isinstance(
            trainer := variables(frame).get("self"), frame.f_globals["Trainer"]
        ):
            read, held = _COUNTERS[module], weakref.ref(trainer)
            return lambda: None if (alive := held()) is None else int(read(alive))
        frame = frame.f_back
    return None

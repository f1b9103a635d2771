"""Logs each step of a monitored run cheaply, so that a step which goes wrong can be replayed into a tape."""

from nbtensor.step_log.recorder import LightRecorder
from nbtensor.step_log.retelling import Retelling

__all__ = ["LightRecorder", "Retelling"]

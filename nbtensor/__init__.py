"""Record ordinary PyTorch code on a gradient tape, and step through it in Jupyter."""

from nbtensor.gradient_tape import GradientTape
from nbtensor.tape import Tape

__all__ = ["GradientTape", "Tape"]

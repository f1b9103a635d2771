"""What a tape holds, as plain data: values, ops, steps and the passes that gave them gradients."""

from nbtensor.recording.graph import Contribution, Gradient, Group, Member, Op, Saved, Source, Value
from nbtensor.recording.timeline import Event, Pass, Recording, Step

__all__ = [
    "Contribution",
    "Event",
    "Gradient",
    "Group",
    "Member",
    "Op",
    "Pass",
    "Recording",
    "Saved",
    "Source",
    "Step",
    "Value",
]

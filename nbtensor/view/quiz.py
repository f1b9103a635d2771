"""A viewer's options for practice mode."""

from nbtensor.recording import Recording
from nbtensor.view.accounts import Explainer
from nbtensor.view.elements import Json


def as_quiz(options: Json, recording: Recording, depth: int | None, explainer: Explainer) -> Json:
    """The options with the questions added, opening no later than the end of the forward pass."""
    phases = [step.phase for step in recording.steps]
    forward = phases.index("backward") if "backward" in phases else len(phases)
    step = forward if options["step"] is None else min(options["step"], forward)
    return {**options, "step": step, "quiz": []}

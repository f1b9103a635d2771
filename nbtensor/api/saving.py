"""`tape.save`: a recording, and what a loaded tape could not work out for itself."""

import json
from itertools import islice

from nbtensor.common.torch_state import unobserved
from nbtensor.explain.registry import rules_for
from nbtensor.file import archive
from nbtensor.file.places import FileTarget
from nbtensor.recording import Recording
from nbtensor.replay.jacobian import local_jacobians
from nbtensor.view.explanations import Explainer
from nbtensor.view.saved.bundle import for_file

#: Each takes some milliseconds to find.
_MAX_JACOBIANS = 200


def save(recording: Recording, path: FileTarget) -> None:
    """The file also gets the Jacobians that explain ops with no rule, since finding one runs the op."""
    with unobserved():
        reached = dict.fromkeys(step.op for step in recording.steps if step.phase == "backward")
        found = ((op, matrices) for op in reached if not rules_for(op) and (matrices := local_jacobians(op)))
        bundle = json.dumps(for_file(recording, Explainer(jacobians=local_jacobians)))
        archive.save(recording, path, dict(islice(found, _MAX_JACOBIANS)), bundle)

"""Answers the tab of a `.nbtape` file about what the file's bundle had no room for.

`extension/src/hosts/lab/FileKernel.ts` starts a kernel for this when it is first needed.
"""

import json
import os
from functools import lru_cache

from IPython.display import JSON

from nbtensor.api.loaded_tape import load
from nbtensor.api.tape import Tape, recording_of
from nbtensor.replay.jacobian import local_jacobians
from nbtensor.view.explanations import Explainer
from nbtensor.view.requests import answer


def reply(message: str) -> JSON:
    """The message is JSON, with the file's `path`, and the `kind` and fields of a `request`."""
    path, kind, request = map(json.loads(message).get, ("path", "kind", "request"))
    recording = recording_of(_load(path, os.stat(path).st_mtime_ns))
    return JSON({"answer": answer(recording, kind, request, Explainer(jacobians=local_jacobians))})


@lru_cache(maxsize=1)
def _load(path: str, _modified: int) -> Tape:
    return load(path)

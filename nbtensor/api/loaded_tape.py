"""Saving, and the tape that `nt.load` returns: the same recording, without the program that made it."""

import json
import warnings
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NoReturn

from torch import Tensor

from nbtensor.api.arguments import limit
from nbtensor.api.diagnosis import Findings
from nbtensor.api.tape import Tape
from nbtensor.capture.copier import unobserved
from nbtensor.explain.registry import rules_for
from nbtensor.file import archive
from nbtensor.file.archive import TapeFileError
from nbtensor.file.places import FileTarget, name_of
from nbtensor.findings import CUSTOM, has_own_backward, kinds_in
from nbtensor.recording import Recording
from nbtensor.replay.errors import ReplayError
from nbtensor.replay.jacobian import local_jacobians
from nbtensor.view.explanations import Explainer
from nbtensor.view.saved.bundle import for_file

__all__ = ["LoadedTape", "TapeFileError", "load", "save"]

#: Each takes some milliseconds to find.
_MAX_JACOBIANS = 200


def save(recording: Recording, path: FileTarget) -> None:
    """The file also gets the Jacobians that explain ops with no rule, since finding one runs the op."""
    with unobserved():
        reached = dict.fromkeys(step.op for step in recording.steps if step.phase == "backward")
        found = ((op, matrices) for op in reached if not rules_for(op) and (matrices := local_jacobians(op)))
        bundle = json.dumps(for_file(recording, Explainer(jacobians=local_jacobians)))
        archive.save(recording, path, dict(islice(found, _MAX_JACOBIANS)), bundle)


def load(path: FileTarget, *, max_bytes: int = archive.MAX_BYTES) -> Tape:
    """Read a tape from a path, an fsspec URL or an open file. Its tensors come to the CPU, and no code runs.

    Raises `TapeFileError` if the file is no sound tape, or would unpack to more than `max_bytes`.
    """
    with unobserved():
        return LoadedTape(archive.load(path, limit("max_bytes", max_bytes, 0)), name_of(path))


class LoadedTape(Tape):
    def __init__(self, recording: Recording, name: str) -> None:
        super().__init__(recording)
        self._name = name

    def diagnose(self, ignore: str | Iterable[str] = ()) -> Findings:
        ignored = kinds_in(ignore)
        unchecked = {op.name for op in self._recording.ops if has_own_backward(op)}
        if unchecked and CUSTOM not in ignored:
            warnings.warn(
                self._needs_program(f"Checking the backward of {', '.join(sorted(unchecked))}"), stacklevel=2
            )
        return super().diagnose(ignored)

    def what_if(self, changes: Mapping[Any, Any]) -> NoReturn:
        raise ReplayError(self._needs_program("what_if"))

    def gradient(self, *args: Any, **kwargs: Any) -> NoReturn:
        advice = 'The recorded gradients are here, as in tape["x"].grad.'
        raise RuntimeError(f"{self._needs_program('Differentiating')} {advice}")

    jacobian = batch_jacobian = gradient

    def _value_of(self, tensor: Tensor) -> NoReturn:
        raise KeyError(f'{self._needs_program("Look-up by tensor")} Use a name, as in tape["x"].')

    def _needs_program(self, what: str) -> str:
        return f"{what} needs the original program, and this tape was loaded from a file ({self._name})."

"""`nt.load`, and the tape that it returns: the same recording, without the program that made it."""

import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NoReturn

from torch import Tensor

from nbtensor.api.arguments import limit
from nbtensor.api.diagnosis import Findings
from nbtensor.api.tape import Tape
from nbtensor.common.torch_state import unobserved
from nbtensor.file import archive
from nbtensor.file.places import FileTarget, name_of
from nbtensor.findings import CUSTOM, has_own_backward, validate_kinds
from nbtensor.recording import Recording
from nbtensor.replay.errors import ReplayError


def load(path: FileTarget, *, max_bytes: int = archive.MAX_BYTES) -> Tape:
    """Read a tape from a path, an fsspec URL or an open file. Its tensors come to the CPU, and no code runs.

    Raises `TapeFileError` if the file is no sound tape, or would unpack to more than `max_bytes`.
    """
    with unobserved():
        return LoadedTape(archive.load(path, limit("max_bytes", max_bytes, 0)), name_of(path))


class LoadedTape(Tape):
    def __init__(self, recording: Recording, name: str) -> None:
        super().__init__(recording, find_value=partial(_refuse_tensor, name))
        self._name = name

    def diagnose(self, ignore: str | Iterable[str] = ()) -> Findings:
        ignored = validate_kinds(ignore)
        unchecked = {op.name for op in self._recording.ops if has_own_backward(op)}
        findings = super().diagnose(ignored)
        if not unchecked or CUSTOM in ignored:
            return findings
        skipped = _needs_program(self._name, f"Checking the backward of {', '.join(sorted(unchecked))}")
        warnings.warn(skipped, stacklevel=2)
        return findings

    def what_if(self, changes: Mapping[Any, Any]) -> NoReturn:
        raise ReplayError(_needs_program(self._name, "what_if"))

    def gradient(self, *args: Any, **kwargs: Any) -> NoReturn:
        advice = 'The recorded gradients are here, as in tape["x"].grad.'
        raise RuntimeError(f"{_needs_program(self._name, 'Differentiating')} {advice}")

    jacobian = batch_jacobian = gradient


def _refuse_tensor(file: str, _: Tensor) -> NoReturn:
    raise KeyError(f'{_needs_program(file, "Look-up by tensor")} Use a name, as in tape["x"].')


def _needs_program(file: str, what: str) -> str:
    return f"{what} needs the original program, and this tape was loaded from a file ({file})."

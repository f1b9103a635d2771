"""On a torch newer than those tested, a patch is trusted only once a small program has shown it at work.

That the patched name exists proves nothing: torch may keep a function and no longer call it.
"""

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FrameType

import torch
from torch.utils import checkpoint

from nbtensor.common import torch_versions


class Proof:
    """`probe` says whether a patch takes effect. It must draw no random numbers.

    `task` is what needs the patch, and completes "nbtensor cannot ...".
    """

    def __init__(self, task: str, probe: Callable[[], bool]) -> None:
        self.task, self._probe = task, probe
        #: None until the probe has run.
        self.result: bool | None = None
        self._error: Exception | None = None

    def holds(self) -> bool:
        if torch_versions.IS_TESTED:
            return True
        if self.result is None:
            # A new thread has none of the caller's modes, autocast, `no_grad` or saved tensor hooks.
            thread = threading.Thread(target=self._run, name="nbtensor proof")
            thread.start()
            thread.join()
        return bool(self.result)

    def require(self) -> None:
        if not self.holds():
            raise RuntimeError(refusal(self.task)) from self._error

    def require_if(self, is_needed: Callable[[], bool]) -> None:
        """`is_needed` must not rest on the patch. It is no longer called once the proof holds."""
        if not (torch_versions.IS_TESTED or self.result) and is_needed():
            self.require()

    def _run(self) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                self.result = self._probe()
        except Exception as error:
            self.result, self._error = False, error


def refusal(task: str) -> str:
    major, minor = torch_versions.NEWEST_TESTED
    return (
        f"nbtensor cannot {task} on torch {torch.__version__}, where that works differently from the "
        f'versions tested. Upgrade nbtensor, or run: pip install "torch=={major}.{minor}.*"'
    )


def running_code(file: str | None) -> Iterator[CodeType]:
    """The functions of this file that are on this thread's stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_filename == file:
            yield frame.f_code
        frame = frame.f_back


def is_in_checkpoint(*, reentrant: bool) -> bool:
    """Whether a checkpoint of this kind is running. Within a reentrant one, the other kind is not told."""
    names = [code.co_qualname for code in running_code(checkpoint.__file__)]
    return bool(names) and reentrant == any(name.startswith("CheckpointFunction.") for name in names)

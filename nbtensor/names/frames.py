"""Where in the user's code the program is, read from Python's call stack."""

import contextlib
import os
import sys
from collections.abc import Iterator
from functools import cache
from inspect import CO_OPTIMIZED
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

#: The user's code, an instruction in it, and whether the call made there is direct. It is, unless library
#: code in between may return something other than the op's result, as `distribution.log_prob(x)` does.
Site = tuple[CodeType, int, bool]
#: Innermost first.
Stack = tuple[Site, ...]
_TORCH = os.path.dirname(torch.__file__) + os.sep
_NBTENSOR = str(Path(__file__).parents[1]) + os.sep
_PYTHON = os.path.dirname(contextlib.__file__) + os.sep
# Unlike the rest of nbtensor, it rearranges the results of the call that it makes, `autograd.grad`.
_GRADIENT_FILE = os.path.join(_NBTENSOR, "autodiff", "gradient.py")

# Library code that returns one call's result unchanged, so that `y = F.relu(x)` names that call's result.
_THIN_FILES = (
    _NBTENSOR,
    contextlib.__file__,
    *(
        _TORCH + name.replace("/", os.sep)
        for name in (
            "overrides.py",
            "_tensor.py",
            "_ops.py",
            "_jit_internal.py",
            "_library/",
            "_functorch/apis.py",
            "_dynamo/",
            "_compile.py",
            "functional.py",
            "autograd/function.py",
            "autograd/__init__.py",
            "nn/functional.py",
            "nn/init.py",
            "nn/modules/module.py",
            "utils/_contextlib.py",
            "utils/_device.py",
        )
    ),
)
_USER, _THIN, _LIBRARY = range(3)


@cache
def _owner(file: str) -> int:
    if file.startswith(_THIN_FILES) and file != _GRADIENT_FILE:
        return _THIN
    return _LIBRARY if file.startswith((_TORCH, _NBTENSOR)) or _is_standard(file) else _USER


def _is_standard(file: str) -> bool:
    """Whether it is of Python's own library, whose folder may hold site-packages too."""
    module = file.removeprefix(_PYTHON).partition(os.sep)[0].removesuffix(".py")
    return file.startswith("<frozen ") or (file.startswith(_PYTHON) and module in sys.stdlib_module_names)


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_NBTENSOR)


def is_users_file(file: str) -> bool:
    return _owner(file) == _USER


def is_users(frame: FrameType) -> bool:
    return is_users_file(frame.f_code.co_filename) and frame.f_code.co_name != "__torch_function__"


def user_stack(block: FrameType | None, skip: int = 1) -> Stack:
    """The user's frames, out to the one that holds the tape's block. The first `skip` callers are our own."""
    frame: FrameType | None = sys._getframe(skip + 1)
    sites, direct = [], True
    while frame is not None:
        code = frame.f_code
        owner = _owner(code.co_filename)
        if owner == _USER and code.co_name != "__torch_function__":
            sites.append((code, frame.f_lasti, direct))
            direct = True
        elif owner == _LIBRARY:
            direct = False
        frame = None if frame is block else frame.f_back
    return tuple(sites)


def user_depth() -> int:
    """The `stacklevel` at which the caller's warning points into the user's code."""
    frame: FrameType | None = sys._getframe(1)
    depth = 1
    while frame is not None and not is_users(frame):
        frame, depth = frame.f_back, depth + 1
    return depth


def calling_frames(block: FrameType | None) -> Iterator[FrameType]:
    """Every frame outside nbtensor, innermost first, out to the one that holds the tape's block."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_NBTENSOR):
            yield frame
        frame = None if frame is block else frame.f_back


def user_caller(block: FrameType | None, inner: FrameType | None = None) -> FrameType | None:
    """The user's innermost frame or the next outside `inner`, out to the one that holds the tape's block."""
    frame: Any = inner or sys._getframe(2)
    while frame is not block and (frame := frame.f_back) is not None:
        if is_users(frame):
            return frame  # type: ignore[no-any-return]
    return None


def variables(frame: FrameType) -> dict[str, Any]:
    """The frame's local variables. At the top of a module or a cell, that is its namespace itself."""
    snapshot = frame.f_locals
    if not frame.f_code.co_flags & CO_OPTIMIZED:
        return snapshot
    found = dict(snapshot)
    # Before Python 3.13 the frame keeps this snapshot, and with it tensors that the function goes on to
    # drop. Empty it, unless a debugger or a call of `locals()` holds it too.
    if sys.version_info < (3, 13) and sys.getrefcount(snapshot) <= 3:
        snapshot.clear()
    return found

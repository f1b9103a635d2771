"""All that differs between the versions of torch that nbtensor supports. docs/platforms.md lists them."""

import inspect
import re

import torch
from torch.utils import checkpoint

#: On a newer release than this, each patch is proved before it is trusted. See `proofs.py`.
NEWEST_TESTED = (2, 16)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def is_tested(version: str) -> bool:
    """A nightly build is not, since it may come from any time before the release that it is named for."""
    is_final = re.fullmatch(r"[\d.]+(post\d+)?(\+.*)?", version) is not None
    return is_final and _release(version) <= NEWEST_TESTED


IS_TESTED = is_tested(torch.__version__)

#: From 2.14. Before, it is a Python method that ends in `super().apply`.
FUNCTION_APPLY_IS_C = not inspect.ismethod(torch.autograd.Function.apply)

#: The function that every non-reentrant checkpoint gives its function to. 2.14 added the `_impl`.
CHECKPOINT_GENERATOR = "_checkpoint_without_reentrant_generator"
if hasattr(checkpoint, CHECKPOINT_GENERATOR + "_impl"):
    CHECKPOINT_GENERATOR += "_impl"

#: Up to 2.11, a non-reentrant checkpoint saves its inputs with two ops that are not the program's.
CHECKPOINT_SET_UP_RUNS_OPS = hasattr(checkpoint, "_NoopSaveInputs")

#: Up to 2.10, a function mode is handed `Tensor.backward`, but not `torch.autograd.backward`.
MODES_SEE_BACKWARD = _release(torch.__version__) >= (2, 11)

#: Whether a function mode can see the calls inside a torch function that it is handling.
CAN_REDISPATCH = hasattr(torch.overrides, "redispatch_function")

#: 2.16 removed `torch.jit.script`, `trace` and `load`. A `CompilationUnit` still makes functions.
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")

#: Up to 2.13, `clamp` gives all of the gradient to an element that is exactly on a bound. From 2.14 it gives
#: none if the bound is a number, and half if it is a tensor.
CLAMP_PASSES_ON_BOUND = _release(torch.__version__) < (2, 14)

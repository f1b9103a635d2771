"""Record ordinary PyTorch code on a gradient tape, and step through it in Jupyter."""

import typing as _typing

from nbtensor.analysis.rules import chain_rule, elementwise
from nbtensor.comparison import compare
from nbtensor.custom_gradients import custom_gradient, override_gradient
from nbtensor.diagnosis import Finding
from nbtensor.forward_accumulator import ForwardAccumulator
from nbtensor.gradient_check import check_gradients
from nbtensor.gradient_tape import GradientTape
from nbtensor.interaction import interact
from nbtensor.loaded_tape import TapeFileError, load
from nbtensor.monitoring import monitor
from nbtensor.recording import Contribution, Op, Source, Step, Value
from nbtensor.replayed_tape import ReplayError
from nbtensor.session import Session, live
from nbtensor.tape import Tape
from nbtensor.tracing import trace

__all__ = [
    "Contribution",
    "Finding",
    "ForwardAccumulator",
    "GradientTape",
    "Op",
    "ReplayError",
    "Session",
    "Source",
    "Step",
    "Tape",
    "TapeFileError",
    "Value",
    "chain_rule",
    "check_gradients",
    "compare",
    "custom_gradient",
    "elementwise",
    "interact",
    "live",
    "load",
    "monitor",
    "override_gradient",
    "trace",
]


def load_ipython_extension(shell: _typing.Any) -> None:
    """`%load_ext nbtensor` calls this, to add `%%tape`."""
    from nbtensor.jupyter.magic import TapeMagics

    shell.register_magics(TapeMagics)

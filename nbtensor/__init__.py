"""Record ordinary PyTorch code on a gradient tape, and step through it in Jupyter."""

import typing as _typing

from nbtensor.api.assertions import assert_learns
from nbtensor.api.comparison import compare
from nbtensor.api.custom_gradients import custom_gradient, override_gradient
from nbtensor.api.forward_accumulator import ForwardAccumulator
from nbtensor.api.gradient_check import check_gradients
from nbtensor.api.gradient_tape import GradientTape
from nbtensor.api.interact import interact
from nbtensor.api.loaded_tape import load
from nbtensor.api.monitor import monitor
from nbtensor.api.session import Session, live
from nbtensor.api.tape import Tape
from nbtensor.api.trace import trace
from nbtensor.common.stats import Stats
from nbtensor.explain.rules import chain_rule, elementwise
from nbtensor.file.archive import TapeFileError
from nbtensor.findings import Finding
from nbtensor.recording import Contribution, Op, Source, Step, Value
from nbtensor.replay.errors import ReplayError

__all__ = [
    "Contribution",
    "Finding",
    "ForwardAccumulator",
    "GradientTape",
    "Op",
    "ReplayError",
    "Session",
    "Source",
    "Stats",
    "Step",
    "Tape",
    "TapeFileError",
    "Value",
    "assert_learns",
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

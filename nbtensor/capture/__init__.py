"""Turns a running program into a recording. Start at `recorder.py`; docs/architecture.md follows one op.

While the program runs, the recorder and its gradient hooks copy tensors and append entries to a log. When the
tape is first read, `builder.py` turns that log into ops, values, steps and names.

Other packages import from this file, and not from the modules behind it.
"""

from nbtensor.capture.backward_calls import record_backward, record_unconnected
from nbtensor.capture.engine import AccumulateGrad, Output, muted, nodes_below, this_thread
from nbtensor.capture.functions import Function, describe, written_tensors
from nbtensor.capture.gradient_hooks import Grads, hooks_of
from nbtensor.capture.log import EnginePass, GradientEdited, Node, OpCall, State
from nbtensor.capture.modes import active_modes, push_mode, replace_mode
from nbtensor.capture.node_map import NodeMap
from nbtensor.capture.patches import CheckpointSafeMode, Observer, as_one_op, patches_suspended
from nbtensor.capture.paused_reads import PausedReads
from nbtensor.capture.proofs import check_second_run, check_substitution
from nbtensor.capture.recorder import MAX_BYTES, MAX_OPS, Recorder
from nbtensor.capture.saved import saved_tensors
from nbtensor.capture.watch import Watched, is_variable
from nbtensor.names.frames import is_users, is_users_file, user_depth, variables
from nbtensor.names.operands import Operands, name_model
from nbtensor.names.syntax import Places

__all__ = [
    "MAX_BYTES",
    "MAX_OPS",
    "AccumulateGrad",
    "CheckpointSafeMode",
    "EnginePass",
    "Function",
    "GradientEdited",
    "Grads",
    "Node",
    "NodeMap",
    "Observer",
    "OpCall",
    "Operands",
    "Output",
    "PausedReads",
    "Places",
    "Recorder",
    "State",
    "Watched",
    "active_modes",
    "as_one_op",
    "check_second_run",
    "check_substitution",
    "describe",
    "hooks_of",
    "is_users",
    "is_users_file",
    "is_variable",
    "muted",
    "name_model",
    "nodes_below",
    "patches_suspended",
    "push_mode",
    "record_backward",
    "record_unconnected",
    "replace_mode",
    "saved_tensors",
    "this_thread",
    "user_depth",
    "variables",
    "written_tensors",
]

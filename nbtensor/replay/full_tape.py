"""Makes a full recording of a training step from its light log, by replaying that under a recorder."""

import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nbtensor.common.interrupts import context_manager
from nbtensor.common.stats import norm
from nbtensor.common.torch_state import torch_function_off, unobserved
from nbtensor.recording import Op, Pass, Recording, Value
from nbtensor.recording.op_facts import runs_users_code
from nbtensor.replay.errors import ReplayError
from nbtensor.replay.interpreter import Interpreter
from nbtensor.replay.observer import ReplayObserver
from nbtensor.replay.program import Program
from nbtensor.replay.recorder import recorded_by
from nbtensor.sandbox.alone import alone
from nbtensor.step_log import LightRecorder, Retelling

#: Compiled kernels and a GPU's sums round differently, by less than this share.
TOLERANCE = 0.02


@dataclass(frozen=True)
class FullTape:
    recording: Recording
    #: By `id`, each parameter and buffer of the program, and its value.
    values: dict[int, tuple[Tensor, Value]]
    #: By the `id` of a parameter, the norm of its `.grad` after the last pass.
    norms: dict[int, float | None]
    #: The `id` of each parameter whose `.grad` has another direction than the program's.
    other_direction: set[int]
    #: Whether each pass began at the number that it began at in the program.
    has_same_losses: bool


class _Observer(ReplayObserver):
    def __init__(self, retelling: Retelling) -> None:
        self._retelling = retelling
        self.weights: dict[int, Tensor] = {}
        #: By the index of a parameter's value.
        self.norms: dict[int, float | None] = {}
        self.passes = 0

    @context_manager
    def around_run(self) -> Iterator[None]:
        with alone(), recorded_by(self._retelling.recorder, sys._getframe(3)):  # the interpreter's frame
            yield

    def around_op(self, op: Op) -> AbstractContextManager[None]:
        return self._retelling.replaying(op)

    @contextmanager
    def around_pass(self, run: Pass) -> Iterator[None]:
        with self._retelling.replaying(run):
            yield
        self.passes += 1
        if self.passes == len(self._retelling.light.passes):
            with unobserved():
                grads = {index: tensor.grad for index, tensor in self.weights.items() if tensor.is_leaf}
                self.norms = {index: norm(grad) for index, grad in grads.items() if grad is not None}

    def paused(self) -> AbstractContextManager[None]:
        return self._retelling.recorder.pause()

    def on_value(self, value: Value, tensor: Tensor) -> None:
        self._retelling.on_value(value, tensor)
        if value.kind in ("parameter", "leaf"):
            self.weights[value.index] = tensor


def full_tape(source: LightRecorder, max_bytes: int) -> FullTape:
    """Call it before the weights move. Raises `ReplayError` if the step cannot be run again."""
    retelling = Retelling(source, max_bytes)
    if source.copies_parameters and any(
        op.name == "checkpoint" for op in filter(runs_users_code, retelling.light.ops)
    ):
        raise ReplayError("A reentrant checkpoint would gather sharded parameters. Pass use_reentrant=False.")
    program, observer = Program(retelling.light), _Observer(retelling)

    def lookup(tensor: Tensor) -> Value | None:
        value = retelling.light_value(tensor)
        return value and program.recording.values[value.index]

    failure = None
    try:
        Interpreter(program, lookup).run({}, observer)
    except ReplayError as error:
        if observer.passes < len(program.recording.passes):
            raise
        failure = f"This tape ends after the step's last backward pass. {error}"
    recording = retelling.finish()
    if failure:
        recording.add_note(failure)
    values, norms, other_direction = {}, {}, set()
    for tensor in source.live_tensors():
        light = retelling.light_value(tensor)
        is_models = light is not None and (light.kind == "buffer" or isinstance(tensor, nn.Parameter))
        if light is not None and is_models and (value := retelling.value(light)):
            values[id(tensor)] = tensor, value
            if light.index in observer.norms:
                norms[id(tensor)] = observer.norms[light.index]
                if _directions_differ(tensor, observer.weights[light.index]):
                    other_direction.add(id(tensor))
    with torch_function_off():
        roots = [(root, retelling.value(root)) for run in retelling.light.passes for root in run.roots]
        same = all(found and is_close(norm(root.kept), norm(found.kept)) for root, found in roots)
    return FullTape(recording, values, norms, other_direction, same)


@unobserved()
def _directions_differ(weight: Tensor, replayed: Tensor) -> bool:
    """Their sizes are not compared here, since a scaler or clipping may have changed the program's."""
    grads = [tensor.grad for tensor in (weight, replayed) if tensor.is_leaf]
    plain = [grad for grad in grads if type(grad) is Tensor and grad.layout is torch.strided]
    units = [grad / size for grad in plain if 0 < (size := norm(grad) or 0.0) < math.inf]
    return len(units) == 2 and (norm(units[0] - units[1]) or 0.0) > 5 * TOLERANCE


def is_close(expected: float | None, found: float | None, scale: float = 0.0) -> bool:
    """Differences are measured against `scale` too. True if either is unknown, or neither is finite."""
    if expected is None or found is None:
        return True
    if not (math.isfinite(expected) and math.isfinite(found)):
        return not (math.isfinite(expected) or math.isfinite(found))
    return math.isclose(expected, found, rel_tol=TOLERANCE, abs_tol=TOLERANCE * scale)

"""Runs a program, from its inputs to its last backward pass."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack

import torch

from nbtensor.common.nests import leaves, map_leaves
from nbtensor.common.torch_state import torch_function_off
from nbtensor.recording import Event, Op, Pass, Value
from nbtensor.recording.timeline import Branch
from nbtensor.replay.errors import ReplayError, describe_action, describe_line, naming_failure
from nbtensor.replay.inputs import Changes
from nbtensor.replay.observer import ReplayObserver
from nbtensor.replay.ops import bind_outputs, run_op
from nbtensor.replay.passes import run_pass
from nbtensor.replay.program import Action, Program
from nbtensor.replay.tensors import Lookup, ReplayTensors
from nbtensor.sandbox.isolation import isolated


class Interpreter:
    # These belong to the run in progress.
    _tensors: ReplayTensors
    _observer: ReplayObserver

    def __init__(self, program: Program, lookup: Lookup) -> None:
        self._program, self._lookup = program, lookup
        self._autocasting = False

    def run(self, changes: Changes, observer: ReplayObserver) -> None:
        """Raises `ReplayError` if an action fails, or if the program would now do something else."""
        program, self._observer = self._program, observer
        # The program gave its warnings when it was recorded.
        with isolated(program.runs_users_code), warnings.catch_warnings(action="ignore"), ExitStack() as undo:
            undo.callback(self._set_autocasting, False)
            self._tensors = tensors = ReplayTensors(program, changes, self._lookup, observer)
            with tensors.substitution.undo, observer.around_run():
                for index, action in enumerate(program.actions):
                    if index >= program.final_passes and not observer.needs_final_passes:
                        break
                    self._do(action)
                    tensors.drop(program.last_uses.get(index, ()))
                tensors.finish()

    def _do(self, action: Action) -> None:
        if isinstance(action, Op):
            self._op(action)
        elif isinstance(action, Pass):
            self._pass(action)
        elif not isinstance(action, Event):
            self._observer.on_forward_mode(self._tensors.get)
        elif action.branch is not None:
            self._check_branch(action.branch, describe_line(action.source))
        else:
            self._tensors.use_grad(action)

    def _op(self, op: Op) -> None:
        tensors = self._tensors
        self._set_autocasting(op.autocast is not None)
        if op.error is not None:
            if op.call is not None and op not in self._program.unreproduced_errors:
                self._expect_error(op, run_op)
            return
        # Values that were ready before the op are reported before it.
        tensors.catch_up(op.outputs[0].index)
        tensors.inputs_of(op)
        # An "unseen" op stands for nodes that no recorded call made: those of `tape.gradient`, or a view's
        # new node after a write to its base. Autograd has made its results already.
        is_done = op.name == "unseen" and all(map(tensors.has, op.outputs))
        with naming_failure(op):
            with self._observer.around_op(op):
                made = [*map(tensors.get, op.outputs)] if is_done else run_op(tensors, op)
            if not is_done:
                bind_outputs(tensors, op, made)

    def _pass(self, run: Pass) -> None:
        if self._tensors.has_changed and self._program.guards is not None:
            with torch_function_off():
                self._program.guards.check_pass(run)
        with self._observer.around_pass(run), naming_failure(run):
            if run.error is None:
                run_pass(self._tensors, run)
            else:
                self._expect_error(run, run_pass)

    def _expect_error(self, action: Op | Pass, run: Callable[..., object]) -> None:
        """Run an op or pass that raised when it was recorded."""
        program = self._program
        try:
            run(self._tensors, action)
        except ReplayError:
            raise
        except Exception as error:
            self._observer.on_error(action, f"{type(error).__name__}: {error}")
            return
        if not program.validated:
            program.unreproduced_errors.add(action)
        elif action not in program.unreproduced_errors:
            failed = "ended the recording with" if isinstance(action, Op) else "raised"
            raise ReplayError(
                f"{describe_action(action)} {failed} an error, and would now succeed. "
                "The tape does not know what comes after it. Run the code again on these numbers."
            )

    def _check_branch(self, branch: Branch, line: str) -> None:
        values = leaves((branch.args, branch.kwargs), Value)
        # The replay has no tensors for a branch in a checkpoint's second run, which evaluates it by itself.
        if not (self._program.validated and values and branch.call and all(map(self._tensors.has, values))):
            return
        args, kwargs = map_leaves((branch.args, branch.kwargs), Value, self._tensors.get)
        with torch_function_off(), naming_failure(f"The condition on {line}"):
            answer = bool(branch.call(*args, **kwargs))
        if answer != branch.answer:
            raise ReplayError(
                f"The branch on {line} would now go the other way: its condition was "
                f"{branch.answer}, and is {answer} for these numbers. The tape has only the ops that ran. "
                "Run the code again on these numbers, or use nt.interact."
            )

    def _set_autocasting(self, autocasting: bool) -> None:
        """Consecutive ops share autocast's cached casts of weights, as in a `torch.autocast` block."""
        if self._autocasting and not autocasting:
            torch.clear_autocast_cache()
        self._autocasting = autocasting

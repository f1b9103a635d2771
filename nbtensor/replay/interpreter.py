"""One run through a program, from its inputs to its last backward pass."""

import sys
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from nbtensor.common.nests import leaves, map_leaves
from nbtensor.common.torch_state import torch_function_off
from nbtensor.recording import Event, Op, Pass, Value
from nbtensor.replay.errors import ReplayError, line_of, op_at
from nbtensor.replay.ops import run_op, take_outputs
from nbtensor.replay.passes import run_pass, sweep_tangents
from nbtensor.replay.program import Action, Program
from nbtensor.replay.recorder import ReplayRecorder
from nbtensor.replay.tensors import Lookup, ReplayTensors
from nbtensor.sandbox.isolation import StandIns, isolated


class Interpreter:
    """With a witness, it notes which of the witness's ops and passes stand for the program's."""

    bench: ReplayTensors

    def __init__(self, program: Program, lookup: Lookup, witness: ReplayRecorder | None) -> None:
        self._program, self._lookup, self.witness = program, lookup, witness
        self._autocasting = False
        self.ops: dict[Op, int] = {}
        self.passes: dict[int, int] = {}
        #: The witness's ops that each pass made.
        self.made_by: dict[int, range] = {}
        self.errors: dict[Op | Pass, str] = {}
        self.tangents: dict[Value, Tensor | None] = {}
        #: The numbers of the value that `run` was asked for.
        self.answer: Tensor | None = None

    def run(self, changes: Mapping[Value, Tensor], wanted: Value | None = None) -> None:
        """Without a witness, it leaves out the passes at the end, on which nothing depends."""
        program = self._program
        actions = program.actions if self.witness else program.actions[: program.needed]
        with ExitStack() as stack:
            stack.enter_context(isolated(program.runs_users_code))
            # The program gave its warnings when it ran.
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.callback(self._leave_autocast)
            self.bench = bench = ReplayTensors(program, changes, self.witness)
            # Autograd's nodes will hold this, and the collector sees no cycle that passes through them.
            stand_in = partial(Interpreter._stand_in, weakref.proxy(self))
            self._stand_ins = StandIns(stand_in, stack.enter_context(ExitStack()))
            if self.witness is not None:
                stack.enter_context(self.witness.watching(sys._getframe()))
            for index, action in enumerate(actions):
                self._do(action)
                if wanted in bench.seen and self.answer is None:
                    self.answer = bench.get(wanted).detach().clone()
                for first in program.spent.get(index, ()):
                    bench.tensors.pop(first, None)
            bench.catch_up(len(program.recording.values))
            for value in program.recording.values:
                if value.op is None and value not in bench.seen and bench.find(value) is not None:
                    bench.get(value)
            if wanted is not None and self.answer is None:
                self.answer = bench.get(wanted).detach().clone()

    def _do(self, action: Action) -> None:
        if isinstance(action, Op):
            self._op(action)
        elif isinstance(action, Event):
            self._event(action)
        elif isinstance(action, Pass):
            self._pass(action)
        elif self.witness is not None:
            with _refusing("Forward mode"):
                self.tangents = sweep_tangents(self.bench)

    def _op(self, op: Op) -> None:
        bench, witness = self.bench, self.witness
        if op.autocast is None:
            self._leave_autocast()
        self._autocasting = op.autocast is not None
        if op.error is not None:
            self._failed_op(op)
            return
        bench.catch_up(op.outputs[0].index)
        bench.inputs_of(op)
        before = witness.op_count if witness else 0
        # The tape's own `gradient` makes no ops, nor does a view that torch gives a new node. Their
        # results are here already, and join the graph when they are first used.
        handed = op.name == "unseen" and all(map(bench.has, op.outputs))
        with _refusing(op):
            made = [*map(bench.get, op.outputs)] if handed else run_op(bench, op, self._stand_ins)
            if witness is not None and witness.op_count > before:
                self.ops[op] = witness.op_count - 1
            if not handed:
                take_outputs(bench, op, made)

    def _failed_op(self, op: Op) -> None:
        program = self._program
        if op in program.accidents or op.call is None:
            return
        try:
            run_op(self.bench, op, self._stand_ins)
        except ReplayError:
            raise
        except Exception as error:
            self.errors[op] = f"{type(error).__name__}: {error}"
            return
        if program.rehearsed:
            raise ReplayError(
                f"{op_at(op)} ended the recording with an error, and would now succeed. "
                "The tape does not know what comes after it. Run the code again on these numbers."
            )
        program.accidents.add(op)

    def _pass(self, run: Pass) -> None:
        witness = self.witness
        passes, ops = (len(witness.read().passes), witness.op_count) if witness else (0, 0)
        with _refusing(run):
            try:
                run_pass(self.bench, run, self._stand_ins)
            except Exception as error:
                if run.error is None or isinstance(error, ReplayError):
                    raise
                self.errors[run] = f"{type(error).__name__}: {error}"
        if run.error is not None and run not in self.errors and run not in self._program.accidents:
            if self._program.rehearsed:
                raise ReplayError(
                    f"The backward pass on {line_of(run.source)} raised an error, and would now succeed. "
                    "The tape does not know what comes after it. Run the code again on these numbers."
                )
            self._program.accidents.add(run)
        if witness is not None:
            self.made_by[run.index] = range(ops, witness.op_count)
            if len(witness.read().passes) > passes:
                self.passes[run.index] = passes

    def _event(self, event: Event) -> None:
        bench = self.bench
        if event.branch is not None:
            self._branch(event)
        elif event.value is not None and bench.find(event.value) is not None:
            owner, first = bench.get(event.value), self._program.first[event.value]
            assigned = bench.get(event.assigned) if event.assigned else None
            with torch_function_off(), _refusing(f"The use of .grad on {line_of(event.source)}"):
                if event.kind == "grad-read":
                    bench.handed[id(event)] = owner.grad
                else:
                    owner.grad = assigned
                    bench.cleared.add(first)

    def _branch(self, event: Event) -> None:
        branch, bench = event.branch, self.bench
        assert branch is not None
        values = leaves((branch.args, branch.kwargs), Value)
        # A checkpoint's second run asks its own questions.
        present = all(map(bench.has, values))
        if not (self._program.rehearsed and present and values and branch.call):
            return
        args, kwargs = map_leaves((branch.args, branch.kwargs), Value, bench.get)
        with torch_function_off(), _refusing(f"The condition on {line_of(event.source)}"):
            answer = bool(branch.call(*args, **kwargs))
        if answer != branch.answer:
            raise ReplayError(
                f"The branch on {line_of(event.source)} would now go the other way: its condition was "
                f"{branch.answer}, and is {answer} for these numbers. The tape has only the ops that ran. "
                "Run the code again on these numbers, or use nt.interact."
            )

    def _stand_in(self, tensor: Tensor) -> Tensor | None:
        value = self._lookup(tensor)
        return self.bench.find(value) if value else None

    def _leave_autocast(self) -> None:
        if self._autocasting:
            torch.clear_autocast_cache()


@contextmanager
def _refusing(what: Op | Pass | str) -> Iterator[None]:
    try:
        yield
    except ReplayError:
        raise
    except Exception as error:
        if isinstance(what, Pass):
            what = f"The backward pass on {line_of(what.source)}"
        elif isinstance(what, Op):
            what = op_at(what)
        raise ReplayError(f"{what} fails when it is replayed. {type(error).__name__}: {error}") from error

"""Runs a program under a recorder, and stops it after the steps that somebody wants to see."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch._C import _current_graph_task_id

from nbtensor.capture import EnginePass, GradientEdited, Grads, Node, OpCall, Recorder, State
from nbtensor.common.torch_state import torch_function_off
from nbtensor.findings.nonfinite import STOPPED_AT_NON_FINITE
from nbtensor.recording import Recording, Source, Step, Value
from nbtensor.stepping.breakpoints import Condition, carry_over, makes_non_finite
from nbtensor.stepping.dropped_ops import DroppedOp
from nbtensor.stepping.gradient_edits import GradientEdits
from nbtensor.stepping.plan import Plan, renumber_nodes
from nbtensor.stepping.thread_settings import ThreadSettings
from nbtensor.stepping.value_edits import Change, PendingResult
from nbtensor.stepping.window import Window
from nbtensor.stepping.worker import Closed, Worker

_CLOSED = "The session was closed before its program had ended."


class BreakpointList(list[Any]):
    """A list of breakpoints that can be held weakly. One that refers to its session would keep that alive."""


class Stepper:
    """The recorder's `StepListener`. It does not hold the session, so dropping that ends the program."""

    def __init__(self, window: Window, program: Callable[[], Any], conditions: BreakpointList) -> None:
        self.window = window
        self._settings = ThreadSettings()
        self.worker = Worker(partial(self._run, program))
        #: Called, on the program's thread, when the window has dropped its recorder for another.
        self.drop_observers: list[Callable[[], None]] = []
        #: Whether to pause after the next step, whatever it is.
        self.stepping = False
        self._conditions = weakref.ref(conditions)
        #: The step after which the program is paused.
        self.step: Step | None = None
        #: The breakpoint that this step matched.
        self.hit: object = None
        #: What a breakpoint's condition raised. The program is paused, and unharmed.
        self.condition_error: Exception | None = None
        #: How many steps were tested for a pause. None if the program has since run on with no testing.
        self._seen: int | None = 0
        #: How many ops and backward passes the program has run, dropped ones too. Any thread may read them.
        self.op_count = self.pass_count = 0
        #: Whether the backward pass that is running has made its first step.
        self._pass_has_stepped = False
        self._pending: PendingResult | None = None
        self._plans: dict[int, Plan] = {}
        self._edits = GradientEdits(self._recorder, window.note_edit)

    @property
    def _recorder(self) -> Recorder:
        return self.window.recorder

    @property
    def recording(self) -> Recording:
        return self.window.recorder.recording

    def _run(self, program: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        self._recorder.hooks.listener = self
        try:
            with self._settings.applied():
                return self.window.run(program, self)
        finally:
            self._recorder.hooks.listener = self._pending = None
            self.step = self.hit = None
            self._edits.clear()
            self._plans.clear()
            self._recorder.tracker.release_held()
            if self.worker.closing:
                self._note_closed()

    def _note_closed(self) -> None:
        self.recording.update()
        self.recording.add_note(_CLOSED)
        for run in self.recording.passes:
            if run.error and run.error.startswith(Closed.__name__):
                run.error = None

    # The window calls these.

    def has_edit_in_graph(self) -> bool:
        return any(not state.is_leaf for state in self._edits.pending)

    def listen_in_waiting(self, recorder: Recorder) -> None:
        recorder.hooks.listener = _WaitingListener(self, recorder)

    def after_drop(self, old: Recorder) -> None:
        self._recorder.hooks.listener = self
        self._seen = None if self._seen is None else len(self.recording.steps)
        self.step = None
        self._edits.move_to(self._recorder)
        carry_over(old, self._recorder)
        for observer in self.drop_observers:
            observer()

    def after_dropped_node(self, op: DroppedOp, is_first_node: bool, sent: Grads, given: Grads) -> None:
        started_by = self._calls_that_started_pass()
        if (
            self.worker.status != "running"
            or self.worker.closing
            or not (self.stepping or self._conditions())
        ):
            return
        step, is_non_finite = Step("backward", op.op), op.makes_non_finite(is_first_node, sent, given)
        is_hit = self._matches(
            lambda stop: stop.matches_dropped(step, started_by, is_first_node, is_non_finite)
        )
        if is_hit or (self.stepping and is_first_node):
            self._pause_after(step)

    # The recorder calls these.

    def before_call(self) -> None:
        __tracebackhide__ = True
        # Do not raise while `Closed` is propagating, since the program's `finally` blocks may use torch.
        if self.worker.closing and self.worker.is_current and not _is_unwinding():
            raise Closed

    def before_backward(self, outputs: list[Tensor]) -> None:
        renumber_nodes(self._recorder.node_map, outputs)

    def after_op(self, call: OpCall, result: Any, arguments: Any) -> Any:
        self.op_count += 1
        self._pending = pending = PendingResult(self._recorder, call, result, arguments)
        try:
            self.after_steps()
        finally:
            self._pending = None
        return pending.result

    def hook_node(self, grad_fn: Any, node: Node) -> Any:
        self.window.watch(grad_fn, node)
        return _add_prehook(self, self._recorder, grad_fn, node)

    def before_node(self, number: int, grads: Grads) -> Grads | None:
        active = self._recorder.hooks.pass_at(number, grads)
        task = _current_graph_task_id()
        if task not in self._plans and active is not None:
            plan = self._plans[task] = Plan(self._recorder.node_map)
            plan.run, run = active.run, active.run
            run.awaited, run.planned = plan.awaited, run.planned + plan.steps
        if task in self._plans:
            self._plans[task].mark_leaves_passed()
        return self._edits.before_node(self._recorder.node_map.nodes[number], grads) if active else None

    def after_node(self, number: int) -> None:
        node, plan = self._recorder.node_map.nodes[number], self._plans.get(_current_graph_task_id())
        if plan is None or plan.run is None:
            return
        plan.mark_run(node)
        request = plan.run.request
        if not plan.is_midway(node.call):
            try:
                self.after_steps()
            finally:
                self._edits.end_step()
        elif (self.stepping or self._conditions()) and request and request.accumulates:
            self._edits.watch_leaves(node)

    def after_pass(self, run: EnginePass) -> None:
        self._plans = {task: plan for task, plan in self._plans.items() if plan.run is not run}
        if not self._plans:
            self._pass_has_stepped = False
            self.pass_count += 1

    def after_steps(self) -> None:
        if not self.worker.is_current or self.worker.status != "running":
            return
        self.before_call()
        if self.worker.closing or not (self.stepping or self._conditions()):
            self._seen = None
            self._pass_has_stepped |= bool(self._plans)
            return
        self.recording.update()
        steps = self.recording.steps
        first, self._seen = max(0, len(steps) - 1) if self._seen is None else self._seen, len(steps)
        for step in steps[first:]:
            started_by = self._calls_that_started_pass() if step.phase == "backward" else []
            if self._matches(partial(Condition.matches, step=step, started_by=started_by)) or self.stepping:
                self._pause_after(step)

    def _calls_that_started_pass(self) -> list[Source]:
        """Innermost first, and only for a pass's first step. The engine runs on the caller's thread."""
        if self._pass_has_stepped or _current_graph_task_id() == -1:
            return []
        self._pass_has_stepped, calls = True, self._recorder.calls
        return [calls.places.find(code, instruction).source for code, instruction, _ in calls.stack()]

    def _pause_after(self, step: Step) -> None:
        self.step = step
        self._note_non_finite(step)
        with self._settings.suspended():
            self.worker.pause()
        if not self.worker.closing:
            self._note_non_finite(None)
        self.before_call()
        # Other cells have run, and may have written to any tensor.
        for recorder in self.window.recorders:
            recorder.tracker.mark_all_unverified()

    def _note_non_finite(self, step: Step | None) -> None:
        """Findings look for a NaN that has reached no loss yet only on a tape that has this note."""
        recording = self.recording
        with torch_function_off():
            is_due = step is not None and recording.steps[-1:] == [step] and makes_non_finite(step)
        if is_due:
            recording.add_note(STOPPED_AT_NON_FINITE)
        elif STOPPED_AT_NON_FINITE in recording.notes:
            recording.notes.remove(STOPPED_AT_NON_FINITE)
            recording.mark_changed()

    def _matches(self, holds: Callable[[Condition], bool]) -> bool:
        self.hit = None
        try:
            with torch_function_off():
                # All are tested, so that each knows whether it was reached.
                self.hit = next(iter([stop for stop in list(self._conditions() or ()) if holds(stop)]), None)
        except Exception as error:
            self.condition_error = None if self.stepping else error
            return True
        return self.hit is not None

    # The session calls these, through `worker.submit`.

    def editable_values(self) -> list[Value]:
        step, pending = self.step, self._pending
        return list(step.op.outputs) if step and pending and pending.call.op is step.op else []

    def edit_value(self, value: Value, change: Change) -> None:
        if self._pending is None or value not in self.editable_values():
            made = " and ".join(f"`{other.name}`" for other in self.editable_values())
            raise RuntimeError(
                f"It is too late to edit `{value.name}`: the program has it already. "
                f"Only the result of a forward step just done can be replaced{made and ', here '}{made}."
            )
        with torch_function_off():
            self._pending.edit(value, change)
        self._note_non_finite(self.step)
        self.window.note_edit()

    def edit_gradient(self, value: Value, change: Change) -> None:
        state = self._state_of(value)
        if state is None or not (value.requires_grad or state.requires_grad):
            raise RuntimeError(f"`{value.name}` does not require grad, so it has no gradient to edit.")
        if self._is_passed_on(value, state):
            where = "passed it on" if value.op and value.op.differentiable else "delivered it"
            raise RuntimeError(
                f"It is too late to edit the gradient of `{value.name}`: the backward pass has {where}. "
                "Pause a step earlier, and edit it there."
            )
        with torch_function_off():
            self._edits.add(state, change)
        self.window.note_edit()
        active = self._recorder.hooks.current()
        if active is not None and state in self._edits.pending:
            entry = GradientEdited(active.run, state, None, self._edits.pending[state].change)
            self._recorder.calls.log.append(entry)

    def is_too_late_for_gradient(self, value: Value) -> bool:
        state = self._state_of(value)
        return state is None or self._is_passed_on(value, state)

    def waiting_edits(self) -> list[Value]:
        return [state.value for state in self._edits.pending if state.value is not None]

    def _is_passed_on(self, value: Value, state: State) -> bool:
        if not self._plans:
            return bool(value.gradients) and not _is_used_since_its_pass(value)
        is_passed = any(state in plan.passed for plan in self._plans.values())
        return is_passed and not self._edits.has_accumulated(state)

    def _state_of(self, value: Value) -> State | None:
        """The value's state, if a node refers to it or its tensor is alive. No other gets a gradient."""
        for node in reversed(self._recorder.node_map.nodes):
            for state in (*node.results.values(), *(state for _, state, _ in node.uses)):
                if state.value is value:
                    return state
        return next((t.state for _, t in self._recorder.tracker.live() if t.state.value is value), None)


class _WaitingListener:
    """For a recorder that is not shown yet. Its nodes get their pre-hooks, which do nothing until it is."""

    def __init__(self, stepper: Stepper, recorder: Recorder) -> None:
        self.hook_node = partial(_add_prehook, stepper, recorder)

    def after_op(self, call: OpCall, result: Any, arguments: Any) -> Any:
        return result

    def _ignore(self, *_: Any) -> None:
        pass

    before_call = after_steps = before_backward = after_node = after_pass = _ignore


def _add_prehook(stepper: Stepper, recorder: Recorder, grad_fn: Any, node: Node) -> Any:
    return grad_fn.register_prehook(
        partial(_before_node, weakref.ref(stepper), weakref.ref(recorder), node.number)
    )


def _before_node(
    stepper: weakref.ref[Stepper], recorder: weakref.ref[Recorder], number: int, grads: Grads
) -> Grads | None:
    alive = stepper()
    if alive is None or not alive.worker.is_current or recorder() is not alive.window.recorder:
        return None
    with torch_function_off():
        return alive.before_node(number, grads)


def _is_unwinding() -> bool:
    error: BaseException | None = sys.exception()
    while error is not None and not isinstance(error, Closed):
        error = error.__context__
    return error is not None


def _is_used_since_its_pass(value: Value) -> bool:
    recording = value.recording
    since = recording.steps[recording.passes[max(value.gradients)].position :]
    return any(
        step.op.inputs[position] is value
        for step in since
        if step.phase == "forward"
        for position in step.op.differentiable
    )

"""Builds one backward pass from the log: its steps, and each value's contributions and total."""

from collections.abc import Callable
from functools import reduce

from torch import Tensor

from nbtensor.capture.log import (
    EnginePass,
    GradCopies,
    GradientEdited,
    LeafGradient,
    Node,
    NodeGradients,
    OpCall,
    PassEnded,
    State,
)
from nbtensor.common.elements import add
from nbtensor.common.stats import Kept
from nbtensor.copies.copy import Copy, LargeCopy, as_kept, give
from nbtensor.recording import Contribution, Gradient, Op, Pass, Recording, Step, Value
from nbtensor.recording.op_facts import is_recomputed


class PassBuilder:
    def __init__(self, recording: Recording, record: Pass, value_of: Callable[[State], Value]) -> None:
        self._steps, self._pass, self._value_of = recording.steps, record, value_of
        self._gradients: dict[Value, Gradient] = {}
        self._contributions: dict[tuple[Op, Value, tuple[int, ...]], Contribution] = {}
        self._stepped: dict[Op, Step] = {}
        #: By the number of a cached autocast cast, the call that sent it a gradient in this pass.
        self._cast_users: dict[int, OpCall] = {}
        #: Values whose total came from the engine. The totals of the rest are added up here.
        self._has_total: set[Value] = set()
        #: What has reached each leaf so far. A nested pass, as of a checkpoint, reaches it again.
        self._leaves: dict[Value, Copy] = {}
        #: The op whose Python backward has started and not returned.
        self._running: Op | None = None
        #: The index of the oldest value that has a gradient here and a later state.
        self._oldest = len(recording.values)
        # The rest is for a live session, which reads a pass while it is paused.
        #: Values that got a contribution or an edit since the last `add_up`.
        self._touched: dict[Value, State] = {}
        #: Each value's sum so far, and how many contributions are in it.
        self._sums: dict[Value, tuple[Kept, int]] = {}
        #: Edits that apply once the gradient is complete.
        self._changes: dict[Value, Callable[[Tensor], Tensor]] = {}

    def start_node(self, node: Node, totals: GradCopies) -> Op:
        """Give the node's results their totals, and return the op to which the node belongs in this pass."""
        # Autocast's cached cast was made by the first op that needed it, which this pass may not reach.
        reached = node.results or (node.call and node.call.op in self._stepped)
        call = node.call if reached else self._cast_users.get(node.number, node.call)
        assert call is not None and call.op is not None
        for number in node.links:
            self._cast_users[number] = call
        self._running = op = call.op
        for state, total in zip(node.results.values(), totals, strict=False):
            if total is not ...:
                value = self._value_of(state)
                gradient = self._set_total(value, total)
                if not gradient.contributions and value not in self._pass.roots and not is_recomputed(op):
                    self._pass.roots.append(value)
        return op

    def finish_node(self, entry: NodeGradients) -> None:
        node = entry.node
        op, self._running = self.start_node(node, entry.totals), None
        for (_, state, positions), part in zip(node.uses, entry.parts, strict=True):
            if part is ...:
                continue
            value = self._value_of(state)
            if node.call is None or op is not node.call.op:
                positions = tuple(i for i, other in enumerate(op.inputs) if other is value)
            self._contribute(op, value, positions, part)
            self._touched[value] = state
            if state.previous is not None and (known := _known_to_autograd(state)) is not state:
                self._contribute(op, self._value_of(known), (), part)
        self._step(op)

    def leaf_gradient(self, entry: LeafGradient) -> None:
        value, grad = self._value_of(entry.state), entry.grad
        if entry.state.edge is not None:
            self._set_total(value, grad)
            return
        self._pass.accumulates = entry.run.accumulates
        if entry.adds_to_earlier and value not in self._leaves:
            self._pass.added_to.append(value)
        if value in self._leaves:
            grad = LargeCopy(add(as_kept(self._leaves[value]), as_kept(grad)))
        self._leaves[value] = grad
        # Autograd has one gradient for all the states of a leaf. It belongs to the state that the pass used.
        states = [state for state in _states_since(value, self._oldest) if state in self._gradients] or [
            value
        ]
        if len(states) == 1:
            self._set_total(states[0], grad)
        else:
            self._has_total.difference_update(states)

    def edit(self, entry: GradientEdited) -> None:
        value = self._value_of(entry.state)
        if entry.change is None:
            self._set_total(value, LargeCopy(entry.grad)).edited = True
        else:
            self._changes[value], self._touched[value] = entry.change, entry.state

    def add_up(self, run: EnginePass) -> None:
        """While a live session is paused in the pass, give each value the sum that the engine holds."""
        if run.awaited is None:
            return
        self._pass.planned = run.planned
        for value, state in self._touched.items():
            if value in self._gradients and value not in self._has_total:
                gradient = self._gradients[value]
                total, count = self._sums.get(value, (None, 0))
                parts: list[Kept] = [part.kept for part in gradient.contributions[count:]]
                total = gradient.kept = reduce(add, [total, *parts] if count else parts)
                self._sums[value] = total, count + len(parts)
                gradient.partial = run.awaited[state] > 0
                gradient.edited = False
                if value in self._changes and isinstance(total, Tensor) and not gradient.partial:
                    gradient.kept, gradient.edited = self._changes[value](total), True
        self._touched.clear()

    def end(self, entry: PassEnded) -> None:
        self._pass.planned, self._pass.hooks = None, tuple(entry.run.hooks)
        pending = [value for value in self._gradients if value not in self._has_total]
        if entry.error is not None:
            self._pass.error = entry.error
            failed = self._pass.failed = self._running or (
                self._failed_op(entry.error, entry.run.whole) if entry.in_torch else None
            )
            # The other sums may lack contributions that never came.
            pending = [value for value in pending if failed is not None and value.op is failed]
            if failed is not None:
                self._step(failed)
        for value in pending:
            parts = (part.kept for part in self._gradients[value].contributions)
            self._set_total(value, LargeCopy(reduce(add, parts)))

    def _failed_op(self, error: str, whole: bool) -> Op | None:
        """No hook says which built-in backward raised, so this works out which was due to run.

        That is the last op if it has more nodes to run, or if anomaly detection raised after it. Otherwise
        the engine runs the newest op that has a gradient waiting.
        """
        if self._stepped:
            last = self._steps[-1].op
            sent = {
                position for op, _, positions in self._contributions if op is last for position in positions
            }
            unfinished = last.kind == "torch" and (sent < last.differentiable if whole else not sent)
            if unfinished or "returned nan values" in error:
                return last
        waiting = [value for value in (*self._pass.roots, *self._gradients) if value not in self._has_total]
        ops = [value.op for value in waiting if value.op is not None and value.op.differentiable]
        return max(ops, key=lambda op: op.index, default=None)

    def _set_total(self, value: Value, total: Copy) -> Gradient:
        gradient = self._gradient(value)
        give(total, gradient)
        gradient.partial = False
        self._has_total.add(value)
        return gradient

    def _gradient(self, value: Value) -> Gradient:
        if (gradient := self._gradients.get(value)) is None:
            gradient = self._gradients[value] = value.gradients[self._pass.index] = Gradient()
            if value.next is not None:
                self._oldest = min(self._oldest, value.index)
        return gradient

    def _contribute(self, op: Op, value: Value, positions: tuple[int, ...], copy: Copy) -> None:
        new = Contribution(op, None, positions)
        known = self._contributions.setdefault((op, value, positions), new)
        if known is new:
            give(copy, new)
            self._gradient(value).contributions.append(new)
        else:  # an op with several nodes reaches one argument along several paths
            known.kept = add(known.kept, as_kept(copy))
            self._sums.pop(value, None)

    def _step(self, op: Op) -> None:
        """An op with several nodes takes its step when the last of them has run."""
        step = self._stepped.get(op)
        if step is None:
            step = self._stepped[op] = Step("backward", op, self._pass.index)
        elif self._steps[-1] is step:
            return
        else:
            del self._steps[next(i for i in reversed(range(len(self._steps))) if self._steps[i] is step)]
        self._steps.append(step)


def _known_to_autograd(state: State) -> State:
    """Autograd knows nothing of a write under `no_grad`, and sends gradients to the state before it."""
    while state.edge is not None and state.previous is not None and state.previous.edge == state.edge:
        state = state.previous
    return state


def _states_since(newest: Value, oldest: int) -> list[Value]:
    """A leaf's states back to that index. A parameter has one for each training step, too many to search."""
    states = [newest]
    while (value := states[-1].previous) is not None and value.index >= oldest and value.kind != "result":
        states.append(value)
    return states

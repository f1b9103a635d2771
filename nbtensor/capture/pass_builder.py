"""Builds one backward pass from the log: its steps, and each value's contributions and total."""

from collections.abc import Callable
from functools import reduce
from types import EllipsisType

from torch import Tensor

from nbtensor.capture.log import Edited, Ended, EnginePass, LeafGradient, Node, OpCall, State
from nbtensor.capture.small_copies import Copy, from_bytes
from nbtensor.recording import Contribution, Gradient, Kept, Op, Pass, Recording, Sketch, Step, Value


class PassBuilder:
    def __init__(self, recording: Recording, record: Pass, value_of: Callable[[State], Value]) -> None:
        self._steps, self._pass, self._value_of = recording.steps, record, value_of
        self._gradients: dict[Value, Gradient] = {}
        self._contributions: dict[tuple[Op, Value, tuple[int, ...]], Contribution] = {}
        self._stepped: dict[Op, Step] = {}
        self._feeders: dict[int, OpCall] = {}
        #: Values whose total the engine gave, as opposed to one that must be added up here.
        self._given: set[Value] = set()
        self._leaves: dict[Value, Kept] = {}
        self._entered: Op | None = None
        #: The index of the first value with a gradient here whose tensor has been written to since.
        self._oldest = len(recording.values)
        #: For a pass that pauses: values with news, running sums and their lengths, and edits in waiting.
        self._touched: dict[Value, State] = {}
        self._sums: dict[Value, tuple[Tensor | None, int]] = {}
        self._changes: dict[Value, Callable[[Tensor], Tensor]] = {}

    def entered(self, node: Node, totals: list[Copy | EllipsisType]) -> Op:
        # Autocast's cached cast belongs to the first op that needed it, which this pass may not reach.
        reached = node.results or (node.call and node.call.op in self._stepped)
        call = node.call if reached else self._feeders.get(node.number, node.call)
        assert call is not None and call.op is not None
        self._feeders.update(dict.fromkeys(node.links, call))
        self._entered = op = call.op
        for state, total in zip(node.results.values(), totals, strict=False):
            if total is not ...:
                value = self._value_of(state)
                gradient = self._gradient(value)
                if not gradient.contributions and value not in self._pass.roots and not _is_recomputed(op):
                    self._pass.roots.append(value)
                self._give(value, from_bytes(total))
        return op

    def fired(self, node: Node, totals: list[Copy | EllipsisType], parts: list[Copy | EllipsisType]) -> None:
        op, self._entered = self.entered(node, totals), None
        for (_, state, positions), part in zip(node.uses, parts, strict=True):
            if part is ...:
                continue
            value, grad = self._value_of(state), from_bytes(part)
            if node.call is None or op is not node.call.op:
                positions = tuple(i for i, other in enumerate(op.inputs) if other is value)
            self._contribute(op, value, positions, grad)
            self._touched[value] = state
            if (origin := _origin(state)) is not state:
                self._contribute(op, self._value_of(origin), (), grad)
        self._step(op)

    def arrived(self, entry: LeafGradient) -> None:
        value, grad = self._value_of(entry.state), from_bytes(entry.grad)
        if entry.state.edge is not None:
            self._give(value, grad)
            return
        total = _add(self._leaves[value], grad) if value in self._leaves else grad
        self._leaves[value] = total
        # Every state of a leaf shares one gradient. It belongs to the state that the pass used.
        states = [state for state in _history(value, self._oldest) if state in self._gradients] or [value]
        if len(states) == 1:
            self._give(states[0], total)
        else:
            self._given.difference_update(states)

    def edited(self, entry: Edited) -> None:
        value = self._value_of(entry.state)
        if entry.change is None:
            self._give(value, entry.grad)
            self._gradient(value).edited = True
        else:
            self._changes[value], self._touched[value] = entry.change, entry.state

    def add_up(self, run: EnginePass) -> None:
        """Give a paused pass the totals that the engine is holding."""
        if run.awaited is None:
            return
        self._pass.planned = run.planned
        for value, state in self._touched.items():
            if value in self._gradients and value not in self._given:
                gradient = self._gradients[value]
                total, count = self._sums.get(value, (None, 0))
                parts = [part.grad for part in gradient.contributions[count:]]
                total = reduce(_add, [total, *parts] if count else parts)
                self._sums[value] = total, count + len(parts)
                gradient.partial = run.awaited[state] > 0
                gradient.edited = value in self._changes and total is not None and not gradient.partial
                gradient.total = (
                    self._changes[value](total) if total is not None and gradient.edited else total
                )
        self._touched.clear()

    def ended(self, entry: Ended) -> None:
        self._pass.planned = None
        pending = [value for value in self._gradients if value not in self._given]
        if entry.error is not None:
            self._pass.error = entry.error
            failed = self._pass.failed = self._entered or (
                self._blamed(entry.error, entry.run.whole) if entry.in_torch else None
            )
            # The other sums may be short of contributions that never came.
            pending = [value for value in pending if failed is not None and value.op is failed]
            if failed is not None:
                self._step(failed)
        for value in pending:
            gradient = self._gradients[value]
            total = reduce(_add, (part.kept for part in gradient.contributions))
            gradient.total, gradient.sketch = _split(total)
            gradient.partial = False

    def _blamed(self, error: str, whole: bool) -> Op | None:
        """The engine runs the newest op that has a gradient waiting. Anomaly detection raises after it."""
        if self._stepped:
            last = self._steps[-1].op
            sent = {
                position for op, _, positions in self._contributions if op is last for position in positions
            }
            unfinished = last.kind == "torch" and (sent < last.differentiable if whole else not sent)
            if unfinished or "returned nan values" in error:
                return last
        waiting = [value for value in (*self._pass.roots, *self._gradients) if value not in self._given]
        ops = [value.op for value in waiting if value.op is not None and value.op.differentiable]
        return max(ops, key=lambda op: op.index, default=None)

    def _give(self, value: Value, total: Kept) -> None:
        gradient = self._gradient(value)
        (gradient.total, gradient.sketch), gradient.partial = _split(total), False
        self._given.add(value)

    def _gradient(self, value: Value) -> Gradient:
        if value not in self._gradients:
            self._gradients[value] = value.gradients[self._pass.index] = Gradient()
            if value.next is not None:
                self._oldest = min(self._oldest, value.index)
        return self._gradients[value]

    def _contribute(self, op: Op, value: Value, positions: tuple[int, ...], kept: Kept) -> None:
        known = self._contributions.get((op, value, positions))
        if known is None:
            grad, sketch = _split(kept)
            part = self._contributions[op, value, positions] = Contribution(op, grad, positions, sketch)
            self._gradient(value).contributions.append(part)
        else:  # a composite op reaches one argument along several paths
            known.grad, known.sketch = _add(known.grad, kept), None
            self._sums.pop(value, None)

    def _step(self, op: Op) -> None:
        """An op with several nodes takes its step when the last of them has run."""
        step = self._stepped.get(op)
        if step is None:
            step = self._stepped[op] = Step("backward", op, self._pass.index)
        else:
            at = next(i for i in reversed(range(len(self._steps))) if self._steps[i] is step)
            del self._steps[at]
        self._steps.append(step)


def _split(kept: Kept) -> tuple[Tensor | None, Sketch | None]:
    return (None, kept) if isinstance(kept, Sketch) else (kept, None)


def _add(left: Kept, right: Kept) -> Tensor | None:
    if not isinstance(left, Tensor) or not isinstance(right, Tensor):
        return None
    return right + left if left.is_sparse else left + right


def _origin(state: State) -> State:
    """Autograd knows nothing of a write under `no_grad`, and sends gradients to the state before it."""
    while state.edge is not None and state.previous is not None and state.previous.edge == state.edge:
        state = state.previous
    return state


def _history(newest: Value, oldest: int) -> list[Value]:
    """A parameter has a state for each step of training, and most are of no concern to one pass."""
    states = [newest]
    while (value := states[-1].previous) is not None and value.index >= oldest and value.kind != "result":
        states.append(value)
    return states


def _is_recomputed(op: Op) -> bool:
    group = op.group
    while group is not None and group.kind != "recompute":
        group = group.parent
    return group is not None

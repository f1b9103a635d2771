"""Writes what a replay's witness saw onto a duplicate of the recording."""

from collections import Counter
from dataclasses import replace
from functools import reduce
from operator import add

from nbtensor.common.nests import map_leaves
from nbtensor.recording import Contribution, Gradient, Op, Recording, Value
from nbtensor.recording.op_facts import is_recomputed
from nbtensor.replay.duplicate import duplicate
from nbtensor.replay.errors import ReplayError, line_of
from nbtensor.replay.interpreter import Interpreter
from nbtensor.replay.ops import Replaced
from nbtensor.replay.program import Program


def transcribe(program: Program, performance: Interpreter) -> Recording:
    return _Transcript(program, performance).recording


class _Transcript:
    """Of each op and value there are three: the `old` one, the one `found` by the witness, and our `own`."""

    def __init__(self, program: Program, performance: Interpreter) -> None:
        assert performance.witness is not None
        self._program, self._performance = program, performance
        seen = performance.witness.read()
        self.recording = own = duplicate(program.recording, with_gradients=False)
        own.notes += [note for note in seen.notes if note not in own.notes]
        states = performance.bench.seen
        self._values = {old: state.value for old, state in states.items() if state and state.value}
        pairs = [(old, seen.ops[index]) for old, index in performance.ops.items()]
        for index, made in performance.made_by.items():
            pairs += self._paired(index, [seen.ops[at] for at in made])
        self._ops = {found: own.ops[old.index] for old, found in pairs}
        self._fill_values()
        states_found = {own.values[old.index]: found for old, found in self._values.items()}
        states_found |= self._add_states()
        shares = Counter(states_found.values())
        for value, found in states_found.items():
            if shares[found] > 1:
                _keep_own_uses(value)
        for again, op in self._ops.items():
            if len(op.saved) == len(again.saved):
                saved = zip(op.saved, again.saved, strict=True)
                op.saved = tuple(a if a.shape == b.shape else replace(b, value=a.value) for a, b in saved)
        for failure, error in performance.errors.items():
            (own.ops[failure.index] if isinstance(failure, Op) else own.passes[failure.index]).error = error

    def _paired(self, index: int, made: list[Op]) -> list[tuple[Op, Op]]:
        """The ops that a pass made by itself, then and now."""
        recorded, run = self._program.made_by[index], self._program.recording.passes[index]
        made = [
            op
            for op in made
            if (op.kind == "derivative" or is_recomputed(op)) and not op.name.startswith(Replaced.__name__)
        ]
        pairs = list(zip(recorded, made, strict=False))
        if [op.name for op in recorded] != [op.name for op in made]:
            source = next((old.source for old, found in pairs if old.name != found.name), run.source)
            raise ReplayError(
                f"The backward pass on {line_of(run.source)} now runs other ops than it did, "
                f"from {line_of(source)} on. Run the code again on these numbers."
            )
        for old, found in pairs:
            for theirs, ours in (old.inputs, found.inputs), (old.outputs, found.outputs):
                for value, counterpart in zip(theirs, ours, strict=False):
                    self._values.setdefault(value, counterpart)
        return pairs

    def _fill_values(self) -> None:
        performance = self._performance
        for old, own in zip(self._program.recording.values, self.recording.values, strict=True):
            own.edited, own.tangent = False, performance.tangents.get(old)
            if (found := self._values.get(old)) is not None:
                own.kept, own.shape = found.kept, found.shape
                for index in old.gradients:
                    self._fill_gradient(own, found, index)
            elif (state := performance.bench.seen.get(old)) is not None:
                own.kept = state.kept
                own.shape = own.shape if own.kept is None else own.kept.shape
            elif old.op is not None or old.origin is not None:
                own.kept = None

    def _fill_gradient(self, own: Value, found: Value, index: int) -> None:
        at = self._performance.passes.get(index, -1)
        gradient = found.gradients.get(at)
        # Autograd knows nothing of new numbers that were put in place, and has one gradient for both states.
        if found.op is None and own.op is not None and found.previous and at in found.previous.gradients:
            earlier, parts = found.previous.gradients[at], gradient.contributions if gradient else []
            users = {part.op for part in parts}
            gradient = Gradient(earlier.kept, parts + [c for c in earlier.contributions if c.op not in users])
        if gradient is not None:
            stepped, ops = self._program.stepped[index], self._program.recording.ops
            parts = [
                Contribution(op, part.kept, part.positions)
                for part in gradient.contributions
                if (op := self._ops.get(part.op)) is not None and ops[op.index] in stepped
            ]
            own.gradients[index] = Gradient(gradient.kept, parts)

    def _add_states(self) -> dict[Value, Value]:
        """A write that happened to leave an alias as it was gave it no new value. Now it may need one."""
        program, values = self._program, self.recording.values
        placed = {
            found
            for old, found in self._values.items()
            if found.op not in self._ops or self._ops[found.op] is values[old.index].op
        }
        used = {value for found in self._ops for value in found.inputs}
        indices = {at: index for index, at in self._performance.passes.items()}
        added: dict[tuple[Value, Value], Value] = {}
        for old, found in self._values.items():
            last, later = values[old.index], found.next
            while later is not None and later not in placed:
                final = later.next is None and old.next is None and _has_variable(old)
                if final and not program.rehearsed:  # the program had dropped the tensor by then
                    program.dropped.add(old)
                if later.op in self._ops and (later in used or (final and old not in program.dropped)):
                    placed.add(later)
                    added[values[old.index], later] = last = self._state_after(last, later)
                    for at in later.gradients.keys() & indices.keys():
                        self._fill_gradient(last, later, indices[at])
                later = later.next
        for again, op in self._ops.items() if added else ():
            uses = zip(op.inputs, again.inputs, strict=False)
            _move_inputs(op, {use[0]: added[use] for use in uses if use in added})
        return {state: found for (_, found), state in added.items()}

    def _state_after(self, last: Value, found: Value) -> Value:
        assert found.op is not None
        values, op = self.recording.values, self._ops[found.op]
        state = replace(last, index=len(values), kept=found.kept, op=op, previous=last, gradients={})
        last.next = state
        if state.next is not None:
            state.next.previous = state
        op.outputs.append(state)
        values.append(state)
        return state


def _has_variable(value: Value) -> bool:
    return value.name.isidentifier() or value.kind != "result"


def _move_inputs(op: Op, moved: dict[Value, Value]) -> None:
    nest = op.args, op.kwargs, op.inputs
    op.args, op.kwargs, op.inputs = map_leaves(nest, Value, lambda value: moved.get(value, value))


def _keep_own_uses(value: Value) -> None:
    """A write that now changes nothing leaves the witness one state where the recording has two."""
    for index, gradient in list(value.gradients.items()):
        parts = [part for part in gradient.contributions if value in part.op.inputs]
        grads = [part.grad for part in parts if part.grad is not None]
        if len(parts) == len(gradient.contributions):
            continue
        if parts:
            value.gradients[index] = Gradient(reduce(add, grads) if len(grads) == len(parts) else None, parts)
        else:
            del value.gradients[index]

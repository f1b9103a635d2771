"""Builds a replay's recording: a duplicate of the original, with numbers that the replay recorded.

So each op and value exists three times: `old` in the program, `found` in the replay recorder's recording, and
`new` in the result.
"""

from collections import Counter
from dataclasses import replace
from functools import reduce

from torch import Tensor

from nbtensor.common.elements import add
from nbtensor.common.nests import map_leaves
from nbtensor.common.stats import Kept
from nbtensor.recording import Contribution, Gradient, Op, Recording, Step, Value
from nbtensor.recording.op_facts import is_recomputed
from nbtensor.replay.duplicate import duplicate
from nbtensor.replay.errors import ReplayError, describe_action, describe_line
from nbtensor.replay.inputs import Changes, is_unwritten
from nbtensor.replay.ops import Replaced
from nbtensor.replay.program import Program
from nbtensor.replay.recorder import ReplayRecorder


class _Counterparts:
    """Pairs up the old, found and new ops and values."""

    def __init__(self, program: Program, recorder: ReplayRecorder, with_gradients: bool) -> None:
        self._program, self._recorder, self._replayed = program, recorder, recorder.read()
        self._result = result = duplicate(program.recording, with_gradients)
        #: From old values to found ones.
        self._values = {old: state.value for old, state in recorder.states.items() if state.value}
        #: From found ops to new ones.
        self._ops = {self._replayed.ops[at]: result.ops[old.index] for old, at in recorder.ops.items()}
        for index, made in recorder.made_by.items():
            self._pair_ops_of_pass(index, [self._replayed.ops[at] for at in made])

    def _pair_ops_of_pass(self, index: int, made: list[Op]) -> None:
        """The interpreter does not run the ops that a pass makes, so pair them by their order."""
        recorded, run = self._program.made_by[index], self._program.recording.passes[index]
        made = [op for op in made if op.kind == "derivative" or is_recomputed(op)]
        made = [op for op in made if not op.name.startswith(Replaced.__name__)]
        pairs = list(zip(recorded, made, strict=False))
        if [op.name for op in recorded] != [op.name for op in made]:
            source = next((old.source for old, found in pairs if old.name != found.name), run.source)
            raise ReplayError(
                f"{describe_action(run)} now runs other ops than it did, "
                f"from {describe_line(source)} on. Run the code again on these numbers."
            )
        for old, found in pairs:
            self._ops[found] = self._result.ops[old.index]
            for olds, founds in (old.inputs, found.inputs), (old.outputs, found.outputs):
                for old_value, found_value in zip(olds, founds, strict=False):
                    self._values.setdefault(old_value, found_value)


class NewPassBuilder(_Counterparts):
    """The program's recording with its own numbers, and the last pass as the replay ran it."""

    def __init__(self, program: Program, recorder: ReplayRecorder) -> None:
        super().__init__(program, recorder, with_gradients=True)

    def replayed_numbers(self, value: Value) -> Kept:
        found = self._values.get(self._program.recording.values[value.index])
        return found.kept if found else None

    def build(self) -> Recording:
        result, run = self._result, self._result.passes[-1]
        at = self._recorder.passes.get(run.index, -1)
        new_values = {found: result.values[old.index] for old, found in reversed(self._values.items())}
        for found, value in new_values.items():
            value.requires_grad = found.requires_grad
            if (gradient := found.gradients.get(at)) is not None:
                parts = [part for part in gradient.contributions if part.op in self._ops]
                parts = [replace(part, op=self._ops[part.op]) for part in parts]
                for part in parts:  # a write to a view now reaches its base, which the op was not given
                    part.positions = tuple(p for p in part.positions if p < len(part.op.inputs))
                value.gradients[run.index] = Gradient(gradient.kept, parts)
        for root, seed in run.request.seeds if run.request else ():  # an input has no node to tell of it
            root.gradients.setdefault(run.index, Gradient(seed if isinstance(seed, Tensor) else None))
        for found_op, op in self._ops.items():
            op.differentiable = found_op.differentiable.intersection(range(len(op.inputs)))
            op.saved = tuple(replace(s, value=s.value and new_values.get(s.value)) for s in found_op.saved)
        stepped = (step.op for step in self._replayed.steps if step.pass_index == at)
        result.steps += [Step("backward", self._ops[op], run.index) for op in stepped if op in self._ops]
        return result


class ResultBuilder(_Counterparts):
    """The program's recording with all the numbers of the replay."""

    def __init__(self, program: Program, recorder: ReplayRecorder, changes: Changes) -> None:
        super().__init__(program, recorder, with_gradients=False)
        self._changed = changes

    def build(self) -> Recording:
        result = self._result
        result.notes += [note for note in self._replayed.notes if note not in result.notes]
        self._fill_values()
        found_for = {result.values[old.index]: found for old, found in self._values.items()}
        found_for |= self._add_alias_states()
        counts = Counter(found_for.values())
        for new, found in found_for.items():
            if counts[found] > 1:
                _keep_own_contributions(new)
        for found_op, op in self._ops.items():
            if len(op.saved) == len(found_op.saved):
                saved = zip(op.saved, found_op.saved, strict=True)
                op.saved = tuple(a if a.shape == b.shape else replace(b, value=a.value) for a, b in saved)
        for failed, error in self._recorder.errors.items():
            (result.ops if isinstance(failed, Op) else result.passes)[failed.index].error = error
        return result

    def _fill_values(self) -> None:
        for old, new in zip(self._program.recording.values, self._result.values, strict=True):
            new.edited, new.tangent = False, self._recorder.tangents.get(old)
            if (found := self._values.get(old)) is not None:
                new.kept, new.shape = found.kept, found.shape
                for index in old.gradients:
                    self._fill_gradient(new, found, index)
            elif (state := self._recorder.states.get(old)) is not None:
                new.kept = state.kept
                new.shape = new.shape if new.kept is None else new.kept.shape
            elif old.op is not None or old.origin is not None:
                new.kept = None
            if old in self._changed:
                new.uninitialised = 0
            elif is_unwritten(old):
                new.kept, new.uninitialised = None, new.shape.numel()

    def _fill_gradient(self, new: Value, found: Value, index: int) -> None:
        at = self._recorder.passes.get(index, -1)
        gradient = found.gradients.get(at)
        # A change that was written through `.data` made a second state. Autograd did not see that write, so
        # the total gradient is on the first, and the contributions are spread over both.
        if found.op is None and new.op is not None and found.previous and at in found.previous.gradients:
            earlier, parts = found.previous.gradients[at], gradient.contributions if gradient else []
            users = {part.op for part in parts}
            gradient = Gradient(earlier.kept, parts + [c for c in earlier.contributions if c.op not in users])
        if gradient is not None:
            stepped, old_ops = self._program.index.steps("backward", index), self._program.recording.ops
            parts = [
                Contribution(op, part.kept, part.positions)
                for part in gradient.contributions
                if (op := self._ops.get(part.op)) is not None and old_ops[op.index] in stepped
            ]
            new.gradients[index] = Gradient(gradient.kept, parts)

    def _add_alias_states(self) -> dict[Value, Value]:
        """A write that left an alias's numbers as they were gave it no new value. Now it may need one.

        Returns the found value for each one added.
        """
        program, values = self._program, self._result.values
        placed = {
            found
            for old, found in self._values.items()
            if found.op not in self._ops or self._ops[found.op] is values[old.index].op
        }
        used = {value for found in self._ops for value in found.inputs}
        old_passes = {at: index for index, at in self._recorder.passes.items()}
        added: dict[tuple[Value, Value], Value] = {}
        for old, found in self._values.items():
            last, later = values[old.index], found.next
            while later is not None and later not in placed:
                is_final = later.next is None and old.next is None and _has_variable(old)
                # With no change, the tape would have this state too, had the program still held the tensor.
                if is_final and not program.validated:
                    program.dropped.add(old)
                if later.op in self._ops and (later in used or (is_final and old not in program.dropped)):
                    placed.add(later)
                    added[values[old.index], later] = last = self._insert_state(last, later)
                    for at in later.gradients.keys() & old_passes.keys():
                        self._fill_gradient(last, later, old_passes[at])
                later = later.next
        for found_op, op in self._ops.items() if added else ():
            uses = zip(op.inputs, found_op.inputs, strict=False)
            _replace_inputs(op, {use[0]: added[use] for use in uses if use in added})
        return {state: found for (_, found), state in added.items()}

    def _insert_state(self, last: Value, found: Value) -> Value:
        assert found.op is not None
        values, op = self._result.values, self._ops[found.op]
        state = replace(last, index=len(values), kept=found.kept, op=op, previous=last, gradients={})
        last.next = state
        if state.next is not None:
            state.next.previous = state
        op.outputs.append(state)
        values.append(state)
        return state


def _has_variable(value: Value) -> bool:
    return value.name.isidentifier() or value.kind != "result"


def _replace_inputs(op: Op, replacements: dict[Value, Value]) -> None:
    nest = op.args, op.kwargs, op.inputs
    op.args, op.kwargs, op.inputs = map_leaves(nest, Value, lambda value: replacements.get(value, value))


def _keep_own_contributions(value: Value) -> None:
    """A write that now changes nothing gives two values one found state, and so each other's uses too."""
    for index, gradient in list(value.gradients.items()):
        parts = [part for part in gradient.contributions if value in part.op.inputs]
        if len(parts) == len(gradient.contributions):
            continue
        if parts:
            value.gradients[index] = Gradient(reduce(add, [part.kept for part in parts]), parts)
        else:
            del value.gradients[index]

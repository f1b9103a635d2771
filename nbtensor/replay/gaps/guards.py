"""Stops a replay at the first value or pass for which the tape has only the outcome on the old numbers."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from operator import itemgetter

from torch import Tensor

from nbtensor.recording import Event, Pass, Recording, Value
from nbtensor.recording.index import index_of
from nbtensor.recording.op_facts import is_recomputed
from nbtensor.replay.agreement import holds
from nbtensor.replay.errors import NO_HOOKS, ReplayError, describe_line
from nbtensor.replay.gaps import hooks
from nbtensor.replay.gaps.code import Code, first_operand
from nbtensor.replay.gaps.conditions import condition_on
from nbtensor.replay.gaps.escapes import Escapes, is_escape
from nbtensor.replay.gaps.flow import Flow
from nbtensor.replay.gaps.seeds import has_constant_seeds
from nbtensor.replay.gaps.sizes import Sizes, size_reads
from nbtensor.replay.inputs import Changes

_RUN_AGAIN = "Run the code again on these numbers, or use nt.interact."
_WAYS_OUT = {
    "item": "left torch as a Python number",
    "numpy": "left torch as an array",
    "tolist": "left torch as a list",
}


class Guards:
    """The source is read only once a change reaches something that the program took off the tape.

    `written_unseen` are the states that no op made. `gradients_edited` says that some `.grad` held more than
    the passes put there.
    """

    def __init__(self, recording: Recording, written_unseen: Iterable[Value], gradients_edited: bool) -> None:
        self._recording, self._index = recording, index_of(recording)
        self._gradients_edited = gradients_edited
        writes = sorted(written_unseen, key=lambda value: value.index)
        #: The last unseen write, and the position of the first op that may have seen its outcome.
        positions = [*((write, self._first_use(write)) for write in writes), *_paused_writes(recording)]
        self._last_write = max(positions, key=itemgetter(1), default=None)
        #: For each value whose memory is written to unseen later on, the state that this gave.
        self._overwritten = _overwritten(recording, set(writes))
        #: By the index of a pass, a leaf that was written to unseen after that pass reached it.
        self._stepped = {
            index: write
            for write in writes
            if write.previous is not None and write.kind in ("leaf", "parameter")
            for index in write.previous.gradients
            if self._first_use(write) > recording.passes[index].position
        }
        self._escapes_of: dict[Value, list[Event]] = defaultdict(list)
        #: Escapes of what may be a gradient. The replay has no tensor to compare those with.
        self._gradient_escapes: list[Event] = []
        self._sort_escapes()
        self._pass_reasons: dict[Pass, str | None] = {}

    def check_value(self, value: Value, tensor: Tensor, changes: Changes) -> None:
        """The tensor holds the value's new numbers."""
        if value.op is not None and not tensor.is_nested and tensor.shape != value.shape:
            self._check_shape(value, tuple(tensor.shape))
        if value not in self._escapes_of and value not in self._overwritten:
            return
        if value.data is not None and holds(tensor, value.data):
            return
        if (write := self._overwritten.get(value)) is not None and write not in changes:
            raise ReplayError(
                f"{write.name} was written to out of the tape's sight, as by NumPy or under stop_recording. "
                f"The tape does not know what that makes of its new numbers. {_RUN_AGAIN}"
            )
        for event in self._escapes_of.get(value, ()):
            if (reason := self._escape_reason(event, value.name)) and not self._decides_alike(event, tensor):
                raise ReplayError(reason)

    def check_pass(self, run: Pass) -> None:
        """Call this if any numbers have changed by the time of the pass."""
        if run not in self._pass_reasons:
            self._pass_reasons[run] = next(filter(None, self._reasons_against(run)), None)
        if reason := self._pass_reasons[run]:
            raise ReplayError(reason)

    @cached_property
    def _code(self) -> Code:
        return Code(self._recording)

    @cached_property
    def _registrations(self) -> list[ast.Call]:
        return hooks.registrations(self._code)

    @cached_property
    def _flow(self) -> Flow:
        code = self._code
        escapes = {code.find(event.source) for event in self._recording.events if is_escape(event)}
        origins = {*filter(None, escapes), *self._registrations}
        return Flow(code, origins, self._recording.names)

    @cached_property
    def _escapes(self) -> Escapes:
        return Escapes(self._recording, self._code, self._flow)

    @cached_property
    def _sizes(self) -> Sizes:
        flow = Flow(self._code, set(size_reads(self._code)), self._recording.names)
        return Sizes(self._recording, self._code, flow, self._escapes)

    @cached_property
    def _last_gradient_escape(self) -> tuple[int, str] | None:
        """The position of the last one that came back, and the reason to give."""
        for event in filter(self._may_be_gradient, reversed(self._gradient_escapes)):
            if reason := self._escape_reason(event, "A gradient"):
                return event.position, reason
        return None

    @cached_property
    def _unmarked_hook_reason(self) -> str | None:
        """A hook on a node, or after accumulation, marks no value. Only the source shows it."""
        if not any("register_" in line for lines in self._recording.files.values() for line in lines):
            return None
        calls = hooks.on_nodes(self._code, self._registrations)
        call = next((call for call in calls if not hooks.only_looks(self._code, call)), None)
        return (
            None
            if call is None
            else f"The hook from {self._code.describe(call)} may change a gradient, {NO_HOOKS}"
        )

    def _sort_escapes(self) -> None:
        #: By the number of a storage, the reads under `stop_recording` of a tensor not yet on the tape.
        early: dict[str, list[Event]] = defaultdict(list)
        #: By storage and place, the first array that was made of it. That shows later writes too.
        arrays: dict[int, dict[object, Event]] = defaultdict(dict)
        for event in filter(is_escape, self._recording.events):
            value = event.value
            if value is None and event.kind == "pause" and event.detail != "grad":
                early[event.detail].append(event)
            elif value is None or event.detail == "grad" or _is_gradient(value):
                self._gradient_escapes.append(event)
            elif not is_recomputed(value.op):  # a replay runs a reentrant checkpoint's own function
                self._escapes_of[value].append(event)
                if event.detail == "numpy":
                    arrays[value.storage].setdefault(event.source, event)
        for value in self._recording.values:
            if value.memory is not None and str(value.memory[0]) in early:
                self._escapes_of[value] += early[str(value.memory[0])]
            for event in arrays.get(value.storage, {}).values() if value.previous and value.op else ():
                if self._index.position(value.op) > event.position:
                    self._escapes_of[value].append(event)

    def _first_use(self, value: Value) -> int:
        users = self._index.users[value]
        return self._index.position(users[0]) if users else len(self._recording.steps) + 1

    def _check_shape(self, value: Value, shape: tuple[int, ...]) -> None:
        if value.op is not None and (place := self._sizes.way_back(value, shape)):
            raise ReplayError(
                f"{value.name}, on {describe_line(value.op.source)}, now has shape {shape} instead of "
                f"{tuple(value.shape)}. Its old size, from len or .shape, may have gone into {place}. "
                f"{_RUN_AGAIN}"
            )

    def _escape_reason(self, event: Event, name: str) -> str | None:
        place = self._escapes.way_back(event)
        if place is None and self._escapes.may_be_stored(event):
            if self._last_write is not None and self._last_write[1] > event.position:
                place = f"a write to {self._last_write[0].name} that the tape did not see"
            elif self._gradients_edited and event.detail == "grad":
                place = "a write to .grad that the tape did not see"
        if place is None:
            return None
        how = (
            "was read under stop_recording"
            if event.kind == "pause"
            else _WAYS_OUT.get(event.detail, "left torch")
        )
        return (
            f"{name} {how} on {describe_line(event.source)}, and would now have other numbers. What the code "
            f"made of the old ones may have gone into {place}. A replay cannot redo that. {_RUN_AGAIN}"
        )

    def _decides_alike(self, event: Event, tensor: Tensor) -> bool:
        """Whether the number only went into a condition, which has the same answer now."""
        node, old = self._code.find(event.source), event.value.data if event.value else None
        if node is None or old is None or event.detail != "item" or tensor.numel() != 1:
            return False
        condition = condition_on(self._code, node)
        return condition is not None and condition(tensor.item()) is condition(old.item()) is not None

    def _reasons_against(self, run: Pass) -> Iterator[str | None]:
        reached = self._index.reached(run.index)
        yield from (self._hook_reason(value, run) for value in reached if hooks.is_hooked(value))
        yield self._unmarked_hook_reason
        if run.request is None and not has_constant_seeds(self._code, run, self._recording.names):
            yield (
                f"The backward pass on {describe_line(run.source)} began outside the block, and the gradient "
                "that it brings may depend on the changed numbers. Compute the loss inside the block."
            )
        if (write := self._stepped.get(run.index)) is not None:
            yield (
                f"{write.name} was written to out of the tape's sight after it got a gradient, as by a hook "
                f"or under stop_recording. The tape cannot redo that with a new gradient. {_RUN_AGAIN}"
            )
        if self._last_gradient_escape is not None and self._last_gradient_escape[0] >= run.position:
            yield self._last_gradient_escape[1]

    def _hook_reason(self, value: Value, run: Pass) -> str | None:
        calls = hooks.hooks_on(self._code, value, self._registrations)
        if not calls or not all(hooks.only_looks(self._code, call) for call in calls):
            return f"The hook on {value.name} may change its gradient, {NO_HOOKS}"
        for position, place in filter(None, map(self._flow.reaches.get, calls)):
            if position > run.position + 1:
                return (
                    f"The hook on {value.name} keeps its gradient, which may have gone into "
                    f"{self._code.describe(place)}. A replay does not run hooks. Use retain_grad and .grad."
                )
        return None

    def _may_be_gradient(self, event: Event) -> bool:
        """A tensor that no op used is either a gradient, or a constant from before the block."""
        node = self._code.find(event.source)
        if event.value is not None or event.kind == "pause" or node is None or "grad" in ast.unparse(node):
            return True
        operand = first_operand(node)
        if isinstance(operand, ast.Name):
            return any(map(self._code.is_taped, self._code.bindings_of(operand)))
        return not isinstance(operand, ast.Attribute)


def _paused_writes(recording: Recording) -> Iterator[tuple[Value, int]]:
    """The tape's tensors that were written to under `stop_recording`, even if their numbers stayed."""
    outside = {f"write {value.memory[0]}": value for value in recording.values if value.memory is not None}
    for event in recording.events:
        is_write = event.kind == "pause" and event.detail.startswith("write")
        if is_write and (value := event.value or outside.get(event.detail)):
            yield value, event.position + 1


def _is_gradient(value: Value) -> bool:
    return value.origin is not None or (value.op is not None and value.op.kind == "derivative")


def _overwritten(recording: Recording, writes: set[Value]) -> dict[Value, Value]:
    found: dict[Value, Value] = {}
    next_write: dict[int, Value] = {}
    for value in reversed(recording.values if writes else []):
        if write := value.next if value.next in writes else next_write.get(value.storage):
            found[value] = write
        if value in writes and value.storage:
            next_write[value.storage] = value
    return found

"""Stops a replay at the first value or pass for which the tape has only the outcome on the old numbers."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from operator import itemgetter

from torch import Tensor

from nbtensor.recording import Event, Pass, Recording, Value
from nbtensor.recording.index import index_of
from nbtensor.recording.off_tape import Hook
from nbtensor.recording.op_facts import is_recomputed, runs_users_code
from nbtensor.recording.timeline import Printed
from nbtensor.replay.agreement import holds
from nbtensor.replay.errors import NO_HOOKS, ReplayError, describe_line
from nbtensor.replay.gaps import hooks
from nbtensor.replay.gaps.code import Code, first_operand
from nbtensor.replay.gaps.conditions import decides_alike
from nbtensor.replay.gaps.escapes import Escapes, is_escape
from nbtensor.replay.gaps.flow import Flow
from nbtensor.replay.gaps.namespace import Namespace
from nbtensor.replay.gaps.seeds import has_constant_seeds
from nbtensor.replay.gaps.sizes import Sizes, size_reads
from nbtensor.replay.gaps.threads import may_have_threads
from nbtensor.replay.gaps.unseen import Unseen
from nbtensor.replay.inputs import Changes, is_unwritten

_RUN_AGAIN = "Run the code again on these numbers, or use nt.interact."
_CANNOT_REDO = f"A replay cannot redo that. {_RUN_AGAIN}"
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
        #: By storage and place, the first time that it was printed there.
        self._printed: dict[int, dict[object, Printed]] = defaultdict(dict)
        for printed in recording.printed:
            self._printed[printed.storage].setdefault(printed.source, printed)
        self._hook_verdicts: dict[Hook, bool] = {}
        self._pass_reasons: dict[Pass, str | None] = {}

    def check_value(self, value: Value, tensor: Tensor, changes: Changes) -> None:
        """The tensor holds the value's new numbers."""
        if value.op is not None and not tensor.is_nested and tensor.shape != value.shape:
            self._check_shape(value, tuple(tensor.shape))
        is_read = value in self._escapes_of or value.storage in self._printed or value in self._exposed
        if not is_read and value not in self._overwritten:
            return
        if is_unwritten(value) or (value.data is not None and holds(tensor, value.data)):
            return
        if (write := self._overwritten.get(value)) is not None and write not in changes:
            raise ReplayError(
                f"{write.name} was written to out of the tape's sight, as by NumPy or under stop_recording. "
                f"The tape does not know what that makes of its new numbers. {_RUN_AGAIN}"
            )
        for event in self._escapes_of.get(value, ()):
            if reason := self._escape_reason(event, value.name):
                number = self._code.find(event.source) if event.detail == "item" else None
                if not decides_alike(self._code, number, event.value, tensor):
                    raise ReplayError(reason)
        for printed in self._printed.get(value.storage, {}).values():
            made = self._index.position(value.op) if value.op else 0
            if reason := self._text_reason(printed, value.name, made):
                raise ReplayError(reason)
        for reason in self._unseen.against_value(value, tensor) if value in self._exposed else ():
            raise ReplayError(f"{reason} {_CANNOT_REDO}")

    def check_pass(self, run: Pass) -> None:
        """Call this if any numbers have changed by the time of the pass."""
        if run not in self._pass_reasons:
            self._pass_reasons[run] = next(filter(None, self._reasons_against(run)), None)
        if reason := self._pass_reasons[run]:
            raise ReplayError(reason)

    @cached_property
    def _code(self) -> Code:
        return Code(self._recording, self._namespace)

    @cached_property
    def _namespace(self) -> Namespace:
        return Namespace(self._recording)

    @cached_property
    def _unseen(self) -> Unseen:
        return Unseen(self._recording, self._code)

    @cached_property
    def _has_unseen_code(self) -> bool:
        """Other than hooks."""
        recording = self._recording
        is_known = len(recording.entrances) > 1 or any(map(runs_users_code, recording.ops))
        return is_known or may_have_threads(self._namespace)

    @cached_property
    def _exposed(self) -> set[Value]:
        return self._unseen.exposed if self._has_unseen_code else set()

    @cached_property
    def _flow(self) -> Flow:
        code, recording = self._code, self._recording
        sources = {event.source for event in recording.events if is_escape(event)}
        sources |= {printed.source for printed in recording.printed}
        return Flow(code, set(filter(None, map(code.find, sources))), recording.names)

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
    def _printed_gradients(self) -> list[Printed]:
        """The last at each place of what may be a gradient."""
        storages = {value.storage for value in self._recording.values if _is_gradient(value)}
        found = (item for item in self._recording.printed if not item.is_known or item.storage in storages)
        return list({printed.source: printed for printed in found}.values())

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
        return _came_back(f"{name} {how} on {describe_line(event.source)}", place)

    def _text_reason(self, printed: Printed, name: str, since: int) -> str | None:
        """`since` is the position at which the numbers were made."""
        place, line = self._escapes.way_back_of_text(printed, since), describe_line(printed.source)
        return place and _came_back(f"{name} left torch as {printed.form} on {line}", place)

    def _reasons_against(self, run: Pass) -> Iterator[str | None]:
        reached = self._index.reached(run.index)
        for value in reached:
            yield from (self._hook_reason(hook, f"The hook on {value.name}", run) for hook in value.hooks)
            # A step that a monitor kept was replayed without its modules' hooks, so nothing is known of them.
            if value.op is not None and value.op.name == "backward_hook" and not run.hooks:
                yield f"The hook on {value.name} may change its gradient, {NO_HOOKS}"
        yield from (self._hook_reason(hook, f"The hook {hooks.describe(hook)}", run) for hook in run.hooks)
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
        for printed in self._printed_gradients:
            if printed.position >= run.position:
                yield self._text_reason(printed, "A gradient", 0)
        if self._has_unseen_code:
            yield from (f"{reason} {_CANNOT_REDO}" for reason in self._unseen.against_pass(run))

    def _hook_reason(self, hook: Hook, subject: str, run: Pass) -> str | None:
        if hook not in self._hook_verdicts:
            self._hook_verdicts[hook] = hooks.only_looks(self._code, hook)
        if not self._hook_verdicts[hook]:
            return f"{subject} may change a gradient, {NO_HOOKS}"
        place = self._unseen.way_back_from(hook, run)
        return place and (
            f"{subject} keeps its gradient, which may have gone into {place}. "
            "A replay does not run hooks. Use retain_grad and .grad."
        )

    def _may_be_gradient(self, event: Event) -> bool:
        """A tensor that no op used is either a gradient, or a constant from before the block."""
        node = self._code.find(event.source)
        if event.value is not None or event.kind == "pause" or node is None or "grad" in ast.unparse(node):
            return True
        operand = first_operand(node)
        if isinstance(operand, ast.Name):
            return any(map(self._code.is_taped, self._code.bindings_of(operand)))
        return not isinstance(operand, ast.Attribute)


def _came_back(what: str, place: str) -> str:
    return (
        f"{what}, and would now have other numbers. What the code made of the old ones may have gone into "
        f"{place}. {_CANNOT_REDO}"
    )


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
        if value in writes and value.storage and value.previous and value.previous.storage == value.storage:
            next_write[value.storage] = value
        elif value.op and not value.previous and all(v.storage != value.storage for v in value.op.inputs):
            next_write.pop(value.storage, None)  # new memory, whose address an older tensor may have had
    return found

"""Records the replay of a light log as if it were the program: with its lines, modules, names and events."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace as with_fields
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from nbtensor.capture.call_log import CallLog
from nbtensor.capture.log import (
    BlockEntered,
    EventEntry,
    LeafGradient,
    ModulesFound,
    Named,
    OpCall,
    PassEnded,
    PrintedEntry,
    Returned,
    Scope,
    State,
)
from nbtensor.capture.recorder import MAX_OPS, Recorder
from nbtensor.common.nests import leaves, map_leaves
from nbtensor.common.torch_state import torch_function_off
from nbtensor.copies.copier import Copier
from nbtensor.names.frames import Stack
from nbtensor.recording import Op, Pass, Recording, Value
from nbtensor.step_log.recorder import LightRecorder


class _RetoldLog(CallLog):
    #: Where the program was when it made the call that is being replayed.
    outer: Stack = ()
    outer_scope: Scope | None = None

    def stack(self, skip: int = 1) -> Stack:
        inner, outer = super().stack(skip + 1), self.outer
        if outer and not inner and self.scope is not self.outer_scope:  # torch's own code is in between
            return ((*outer[0][:2], False), *outer[1:])
        return inner + outer


class Retelling:
    """`light` is the recording to replay. Run `recorder` meanwhile, and report each op, pass and value."""

    def __init__(self, source: LightRecorder, max_bytes: int) -> None:
        self._source = source
        self.light = _build(source)
        self._entries = source.entries
        self._ops = [entry for entry in self._entries if isinstance(entry, OpCall)]
        self._passes = [entry for entry in self._entries if _is_backward(entry)]
        self.recorder = Recorder(MAX_OPS, max_bytes, passive=True)
        self._calls = _RetoldLog(deque(), source.calls.places, Copier(max_bytes))
        self._calls.paths = source.calls.paths
        self.recorder.use_log(self._calls)
        #: By the index of a light value, its state in the replay.
        self._states: dict[int, State] = {}
        self._scopes: dict[Scope, Scope] = {}
        self._events: dict[EventEntry, EventEntry | None] = {}
        #: By a light op or pass, the entries that its replay logged.
        self._logged: dict[object, list[Any]] = {}
        #: The index of each pass that has begun. The replay's hooks hold this, and must not hold `self`.
        self._begun: list[int] = []
        self._hooked = {state.value.index: state for state in source.calls.hook_edits.states if state.value}

    def light_value(self, tensor: Tensor) -> Value | None:
        """Of one of the program's own tensors."""
        state = self._source.tracker.known_state(tensor)
        return state.value if state else None

    def value(self, light: Value) -> Value | None:
        """Its counterpart in the result of `finish`."""
        state = self._states.get(light.index)
        return state.value if state else None

    @contextmanager
    def replaying(self, action: Op | Pass) -> Iterator[None]:
        entry: Any = (self._ops if isinstance(action, Op) else self._passes)[action.index]
        if isinstance(action, Pass):
            self._begun.append(action.index)
        calls = self._calls
        calls.outer = entry.stack
        calls.scope = calls.outer_scope = self._scope(getattr(entry, "scope", None))
        try:
            yield
        finally:
            self._logged[entry] = [new for new in calls.log if not isinstance(new, BlockEntered)]
            calls.log.clear()

    def on_value(self, light: Value, tensor: Tensor) -> None:
        self._states[light.index] = self.recorder.state_of(tensor)
        with torch_function_off():
            if (state := self._hooked.get(light.index)) is not None:
                self._source.calls.hook_edits.repeat(state, tensor, self._begun)

    def finish(self) -> Recording:
        """Put the replay's entries in place of the light ops and passes, between the other light entries."""
        log = self._calls.log
        last = list(log)
        log.clear()
        for entry in self._entries:
            if isinstance(entry, OpCall) or _is_backward(entry):
                if entry not in self._logged:  # the replay has failed here
                    break
                log += self._logged[entry]
                for state in getattr(entry, "inputs", ()):
                    self._name_input(state)
            elif (new := self._translated(entry)) is not None:
                log.append(new)
        log += last
        self.recorder.recording.update()
        return self.recorder.recording

    def _name_input(self, old: State) -> None:
        if (new := self._state(old)) is None or old.value is None:
            return
        new.hooked, new.hooks = old.hooked, old.hooks
        if old.value.op is None:
            new.hint, new.kind = self._state(old.hint) if isinstance(old.hint, State) else old.hint, old.kind
        if isinstance(old.origin, EventEntry):
            new.origin = self._event(old.origin)

    def _translated(self, entry: Any) -> Any:
        if isinstance(entry, Returned):
            return Returned(
                map_leaves(entry.result, State, self._state), entry.stack, self._scope(entry.scope)
            )
        if isinstance(entry, Named):
            return (state := self._state(entry.state)) and replace(entry, state=state)
        if isinstance(entry, EventEntry):
            return self._event(entry)
        if isinstance(entry, PrintedEntry):
            return replace(entry, of=(self._state(entry.of) if isinstance(entry.of, State) else None) or 0)
        return entry if isinstance(entry, BlockEntered | ModulesFound) else None

    def _event(self, old: EventEntry) -> EventEntry | None:
        """None if it is about a tensor that no op used."""
        if old not in self._events:
            branch = old.branch
            given = (branch.args, branch.kwargs) if branch else ((), {})
            args, kwargs = map_leaves(given, State, lambda state: self._state(state) or state.kept)
            branch = branch and with_fields(branch, args=args, kwargs=kwargs)
            state, assigned = self._state(old.state), self._state(old.assigned)
            new = replace(old, state=state, assigned=assigned, branch=branch, event=None)
            if old.optimizer is not None:
                number, held = old.optimizer
                new.optimizer = number, [(self._state(state), facts) for state, facts in held]
            self._events[old] = (
                new if all(map(self._state, leaves((old.state, old.assigned), State))) else None
            )
        return self._events[old]

    def _state(self, old: State | None) -> State | None:
        return self._states.get(old.value.index) if old and old.value else None

    def _scope(self, old: Scope | None) -> Scope | None:
        if old is not None and old not in self._scopes:
            self._scopes[old] = replace(old, parent=self._scope(old.parent), group=None)
        return self._scopes[old] if old else None


def _is_backward(entry: object) -> bool:
    return isinstance(entry, EventEntry) and entry.kind == "backward"


def _build(source: LightRecorder) -> Recording:
    """The light recording. No hook has told of its passes, so they are made from their calls."""
    source.name_variables()
    calls, recording = source.calls, source.recording
    with torch_function_off():
        calls.lend_parameters()
    new = [entry for entry in calls.log if not isinstance(entry, LeafGradient)]
    source.entries += new
    begun = [entry for entry in source.entries if _is_backward(entry)]
    indices = {id(entry.request): index for index, entry in enumerate(begun)}
    for entry in new:
        if isinstance(entry, PassEnded):
            entry.run.index = indices[id(entry.run.request)]
    calls.log.clear()
    calls.log += [entry for entry in new if not isinstance(entry, PassEnded)]
    recording.update()
    for entry in begun[len(recording.passes) :]:
        event, index = entry.event, len(recording.passes)
        roots = [root for root, _ in event.request.seeds]
        recording.passes.append(
            Pass(index, event.source, roots, request=event.request, position=event.position)
        )
    recording.mark_changed()
    return recording

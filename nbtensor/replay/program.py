"""A recording read as a program: what to do, in which order, on which tensors."""

import threading
from collections import defaultdict, deque
from collections.abc import Iterator

from torch import Tensor

from nbtensor.common.nests import leaves
from nbtensor.recording import Event, Op, Pass, Recording, Value
from nbtensor.recording.index import index_of
from nbtensor.recording.op_facts import is_recomputed, runs_users_code
from nbtensor.recording.release import RecordingOwner
from nbtensor.replay.duplicate import duplicate
from nbtensor.replay.gaps.guards import Guards


class ForwardMode:
    """The point at which a `ForwardAccumulator` computed its tangents."""


#: An event is a branch, or a use of `.grad`.
Action = Op | Event | Pass | ForwardMode


class Program(RecordingOwner):
    """It has a copy of the recording, which stays as it is while the tape goes on growing."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording = duplicate(recording, with_gradients=True)
        self.index = index_of(recording)
        self.first = self.index.first_states
        #: The ops that each pass makes by itself: derivatives, and a checkpoint's second run.
        self.made_by: dict[int, list[Op]] = defaultdict(list)
        #: The reads of `.grad` whose result was used, by `id`.
        self._reads = {id(v.origin): v.origin for v in recording.values if isinstance(v.origin, Event)}
        #: The tensors whose `.grad` is read, so that a result among them needs `retain_grad`.
        self.retained = {self.first[read.value] for read in self._reads.values() if read.value}
        self.actions = list(self._schedule())
        #: The values for which a run has tensors.
        self.values = recording.values
        #: The index of the action after the last op or branch.
        self.final_passes = max((i + 1 for i, a in enumerate(self.actions) if _is_forward(a)), default=0)
        self.runs_users_code = any(map(runs_users_code, recording.ops))
        #: By the index of an action, the tensors to drop after it. The user's functions may need any of them.
        self.last_uses = {} if self.runs_users_code else self._last_uses()
        #: What a change may apply to: not the values that exist only inside a backward pass.
        self.replaceable = {value for action in self.actions for value in values_of(action)}
        self.replaceable |= {value for value in recording.values if value.kind in ("parameter", "buffer")}

        # The validation run, which is the first and changes nothing, fills in the rest.
        self.lock = threading.RLock()
        self.guards: Guards | None = None
        #: States that came from a write that the tape did not see.
        self.written_unseen: set[Value] = set()
        #: For a `.grad` that was not empty as the tape began, what the tape's own passes added to it.
        self.added_to_grad: dict[Value, Tensor] = {}
        #: Ops and passes whose exception had a cause that is not on the tape.
        self.unreproduced_errors: set[Op | Pass] = set()
        #: Aliases that the program no longer held when their memory was written to.
        self.dropped: set[Value] = set()
        self.notes: list[str] = []

    @property
    def validated(self) -> bool:
        return self.guards is not None

    def _schedule(self) -> Iterator[Action]:
        """The actions in the order they happened. Ops that a pass makes go in `made_by` instead."""
        recording = self.recording
        events, waiting = deque(recording.events), deque(recording.passes)
        with_steps = {step.pass_index for step in recording.steps}
        first_tangent = next(iter(self.index.steps("tangent")), None)
        recomputed: list[Op] = []
        latest = 0

        def events_until(position: int) -> Iterator[Action]:
            while events and events[0].position <= position:
                event = events.popleft()
                if event.branch or event.kind == "grad-set" or id(event) in self._reads:
                    yield event
                elif event.kind == "backward" and waiting and _is_call_of(event, waiting[0], with_steps):
                    yield waiting.popleft()

        for position, step in enumerate(recording.steps):
            yield from events_until(position)
            if step.pass_index is not None:
                latest = step.pass_index
                self.made_by[latest] += recomputed
                recomputed = []
                while waiting and waiting[0].index <= latest:
                    yield waiting.popleft()
            elif step.phase == "tangent":
                if step.op is first_tangent:
                    yield ForwardMode()
            elif step.op.kind == "derivative":
                self.made_by[latest].append(step.op)
            elif is_recomputed(step.op):
                recomputed.append(step.op)
            else:
                yield step.op
        yield from events_until(len(recording.steps))
        self.made_by[len(recording.passes) - 1] += recomputed  # the last pass failed before its next step
        yield from waiting

    def _last_uses(self) -> dict[int, list[Value]]:
        """Only results are dropped, and not those that have a tangent or whose memory is written to."""
        last: dict[Value, int] = {}
        for index, action in enumerate(self.actions):
            used = values_of(action)
            used += [v.origin.value for v in used if isinstance(v.origin, Event) and v.origin.value]
            used += self.index.reached(action.index) if isinstance(action, Pass) else []
            last.update((self.first[value], index) for value in used)
        written = {value.storage for value in self.recording.values if value.previous is not None}
        for value in self.recording.values:
            is_result = value.op is not None and value.kind == "result"
            if not is_result or value.tangent is not None or value.storage in written:
                last.pop(self.first[value], None)
        last_uses = defaultdict(list)
        for first, index in last.items():
            last_uses[index].append(first)
        return dict(last_uses)


def values_of(action: Action) -> list[Value]:
    if isinstance(action, Op):
        return [*action.inputs, *action.outputs, *(v.previous for v in action.outputs if v.previous)]
    if isinstance(action, Event):
        branch = action.branch
        return leaves((action.value, action.assigned, branch and (branch.args, branch.kwargs)), Value)
    if isinstance(action, Pass):
        return leaves((action.roots, action.request and (action.request.seeds, action.request.asked)), Value)
    return []


def _is_forward(action: Action) -> bool:
    return isinstance(action, Op) or (isinstance(action, Event) and action.branch is not None)


def _is_call_of(event: Event, run: Pass, with_steps: set[int | None]) -> bool:
    """A pass from a bare leaf has no steps, so only the event of its call tells when it ran."""
    return run.index not in with_steps and run.request is not None and run.source == event.source

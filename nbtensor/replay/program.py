"""A recording read as a program: what to do, in which order, on which tensors."""

import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from torch import Tensor

from nbtensor.common.nests import leaves
from nbtensor.recording import Event, Op, Pass, Recording, Value
from nbtensor.recording.op_facts import is_recomputed, runs_users_code
from nbtensor.replay.duplicate import duplicate

_MIN_BYTES = 2**26


class Tangents:
    """Forward mode's sweep over all the ops."""


Action = Op | Event | Pass | Tangents


class Program:
    """It has a copy of the recording, which stays as it is while the tape goes on growing."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording = duplicate(recording, with_gradients=True)
        #: For each value, the first state of its tensor, which stands for that tensor.
        self.first: dict[Value, Value] = {}
        #: The values that each pass gave a gradient.
        self.reached: dict[int, list[Value]] = defaultdict(list)
        for value in recording.values:
            self.first[value] = self.first[value.previous] if value.previous else value
            for index in value.gradients:
                self.reached[index].append(value)
        #: The ops that each pass makes by itself: derivatives, and a checkpoint's second run.
        self.made_by: dict[int, list[Op]] = defaultdict(list)
        #: The ops whose backward each pass ran.
        self.stepped: dict[int, set[Op]] = defaultdict(set)
        #: The reads of `.grad` whose result was used, by identity.
        self.reads = {id(value.origin) for value in recording.values if isinstance(value.origin, Event)}
        self.actions = list(self._schedule())
        #: How many of them come before the passes at the end.
        self.needed = max((i + 1 for i, action in enumerate(self.actions) if _is_forward(action)), default=0)
        #: Tensors that keep a `.grad`, as `retain_grad` has them do.
        self.retained = {
            self.first[event.value] for event in recording.events if id(event) in self.reads and event.value
        }
        self.runs_users_code = any(map(runs_users_code, recording.ops))
        #: The tensors that are of no more use after each action.
        self.spent = self._lifetimes()

        #: What a backward pass makes and uses by itself never comes into the replay's hands.
        self.replaceable = {value for action in self.actions for value in _handled(action)}
        self.replaceable |= {value for value in recording.values if value.kind in ("parameter", "buffer")}
        kept = [
            value.data.numel() * value.dtype.itemsize for value in recording.values if value.data is not None
        ]
        self.max_bytes = None if len(kept) == len(recording.values) else max(_MIN_BYTES, 3 * sum(kept))

        # What the first run, on the recorded numbers, finds out.
        self.lock = threading.RLock()
        self.rehearsed = False
        #: States that the program reached by writing out of the tape's sight.
        self.written_unseen: set[Value] = set()
        #: For a `.grad` that was not empty as the tape began, what the tape's own passes added to it.
        self.accumulated: dict[Value, Tensor] = {}
        #: Ops and passes whose exception had a cause that is not on the tape.
        self.accidents: set[Op | Pass] = set()
        #: Aliases that the program no longer held when their memory was written to.
        self.dropped: set[Value] = set()
        self.notes: list[str] = []

    def _schedule(self) -> Iterator[Action]:
        recording = self.recording
        events, waiting = deque(recording.events), deque(recording.passes)
        with_steps = {step.pass_index for step in recording.steps}
        recomputed: list[Op] = []
        latest, swept = 0, False

        def events_until(position: int) -> Iterator[Action]:
            while events and events[0].position <= position:
                event = events.popleft()
                if event.branch or event.kind == "grad-set" or id(event) in self.reads:
                    yield event
                elif event.kind == "backward" and waiting and _is_call_of(event, waiting[0], with_steps):
                    yield waiting.popleft()

        for position, step in enumerate(recording.steps):
            yield from events_until(position)
            if step.pass_index is not None:
                latest = step.pass_index
                self.stepped[latest].add(step.op)
                self.made_by[latest] += recomputed
                recomputed = []
                while waiting and waiting[0].index <= latest:
                    yield waiting.popleft()
            elif step.phase == "tangent":
                yield from () if swept else [Tangents()]
                swept = True
            elif step.op.kind == "derivative":
                self.made_by[latest].append(step.op)
            elif is_recomputed(step.op):
                recomputed.append(step.op)
            else:
                yield step.op
        yield from events_until(len(recording.steps))
        self.made_by[len(recording.passes) - 1] += recomputed  # of a pass that failed in them
        yield from waiting

    def _lifetimes(self) -> dict[int, list[Value]]:
        """Only results are let go. The user's functions may come back to any tensor that they captured."""
        last: dict[Value, int] = {}
        for index, action in enumerate(self.actions):
            last.update((self.first[value], index) for value in self._touched(action))
        written = {value.storage for value in self.recording.values if value.previous is not None}
        kept = {
            self.first[value]
            for value in self.recording.values
            if value.op is None
            or value.kind != "result"
            or value.tangent is not None
            or value.storage in written
        }
        spent = defaultdict(list)
        for first, index in () if self.runs_users_code else last.items():
            if first not in kept:
                spent[index].append(first)
        return dict(spent)

    def _touched(self, action: Action) -> Iterable[Value]:
        handled = _handled(action)
        owners = [value.origin.value for value in handled if isinstance(value.origin, Event)]
        reached = self.reached[action.index] if isinstance(action, Pass) else ()
        return [*handled, *filter(None, owners), *reached]


def _handled(action: Action) -> list[Value]:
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
    """A pass that has no step, as that of a bare leaf, has only its call to tell when it ran."""
    return run.index not in with_steps and run.request is not None and run.source == event.source

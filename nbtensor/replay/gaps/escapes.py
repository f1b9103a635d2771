"""Whether numbers that left the tape, by `.item()`, NumPy or `stop_recording`, came back into its ops."""

import ast
from collections import defaultdict
from functools import cached_property
from typing import Any

import numpy as np

from nbtensor.common.nests import leaves
from nbtensor.findings.escapes import EscapeMatcher
from nbtensor.recording import Event, Op, Recording, Value
from nbtensor.recording.index import index_of
from nbtensor.recording.op_facts import named
from nbtensor.recording.timeline import Printed
from nbtensor.replay.errors import describe_line
from nbtensor.replay.gaps.code import Code
from nbtensor.replay.gaps.flow import Flow

#: Code that has no source is taken only to log a tensor's text, unless it uses one of these.
_PARSERS = named("float int complex eval literal_eval load loads")


def is_escape(event: Event) -> bool:
    """A branch is none, since a replay asks its question again. Nor is a pause's start, or a write in it."""
    return event.kind in ("escape", "pause") and event.detail.partition(" ")[0] not in ("", "bool", "write")


class Escapes:
    def __init__(self, recording: Recording, code: Code, flow: Flow) -> None:
        self._recording, self._code, self._flow = recording, code, flow
        self._positions = index_of(recording).steps("forward")

    def way_back(self, event: Event) -> str | None:
        """Where the numbers may have affected the ops, in words. None if they surely did not."""
        if op := self._matches.get(id(event)) or self._next_op_of_call(event):
            return describe_line(op.source)
        node = self._code.find(event.source)
        if not isinstance(node, ast.expr | ast.AugAssign):
            return self.unread_way_back(event.position)
        return self._reached_after(node, event.position)

    def way_back_of_text(self, printed: Printed, since: int) -> str | None:
        """As `way_back`, but only for ops after the position `since`."""
        node, since = self._code.find(printed.source), max(since, printed.position)
        if not isinstance(node, ast.expr):
            return None if _PARSERS.isdisjoint(printed.names) else self.unread_way_back(since)
        return self._reached_after(node, since)

    def _reached_after(self, node: ast.AST, since: int) -> str | None:
        position, place = self._flow.reaches.get(node, (-1, node))
        return self._code.describe(place) if position > since else None

    def may_be_stored(self, event: Event) -> bool:
        """Whether the numbers may have been written into a tensor's memory."""
        node = self._code.find(event.source)
        return event.kind == "pause" or node is None or node in self._flow.stored

    def unread_way_back(self, position: int) -> str | None:
        """With no source, any later op that took a number, an array or a new tensor may be the way."""
        op = self._last_taker
        if op is None or self._positions[op] <= position:
            return None
        return f"{op.name} on {describe_line(op.source)} (Python kept no source that would rule this out)"

    @cached_property
    def _last_taker(self) -> Op | None:
        users = index_of(self._recording).users

        def takes(op: Op) -> bool:
            is_new = (v.op is None and v.origin is None and users[v][0] is op for v in op.inputs)
            return not op.inputs or any(is_new) or bool(python_numbers((op.args, op.kwargs)))

        return next(filter(takes, reversed(self._positions)), None)

    def _next_op_of_call(self, event: Event) -> Op | None:
        """Torch's own code took the number, as an optimiser's step does, and went on to run ops."""
        for step in self._recording.steps[event.position : event.position + 1]:
            node = self._code.find(event.source)
            if step.phase == "forward" and node is not None and step.op.source == event.source:
                return step.op
        return None

    @cached_property
    def _matches(self) -> dict[int, Op]:
        """By the `id` of an escape, a later op that was given its very number, whichever way that went."""
        events = [event for event in self._recording.events if event.kind == "escape" and is_escape(event)]
        by_position = defaultdict(list)
        for event in events:
            if event.value is not None:
                by_position[event.position].append(event)
        matcher, matches = EscapeMatcher[Op](events), {}
        for position, step in reversed(list(enumerate(self._recording.steps))):
            if step.phase == "forward" and step.op.outputs:
                matcher.note_op(step.op, step.op)
            for event in by_position.get(position, ()):
                if (match := matcher.match(event)) and match[1]:
                    matches[id(event)] = match[0]
        return matches


def python_numbers(arguments: Any) -> list[Any]:
    """The numbers and arrays among an op's arguments, and the bounds of its slices."""
    found = leaves(arguments, int | float | complex | np.number | np.ndarray | slice)  # type: ignore[arg-type]
    bounds = [n for item in found if isinstance(item, slice) for n in (item.start, item.stop, item.step)]
    return [item for item in (*found, *bounds) if not isinstance(item, bool | slice | Value | None)]

"""The kernel's side of the what-if controls: each view of a widget changes a copy of its own.

`extension/src/viewer/whatif/requests.ts` gives the fields of each request and its answer.
"""

import time

import numpy as np

from nbtensor.api.tape import Tape, recording_of, scenario_of, tape_of
from nbtensor.common.words import first_few
from nbtensor.jupyter.request import ViewerRequest
from nbtensor.recording import Recording, Value
from nbtensor.recording.op_facts import runs_users_code
from nbtensor.replay.errors import ReplayError
from nbtensor.replay.inputs import numbers_of
from nbtensor.replay.scenario import Scenario
from nbtensor.view.numbers import encode
from nbtensor.view.preview import MAX_NUMBERS
from nbtensor.view.requests import step_for
from nbtensor.view.scene import build_scene
from nbtensor.view.schema import Json

#: How many views keep a what-if tape. A browser that is reloaded does not say that its views are gone.
MAX_WHAT_IFS = 4
#: A larger tape is swept only on request, since each point runs all of it.
_QUICK_OPS, _QUICK_ELEMENTS = 1000, 1_000_000
#: A sweep halves its spacing until it has this many intervals, or has taken this long.
_INTERVALS, _SWEEP_SECONDS = 64, 0.5


class WhatIfViews:
    def __init__(self) -> None:
        #: Oldest first. None stands for a copy that was released while its view may still show it.
        self._by_view: dict[str, Tape | None] = {}

    def shown(self, view: str, original: Tape) -> Tape:
        tape = self._by_view.get(view, original)
        if tape is None:
            raise ReplayError("These what-if numbers are no longer in memory. Press Reset.")
        return tape

    def copy_of(self, view: str) -> Tape | None:
        return self._by_view.get(view)

    def drop(self, view: str) -> None:
        self._by_view.pop(view, None)

    def release(self, keeping: int = 0) -> None:
        for view in list(self._by_view)[::-1][keeping:]:
            self._by_view[view] = None

    def change(self, request: ViewerRequest) -> Json:
        scenario = scenario_of(request.tape)
        for index, elements in request.fields["changes"].items():
            value = request.recording.values[int(index)]
            try:
                scenario = scenario.changed({value: _with_elements(value, elements)})
            except TypeError as error:  # a fraction was typed for a whole number
                raise ReplayError(str(error)) from None
        return self._show(request, scenario)

    def descend(self, request: ViewerRequest) -> Json:
        scenario = scenario_of(request.tape)
        stepped = scenario.descended(request.fields["rate"])
        return {**self._show(request, stepped), "before": _summary(scenario)["loss"]}

    def _show(self, request: ViewerRequest, scenario: Scenario) -> Json:
        """A change that is refused leaves the view's copy as it was."""
        tape = tape_of(scenario)
        recording, fields = scenario.recording, request.fields
        # Explaining every step takes several times as long as the replay, so only those on screen are.
        steps = [step_for(recording, step) for step in fields["steps"].values()]
        scene = build_scene(
            recording, opened=fields["scene"]["open"], explainer=request.explainer, explain=steps
        )
        self.drop(request.view)
        self._by_view[request.view] = tape
        self.release(keeping=MAX_WHAT_IFS)
        return {"scene": scene, "changed": list(scenario.changes), "standing": _summary(scenario)}


def what_if_note(tape: Tape) -> str:
    names = [recording_of(tape).values[index].name for index in scenario_of(tape).changes]
    return f"These are what-if numbers, not the program's: {first_few(names)} had been changed."


def sweep(request: ViewerRequest) -> Json:
    """The output against one scalar. Merely opening a tab runs nothing slow, and nothing of the user's."""
    fields, recording = request.fields, request.recording
    if not fields["asked"] and not _is_quick(recording):
        return {"withheld": True}
    scenario, value = scenario_of(request.tape), recording.values[fields["value"]]
    summary = _summary(scenario)
    deadline = time.monotonic() + _SWEEP_SECONDS
    points: dict[float, float | None] = {}
    (low, high), intervals = fields["range"], 8
    while scenario.output and intervals <= _INTERVALS and (not points or time.monotonic() < deadline):
        new = [x for x in np.linspace(low, high, intervals + 1).tolist() if x not in points]
        points.update(zip(new, scenario.sweep(value, new), strict=True))
        intervals *= 2
    return {"points": sorted(points.items()), "standing": summary}


def _is_quick(recording: Recording) -> bool:
    small = len(recording.ops) <= _QUICK_OPS
    small = small and sum(value.shape.numel() for value in recording.values) <= _QUICK_ELEMENTS
    return small and not any(map(runs_users_code, recording.ops))


def _summary(scenario: Scenario) -> Json:
    """The output's name and number, and its slope along each scalar leaf."""
    output, loss = scenario.output, scenario.loss
    scalars = [leaf for leaf in scenario.leaves if leaf.shape.numel() == 1 and leaf.dtype.is_floating_point]
    slopes = {str(leaf.index): scenario.slope(leaf) for leaf in scalars}
    return {
        "output": output and output.name,
        "loss": None if loss is None else encode(loss),
        "slopes": {index: encode(slope) for index, slope in slopes.items() if slope is not None},
    }


def _with_elements(value: Value, elements: dict[str, float]) -> object:
    old = numbers_of(value, {})
    if value.shape.numel() > MAX_NUMBERS:
        raise ReplayError(f"{value.name} is too large to change element by element. Use tape.what_if.")
    numbers = old.to_dense().flatten().tolist()
    for element, number in elements.items():
        numbers[int(element)] = number
    return np.reshape(numbers, value.shape)

"""The kernel's side of "Differentiate from here": the new tape takes the place of a view's what-if copy."""

from weakref import WeakKeyDictionary

from nbtensor.api.tape import Tape, recording_of, scenario_of
from nbtensor.common.words import first_few, shorten
from nbtensor.jupyter.request import ViewerRequest
from nbtensor.jupyter.what_if import MAX_WHAT_IFS, WhatIfViews, what_if_note
from nbtensor.jupyter.why import refusing
from nbtensor.replay.scenario import Scenario
from nbtensor.view.scene import build_scene
from nbtensor.view.schema import Json


class NewPassViews(WhatIfViews):
    def __init__(self) -> None:
        super().__init__()
        #: For a tape with a new pass: where that starts, and the values that had been changed before it.
        self._passes: WeakKeyDictionary[Tape, tuple[str, list[int]]] = WeakKeyDictionary()

    def differentiate(self, request: ViewerRequest) -> Json:
        """A question that is refused leaves the view's copy as it was."""
        fields = request.fields
        value, index = request.recording.values[fields["value"]], fields.get("index")
        with refusing():
            tape = request.tape.differentiate(value, index)
        recording, start = recording_of(tape), shorten(value.name)
        if value.shape.numel() != 1:
            start = f"the sum of {start}" if index is None else f"{start}[{', '.join(map(str, index))}]"
        is_copy = self._by_view.get(request.view) is request.tape
        changed = [at for at in self._changed(request.tape) if at < len(recording.values)] if is_copy else []
        scene = build_scene(recording, opened=fields["open"], explainer=request.explainer)
        self.drop(request.view)
        self._by_view[request.view], self._passes[tape] = tape, (start, changed)
        self.release(keeping=MAX_WHAT_IFS)
        return {"scene": scene, "start": start, "changed": changed}

    def note(self, tape: Tape) -> str:
        """What a saved copy of a view's tape says of it."""
        if tape not in self._passes:
            return what_if_note(tape)
        note = f"This backward pass is not the program's: it starts at {self._passes[tape][0]}."
        names = [recording_of(tape).values[index].name for index in self._changed(tape)]
        return f"{note} These are what-if numbers: {first_few(names)} had been changed." if names else note

    def _show(self, request: ViewerRequest, scenario: Scenario) -> Json:
        answer = super()._show(request, scenario)
        if request.tape in self._passes:
            tape = self.shown(request.view, request.tape)
            self._passes[tape] = self._passes[request.tape]
            answer["changed"] = self._changed(tape)
        return answer

    def _changed(self, tape: Tape) -> list[int]:
        earlier = self._passes[tape][1] if tape in self._passes else []
        return list(dict.fromkeys([*earlier, *scenario_of(tape).changes]))

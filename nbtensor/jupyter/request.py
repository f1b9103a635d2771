"""A request from the browser, with what it takes to answer it."""

from dataclasses import dataclass

from nbtensor.api.tape import Tape, recording_of
from nbtensor.recording import Recording
from nbtensor.view.explanations import Explainer
from nbtensor.view.schema import Json


@dataclass(frozen=True)
class ViewerRequest:
    fields: Json
    #: What the view that asks is showing: the widget's tape, or that view's what-if copy of it.
    tape: Tape
    explainer: Explainer
    #: Tells apart the views of one widget.
    view: str

    @property
    def recording(self) -> Recording:
        return recording_of(self.tape)

"""The viewer as a Jupyter widget.

ipywidgets holds every open widget for ever, so a widget refers to its recording weakly. Yet the
inspector must still work under a cell whose `tape` variable has since been given to another tape.
So in a kernel, the newest widgets also keep their recordings until their last view goes away.
"""

import json
import uuid
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import anywidget
import traitlets
from IPython.core.getipython import get_ipython

from nbtensor.api.diagnosis import check_custom_gradients
from nbtensor.api.tape import Tape, recording_of
from nbtensor.common.assets import read_static
from nbtensor.common.torch_state import unobserved
from nbtensor.export.notebook import is_small, outputs
from nbtensor.jupyter.output import show
from nbtensor.jupyter.request import ViewerRequest
from nbtensor.jupyter.viewer_code import ViewerCode, page_can_ask
from nbtensor.jupyter.what_if import WhatIfViews, sweep
from nbtensor.recording import Recording
from nbtensor.replay.errors import ReplayError
from nbtensor.replay.jacobian import local_jacobians
from nbtensor.view.elements import Json
from nbtensor.view.explanations import Explainer
from nbtensor.view.options import viewer_options, whole_number
from nbtensor.view.quiz import as_quiz
from nbtensor.view.requests import answer
from nbtensor.view.scene import build_scene

#: A browser that is closed or reloaded does not say that its views are gone, hence a limit.
MAX_KEPT = 32
#: The bytes that the viewer's code and a small tape's saved copy leave of a megabyte.
_SCENE_BESIDE_CODE = 35_000
_kept: dict["TapeWidget", tuple[Recording, Tape]] = {}
_off_screen: set["TapeWidget"] = set()


class TapeWidget(anywidget.AnyWidget):
    """Steps through a recording.

    `step` is the number of steps done: 0 is the start, and -1, the default, is the end. `depth` is how
    many levels of groups are open, `tab` names the inspector's tab, and `precision` is how many
    significant digits a number has.
    """

    #: The requests that take more than reading a recording, by kind. The rest are in view/requests.py.
    #: A subclass adds its own with `HANDLERS = {**TapeWidget.HANDLERS, "kind": method}`.
    HANDLERS: ClassVar[dict[str, Callable[[Any, ViewerRequest], Json]]] = {
        "change": lambda widget, question: widget._copies.change(question),
        "descend": lambda widget, question: widget._copies.descend(question),
        "check-custom-gradients": lambda _, question: check_custom_gradients(question.recording),
        "sweep": lambda _, question: sweep(question),
    }

    _scene = traitlets.Dict().tag(sync=True)
    _options = traitlets.Dict().tag(sync=True)
    _bundle = traitlets.Unicode().tag(sync=True)
    #: anywidget does not tell a view which model it belongs to.
    _key = traitlets.Unicode().tag(sync=True)

    def __init__(
        self,
        tape: Tape,
        *,
        step: int | None = None,
        depth: int | None = None,
        tab: str | None = None,
        precision: int | None = None,
        quiz: bool = False,
    ) -> None:
        recording = recording_of(tape)
        options = viewer_options(len(recording.steps), step=step, tab=tab, precision=precision)
        self._depth = None if depth is None else whole_number("depth", depth, 0)
        self._explainer = Explainer(options["precision"], local_jacobians)
        if quiz:
            options = as_quiz(options, recording, self._depth, self._explainer)
        self._point_at(recording, tape)
        self._esm = read_static("loader.js").decode()
        scene = self._draw(recording)
        bundle = ViewerCode.shared()
        # A page that has to ask for the code waits while the kernel is busy, so it goes now if it fits.
        if not page_can_ask() or (is_small(recording) and len(json.dumps(scene)) <= _SCENE_BESIDE_CODE):
            bundle.fill()
        super().__init__(_scene=scene, _options=options, _bundle=bundle.model_id, _key=uuid.uuid4().hex)
        self.on_msg(type(self)._receive)
        self._keep()
        for widget in [widget for widget in _off_screen if widget._recording() is None]:
            widget.close()

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        if (recording := self._recording()) is not None:
            # This may be inside a tape's block, which must not record the making of thumbnails.
            with unobserved():
                recording.update()
                if self._revision != recording.revision:
                    self._point_at(recording, self._tape_of(recording))
                    self._scene = self._draw(recording)
        self._keep()
        data, metadata = super()._repr_mimebundle_(**kwargs) or ({}, {})
        return {**data, **self.saved_outputs()}, metadata

    def _ipython_display_(self) -> None:
        show(self)

    def saved_outputs(self) -> Json:
        """The outputs that stand in for the widget once its kernel has gone."""
        if (recording := self._recording()) is None:
            return {}
        with unobserved():
            return outputs(recording, self._scene, self._options, self._explainer)

    def rerun(self, tape: Tape) -> None:
        """Shows the tape of another run of the same code, with the layout kept if its ops are the same."""
        with unobserved():
            recording = recording_of(tape)
            self._point_at(recording, tape)
            # Even a scene with the same numbers must reach the browser, whose copies are gone.
            self._scene = {**self._draw(recording), "rerun": self._scene.get("rerun", 0) + 1}
        self._keep()

    def close(self) -> None:
        _off_screen.discard(self)
        if self.comm is not None:
            self._let_go()
            self.layout.close()
        super().close()

    def _point_at(self, recording: Recording, tape: Tape) -> None:
        self._recording = weakref.ref(recording)
        self._tape = weakref.ref(tape)
        self._revision = recording.revision
        self._copies = WhatIfViews()

    def _draw(self, recording: Recording) -> Json:
        return build_scene(recording, depth=self._depth, explainer=self._explainer)

    def _keep(self) -> None:
        _off_screen.discard(self)
        _kept.pop(self, None)
        recording = self._recording()
        if recording is not None and hasattr(get_ipython(), "kernel"):
            _kept[self] = recording, self._tape_of(recording)
            if len(_kept) > MAX_KEPT:
                next(iter(_kept))._let_go()

    def _let_go(self) -> None:
        _kept.pop(self, None)
        self._copies.let_go()

    def _tape_of(self, recording: Recording) -> Tape:
        """The tape that made a recording also knows which of its values the user's tensors are."""
        tape = self._tape()
        return tape if tape is not None and recording_of(tape) is recording else Tape(recording)

    def _receive(self, message: dict[str, Any], _buffers: object) -> None:
        if "views" not in message:
            self.send({"id": message.get("id"), **self._reply(message)})
            return
        # A view that comes has no copy yet, and one that goes has no more use for it.
        self._copies.drop(message.get("view", ""))
        if message["views"]:
            self._keep()
        else:
            self._let_go()
            _off_screen.add(self)

    def _reply(self, message: dict[str, Any]) -> dict[str, Any]:
        recording = self._recording()
        if recording is None:
            return {"error": "This tape is no longer in memory. Run its cell again."}
        try:
            with unobserved():
                kind, view = message["kind"], message.get("view", "")
                if kind == "reset":
                    self._copies.drop(view)
                    kind = "scene"
                tape = self._copies.shown(view, self._tape_of(recording))
                question = ViewerRequest(message["request"], tape, self._explainer, view)
                if kind in self.HANDLERS:
                    return {"answer": self.HANDLERS[kind](self, question)}
                return {"answer": answer(question.recording, kind, question.request, self._explainer)}
        except ReplayError as refusal:
            return {"error": str(refusal)}
        except Exception as error:
            # Raised here, it would reach only the kernel's log, and the viewer would wait for ever.
            return {"error": f"{type(error).__name__}: {error}"}

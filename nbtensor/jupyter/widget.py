"""The viewer as a Jupyter widget.

ipywidgets holds every open widget for ever, so a widget refers to its recording weakly. Yet the
inspector must still work under a cell whose `tape` variable has since been given to another tape.
So in a kernel, the newest widgets also keep their recordings until their last view goes away.
"""

import json
import uuid
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import anywidget
import traitlets

from nbtensor.api.diagnosis import check_custom_gradients
from nbtensor.api.tape import Tape, recording_of
from nbtensor.common.assets import read_static
from nbtensor.common.collector import collector_paused
from nbtensor.common.torch_state import unobserved
from nbtensor.export.notebook import full_outputs, is_small
from nbtensor.jupyter import between_cells
from nbtensor.jupyter.front_end import in_jupyter, in_marimo, page_can_ask
from nbtensor.jupyter.new_pass import NewPassViews
from nbtensor.jupyter.outputs import ViewerOutputs
from nbtensor.jupyter.request import ViewerRequest
from nbtensor.jupyter.viewer_code import ViewerCode
from nbtensor.jupyter.what_if import sweep
from nbtensor.jupyter.why import why
from nbtensor.recording import Recording
from nbtensor.replay.errors import ReplayError
from nbtensor.replay.jacobian import local_jacobians
from nbtensor.view.explanations import Explainer, default_steps
from nbtensor.view.options import viewer_options, whole_number
from nbtensor.view.quiz import as_quiz
from nbtensor.view.requests import answer
from nbtensor.view.scene import build_scene
from nbtensor.view.schema import Json, Scene

#: A browser that is closed or reloaded does not say that its views are gone, hence a limit.
MAX_KEPT = 32
#: The bytes that the viewer's code and a small tape's saved copy leave of a megabyte.
_SCENE_BESIDE_CODE = 35_000
#: A tape may be reset, so its recording is held too. A tuple drops its last item first, which leaves the tape
#: as the recording's last owner, so that it can free it at once.
_kept: dict["TapeWidget", tuple[Tape, Recording]] = {}
_off_screen: set["TapeWidget"] = set()


class TapeWidget(anywidget.AnyWidget):
    """Steps through a recording.

    `step` is the number of steps done: 0 is the start, and -1, the default, is the end. `depth` is how
    many levels of groups are open, `tab` names the inspector's tab, and `precision` is how many
    significant digits a number has.
    """

    #: The requests that take more than reading a recording, by kind. The rest are in view/requests.py.
    #: They wait for running cells, as `_queue_for` says.
    #: A subclass adds its own with `HANDLERS = {**TapeWidget.HANDLERS, "kind": method}`.
    HANDLERS: ClassVar[dict[str, Callable[[Any, ViewerRequest], object]]] = {
        "change": lambda widget, request: widget._what_ifs.change(request),
        "descend": lambda widget, request: widget._what_ifs.descend(request),
        "check-custom-gradients": lambda _, request: check_custom_gradients(request.recording),
        "sweep": lambda _, request: sweep(request),
        "why": lambda _, request: why(request),
        "differentiate": lambda widget, request: widget._what_ifs.differentiate(request),
    }

    _scene: Any = traitlets.Dict().tag(sync=True)
    _options = traitlets.Dict().tag(sync=True)
    #: The id of the `ViewerCode` model.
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
        self._outputs = ViewerOutputs(self._last_seen)
        #: What a saved copy says of how its tape was run.
        self._settings = ""
        #: The view that last changed its what-if numbers, or reset them.
        self._last_view = ""
        self._opening_step = options["step"]
        self._point_at(recording, tape)
        self._esm = read_static("loader.js").decode()
        scene = self._draw(recording)
        code = ViewerCode.shared()
        # A page that has to ask for the code waits while the kernel is busy, so it goes now if it fits.
        if not page_can_ask() or (is_small(recording) and len(json.dumps(scene)) <= _SCENE_BESIDE_CODE):
            code.fill()
        super().__init__(_scene=scene, _options=options, _bundle=code.model_id, _key=uuid.uuid4().hex)
        between_cells.watch_cells()
        self.on_msg(type(self)._receive)
        self._keep()
        for widget in [widget for widget in _off_screen if widget._recording() is None]:
            widget.close()

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        data, metadata = self._live_outputs(**kwargs)
        return {**data, **self.saved_outputs()}, metadata

    def _ipython_display_(self) -> None:
        self.display()

    def display(self, text: str | None = None, inside: Json | None = None) -> None:
        """Show the viewer and its saved copy.

        `text` replaces the copy's plain text. `inside` is the output of a widget that holds this one.
        """
        live, metadata = self._live_outputs()
        plain = {"text/plain": text} if text else {}
        self._outputs.display(inside or live, metadata, lambda make: {**self.saved_outputs(make), **plain})

    def saved_outputs(self, make: Callable[..., Json] = full_outputs) -> Json:
        """The outputs that a notebook shows once the widget's kernel has gone."""
        if (recording := self._recording()) is None:
            return {}
        with unobserved(), collector_paused():
            return make(recording, self._scene, self._options, self._explainer, self._key, self._settings)

    def _last_seen(self) -> Json:
        """The saved outputs of what the view that was last used shows."""
        if (tape := self._what_ifs.copy_of(self._last_view)) is None:
            return self.saved_outputs()
        with unobserved(), collector_paused():
            recording, note = recording_of(tape), f"{self._settings} {self._what_ifs.note(tape)}".strip()
            scene = TapeWidget._draw(self, recording)
            return full_outputs(recording, scene, self._options, self._explainer, self._key, note)

    def _live_outputs(self, **kwargs: Any) -> tuple[Json, Json]:
        """The widget's own output, after drawing whatever its tape has recorded since it was made."""
        if (recording := self._recording()) is not None:
            # This may be inside a tape's block, which must not record the making of thumbnails.
            with unobserved():
                recording.update()
                if self._revision != recording.revision:
                    self._point_at(recording, self._tape_of(recording))
                    self._scene = self._draw(recording)
        self._keep()
        return super()._repr_mimebundle_(**kwargs) or ({}, {})

    def rerun(self, tape: Tape, settings: str = "") -> None:
        """Shows the tape of another run of the same code, with the layout kept if its ops are the same.

        A saved copy has no controls, so it shows the sentence `settings`.
        """
        self._settings = settings
        with unobserved():
            recording = recording_of(tape)
            self._point_at(recording, tape)
            # The counter makes even an equal scene reach the browser, which must drop its what-if state.
            self._scene = {**self._draw(recording), "rerun": self._scene.get("rerun", 0) + 1}
        self._keep()
        self._outputs.changed()

    def close(self) -> None:
        _off_screen.discard(self)
        if self.comm is not None:
            self._release()
            self.layout.close()
        super().close()

    def _point_at(self, recording: Recording, tape: Tape) -> None:
        self._recording = weakref.ref(recording)
        self._tape = weakref.ref(tape)
        self._revision = recording.revision
        self._what_ifs = NewPassViews()

    def _draw(self, recording: Recording) -> Scene:
        steps = default_steps(recording, self._opening_step)
        return build_scene(recording, depth=self._depth, explainer=self._explainer, explain=steps)

    def _keep(self) -> None:
        _off_screen.discard(self)
        recording = self._recording()
        if recording is not None and (in_jupyter() or in_marimo()):
            tape = self._tape_of(recording)
            self._tape = weakref.ref(tape)
            _kept.pop(self, None)  # so that it becomes the newest
            _kept[self] = tape, recording
            if len(_kept) > MAX_KEPT:
                next(iter(_kept))._release()

    def _release(self) -> None:
        _kept.pop(self, None)
        self._what_ifs.release()

    def _tape_of(self, recording: Recording) -> Tape:
        """The tape that made a recording also knows which of its values the user's tensors are."""
        tape = self._tape()
        return tape if tape is not None and recording_of(tape) is recording else Tape(recording)

    def _receive(self, message: dict[str, Any], _buffers: object) -> None:
        if "views" not in message:
            if queue := self._queue_for(message):
                queue.run(partial(self._send_reply, message))
            else:
                self._send_reply(message)
            return
        # A view was added or removed. Either way, it needs no what-if tape.
        self._what_ifs.drop(message.get("view", ""))
        if message["views"]:
            self._keep()
            self._outputs.send_again()
        else:
            self._release()
            _off_screen.add(self)

    def _queue_for(self, message: dict[str, Any]) -> between_cells.Queue | None:
        """None for a request that only reads. A reset keeps its place among the changes that it undoes."""
        return between_cells.replays if message.get("kind") in (*self.HANDLERS, "reset") else None

    def _send_reply(self, message: dict[str, Any]) -> None:
        self.send({"id": message.get("id"), **self._reply(message)})
        if message.get("kind") in ("change", "descend", "differentiate", "reset"):
            self._last_view = message.get("view", "")
            self._outputs.changed()

    def _reply(self, message: dict[str, Any]) -> dict[str, Any]:
        recording = self._recording()
        if recording is None:
            return {"error": "This tape is no longer in memory. Run its cell again."}
        try:
            with unobserved():
                kind, view = message["kind"], message.get("view", "")
                if kind == "reset":
                    self._what_ifs.drop(view)
                    kind = "scene"
                tape = self._what_ifs.shown(view, self._tape_of(recording))
                request = ViewerRequest(message["request"], tape, self._explainer, view)
                if kind in self.HANDLERS:
                    return {"answer": self.HANDLERS[kind](self, request)}
                return {"answer": answer(request.recording, kind, request.fields, self._explainer)}
        except ReplayError as refusal:
            return {"error": str(refusal)}
        except Exception as error:
            # Raised here, it would reach only the kernel's log, and the viewer would wait for ever.
            return {"error": f"{type(error).__name__}: {error}"}

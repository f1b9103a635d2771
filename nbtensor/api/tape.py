"""A tape: what was recorded, to read or to look at."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor, nn

from nbtensor.api.attention import Attention, attention_at
from nbtensor.api.checking import CheckReport, check
from nbtensor.api.diagnosis import Findings, diagnose
from nbtensor.api.notebook import jupyter
from nbtensor.api.parameters import Parameters, parameters
from nbtensor.api.saving import save
from nbtensor.api.value_table import value_table
from nbtensor.api.why import Why, asking, why
from nbtensor.axes import declare
from nbtensor.common.torch_state import unobserved
from nbtensor.explain.explain import explain
from nbtensor.explain.explanation import Explanation
from nbtensor.file.places import FileTarget
from nbtensor.recording import Op, Recording, Step, Value, lookup
from nbtensor.recording.index import starting_state
from nbtensor.recording.release import RecordingOwner
from nbtensor.replay.errors import ReplayError
from nbtensor.replay.jacobian import local_jacobians
from nbtensor.replay.program import Program
from nbtensor.replay.rerun import Origin
from nbtensor.replay.scenario import Scenario
from nbtensor.reports import text
from nbtensor.view.explanations import Explainer
from nbtensor.why.differentiate import differentiate
from nbtensor.why.question import element_of

if TYPE_CHECKING:
    from ipywidgets import DOMWidget  # type: ignore[import-untyped]
    from matplotlib.axes import Axes

_CUT = "Recording stopped at max_ops, so it may have come later. Tape less code, or raise max_ops."

#: What stands for a value: a name or a module's path, a tensor, a module, or the value itself.
Key = str | Tensor | nn.Module | Value


class Tape(RecordingOwner):
    """A recording of torch code. It displays as the viewer in a notebook, and prints as a table."""

    def __init__(
        self,
        recording: Recording,
        *,
        find_value: Callable[[Tensor], Value | None] = lambda _: None,
        scenario: Scenario | None = None,
        rerun: Callable[[Tape, Mapping[Any, Any]], Tape] | None = None,
        live_tensors: Callable[[], Iterable[tuple[Tensor, Value]]] = tuple,
    ) -> None:
        """`find_value` looks up one of the user's tensors. `scenario` is the replay that made the recording,
        if one did. `rerun` answers `what_if` for a recording that cannot be replayed. `live_tensors` lists
        the user's tensors that are still alive, each with its newest value.
        """
        self._recording, self._value_of = recording, find_value
        self._scenario, self._rerun, self._live_tensors = scenario, rerun, live_tensors

    @property
    def ops(self) -> list[Op]:
        """Each torch call that made or changed a tensor, in order."""
        return list(self._read().ops)

    @property
    def values(self) -> list[Value]:
        """Each state of each tensor, in the order the tape met them."""
        return list(self._read().values)

    @property
    def steps(self) -> list[Step]:
        """The timeline as it happened: each op going forward, and again in each pass that reached it."""
        return list(self._read().steps)

    def __getitem__(self, key: Key) -> Value:
        """The newest value of a tensor or name; for a parameter, the newest that a forward pass used.

        A module, or its path, gives the main output of its newest call.
        """
        try:
            return self._look_up(key)
        except KeyError as error:
            if not self._read().is_cut:
                raise
            raise KeyError(f"{error.args[0].rstrip()} {_CUT}") from None

    def _look_up(self, key: Key) -> Value:
        if isinstance(key, str):
            return lookup.by_name(self._read(), key)
        if isinstance(key, nn.Module):
            return self.all(key)[-1]
        if isinstance(key, Value):
            if self._read().values[key.index : key.index + 1] != [key]:
                raise ValueError(f"{key!r} is from another tape.")
            return key
        if not isinstance(key, Tensor):
            raise TypeError(f"Look a value up by its tensor, name or module, not by {type(key).__name__}.")
        value = self._value_of(key)
        if value is None:
            with unobserved():
                names = lookup.names_like(self._recording, key)
            raise KeyError(f"This tensor is not on the tape: no recorded op made it or used it. {names}")
        return lookup.newest(self._recording, value)

    def all(self, key: Key) -> list[Value]:
        """Every match in order: each value with a name, each state of a tensor, each output of a module."""
        recording = self._read()
        if isinstance(key, str):
            return lookup.all_by_name(recording, key)
        if isinstance(key, nn.Module):
            return lookup.module_outputs(recording, lookup.paths_of(recording, key))
        return lookup.states(self[key])

    def __contains__(self, key: Key) -> bool:
        if isinstance(key, Value):
            return key.recording is self._recording
        try:
            self[key]
        except KeyError:
            return False
        return True

    # Without this, Python would iterate by looking up 0, 1, 2 and so on.
    __iter__ = None

    def explain(self, op: Op, pass_index: int = -1) -> Explanation:
        """The chain rule at one op, with the numbers of one backward pass: by default its newest."""
        if not isinstance(op, Op):
            advice = " For the op that made a value, pass value.op." if isinstance(op, Value) else ""
            raise TypeError(f"op must be one of tape.ops, not {type(op).__name__}.{advice}")
        if self._read().ops[op.index : op.index + 1] != [op]:
            raise ValueError(f"op must be one of this tape's ops, but {op!r} is from another.")
        with unobserved():
            return explain(op, pass_index, local_jacobians)

    def label(self, key: Key, /, *names: str | None, tokenizer: Any = None, **labels: Any) -> None:
        """Name a value's axes and label their positions, for it and all values that share those axes."""
        recording = self._read()
        recording.declarations = tuple(declare(self[key], recording.declarations, names, labels, tokenizer))
        recording.mark_changed()

    def attention(self, key: Key) -> Attention:
        """The weights of the attention in a module, or of the one that made a value, fused or not."""
        with unobserved():
            return attention_at(self._read(), key, self.__getitem__)

    def to_pandas(self) -> Any:
        """A `DataFrame` with a row for each of `values`: its name, op, shape, axes, norms and more."""
        with unobserved():
            return value_table(self._read())

    def diagnose(self, ignore: str | Iterable[str] = ()) -> Findings:
        """What is wrong with the gradients, root cause first, leaving out the kinds in `ignore`."""
        return diagnose(origin_of(self), ignore)

    def parameters(self) -> Parameters:
        """A row for each parameter of the modules that ran and the optimisers that stepped: does it learn?"""
        return parameters(self._read())

    def check(
        self, answers: Mapping[Any, Any], *, rtol: float | None = None, atol: float | None = None
    ) -> CheckReport:
        """Mark your own gradients of the loss, by name or tensor, as exact, close or wrong, with hints.

        An answer is right if it is the gradient to the digits given, two or more, or what the rounded
        numbers on screen give. With `rtol` or `atol`, it must be within that tolerance instead.
        """
        return check(self._read(), self.__getitem__, answers, rtol, atol)

    def what_if(self, changes: Mapping[Any, Any]) -> Tape:
        """A new tape: the same ops and random draws, with new numbers for some names or tensors.

        Raises `ReplayError` if the code between the ops would now do something else.
        """
        __tracebackhide__ = True
        if not isinstance(changes, Mapping):
            raise TypeError(
                f'changes must be a dict from names or tensors to new values, such as {{"x": 3.0}}, '
                f"not {type(changes).__name__}."
            )
        if self._rerun is not None:
            return self._rerun(self, changes)
        wanted: dict[Value, Any] = {}
        for key, numbers in changes.items():
            value = self._value_to_change(key)
            if value in wanted:
                raise ValueError(f"changes gives {value.name} two new values.")
            wanted[value] = numbers
        return tape_of(scenario_of(self).changed(wanted))

    def why(self, key: Key | None = None, index: Any = None, *, pass_index: int | None = None) -> Why:
        """Split a gradient by value, example, loss term and path: one element's, or else its norm.

        A module stands for its parameters, and no key for all parameters. Without `pass_index`, it covers the
        passes that add up to the newest gradient, so micro-batches count together.
        """
        return why(origin_of(self), self.__getitem__, key, index, pass_index)

    def differentiate(self, key: Key, index: Any = None) -> Tape:
        """A new tape with the same forward pass, whose backward starts at one element, or at the sum.

        Every floating input gets a gradient, even if it did not require one or ran under `no_grad`.
        """
        origin, target = origin_of(self), self[key]
        origin.check_replayable("tape.differentiate")
        with asking():
            recording = differentiate(origin, target, element_of(target, index))
        find_value = partial(_counterpart, self, recording)
        return Tape(recording, find_value=find_value, live_tensors=self._live_tensors)

    def plot_gradients(self, ax: Axes | None = None) -> Axes:
        """Draw the size of the gradients by depth, with matplotlib."""
        from nbtensor.reports.plots import plot_gradients

        with unobserved():
            return plot_gradients(self._read(), ax)

    def include_source(self, include: bool = True) -> Self:
        """From now on, show, save and export the whole of each source file and cell. Returns this tape.

        Otherwise a tape shares only its own block, and elsewhere the statements that made ops.
        """
        if not isinstance(include, bool):
            raise TypeError(f"include must be True or False, not {type(include).__name__}.")
        recording = self._read()
        recording.include_source = include
        recording.mark_changed()
        return self

    def save(self, path: FileTarget) -> None:
        """Write a `.nbtape` file, for `nt.load`, to a path, an fsspec URL or an open file."""
        save(self._read(), path)

    def export(
        self,
        path: FileTarget,
        *,
        step: int | str | Iterable[int] | None = None,
        depth: int | None = None,
        format: str | None = None,
        quiz: bool = False,
        explain: bool = False,
    ) -> list[str]:
        """Draw the graph after `step` steps, as .svg, .png, .pdf or .dot, and return the files' names.

        A .html file is the whole viewer, which opens at that step and works offline. It can be a `quiz`.

        With `step="all"`, or a list of steps, each gets a numbered file or a page of a PDF, in one layout.
        With `explain`, each has its step's chain rule under the graph.
        """
        from nbtensor.export.files import export

        explainer = Explainer(jacobians=local_jacobians)
        with unobserved():
            return export(self._read(), path, step, depth, format, explainer, quiz, explain)

    def worksheet(self, path: FileTarget, *, format: str | None = None) -> str:
        """Write the first backward pass as an exercise to print, with its answer key, and return the name.

        It is a .pdf or a .html file. `format` is for a path or open file whose name does not say.
        """
        from nbtensor.export.worksheet.files import write_worksheet

        with unobserved():
            return write_worksheet(self._read(), path, format, local_jacobians)

    def show(
        self,
        *,
        step: int | None = None,
        depth: int | None = None,
        tab: str | None = None,
        precision: int | None = None,
        quiz: bool = False,
    ) -> DOMWidget:
        """The viewer, as an ipywidgets widget.

        It opens after `step` steps (default: all), with `depth` levels of groups unfolded, the
        inspector on `tab`, and numbers to `precision` significant digits. With `quiz`, each gradient
        is hidden until you have predicted it.
        """
        with unobserved():
            return jupyter().TapeWidget(self, step=step, depth=depth, tab=tab, precision=precision, quiz=quiz)

    def __str__(self) -> str:
        with unobserved():
            return text.table(self._read())

    def __repr__(self) -> str:
        return f"<{text.summary(self._read())}>"

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self.show()._repr_mimebundle_(**options)

    def _ipython_display_(self) -> None:
        self.show().display()

    def _read(self) -> Recording:
        self._recording.update()
        return self._recording

    def _value_to_change(self, key: Any) -> Value:
        return self[key] if isinstance(key, Value) else starting_state(self[key])


def recording_of(tape: Tape) -> Recording:
    """A tape's recording, brought up to date."""
    return tape._read()


def scenario_of(tape: Tape) -> Scenario:
    """The tape as it is now, ready to be changed. It is prepared once, and again only if the tape grows."""
    if tape._scenario is not None:
        return tape._scenario
    recording = tape._read()
    if recording.loaded:
        raise ReplayError("A replay needs the original program, and this tape was loaded from a file.")
    program = recording.cached(Program)
    return Scenario(program, partial(_counterpart, tape, program.recording), {})


def origin_of(tape: Tape) -> Origin:
    """What it takes to run a tape's ops again as they were."""
    changes = tape._scenario.changes if tape._scenario else {}
    return Origin(tape._read(), tape._value_of, tape._live_tensors, changes)


def _counterpart(tape: Tape, copy: Recording, tensor: Tensor) -> Value | None:
    """The tensor's newest value in a copy of the tape's recording, which may end sooner."""
    value = tape._value_of(tensor)
    while value is not None and value.index >= len(copy.values):
        value = value.previous
    return copy.values[value.index] if value is not None and value.recording is tape._recording else None


def tape_of(scenario: Scenario) -> Tape:
    """A tape of the scenario's replay. The user's tensors find their counterparts on it."""

    def find_value(tensor: Tensor) -> Value | None:
        value = scenario.find_value(tensor)
        return value and scenario.recording.values[value.index]

    return Tape(scenario.recording, find_value=find_value, scenario=scenario)

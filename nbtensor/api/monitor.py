"""Watches the gradients of a training loop."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Collection, Iterable
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

from torch import nn

from nbtensor.api.arguments import limit
from nbtensor.api.kept_steps import KeptSteps, Shelf
from nbtensor.api.notebook import jupyter
from nbtensor.api.tape import Tape
from nbtensor.capture import MAX_BYTES, user_depth
from nbtensor.common.data_frames import data_frame
from nbtensor.common.interrupts import always_exits
from nbtensor.common.torch_state import unobserved
from nbtensor.common.words import capitalised, counted
from nbtensor.monitoring import patches
from nbtensor.monitoring.history import MEASURES, Alarm, History
from nbtensor.monitoring.steps import Steps

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_TAPES = 8


class NonFiniteGradientError(FloatingPointError, RuntimeError):
    """Also a RuntimeError, which is what torch's own checks for this raise."""


def monitor(
    model: nn.Module,
    stop_on_nonfinite: bool = False,
    *,
    record: str | int | Iterable[str | int] | None = None,
    max_tapes: int = MAX_TAPES,
    max_bytes: int = MAX_BYTES,
) -> MonitorRun:
    """Watch each layer of `model` while the `with` block trains it. A notebook shows live charts.

    A spike, a NaN or infinity, and a layer that never moves each give an alarm. With `stop_on_nonfinite`, a
    gradient that is not finite raises FloatingPointError, before any weight is updated.

    `record` keeps tapes: of `"alarms"`, of step numbers, or of a list of both. At most `max_tapes` alarms
    have theirs, the first and the newest. Each tape holds at most `max_bytes`.
    """
    if not isinstance(model, nn.Module):
        advice = "Put several modules in an nn.ModuleDict, and bare parameters in an nn.ParameterDict."
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}. {advice}")
    if not isinstance(stop_on_nonfinite, bool):
        raise TypeError(f"stop_on_nonfinite must be True or False, not {type(stop_on_nonfinite).__name__}.")
    return MonitorRun(model, stop_on_nonfinite, shelf_for(record, max_tapes, max_bytes))


def shelf_for(record: Any, max_tapes: int, max_bytes: int) -> Shelf:
    items = [] if record is None else [record] if isinstance(record, str | Integral) else record
    wanted = 'record must be "alarms", step numbers, or a list of both'
    if not isinstance(items, Collection):  # an iterator may have no end
        raise TypeError(f"{wanted}, not {type(record).__name__}.")
    for item in items:
        if isinstance(item, bool) or not isinstance(item, str | Integral):
            raise TypeError(f"{wanted}, not {item!r}.")
        if item != "alarms" if isinstance(item, str) else int(item) < 0:
            raise ValueError(f"{wanted}, not {item!r}. Steps count from 0.")
    steps = frozenset(int(item) for item in items if not isinstance(item, str))
    has_alarms = any(isinstance(item, str) for item in items)
    return Shelf(has_alarms, steps, limit("max_tapes", max_tapes, 1), limit("max_bytes", max_bytes, 0))


class MonitorRun:
    """What `monitor` has measured. A second `with` block on it carries on from the first."""

    def __init__(
        self,
        model: nn.Module | None,
        stop_on_nonfinite: bool,
        shelf: Shelf,
        report: Callable[[Alarm], None] | None = None,
    ) -> None:
        """With no model, it watches each that the block trains. `report` replaces warnings and charts."""
        self._model, self._stop, self._shelf, self._report = model, stop_on_nonfinite, shelf, report
        self._history = History()
        self._steps: Steps | None = None
        self._charts: Any = None
        self._has_warned = False

    @property
    def history(self) -> dict[str, Any]:
        """NumPy arrays of one length, such as `history["loss"]` and `history["gradient_norm"]["fc1"]`.

        "gradient_norm", "update_ratio", "activation_std" and "dead_or_saturated" each have an array for
        each layer. In a long run, an entry is the greatest over several steps: "step" has the first of
        them, and "skipped" counts those that a `GradScaler` skipped.
        """
        return self._so_far().arrays()

    @property
    def alarms(self) -> list[Alarm]:
        """Each has a `step`, a `kind` ("spike", "nonfinite", "stalled"), a `layer` and a `message`."""
        return list(self._history.alarms)

    @property
    def tapes(self) -> dict[int, Tape]:
        """By step, what `record` has kept: all that ran from the update before it to its own."""
        return dict(self._shelf.tapes)

    @property
    def dead_units(self) -> dict[str, list[int]]:
        """For each layer that feeds a function like ReLU, the units that were never on in its newest step."""
        highest = self._so_far().highest
        with unobserved():
            return {layer: (units <= 0).nonzero().flatten().tolist() for layer, units in highest.items()}

    def to_pandas(self) -> Any:
        """The history as a DataFrame, with a row for each step and columns such as "gradient_norm/fc1"."""
        history = self.history
        columns = {key: history[key] for key in ("step", "loss", "skipped")}
        columns |= {f"{key}/{layer}": numbers for key in MEASURES for layer, numbers in history[key].items()}
        return data_frame(columns)

    def plot(self) -> Figure:
        """The charts, as a matplotlib figure."""
        from nbtensor.reports.charts_figure import figure

        return figure(self._so_far())

    def __enter__(self) -> Self:
        if self._steps is not None:
            raise RuntimeError("This monitor is already running. Call nt.monitor again for a second one.")
        shelf, arguments = (
            self._shelf,
            (self._model, self._history, self._on_step, self._on_alarm, self._stop),
        )
        records = shelf.alarms or shelf.chosen
        steps = KeptSteps(shelf, sys._getframe(1), *arguments) if records else Steps(*arguments)
        if sys.modules.get("IPython") is not None and self._report is None:
            self._charts = jupyter().live_charts(self._history, shelf.tapes)
        self._steps = steps
        patches.add(steps)
        steps.start()
        return self

    @always_exits(is_open=lambda self: self._steps is not None)
    def __exit__(self, *_: object) -> None:
        __tracebackhide__ = True
        steps, charts = self._steps, self._charts
        if steps is not None:
            patches.remove(steps)
            steps.stop()
        self._steps = self._charts = None
        try:
            if steps is not None:
                steps.finish()
        finally:
            if charts is not None:
                charts.finish()

    def __repr__(self) -> str:
        history = self._so_far()
        alarms = history.alarms
        note = f", {counted(len(alarms), 'alarm')}, first at {alarms[0].message}" if alarms else ""
        return f"<Run of {counted(history.count, 'step')}{note}>"

    def _so_far(self) -> History:
        row = self._steps.unfinished() if self._steps else None
        if row is None:
            return self._history
        history = self._history.copy()
        history.append(row)
        return history

    def _on_step(self) -> None:
        if self._charts is not None:
            self._charts.draw_if_due()

    def _on_alarm(self, alarm: Alarm, spoils_weights: bool) -> None:
        __tracebackhide__ = True
        if self._report is not None:
            self._report(alarm)
        if not spoils_weights:
            return
        if self._report is not None:
            advice = "`nbtensor diagnose` finds the line in its tape."
        elif alarm.step in self._shelf.tapes:
            advice = f"`run.tapes[{alarm.step}].diagnose()` finds the line."
        else:
            advice = (
                'To find the line, keep such a step with record="alarms", or run its batch under `%%tape`.'
            )
        where, _, rest = alarm.message.partition(": ")
        what, _, cause = rest.partition(". ")
        message = f"{capitalised(what)} at {where}. {cause}"
        if self._stop:
            raise NonFiniteGradientError(f"{message} This step's update was not made. {advice}")
        if not self._has_warned and self._report is None:
            self._has_warned = True
            warnings.warn(f"{message} {advice}", RuntimeWarning, stacklevel=user_depth())

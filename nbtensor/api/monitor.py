"""Watches the gradients of a training loop."""

from __future__ import annotations

import copy
import sys
import warnings
from typing import TYPE_CHECKING, Any, Self

from torch import nn

from nbtensor.api.notebook import jupyter
from nbtensor.capture import user_depth
from nbtensor.common.interrupts import always_exits
from nbtensor.common.words import counted
from nbtensor.monitoring import patches
from nbtensor.monitoring.history import Alarm, History
from nbtensor.monitoring.steps import Steps

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class NonFiniteGradientError(FloatingPointError, RuntimeError):
    """Also a RuntimeError, which is what torch's own checks for this raise."""


def monitor(model: nn.Module, stop_on_nonfinite: bool = False) -> MonitorRun:
    """Watch each layer of `model` while the `with` block trains it. A notebook shows live charts.

    The first NaN or infinite gradient gives a warning that names its step and layer. With
    `stop_on_nonfinite`, it raises FloatingPointError instead, before any weight is updated.
    """
    if not isinstance(model, nn.Module):
        advice = "Put several modules in an nn.ModuleDict, and bare parameters in an nn.ParameterDict."
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}. {advice}")
    if not isinstance(stop_on_nonfinite, bool):
        raise TypeError(f"stop_on_nonfinite must be True or False, not {type(stop_on_nonfinite).__name__}.")
    return MonitorRun(model, stop_on_nonfinite)


class MonitorRun:
    """What `monitor` has measured. A second `with` block on it carries on from the first."""

    def __init__(self, model: nn.Module, stop_on_nonfinite: bool) -> None:
        self._model, self._stop = model, stop_on_nonfinite
        self._history = History()
        self._steps: Steps | None = None
        self._charts: Any = None

    @property
    def history(self) -> dict[str, Any]:
        """NumPy arrays of one length, such as `history["gradient_norm"]["fc1"]`.

        "gradient_norm", "update_ratio", "activation_std" and "dead_or_saturated" each have an array for
        each layer. In a long run, an entry is the greatest over several steps: "step" has the first of
        them, and "skipped" counts those that a `GradScaler` skipped.
        """
        return self._so_far().arrays()

    def plot(self) -> Figure:
        """The four charts, as a matplotlib figure."""
        from nbtensor.reports.charts_figure import figure

        return figure(self._so_far())

    def __enter__(self) -> Self:
        if self._steps is not None:
            raise RuntimeError("This monitor is already running. Call nt.monitor again for a second one.")
        steps = Steps(
            self._model, self._history, self._on_step, self._on_alarm, measure_every_step=self._stop
        )
        if sys.modules.get("IPython") is not None:
            self._charts = jupyter().live_charts(self._history)
        self._steps = steps
        patches.add(steps)
        return self

    @always_exits(is_open=lambda self: self._steps is not None)
    def __exit__(self, *_: object) -> None:
        steps, charts = self._steps, self._charts
        if steps is not None:
            patches.remove(steps)
        self._steps = self._charts = None
        if steps is not None:
            steps.finish()
        if charts is not None:
            charts.draw()

    def __repr__(self) -> str:
        history = self._so_far()
        alarm = history.alarm
        note = f", {alarm.kind} gradient at step {alarm.step} in layer `{alarm.layer}`" if alarm else ""
        return f"<Run of {counted(history.count, 'step')}{note}>"

    def _so_far(self) -> History:
        row = self._steps.unfinished() if self._steps else None
        if row is None:
            return self._history
        history = copy.deepcopy(self._history)
        history.append(row)
        return history

    def _on_step(self) -> None:
        if self._charts is not None:
            self._charts.draw_if_due()

    def _on_alarm(self, alarm: Alarm) -> None:
        __tracebackhide__ = True
        self._history.alarm = self._history.alarm or alarm
        message = f"A gradient became {alarm.kind} at step {alarm.step}. {alarm.cause}"
        advice = "batch under `%%tape` to find the line."
        if self._stop:
            raise NonFiniteGradientError(f"{message} This step's update was not made. Run that {advice}")
        if self._steps is not None:
            self._steps.reports_alarms = False
        message += f" Stop there with stop_on_nonfinite=True, then run that {advice}"
        warnings.warn(message, RuntimeWarning, stacklevel=user_depth())

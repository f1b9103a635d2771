"""The charts of a training run."""

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from torch import nn

import nbtensor as nt
from nbtensor.monitoring.history import Alarm, History, Row
from nbtensor.reports import charts, charts_svg


@pytest.fixture(autouse=True)
def _closed():
    yield
    pyplot.close("all")


@pytest.mark.parametrize("depth", [24, 90])
def test_the_dead_layer_is_named_however_many_there_are(depth):
    model = nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(4, 4), nn.ReLU())))
    for layer in model[::2]:
        nn.init.zeros_(layer.weight), nn.init.ones_(layer.bias)
    model[26].bias.data.fill_(-1)
    with nt.monitor(model) as run:
        model(torch.ones(2, 4)).sum().backward()
    (ax,) = [ax for ax in run.plot().axes if ax.get_title("left") == "Dead or saturated units"]
    assert "26 Linear" in [label.get_text() for label in ax.get_yticklabels()]
    dead_chart = charts_svg.svg(run._history)[0].partition("Dead or saturated units")[2]
    assert ">26 Linear<" in dead_chart and "All 4 units of layer 26 are dead" in dead_chart


@pytest.mark.parametrize("losses", [[3.0, 2.5, 2.4], [100.0, 1.0, 1e-3], [-4.0, 0.0, 7.0], [0.0, 0.0], [5.0]])
def test_the_loss_is_drawn_at_its_own_steps_and_within_its_scale(losses):
    history = History()
    for step, loss in enumerate(losses, 1000):
        history.append(Row(step, loss))
    chart = charts.loss_chart(history)
    np.testing.assert_allclose(chart.numbers(chart.levels[0]), losses, atol=1e-9)
    assert chart.levels.min() >= 0 and chart.levels.max() <= 1
    assert charts.step_range(history)[0] == chart.steps[0] == 1000


def test_many_alarms_are_counted_and_their_text_stays_text():
    history = History()
    for step in range(9):
        history.append(Row(step, 1.0))
        history.add_alarm(Alarm(step, "spike", "<b>", f"step {step}: `<b>` gradient"))
    lines = [
        "step 0: <b> gradient",
        "… 6 more, in run.alarms",
        "step 7: <b> gradient",
        "step 8: <b> gradient",
    ]
    assert charts.alarm_lines(history, 80) == lines
    assert "<b>" not in charts_svg.svg(history, [3])[0] + charts_svg.html(history)

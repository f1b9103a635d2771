import gc
import math
import weakref

import ipywidgets
import pytest
import torch

import nbtensor as nt


def controls(function):
    return {control.description: control for control in function.widget.kwargs_widgets}


def test_floats_become_leaves_and_each_change_takes_its_own_branch_in_one_viewer(same):
    @nt.interact(x=(-3.0, 3.0), turns=(1, 3), scale=ipywidgets.fixed(2.0))
    def f(x, turns, scale):
        assert (type(turns), type(scale)) == (int, float)
        h = x
        for _ in range(turns):
            h = h * scale if h > 0 else h * h
        return h

    viewer = f.widget.viewer
    for x, value, slope in (1.5, 6.0, 4.0), (-3.0, 18.0, -12.0):
        controls(f)["x"].value = x
        same(f.widget.result, value)
        same(f.widget.tape["x"].grad, slope)
        assert f.widget.viewer is viewer and viewer._recording() is f.widget.tape._recording
    assert f(1.0, 1, 3.0) == 3.0


def test_the_result_is_differentiated_rather_than_a_later_scalar(same):
    @nt.interact
    def f(x=2.0):
        y = x**3
        y * 5
        return y

    same(f.widget.tape["x"].grad, 12.0)
    assert f.widget.viewer._scene["notes"][0].startswith("This function calls no backward")


def test_a_function_may_return_its_argument_or_call_backward_itself(same):
    relu = nt.interact(lambda x: x if x > 0 else x * 0, x=1.0)
    same(relu.widget.tape["x"].grad, 1.0)
    own = nt.interact(lambda x: torch.sin(x).backward(), x=1.0)
    assert len(own.widget.tape._recording.passes) == 1
    assert own.widget.tape["x"].grad.item() == pytest.approx(math.cos(1))


def test_an_error_shows_under_the_sliders_until_a_call_succeeds():
    @nt.interact(n=(0, 2))
    def f(n=0):
        return torch.ones(()) * (1 / n)

    error = f.widget.children[1]
    assert "(1 / n)\nZeroDivisionError" in error.outputs[0]["text"]
    controls(f)["n"].value = 1
    assert not error.outputs


def test_changes_leave_no_tape_or_widget_behind():
    f = nt.interact(lambda x: (x * x).tanh(), x=(-3.0, 3.0))
    widgets, recordings = len(ipywidgets.widgets.widget._instances), []
    for step in range(1, 6):
        recordings.append(weakref.ref(f.widget.tape._recording))
        controls(f)["x"].value = step / 2
    gc.collect()
    assert [recording() for recording in recordings] == [None] * 5
    assert len(ipywidgets.widgets.widget._instances) == widgets


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nt.interact((-3.0, 3.0)), TypeError, "Name each range after its parameter"),
        (lambda: nt.interact(lambda x: x, x=1.0, y=1.0), TypeError, "unexpected keyword argument 'y'"),
        (lambda: nt.interact(lambda x, y: x, x=1.0), ValueError, "abbreviation for argument: 'y'"),
    ],
)
def test_a_wrong_call_is_refused_with_its_reason(call, error, message):
    with pytest.raises(error, match=message):
        call()

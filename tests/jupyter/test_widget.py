import gc
import gzip
import json
import weakref
from types import SimpleNamespace

import pytest
import torch

import nbtensor as nt
from nbtensor.jupyter import widget as widget_module
from nbtensor.jupyter.viewer_code import ViewerCode


def record():
    x = torch.arange(50.0, requires_grad=True)
    with nt.GradientTape() as tape:
        (x * x).sum().backward()
    return tape


def from_browser(widget, message):
    """Delivers a message as the comm would, and returns the replies."""
    replies = []
    widget.send = replies.append
    widget._handle_custom_msg(message, [])
    return replies


def is_alive(reference):
    gc.collect()
    return reference() is not None


@pytest.fixture
def in_kernel(monkeypatch):
    monkeypatch.setattr(widget_module, "in_jupyter", lambda: True)
    monkeypatch.setattr(widget_module, "_kept", {})


@pytest.mark.parametrize(("step", "position"), [(None, None), (0, 0), (4, 4), (-1, 4), (-5, 0)])
def test_step_counts_from_either_end(step, position):
    assert record().show(step=step)._options["step"] == position


def test_a_tab_is_named_in_any_case():
    assert record().show(tab="gRADIENT")._options["tab"] == "Gradient"


@pytest.mark.parametrize(
    ("option", "error", "message"),
    [
        ({"step": 5}, ValueError, "step must be a whole number from -5 to 4, not 5"),
        ({"step": 1.5}, TypeError, "step must be a whole number"),
        ({"depth": -1}, ValueError, "depth must be a whole number from 0 up"),
        ({"depth": True}, TypeError, "depth must be"),
        ({"tab": "values"}, ValueError, "tab must be one of .*'Value'.*not 'values'"),
        ({"tab": 0}, TypeError, "tab must be one of"),
        ({"precision": 0}, ValueError, "precision must be a whole number from 1 to 17"),
    ],
)
def test_a_bad_option_is_named_with_what_was_expected(option, error, message):
    with pytest.raises(error, match=message):
        record().show(**option)


def test_viewers_share_one_bundle_and_a_closed_one_is_replaced():
    first, second = record().show(), record().show()
    assert first._bundle == second._bundle
    assert len(json.dumps(second.get_state())) < 20_000
    ViewerCode.shared().close()
    assert record().show()._bundle != first._bundle


@pytest.mark.parametrize(
    ("ops", "is_attended", "is_sent"), [(2, True, True), (99, True, False), (99, False, True)]
)
def test_the_code_waits_to_be_asked_for_only_by_a_large_tape_with_a_page(
    monkeypatch, ops, is_attended, is_sent
):
    kernel = SimpleNamespace(get_parent=lambda: {"content": {"allow_stdin": is_attended}})
    monkeypatch.setattr("nbtensor.jupyter.front_end.get_ipython", lambda: SimpleNamespace(kernel=kernel))
    ViewerCode.shared().close()
    x = torch.tensor(1.0)
    with nt.GradientTape() as tape:
        for _ in range(ops):
            x = x.sin()
    tape.show()
    assert (ViewerCode.shared().gzipped is not None) == is_sent
    ViewerCode.shared()._handle_custom_msg({}, [])
    assert b"nbt-card" in gzip.decompress(ViewerCode.shared().gzipped)


def test_a_later_backward_pass_shows_when_the_same_widget_is_displayed_again():
    x = torch.tensor(2.0, requires_grad=True)
    with nt.GradientTape() as tape:
        y = x * x
    widget = tape.show()
    assert widget._scene["passes"] == 0
    y.backward()
    widget._repr_mimebundle_()
    assert widget._scene["passes"] == 1


def test_displaying_inside_the_block_records_nothing():
    x = torch.ones(100, requires_grad=True)
    with nt.GradientTape() as tape:
        x * 2
        widget = tape.show()
        x * 3
        widget._repr_mimebundle_()
    assert [op.name for op in tape.ops] == ["mul", "mul"]


def test_a_request_is_answered_and_a_bad_one_gets_its_error():
    tape = record()
    request = {"value": tape["x"].index, "of": "gradient", "pass": 0}
    (reply,) = from_browser(tape.show(), {"id": "a", "kind": "tensor", "request": request})
    assert (reply["id"], reply["answer"]["numbers"]) == ("a", (2 * torch.arange(50.0)).tolist())
    (reply,) = from_browser(tape.show(), {"id": "b", "kind": "other", "request": {}})
    assert reply == {"id": "b", "error": "ValueError: unknown request 'other'"}


def test_without_a_kernel_a_widget_does_not_keep_its_recording():
    widget = record().show()
    assert not is_alive(widget._recording)
    (reply,) = from_browser(widget, {"id": "a", "kind": "scene", "request": {"open": []}})
    assert "no longer in memory" in reply["error"]


@pytest.mark.usefixtures("in_kernel")
@pytest.mark.parametrize(
    "leave", [lambda widget: widget.close(), lambda widget: from_browser(widget, {"views": 0})]
)
def test_in_a_kernel_a_widget_keeps_its_recording_until_it_leaves_the_screen(leave):
    widget = record().show()
    from_browser(widget, {"views": 1})
    assert is_alive(widget._recording)
    leave(widget)
    assert not is_alive(widget._recording)


@pytest.mark.usefixtures("in_kernel")
@pytest.mark.parametrize("leave", [lambda widget: widget.close(), lambda widget: widget.rerun(record())])
def test_a_widget_frees_the_tape_that_it_no_longer_shows_without_the_collector(leave):
    widget = record().show()
    from_browser(widget, {"views": 1})
    shown = widget._recording
    gc.disable()
    try:
        leave(widget)
        assert shown() is None
    finally:
        gc.enable()


@pytest.mark.usefixtures("in_kernel")
def test_a_widget_with_neither_views_nor_a_recording_is_freed_in_time():
    widget = record().show()
    from_browser(widget, {"views": 0})
    reference = weakref.ref(widget)
    del widget
    gc.collect()
    record().show()
    assert not is_alive(reference)


@pytest.mark.usefixtures("in_kernel")
def test_only_the_newest_widgets_keep_their_recordings(monkeypatch):
    monkeypatch.setattr(widget_module, "MAX_KEPT", 2)
    widgets = [record().show() for _ in range(3)]
    assert [is_alive(widget._recording) for widget in widgets] == [False, True, True]

"""A session's widget, spoken to as the browser does."""

import gc
import queue
import threading

import pytest
import torch
from torch import nn

import nbtensor as nt


class Browser:
    def __init__(self, session):
        self.widget, self._scenes = session.show(), queue.Queue()
        self.widget.observe(lambda change: self._scenes.put(change.new), "_scene")

    def ask(self, kind, **request):
        return self.widget._reply({"kind": kind, "request": request}).get("error")

    def scene_when(self, holds=lambda report: True, status="paused"):
        while True:
            scene = self._scenes.get(timeout=60)
            if scene["session"]["status"] == status and holds(scene["session"]):
                return scene

    def edit(self, value, of, way, number, index=""):
        return self.ask("edit", value=value.index, of=of, way=way, number=number, index=index)


def square(x):
    y = x * 2
    (y * y).sum().backward()
    return y


def matrix():
    return torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)


def test_the_source_comes_before_the_first_step_and_a_repeated_request_runs_no_more():
    with nt.live(square, matrix()) as session:
        browser = Browser(session)
        assert "    y = x * 2" in browser.widget._scene["excerpts"][0]["lines"]
        for steps in (1, 2, 4, 4):
            browser.ask("command", do="step", to=steps)
        scene = browser.scene_when(lambda report: report["planned"])
        assert (len(session.tape.steps), scene["session"]["planned"], scene["notes"]) == (4, {"0": 3}, [])


def test_a_line_breakpoint_goes_by_the_short_name_of_its_file():
    with nt.live(square, matrix()) as session:
        browser = Browser(session)
        (excerpt,) = browser.widget._scene["excerpts"]
        browser.ask("break", file=excerpt["file"], line=excerpt["first"] + 2)
        assert session.resume().op.source.expression == "y * y"
        scene = browser.scene_when(lambda report: report["breakpoints"])
    assert scene["session"]["breakpoints"][0]["file"] == excerpt["file"] and __file__ not in str(scene)


def test_an_edit_sets_or_scales_everything_a_row_or_an_element():
    x = matrix()
    with nt.live(square, x) as session:
        browser, y = Browser(session), session.step().op.outputs[0]
        for way, number, index in [("set", "1", ""), ("scale", " −3 ", "1"), ("set", "5e-1", "[0, -1]")]:
            assert browser.edit(y, "data", way, number, index) is None
        assert browser.edit(y, "gradient", "set", "0", "1 0") is None
        session.resume()
        edits = browser.scene_when(status="finished")["edits"]
    assert (session.result.tolist(), x.grad.tolist()) == ([[1, 0.5], [-3, -3]], [[4, 2], [0, -12]])
    assert [(edit["value"], edit["pass"]) for edit in edits] == [(y.index, None), (y.index, 0)]


@pytest.mark.parametrize(
    ("way", "number", "index", "reason"),
    [
        ("set", "1 + 1", "", "is not a number"),
        ("set", "2j", "", "is not a number"),
        ("set", "1", "2, 0", "has no element"),
        ("set", "1", "0, 0, 0", "has no element"),
        ("set", "1", "x", "has no element"),
        ("exp_", "1", "", "set or scale"),
    ],
)
def test_a_wrong_edit_is_refused_before_the_engine_meets_it(way, number, index, reason):
    x = matrix()
    with nt.live(square, x) as session:
        assert reason in Browser(session).edit(session.step().op.outputs[0], "gradient", way, number, index)
        session.resume()
    assert torch.equal(x.grad, 8 * x)


def test_a_breakpoint_on_a_node_is_for_that_layer_and_can_be_removed():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    with nt.live(lambda x: model(x).sum().backward(), matrix()) as session:
        browser = Browser(session)
        session.step(), session.step()
        browser.ask("break", op=1)
        browser.ask("command", do="resume")
        scene = browser.scene_when(lambda report: report["planned"])
        (stop,) = scene["session"]["breakpoints"]
        assert (stop["label"], stop["hit"], len(stop["items"])) == ("linear · model.1", True, 1)
        assert (model[2].bias.grad is None, model[0].bias.grad is None) == (False, True)
        browser.ask("unbreak", ids=[stop["id"]])
        browser.scene_when(lambda report: not report["breakpoints"])


def test_commands_return_while_the_program_is_busy_and_it_can_be_paused_and_closed():
    def program():
        release.wait()
        while True:
            torch.ones(1)

    release = threading.Event()
    with nt.live(program) as session:
        browser = Browser(session)
        browser.ask("command", do="resume")
        browser.scene_when(status="running")
        browser.ask("command", do="pause")
        release.set()
        browser.scene_when()
        assert len(session.tape.steps) == 1
        browser.ask("command", do="close")
        browser.scene_when(status="closed")


def test_the_viewer_is_told_what_the_program_or_a_condition_raised():
    with nt.live(lambda: torch.ones(1).item() / 0) as session:
        browser = Browser(session)
        session.break_at(when=lambda step: step.nothing)
        browser.ask("command", do="resume")
        assert (
            "condition raised AttributeError"
            in browser.scene_when(lambda r: r["reason"])["session"]["reason"]
        )
        browser.ask("command", do="resume")
        assert browser.scene_when(status="raised")["session"]["reason"].startswith("ZeroDivisionError")


def test_a_viewer_does_not_keep_its_session_alive(programs):
    session = nt.live(square, matrix())
    session.step()
    browser = Browser(session)
    del session
    gc.collect()
    assert "No variable held" in browser.scene_when(status="closed")["session"]["reason"]
    assert programs() == []

"""Requests that arrive on another thread while a cell runs, as they do from a kernel's subshell."""

import queue
import random
import threading
from functools import partial

import numpy as np
import pytest
import torch

import nbtensor as nt

from .test_magic import shell  # noqa: F401
from .test_what_if import SIGHT

SETTERS = [
    (torch, "set_default_dtype"),
    (torch, "set_rng_state"),
    (random, "setstate"),
    (np.random, "set_state"),
]
SETS_STATE = {
    "change": {**SIGHT, "changes": {"0": {"0": 3}}},
    "descend": {**SIGHT, "rate": 0.1},
    "sweep": {"asked": True, "value": 0, "range": [0, 1]},
    "check-custom-gradients": {},
}
READS = {
    "scene": {"open": []},
    "tensor": {"value": 0, "of": "data"},
    "account": {"phase": "backward", "op": 0, "pass": 0},
    "dependencies": {"op": 2},
    "findings": {},
    "search": {"text": "x"},
}


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, upstream):
        return 2 * ctx.saved_tensors[0] * upstream


class Browser:
    def __init__(self, shown, **options):
        self.shown, self.widget, self.replies = shown, shown.show(**options), queue.Queue()
        self.widget.send = self.replies.put

    def send(self, kind, request):
        message = {"id": kind, "view": "a", "kind": kind, "request": request}
        on_another_thread(self.widget._handle_custom_msg, message, [])

    def answer(self):
        reply = self.replies.get(timeout=60)
        assert "answer" in reply, reply
        return reply["answer"]


def on_another_thread(function, *arguments):
    (thread := threading.Thread(target=function, args=arguments)).start()
    thread.join(60)
    assert not thread.is_alive()


def record():
    x = torch.tensor(2.0, requires_grad=True)
    with nt.GradientTape() as tape:
        Square.apply(x * torch.rand(())).sum().backward()
    return tape


@pytest.fixture
def in_cell(shell):  # noqa: F811
    def in_cell(function):
        shell.user_ns["function"] = function
        shell.run_cell("function();").raise_error()

    return in_cell


@pytest.fixture
def settings(monkeypatch):
    """The name of each function that has set the process's default dtype or a generator."""
    names = []

    def spy(name, setter, *arguments):
        names.append(name)
        return setter(*arguments)

    for owner, name in SETTERS:
        monkeypatch.setattr(owner, name, partial(spy, name, getattr(owner, name)))
    return names


@pytest.mark.parametrize("kind", SETS_STATE)
@pytest.mark.parametrize("cell", ["the viewer's own", "a later one", "one around another"])
def test_a_replay_waits_for_the_cell(in_cell, settings, kind, cell):
    tape = record()
    browsers = [] if cell == "the viewer's own" else [Browser(tape)]

    def body():
        browsers[:] = browsers or [Browser(tape)]
        if cell == "one around another":
            in_cell(lambda: None)
        settings.clear()
        browsers[0].send(kind, SETS_STATE[kind])
        assert settings == [] and browsers[0].replies.empty()

    in_cell(body)
    browsers[0].answer()
    assert settings


@pytest.mark.parametrize("quiz", [False, True])
def test_a_request_that_only_reads_is_answered_during_the_cell_and_sets_nothing(in_cell, settings, quiz):
    x = torch.tensor([0.2, 0.4], requires_grad=True)
    with nt.GradientTape() as tape:
        torch.nn.functional.dropout(torch.special.i0e(x)).cumprod(0).sum().backward()
    browser = Browser(tape, quiz=quiz)

    def body():
        settings.clear()
        for kind, request in READS.items():
            browser.send(kind, request)
            browser.answer()
        assert settings == []

    in_cell(body)


def test_a_reset_keeps_its_place_after_a_change(in_cell):
    browser = Browser(record())
    in_cell(lambda: (browser.send("change", SETS_STATE["change"]), browser.send("reset", {"open": []})))
    assert [browser.replies.get(timeout=60)["id"] for _ in range(2)] == ["change", "reset"]
    browser.send("tensor", READS["tensor"])
    assert browser.answer()["numbers"] == [browser.shown.values[0].data.item()]


def test_a_cell_that_starts_waits_for_the_check_that_is_running(in_cell, shell):  # noqa: F811
    checking, starting, seen = threading.Event(), threading.Event(), []

    class Slow(Square):
        @staticmethod
        def forward(ctx, x):
            if x.dtype == torch.float64 and not checking.is_set():
                checking.set()
                starting.wait(60)
                # Time enough for a cell that does not wait. One that does passes however long this is.
                threading.Event().wait(0.3)
                seen.append("check")
            return Square.forward(ctx, x)

    with nt.GradientTape() as tape:
        Slow.apply(torch.tensor(2.0, requires_grad=True)).backward()
    browser = Browser(tape)
    threading.Thread(target=browser.send, args=("check-custom-gradients", {})).start()
    assert checking.wait(60)
    shell.events.register("pre_execute", starting.set)
    in_cell(lambda: seen.append("cell"))
    assert seen == ["check", "cell"]
    browser.answer()


@pytest.mark.usefixtures("shell")
def test_a_replay_waits_for_a_running_session_and_not_for_a_paused_one(settings):
    running, may_go_on = threading.Event(), threading.Event()

    def program():
        running.set()
        may_go_on.wait(60)
        torch.rand(2).sin()

    browser = Browser(record())
    with nt.live(program) as session:
        own = Browser(session)
        own.send("command", {"do": "resume"})
        assert running.wait(60)
        settings.clear()
        browser.send("descend", SETS_STATE["descend"])
        own.send("command", {"do": "pause"})
        own.answer(), own.answer()
        assert settings == [] and browser.replies.empty()
        may_go_on.set()
        browser.answer()
        assert not session.finished


def test_a_paused_session_is_not_stepped_under_a_running_cell(in_cell):
    started = threading.Event()
    with nt.live(started.set) as session:
        browser = Browser(session)

        def body():
            browser.send("command", {"do": "resume"})
            assert browser.replies.empty()

        in_cell(body)
        browser.answer()
        assert started.wait(60)


def test_a_slider_calls_its_function_after_the_cell(in_cell):
    calls = queue.Queue()

    @nt.interact(x=(0.0, 4.0))
    def square(x=1.0):
        calls.put(x.item())
        return x * x

    def body():
        on_another_thread(setattr, square.widget.children[0], "value", 3.0)
        assert calls.empty()

    assert calls.get(timeout=60) == 1
    in_cell(body)
    assert calls.get(timeout=60) == 3
    in_cell(lambda: None)  # which waits for the call to end

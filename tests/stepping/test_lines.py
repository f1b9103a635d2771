"""A breakpoint on a line holds there, or says that it cannot."""

import inspect

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import nbtensor as nt

from .test_long_loops import late_backward
from .test_widget import Browser


def line_of(function, words):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if words in line)


def differentiate(loss):
    loss.backward()


def passes(w):
    for _ in range(3):
        (w * 2).exp().neg().sum()
        loss = (w * 2).exp()
        torch.autograd.grad(loss, w, retain_graph=True)
        torch.autograd.grad(
            [loss],
            [w],
            create_graph=True,
        )
        with nt.GradientTape(persistent=True) as tape:
            other = (w * 2).exp()
        tape.gradient(other, w)
        loss.backward(retain_graph=True)
        differentiate(loss)
        again = checkpoint(lambda x: (x * 2).exp(), w, use_reentrant=True)
        again.backward()


@pytest.mark.parametrize("max_ops", [1000, 10])
@pytest.mark.parametrize("words", ["grad(loss, w", "[w],", "loss.backward(", "differentiate("])
def test_a_line_that_starts_a_pass_holds_at_the_first_step_of_each(words, max_ops):
    w = torch.tensor(0.5, requires_grad=True)
    with nt.live(passes, w, max_ops=max_ops) as session:
        session.break_at(line=line_of(passes, words), phase="backward")
        assert [step.op.name for step in iter(session.resume, None)] == ["exp"] * 3
    assert w.grad.item() == pytest.approx(9 * 2 * torch.e)


def test_the_line_of_tape_gradient_holds_too():
    with nt.live(passes, torch.tensor(0.5, requires_grad=True)) as session:
        session.break_at(line=line_of(passes, "tape.gradient("), phase="backward")
        assert [step.op.name for step in iter(session.resume, None)] == ["exp"] * 3


def test_at_that_pause_no_grad_is_filled_and_an_edit_reaches_the_leaves():
    def program():
        loss = (w * 3).square()
        differentiate(loss)

    w = torch.tensor(1.0, requires_grad=True)
    with nt.live(program) as session:
        session.break_at(line=line_of(differentiate, "backward"))
        assert (session.resume().phase, w.grad) == ("backward", None)
        session.set_grad("w * 3", 5.0)
        assert (session.resume(), w.grad) == (None, 15)


def test_a_breakpoint_that_is_set_during_a_pass_waits_for_the_next():
    with nt.live(passes, torch.tensor(0.5, requires_grad=True)) as session:
        while session.step().phase == "forward":
            pass
        session.break_at(line=line_of(passes, "grad(loss, w"))
        assert [step.op.name for step in iter(session.resume, None)] == ["exp"] * 2


def test_a_pass_that_starts_at_a_dropped_op_holds_too():
    with nt.live(late_backward, torch.tensor(1.0, requires_grad=True), max_ops=30) as session:
        session.break_at(line=line_of(late_backward, "early.backward"))
        assert [step.op.name for step in iter(session.resume, None)] == ["neg"]


def every_kind_of_line(x):
    import math  # noqa: F401

    # a comment
    count, rows = 2, []  # unpacks
    for _ in range(count):
        x += 1
    for row in x:
        rows.append(row)  # may call anything
    first, _ = x
    y = torch.stack(
        # inside a call
        rows,
    )
    if count:
        pass
    z = y.T
    print("x is", f"{first.item():.1f}", x.shape, x.grad, len(x), float(first), x.tolist(), z)
    return z


def test_just_the_lines_that_can_run_no_op_are_refused():
    lines, first = inspect.getsourcelines(every_kind_of_line)
    refused, unknown = set(), {line_of(every_kind_of_line, words) for words in ("unpacks", "may call")}
    with nt.live(every_kind_of_line, torch.ones(2, 1)) as session:
        for line in range(first, first + len(lines)):
            try:
                session.break_at(line=line).remove()
            except ValueError as error:
                assert f"Line {line} runs no op" in str(error)
                refused.add(line)
        session.resume()
    ran = {line for op in session.tape.ops for line in range(op.source.line, op.source.end_line + 1)}
    assert refused == set(range(first, first + len(lines))) - ran - unknown


def test_a_line_that_no_step_reached_is_named_when_the_program_ends():
    def program(layer):
        layer.zero_grad()
        layer(torch.ones(1))

    line = line_of(program, "zero_grad")
    with nt.live(program, torch.nn.Linear(1, 1)) as session:
        browser = Browser(session)
        session.break_at("linear")
        session.break_at("linear", line=line + 1, when=lambda step: False)
        session.break_at(line=line)
        assert session.resume().op.name == "linear"
        with pytest.warns(UserWarning, match=f"has reached the breakpoint at line {line}\\.$") as warned:
            session.resume()
        assert warned[0].filename == __file__
        assert f"at line {line}." in browser.scene_when(status="finished")["session"]["reason"]

"""Edits have the effects that a straight-through swap and a hook have in plain torch."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbtensor as nt

NEW = [[0.5, -2.0], [4.0, 0.25]]


def leaf(device="cpu"):
    return torch.tensor([[0.1, 0.2], [0.3, -0.4]], device=device, requires_grad=True)


class Swap(torch.autograd.Function):
    forward = staticmethod(lambda ctx, old, new: new.clone())
    backward = staticmethod(lambda ctx, grad: (grad, None))


def run_to(session, op, phase):
    stop = session.break_at(op, phase=phase)
    assert session.resume() is not None
    stop.remove()


MAKERS = {
    "tanh": lambda base: base.tanh(),
    "t": lambda base: base.t(),
    "exp_": lambda base: base.clone().exp_(),
}


@pytest.mark.parametrize("op", MAKERS)
def test_a_new_value_is_used_from_then_on_and_its_gradient_passes_straight_through(op, device, same, audit):
    def program(x, swap=lambda h: h):
        base = x * 2
        h = MAKERS[op](base)
        loss = (swap(h) ** 3).sum() + base.sum()
        loss.backward()
        return loss

    x, plain = leaf(device), leaf(device)
    expected = program(plain, lambda h: Swap.apply(h, torch.tensor(NEW, device=device)))
    with nt.live(program, x) as session:
        run_to(session, op, "forward")
        session.set_value("h", 9)
        session.set_value("h", NEW)
        session.resume()
    same(session.result, expected)
    same(x.grad, plain.grad)
    h = session.tape["h"]
    assert (h.data.tolist(), h.edited, session.tape["base"].edited) == (NEW, True, False)
    same(h.grad, 3 * h.data**2)
    (term,) = session.tape.explain(h.op).terms
    assert term.closed_form
    audit(session.tape)


def test_an_edit_of_a_write_reaches_the_tensors_views_and_base():
    def program():
        whole = torch.zeros(3)
        part = whole[1:]
        part += 1
        return whole + 0

    with nt.live(program) as session:
        run_to(session, "add_", "forward")
        session.set_value("part", [7, 8])
        assert session.tape["whole"].data.tolist() == [0, 7, 8]
        session.resume()
    assert session.result.tolist() == [0, 7, 8]


def test_an_edited_leaf_stays_a_leaf():
    def program():
        w = torch.tensor(1.0, requires_grad=True)
        (w * w).backward()
        return w.grad

    with nt.live(program) as session:
        session.step()
        session.set_value("w", 5)
        session.resume()
    assert session.result == 10


def test_a_modules_result_answers_to_the_name_that_it_is_about_to_get():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))

    def program():
        logits = model(torch.ones(2))
        return logits  # noqa: RET504

    with nt.live(program) as session:
        run_to(session, "linear", "forward")
        with pytest.raises(KeyError):
            session.set_value("logits", 0)
        session.step()
        session.set_value("logits", [1, 2])
        session.resume()
    assert session.result.tolist() == [1, 2]


def forked(x, hook=None):
    h = x.sin()
    if hook:
        h.register_hook(hook)
    h.retain_grad()
    (h.exp() + h * 3).sum().backward()
    return h


@pytest.mark.parametrize(
    "pause", [("sin", "forward"), ("sum", "backward"), ("mul", "backward"), ("exp", "backward")]
)
def test_a_new_gradient_acts_as_a_hook_would(pause, device, same):
    x, plain = leaf(device), leaf(device)
    expected = forked(plain, lambda _: torch.tensor(NEW, device=device))
    with nt.live(forked, x) as session:
        run_to(session, *pause)
        session.set_grad("h", NEW)
        session.resume()
    same(x.grad, plain.grad)
    same(session.result.grad, expected.grad)
    h = session.tape["h"]
    assert (h.grad.tolist(), h.gradients[0].edited, len(h.contributions)) == (NEW, True, 2)


def test_a_gradient_can_be_edited_after_its_tensor_is_gone_and_at_the_root(same):
    x = leaf()
    with nt.live(lambda: (x * 2 + 1).sum().backward()) as session:
        run_to(session, "add", "backward")
        session.set_grad("x * 2", NEW)
        assert session.tape["x * 2"].grad.tolist() == NEW
        session.resume()
    same(x.grad, 2 * torch.tensor(NEW))

    x = leaf()
    with nt.live(lambda: x.sum().backward()) as session:
        session.set_grad(session.step().op.outputs[0], -3)
        session.resume()
    same(x.grad, torch.full((2, 2), -3.0))


def test_every_parameter_of_the_step_just_done_can_be_edited_and_only_for_that_pass():
    layer = nn.Linear(2, 1)

    def program():
        for _ in range(3):
            layer(torch.ones(4, 2)).sum().backward()

    with nt.live(program) as session:
        for _ in range(2):
            run_to(session, "linear", "backward")
        session.set_grad(layer.weight, 100)
        session.set_grad(layer.bias, 200)
        assert session.tape[layer.bias].grad == 200
        session.resume()
    assert (layer.weight.grad.tolist(), layer.bias.grad.tolist()) == ([[108, 108]], [208])
    assert not layer.weight._backward_hooks
    assert not layer.bias._backward_hooks


def test_autograd_grad_returns_the_edit():
    x = leaf()
    with nt.live(lambda: torch.autograd.grad(x.exp().sum(), x)) as session:
        run_to(session, "exp", "backward")
        session.set_grad(x, NEW)
        session.resume()
    assert (session.result[0].tolist(), x.grad) == (NEW, None)


def test_a_pass_of_another_cell_does_not_use_up_an_edit():
    x = leaf()
    with nt.live(lambda: x.exp().sum().backward()) as session:
        session.step()
        session.set_grad(x, 10)
        x.sum().backward()
        session.resume()
    assert x.grad.tolist() == [[11, 11], [11, 11]]


def test_a_refused_edit_says_why_and_does_no_harm(same):
    def program(x, w):
        ones = torch.ones(2, 2)
        h = x * ones
        y = h * w
        y.sum().backward()
        return y + 1

    x, w = leaf(), leaf()
    with nt.live(program, x, w) as session:
        for _ in range(3):
            session.step()
        refusals = [
            (session.set_value, "y", [1, 2, 3], ValueError, r"`y` has shape \(3,\), but \(2, 2\)"),
            (session.set_value, "y", "1 + 1", TypeError, "must be a tensor, a number"),
            (session.set_value, "h", 0, RuntimeError, "too late to edit `h`.*here `y`"),
            (session.set_value, "why", 0, KeyError, "No value named"),
            (session.set_grad, "ones", 0, RuntimeError, "does not require grad"),
        ]
        for edit, key, new, error, words in refusals:
            with pytest.raises(error, match=words):
                edit(key, new)
        for _ in range(4):
            session.step()
        for key in ("y", "h", "w"):
            with pytest.raises(RuntimeError, match="too late"):
                session.set_grad(key, 0)
        session.step()
        with pytest.raises(RuntimeError, match="too late"):
            session.set_grad("x", 0)
        session.resume()
    same(x.grad, w.detach())
    same(session.result, x * w + 1)
    with pytest.raises(RuntimeError, match="has ended"):
        session.set_value("y", 0)


def test_an_edit_that_a_checkpoint_would_lose_is_refused():
    with nt.live(checkpoint, torch.sin, leaf(), use_reentrant=False) as session:
        run_to(session, "sin", "forward")
        with pytest.raises(RuntimeError, match="checkpoint"):
            session.set_value(session.tape.ops[-1].outputs[0], 0)


def test_the_chain_rule_says_what_was_edited():
    def program(x):
        y = x.tanh()
        (y * y).backward()

    with nt.live(program, torch.tensor(0.5, requires_grad=True)) as session:
        session.step()
        session.set_value("y", 3)
        run_to(session, "mul", "backward")
        session.set_grad("y", -2)
        session.resume()
    tanh, mul = map(session.tape.explain, session.tape.ops)
    assert "y was edited from 0.462 to 3." in str(tanh) and "had been edited to -2" in str(tanh)
    assert "y had been edited to 3 before mul" in str(mul) and "-8 from an edit" in str(mul)
    assert tanh.closed_form and mul.closed_form

"""What `what_if` refuses, and what it says of that which it cannot replay."""

import random
from functools import partial

import pytest
import torch

import nbtensor as nt
from nbtensor.view.replayable import why_no_replay

from .test_what_if import leaf, notes


@pytest.mark.parametrize(
    "ask", [lambda x: x > 0, torch.relu, partial(torch.allclose, torch.ones(()), atol=1.5)]
)
def test_a_branch_that_would_go_the_other_way_is_refused_by_its_line(ask, same):
    x = leaf(2.0)
    with nt.GradientTape() as tape:
        y = x * 3 if ask(x) else x
    same(tape.what_if({"x": 1.5})[y].data, 4.5)
    line = tape.ops[-1].source.line
    with pytest.raises(
        nt.ReplayError, match=rf"line {line} \(`y = x \* 3 if ask\(x\) else x`\) would now go"
    ):
        tape.what_if({"x": -1.0})


def test_a_loop_over_a_tensor_whose_length_changes_is_refused():
    x = leaf([1.0, 2.0])
    with nt.GradientTape() as tape:
        sum(x[x > 0])
    with pytest.raises(nt.ReplayError, match=r"unbind on line.*now gives 1 tensors where it gave 2"):
        tape.what_if({"x": [1.0, -1.0]})


def test_a_live_edit_is_left_out_and_noted(same):
    x = leaf([1.0, 2.0])
    with nt.GradientTape() as tape:
        h = x * x
        h.sum().backward()
    tape[h].kept, tape[h].edited = torch.zeros(2), True
    new = tape.what_if({})
    same(new[h].data, [1.0, 4.0])
    assert "live edit of h" in notes(new) and not new[h].edited


def test_a_function_with_a_state_of_its_own_is_refused_and_leaves_that_state_alone(same):
    calls, generator = torch.zeros(()), torch.Generator()

    class Drifting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * calls.add_(1) + random.random() + torch.rand((), generator=generator)

    with nt.GradientTape() as tape:
        Drifting.apply(leaf(1.0))
    before = random.getstate(), generator.get_state().tolist(), calls._version, calls.item()
    with pytest.raises(nt.ReplayError, match=r"Drifting on line .* gives other numbers"):
        tape.what_if({})
    assert (random.getstate(), generator.get_state().tolist(), calls._version, calls.item()) == before


def test_an_input_that_was_not_kept_is_refused():
    x, big = leaf(1.0), torch.ones(5000)
    with nt.GradientTape(max_bytes=0) as tape:
        (x * big).sum()
    with pytest.raises(nt.ReplayError, match=r"big.*max_bytes"):
        tape.what_if({"x": 2.0})


def test_a_tape_that_ended_in_an_error_replays_up_to_it(same):
    x, index = leaf([1.0, 2.0]), torch.tensor([5])
    with pytest.raises(IndexError), nt.GradientTape() as tape:
        h = x * 2
        h[index]
    new = tape.what_if({"x": 3.0, "index": 7})
    same(new[h].data, [6.0, 6.0])
    assert "index 7 is out of bounds" in new.ops[-1].error
    with pytest.raises(nt.ReplayError, match="would now succeed"):
        tape.what_if({"index": 0})


def test_a_backward_that_failed_fails_again(same):
    x = leaf(1.0)
    with pytest.raises(RuntimeError), nt.GradientTape() as tape:
        y = x.exp()
        y += 1
        (y * y).backward()
    new = tape.what_if({"x": 0.0})
    same(new[y].grad, 4.0)
    assert "inplace operation" in new._read().passes[0].error


def test_an_op_that_now_fails_is_named():
    x, index = leaf([1.0, 2.0]), torch.tensor([1])
    with nt.GradientTape() as tape:
        x[index]
    with pytest.raises(nt.ReplayError, match=r"`x\[index\]`.*out of bounds"):
        tape.what_if({"index": 2})


@pytest.mark.filterwarnings("ignore:Recording stopped")
def test_a_tape_that_stopped_at_max_ops_is_refused():
    x = leaf(2.0)
    with nt.GradientTape(max_ops=1) as tape:
        (x * x * x).backward()
    with pytest.raises(nt.ReplayError, match="max_ops"):
        tape.what_if({"x": 3.0})
    assert "max_ops" in why_no_replay(tape._read())


def test_an_unseen_write_to_a_result_that_was_not_kept_is_refused():
    x, big = leaf(2.0), torch.ones(5000)
    with nt.GradientTape(max_bytes=25_000) as tape:
        h = big * 2
        with tape.stop_recording():
            h += 1
        (h * x).sum()
    with pytest.raises(nt.ReplayError, match="max_bytes"):
        tape.what_if({"x": 3.0})


def test_unwritten_memory_replays_as_zeros_and_is_not_compared(same):
    x, outside = leaf([1.0, 2.0]), torch.full((2,), 7.0)
    with nt.GradientTape() as tape:
        grid = torch.empty(2, 2)
        grid[0] = x
        y = grid[0] * outside.copy_(x.detach())
    empty, first = tape.ops[0].outputs[0], tape[outside].previous
    for value in empty, first:
        value.kept, value.uninitialised = None, value.shape.numel()
    tape[grid].kept, tape[grid].uninitialised = torch.tensor([[1.0, 2.0], [0.0, 0.0]]), 2
    assert why_no_replay(tape._read()) is None
    new = tape.what_if({"x": [3.0, 4.0]})
    same(new[y].data, [9.0, 16.0])
    same(new[grid].data, [[3.0, 4.0], [0.0, 0.0]])
    assert [(new.values[v.index].kept, new.values[v.index].uninitialised) for v in (empty, first)] == [
        (None, 4),
        (None, 2),
    ]

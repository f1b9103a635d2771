"""Each use of a value contributes to its gradient."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nbtensor as nt


def parts(value):
    return sorted((part.op.name, part.positions, part.grad.tolist()) for part in value.contributions)


def test_a_value_used_twice_in_one_op_gets_two_contributions(device):
    x = torch.tensor(3.0, requires_grad=True)
    with nt.GradientTape() as tape:
        (x * x + x).backward()
    assert parts(tape[x]) == [("add", (1,), 1), ("mul", (0,), 3), ("mul", (1,), 3)]


def test_each_contribution_belongs_to_its_own_argument(device):
    x = torch.tensor(2.0, requires_grad=True)
    with nt.GradientTape() as tape:
        (x / x + (x - x)).backward()
    assert parts(tape[x]) == [("div", (0,), 0.5), ("div", (1,), -0.5), ("sub", (0,), 1), ("sub", (1,), -1)]


@pytest.mark.parametrize(
    ("function", "count"),
    [
        pytest.param(F.linear, 2, id="linear"),
        pytest.param(F.linear, 3, id="linear with a bias"),
        pytest.param(torch.addmm, 3, id="addmm"),
        pytest.param(torch.rsub, 2, id="rsub"),
        pytest.param(lambda a, b: torch.einsum("ij,kj->ki", a, b), 2, id="einsum"),
        pytest.param(F.scaled_dot_product_attention, 3, id="attention"),
        pytest.param(lambda a, b: F.kl_div(a, b, reduction="none", log_target=True), 2, id="kl_div"),
        pytest.param(lambda b, a: torch.sub(other=b, input=a), 2, id="keywords"),
    ],
)
def test_contributions_follow_the_arguments_where_torch_reorders_them(function, count, device):
    x, weights = torch.randn(3, 3, requires_grad=True), torch.randn(3, 3)
    copies = [x.detach().clone().requires_grad_() for _ in range(count)]
    expected = torch.autograd.grad((function(*copies) * weights).sum(), copies)
    with nt.GradientTape() as tape:
        (function(*[x] * count) * weights).sum().backward()
    for part in tape[x].contributions:
        torch.testing.assert_close(part.grad, sum(expected[i] for i in part.positions))
    assert sorted(i for part in tape[x].contributions for i in part.positions) == list(range(count))


def test_each_item_of_a_list_argument_contributes(device):
    x = torch.ones(1, requires_grad=True)
    with nt.GradientTape() as tape:
        (torch.cat([x, torch.ones(1), x]) @ torch.tensor([1.0, 2.0, 3.0])).backward()
    assert parts(tape[x]) == [("cat", (0,), [1]), ("cat", (2,), [3])]


def test_a_contribution_is_summed_over_broadcasting(device):
    column, row = torch.ones(2, 1, requires_grad=True), torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    with nt.GradientTape() as tape:
        (column * row).sum().backward()
    assert parts(tape[column]) == [("mul", (0,), [[6], [6]])]
    assert parts(tape[row]) == [("mul", (1,), [2, 2, 2])]


def test_contributions_are_listed_as_they_arrive(device):
    x = torch.tensor(1.0, requires_grad=True)
    with nt.GradientTape() as tape:
        y = x + 0
        (y * 2 + y * 3 + y * 4).backward()
    assert [part.grad.item() for part in tape[y].contributions] == [4, 3, 2]


def test_a_use_that_does_not_reach_the_loss_contributes_nothing(device):
    x = torch.tensor(1.0, requires_grad=True)
    with nt.GradientTape() as tape:
        aside = x * 5
        (x * 2).backward()
    assert parts(tape[x]) == [("mul", (0,), 2)]
    assert (tape[aside].grad, tape[aside].contributions) == (None, [])


def test_a_weight_used_at_each_turn_of_a_loop_gets_a_contribution_from_each(agrees, device):
    def program():
        cell, state = nn.RNNCell(2, 3), torch.zeros(3)
        for x in torch.randn(5, 2):
            state = cell(x, state)
        weight, loss = cell.weight_hh, state.sum()
        return locals()

    assert len(agrees(program)["cell.weight_hh"].contributions) == 5


def test_an_op_made_of_many_nodes_takes_one_backward_step(agrees, device):
    def program():
        attention, x = nn.MultiheadAttention(4, 2), torch.randn(3, 4, requires_grad=True)
        mixed, weights = attention(x, x, x)
        packed, loss = attention.in_proj_weight, mixed.sum() + (weights**2).sum()
        return locals()

    with torch.overrides.BaseTorchFunctionMode():  # under which the attention stays one op
        tape = agrees(program, sums=False)
    assert [step.op for step in tape.steps].count(tape["mixed"].op) == 2
    assert len(tape["attention.in_proj_weight"].contributions) == 1
    torch.testing.assert_close(sum(part.grad for part in tape["x"].contributions), tape["x"].grad)


def test_the_outputs_of_a_recurrent_layer_each_add_up(agrees, device):
    def program():
        lstm, x = nn.LSTM(2, 3, num_layers=2), torch.randn(4, 1, 2, requires_grad=True)
        outputs, (hidden, cell) = lstm(x)
        weight, loss = lstm.weight_hh_l0, outputs.sum() + (hidden * cell).sum()
        return locals()

    agrees(program)


def test_the_outputs_of_a_cell_that_feed_each_other_add_up(agrees, device):
    def program():
        x = torch.randn(1, 2, requires_grad=True)
        hidden, cell = nn.LSTMCell(2, 3)(x)
        loss = (hidden * cell).sum()
        return locals()

    agrees(program)

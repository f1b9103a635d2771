"""The computations behind the viewer's what-if controls."""

import pytest
import torch
from torch import nn

import nbtensor as nt
from nbtensor.api.tape import scenario_of


def test_a_sweep_gives_the_output_with_gaps_where_a_branch_flips_or_it_is_not_finite():
    x, w = torch.tensor(2.0, requires_grad=True), torch.tensor(1.0, requires_grad=True)
    with nt.GradientTape() as tape:
        y = w / x if x > -1 else x
        y.backward(torch.tensor(3.0))
    scenario = scenario_of(tape).changed({tape["w"]: 2.0})
    assert scenario.output.name == "y"
    assert scenario.sweep(tape["x"], [-2.0, -0.5, 0.0, 4.0]) == [None, -4.0, None, 0.5]
    assert (scenario.loss, scenario.slope(tape["x"])) == (1.0, -0.5)


def test_a_sweep_runs_the_passes_that_the_output_depends_on():
    x = torch.tensor(2.0, requires_grad=True)
    with nt.GradientTape() as tape:
        (slope,) = torch.autograd.grad(x**3, x, create_graph=True)
        (slope * slope).backward()
    assert scenario_of(tape).sweep(tape["x"], [1.0, 2.0]) == [9.0, 144.0]


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_sweep_of_an_output_that_is_a_gradient_runs_the_pass_that_gives_it():
    x = torch.tensor(2.0, requires_grad=True)
    with nt.GradientTape() as returned:
        torch.autograd.grad(x**3, x, create_graph=True)[0].backward()
    x.grad = None
    with nt.GradientTape() as accumulated:
        (x**3).backward(create_graph=True)
        torch.autograd.grad(x.grad, x)
    for tape in returned, accumulated:
        assert scenario_of(tape).sweep(tape["x"], [1.0, 3.0]) == [3.0, 27.0]


def test_descent_follows_sgd_on_a_copy(device, same):
    model, data = nn.Linear(3, 1), torch.randn(5, 3)
    with nt.GradientTape() as tape:
        model(data).square().mean().backward()
    scenarios = [scenario_of(tape)]
    for _ in range(3):
        scenarios.append(scenarios[-1].descended(0.125))
    losses = [scenario.loss for scenario in scenarios]

    optimizer = torch.optim.SGD(model.parameters(), 0.125)
    for found in losses[1:]:
        optimizer.step()
        optimizer.zero_grad()
        loss = model(data).square().mean()
        loss.backward()
        assert found == loss.item()
    same(scenarios[-1].changes[tape[model.bias].index], model.bias)
    assert not scenarios[0].changes


def test_without_a_backward_pass_there_is_nothing_to_plot_or_descend_on():
    with nt.GradientTape() as tape:
        x = torch.ones(2) * 2
    scenario = scenario_of(tape)
    assert (scenario.output, scenario.loss, scenario.slope(tape[x])) == (None, None, None)
    with pytest.raises(ValueError, match="no output"):
        scenario.sweep(tape[x], [1.0])
    with pytest.raises(nt.ReplayError, match="nothing to descend on"):
        scenario.descended(0.1)


def test_a_program_that_descends_by_itself_is_not_given_another_step():
    w = torch.tensor(3.0, requires_grad=True)
    optimizer = torch.optim.SGD([w], 0.25)
    with nt.GradientTape() as tape:
        (w * w).backward()
        optimizer.step()
        assert scenario_of(tape).descended(0.25).loss == 1.5**2
        (w * w).backward()
    with pytest.raises(nt.ReplayError, match="updates w itself"):
        scenario_of(tape).descended(0.25)

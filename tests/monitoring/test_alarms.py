"""A monitor names the step and the layer at which a gradient stops being finite."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn

import nbtensor as nt


class Fault(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.active = function, False

    def forward(self, x):
        return self.function(x) if self.active else x + 0


def bad_slope(x):
    return x + (x * 0).sqrt()


def network(function=None):
    layers = [nn.Linear(3, 3), nn.Linear(3, 3), Fault(function), nn.Linear(3, 3), nn.Linear(3, 1)]
    return nn.Sequential(OrderedDict(zip(["first", "second", "fault", "third", "last"], layers, strict=True)))


def alarm(model, loss):
    with pytest.raises(FloatingPointError) as caught, nt.monitor(model, stop_on_nonfinite=True):
        loss().backward()
    return str(caught.value)


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize(
    ("function", "where"),
    [(bad_slope, "backward"), (lambda x: x / 0, "forward"), (lambda x: (x * 0).log(), "forward")],
)
def test_it_stops_before_the_update_and_names_the_layer_at_fault(function, where, by_hand, device):
    model = network(function)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    message = rf"at step 3\. It arose in the {where} pass of layer `fault`.*%%tape"
    with pytest.raises(FloatingPointError, match=message), nt.monitor(model, stop_on_nonfinite=True) as run:
        for step in range(5):
            model.fault.active, before = step == 3, copy.deepcopy(model.state_dict())
            model.zero_grad()
            model(torch.randn(4, 3)).square().sum().backward()
            if by_hand:
                for p in model.parameters():
                    p.data -= 0.01 * p.grad
            else:
                optimizer.step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (run.history["gradient_norm"]["second"] == torch.inf).tolist() == [False, False, False, True]


def test_otherwise_it_warns_once_at_the_users_line_and_carries_on():
    model = network(bad_slope)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with pytest.warns(RuntimeWarning, match="NaN at step 1") as caught, nt.monitor(model) as run:
        for step in range(4):
            model.fault.active = step == 1
            optimizer.zero_grad()
            model(torch.randn(4, 3)).sum().backward()
            optimizer.step()
    assert [warning.filename for warning in caught] == [__file__]
    assert repr(run) == "<Run of 4 steps, NaN gradient at step 1 in layer `fault`>"


def test_it_tells_a_bad_batch_from_a_bad_loss_and_bad_weights():
    model, x = network(), torch.ones(2, 3)
    assert "first layer, `first`, was already" in alarm(model, lambda: model(x * torch.nan).sum())
    model.zero_grad()
    assert "loss was itself not finite" in alarm(model, lambda: (model(x) / 0).sum())
    model.zero_grad()
    model.third.weight.data[0, 0] = torch.nan
    assert "weights of layer `third`" in alarm(model, lambda: model(x).sum())


def test_it_goes_by_the_order_of_use_and_sees_code_between_layers():
    model, x = network(), torch.ones(2, 3)
    message = alarm(model, lambda: model.last(bad_slope(model.first(model.third(x)))).sum())
    assert "backward pass of whatever uses the output of layer `first`." in message
    model.zero_grad()
    message = alarm(model, lambda: model.last(model.first(model.third(x)) / 0).sum())
    assert "between layer `first` and layer `last`" in message


def test_a_mask_of_minus_infinity_is_not_blamed():
    mask = Fault(lambda x: x.masked_fill(torch.tensor([True, False, False]), -torch.inf))
    model = nn.Sequential(nn.Linear(3, 3), mask, nn.Softmax(-1), network(bad_slope))
    mask.active = model[3].fault.active = True
    assert "of layer `3.fault`" in alarm(model, lambda: model(torch.ones(2, 3)).sum())


def test_a_gradient_made_nonfinite_after_backward_is_caught_at_the_optimizer():
    model = network()
    with pytest.raises(FloatingPointError, match=r"step 0\. Layer `third`"), nt.monitor(model, True):
        model(torch.ones(2, 3)).sum().backward()
        model.third.bias.grad.data[0] = torch.inf
        torch.optim.Adam(model.parameters()).step()
    assert model.third.bias.isfinite().all()


def test_a_scaler_that_can_never_recover_is_an_alarm():
    model = network(bad_slope)
    model.fault.active = True
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu")
    with pytest.raises(FloatingPointError, match=r"step 26.*`fault`"), nt.monitor(model, True):
        for _ in range(30):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(2, 3)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()


def test_a_large_model_has_every_gradient_watched_and_the_rest_measured_at_every_tenth_step():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(800, 800), nn.Tanh(), nn.Linear(800, 1))
    optimizer, norms = torch.optim.SGD(model.parameters(), lr=1e-3), []
    with nt.monitor(model) as run, pytest.warns(RuntimeWarning, match="at step 13"):
        for step in range(14):
            optimizer.zero_grad()
            (model(torch.randn(2, 800)).sum() * (torch.nan if step == 13 else 1)).backward()
            norms.append(torch.cat([p.grad.flatten() for p in model[0].parameters()]).norm().item())
            optimizer.step()
    assert list(run.history["gradient_norm"]["0"][:13]) == pytest.approx(norms[:13], rel=1e-3)
    for measure in "update_ratio", "activation_std":
        assert [step for step, number in enumerate(run.history[measure]["0"]) if number > 0] == [0, 10]

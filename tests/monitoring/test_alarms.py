"""A monitor names the step and the layer of a NaN, a spike or a stall, and is quiet on a healthy run."""

import copy
import re
import statistics
from collections import OrderedDict

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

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
    assert [(alarm.step, alarm.kind, alarm.layer) for alarm in run.alarms] == [(1, "nonfinite", "fault")]
    assert repr(run).startswith("<Run of 4 steps, 1 alarm, first at step 1: a gradient became NaN.")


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


@pytest.mark.parametrize("scales", [False, True])
def test_a_nan_written_through_data_is_an_alarm_of_its_own_step(scales):
    model, scaler = network(), torch.amp.GradScaler("cpu", enabled=scales)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with pytest.warns(RuntimeWarning, match="NaN at step 2"), nt.monitor(model) as run:
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(2, 3)).sum()).backward()
            scaler.unscale_(optimizer)
            if step == 2:
                model.third.bias.grad.data[0] = torch.nan
            scaler.step(optimizer)
            scaler.update()
    assert model.third.bias.isnan().any() and not run.history["skipped"].any()
    assert [(alarm.step, alarm.kind, alarm.layer) for alarm in run.alarms] == [(2, "nonfinite", "third")]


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


def test_a_large_models_nan_is_traced_to_its_layer_at_any_step():
    model = nn.Sequential(nn.Linear(800, 800), Fault(lambda x: x / 0), nn.Linear(800, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    with nt.monitor(model) as run, pytest.warns(RuntimeWarning, match="at step 3"):
        for step in range(5):
            optimizer.zero_grad()
            model[1].active = step == 3
            model(torch.randn(2, 800)).sum().backward()
            optimizer.step()
    assert [(alarm.step, alarm.layer) for alarm in run.alarms] == [(3, "1")]


def regress(model, optimizer, steps, spoil=lambda step, y: y, after=lambda: None):
    losses = []
    with nt.monitor(model) as run:
        for step in range(steps):
            model.zero_grad()
            x = torch.randn(32, 3, dtype=model.first.weight.dtype)
            loss = F.mse_loss(model(x), spoil(step, x[:, :1].sin()))
            loss.backward()
            losses.append(loss.item())
            if loss.isfinite():
                optimizer.step()
            after()
    return run, losses


def kinds(run):
    return [(alarm.step, alarm.kind) for alarm in run.alarms]


@pytest.mark.filterwarnings("ignore:A gradient became")
def test_each_bad_batch_that_the_loop_skips_has_its_alarm():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    run, _ = regress(model, optimizer, 9, lambda step, y: y * torch.nan if step in (2, 6) else y)
    assert kinds(run) == [(2, "nonfinite"), (6, "nonfinite")]
    assert run.history["step"].tolist() == list(range(9))


@pytest.mark.filterwarnings("ignore:A gradient became")
def test_a_head_whose_weights_are_nan_raises_no_more_though_the_steps_between_are_healthy():
    model = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)])
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with nt.monitor(model) as run:
        for step in range(8):
            optimizer.zero_grad()
            model[step % 2](torch.full((2, 3), torch.nan if step == 3 else 1.0)).square().sum().backward()
            optimizer.step()
    assert kinds(run) == [(3, "nonfinite")]


def test_a_nan_loss_that_a_scaler_skips_is_an_alarm():
    model = network()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu")
    with nt.monitor(model) as run:
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(model(torch.full((2, 3), torch.nan if step == 2 else 1.0)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert kinds(run) == [(2, "nonfinite")] and "check the batch" in run.alarms[0].message


def test_each_spike_is_one_alarm_that_says_how_high_it_was():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    run, losses = regress(model, optimizer, 80, lambda step, y: y + 4 * (step in (20, 21, 22, 50)))
    assert kinds(run) == [(20, "spike"), (50, "spike")]
    words = re.fullmatch(r"step 20: loss (\d+)× its recent level; `\w+` gradient .*×", run.alarms[0].message)
    assert int(words[1]) == round(losses[20] / statistics.median(losses[:20]))


def test_a_lasting_change_of_level_is_one_alarm_and_a_later_spike_still_shows():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    run, _ = regress(model, optimizer, 90, lambda step, y: y + 5 * (step >= 20) + 50 * (step == 70))
    assert kinds(run) == [(20, "spike"), (70, "spike")]


def test_a_spike_shows_after_the_loss_has_fallen_below_where_it_began():
    model = nn.ParameterDict({"w": torch.tensor(3.0)})
    optimizer = torch.optim.SGD(model.parameters(), 0.005)
    with nt.monitor(model) as run:
        for step in range(121):
            optimizer.zero_grad()
            (model["w"] + 0.05 * torch.randn(64) + 1.5 * (step == 120)).square().mean().backward()
            optimizer.step()
    assert kinds(run) == [(120, "spike")] and run.history["loss"][120] < run.history["loss"][0]


def test_a_spike_of_the_gradient_alone_names_its_layer():
    model, factors = network(), iter([1] * 30 + [1000] + [1] * 5)
    model.second.weight.register_hook(lambda grad: grad * next(factors))
    run, _ = regress(model, torch.optim.Adam(model.parameters(), 1e-4), 36)
    assert [(alarm.step, alarm.kind, alarm.layer) for alarm in run.alarms] == [(30, "spike", "second")]


@pytest.mark.parametrize(
    ("batch", "make"),
    [(1, torch.optim.Adam), (4, lambda ps: torch.optim.SGD(ps, 0.05, 0.9)), (32, torch.optim.RMSprop)],
)
def test_digits_in_small_noisy_batches_give_no_alarm(batch, make):
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)).double()
    optimizer = make(model.parameters())
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 100))
    with nt.monitor(model) as run:
        for rows in torch.randint(len(x), (1000, batch)):
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows] / 16), y[rows]).backward()
            optimizer.step()
            warm_up.step()
    assert run.alarms == []
    assert run.history["loss"][-100:].mean() < 1


@pytest.mark.parametrize("fault", ["No optimiser", "learning rate of `third` is 0", "too small for bfloat16"])
def test_a_layer_that_gets_gradient_and_never_moves_is_one_alarm(fault):
    model = network().to(torch.bfloat16 if "small" in fault else torch.float32)
    groups = [{"params": [p for name, p in model.named_parameters() if "third" not in name]}]
    if fault != "No optimiser":
        groups.append({"params": model.third.parameters(), "lr": 1e-9 * ("small" in fault)})
    run, _ = regress(model, torch.optim.Adam(groups, 0.01), 40)
    assert [(alarm.kind, alarm.layer) for alarm in run.alarms] == [("stalled", "third")]
    assert fault in run.alarms[0].message


def test_a_slow_warm_up_a_frozen_layer_and_a_finished_schedule_are_no_stall():
    model = network()
    model.second.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step < 40) * 2.0 ** (step - 39))
    run, _ = regress(model, optimizer, 60, after=schedule.step)
    assert not run.history["update_ratio"]["first"][:12].any()
    assert run.alarms == []


def test_an_embedding_that_moves_outside_the_sampled_rows_is_no_stall():
    model = nn.Sequential(nn.Embedding(20_000, 16))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with nt.monitor(model) as run:
        for _ in range(15):
            optimizer.zero_grad()
            model(torch.tensor([1, 2])).sum().backward()
            optimizer.step()
    assert run.alarms == []

"""What a monitor measures, against the same numbers taken in plain torch."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import nbtensor as nt
from nbtensor.monitoring.history import MAX_ROWS, History, Row


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


def norm(tensors):
    return torch.cat([tensor.detach().to_dense().flatten() for tensor in tensors]).norm().item()


def gradient_norm(layer):
    return norm(p.grad for p in layer.parameters())


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


class ByHand:
    def __init__(self, parameters):
        self.parameters = list(parameters)

    def zero_grad(self):
        for p in self.parameters:
            if p.grad is not None:
                p.grad.data.zero_()

    def step(self):
        for p in self.parameters:
            p.data -= 0.1 * p.grad


class Subclass(torch.optim.SGD):
    def step(self):
        super().step()


class Two(ByHand):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.both = torch.optim.SGD(self.parameters[:3], 0.1), torch.optim.Adam(self.parameters[3:])

    def step(self):
        for optimizer in self.both:
            optimizer.step()


@pytest.mark.parametrize("batches", [1, 3])
@pytest.mark.parametrize(
    "make",
    [
        lambda ps: torch.optim.SGD(ps, 0.1, foreach=True),
        lambda ps: torch.optim.AdamW(ps, fused=True),
        lambda ps: Subclass(ps, 0.1),
        Two,
        ByHand,
    ],
    ids=["foreach", "fused", "subclass", "two", "by hand"],
)
def test_each_update_is_one_step_with_its_unclipped_gradient(make, batches, device):
    model, other = network(), network()
    norms, ratios, spreads = [], [], []
    with nt.monitor(model) as run:
        optimizer, others = make(model.parameters()), torch.optim.SGD(other.parameters(), 0.1)
        for step in range(4):
            optimizer.zero_grad()
            xs = torch.randn(batches, 16, 4)
            for x in xs:
                model(x).square().sum().backward()
                other(x).sum().backward()
                others.step()
            model(100 * xs[0])
            with torch.no_grad():
                spreads.append(np.mean([model[0](x).std().item() for x in xs]))
            norms.append(gradient_norm(model[2]))
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            old = [p.detach().clone() for p in model[2].parameters()]
            optimizer.step()
            ratios.append(norm(p - q for p, q in zip(model[2].parameters(), old, strict=True)) / norm(old))
            assert run.history["step"].tolist() == list(range(step + 1))
    history = run.history
    assert list(history["gradient_norm"]) == list(history["update_ratio"]) == ["0", "2", "4"]
    close(history["gradient_norm"]["2"], norms)
    close(history["update_ratio"]["2"], ratios)
    close(history["activation_std"]["0"], spreads)


def test_a_closure_is_one_step_however_often_it_runs():
    model, x, norms = network(), torch.randn(16, 4), []
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)

    def closure():
        optimizer.zero_grad()
        loss = (model(x) - x[:, :2]).square().mean()
        loss.backward()
        norms[-1].append(gradient_norm(model[0]))
        return loss

    with nt.monitor(model) as run:
        for _ in range(3):
            norms.append([])
            optimizer.step(closure)
    assert len(norms[0]) > 1
    close(run.history["gradient_norm"]["0"], [first for first, *_ in norms])


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_gradients_may_come_from_autograd_grad(with_optimizer):
    model, norms = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1) if with_optimizer else ByHand(model.parameters())
    with nt.monitor(model) as run:
        for _ in range(3):
            grads = torch.autograd.grad(model(torch.randn(5, 4)).sum(), list(model.parameters()))
            for p, grad in zip(model.parameters(), grads, strict=True):
                p.grad = grad
            norms.append(norm(grads[:2]))
            optimizer.step()
    close(run.history["gradient_norm"]["0"], norms)
    assert all(len(spreads) == 3 for spreads in run.history["activation_std"].values())
    assert np.isfinite(run.history["activation_std"]["0"]).all()


def test_a_critics_steps_are_its_own_updates():
    critic, generator, norms = network(), nn.Linear(3, 4), []
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (critic, generator)]
    with nt.monitor(critic) as run:
        for _ in range(3):
            for optimizer, weight in zip(optimizers, (1, -50), strict=True):
                optimizer.zero_grad()
                (weight * critic(generator(torch.randn(5, 3))).sum()).backward()
                norms.append(gradient_norm(critic[0]))
                optimizer.step()
    close(run.history["gradient_norm"]["0"], norms[::2])


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.hidden, self.head = nn.Conv1d(2, 4, 3), nn.Linear(12, 10), nn.Linear(10, 1)

    def forward(self, x):
        x = F.max_pool1d(F.relu(self.conv(x)), 2).flatten(1)
        return self.head(torch.tanh(self.hidden(x)))


def test_dead_and_saturated_units_are_counted_for_modules_and_functions(device):
    modules, functional = network(), Functional()
    for layer, units in (modules[0], 2), (modules[2], 4), (functional.conv, 3), (functional.hidden, 1):
        nn.init.zeros_(layer.weight)
        layer.bias.data = torch.where(torch.arange(len(layer.bias)) < units, -9.0, 0.5)
    with nt.monitor(nn.ModuleDict({"a": modules, "b": functional})) as run:
        (modules(torch.randn(5, 4)).sum() + functional(torch.randn(5, 2, 8)).sum()).backward()
    shares = {layer: share.item() for layer, share in run.history["dead_or_saturated"].items()}
    assert shares == pytest.approx({"a.0": 0.25, "a.2": 0.5, "b.conv": 0.75, "b.hidden": 0.1})
    assert run.history["dead_or_saturated"]["a.1"] == [0.25]


class SharedRelu(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.left, self.right = nn.Conv1d(2, 4, 3), nn.Linear(12, 5), nn.Linear(12, 5)
        self.relu, self.pool, self.drop = nn.ReLU(), nn.MaxPool1d(2), nn.Dropout(0.1)

    def forward(self, x):
        x = self.relu(self.pool(self.conv(x))).flatten(1)
        left, right = self.left(x), self.right(x)
        return self.relu(self.drop(left)) + self.relu(right)


def test_each_use_of_a_shared_relu_is_named_after_its_layer_and_its_dead_units_are_listed():
    model, dead = SharedRelu(), {"conv": [2], "left": [0, 1, 2, 3, 4], "right": [1, 3]}
    for name, units in dead.items():
        layer = model.get_submodule(name)
        nn.init.zeros_(layer.weight), nn.init.ones_(layer.bias)
        layer.bias.data[units] = -1
    with nt.monitor(model) as run:
        model(torch.randn(16, 2, 8)).sum().backward()
    assert run.dead_units == dead
    shares = {layer: share.item() for layer, share in run.history["dead_or_saturated"].items()}
    assert shares == pytest.approx({"conv": 0.25, "left": 1, "right": 0.4})
    assert "drop" not in run.history["activation_std"]


def test_a_unit_is_dead_only_if_no_micro_batch_turns_it_on():
    model, x = network(), torch.randn(32, 4)
    model[0].bias.data[5] = -99
    expected = (model[0](x) <= 0).all(0)
    with nt.monitor(model) as run:
        for example in x.split(1):
            model(example).sum().backward()
    assert run.dead_units["0"] == expected.nonzero().flatten().tolist()
    close(run.history["dead_or_saturated"]["0"], [expected.float().mean()])


@pytest.mark.parametrize("detach", [False, True])
@pytest.mark.parametrize("critic_steps", [1, 3])
def test_a_gans_turn_is_one_step_with_the_gradients_that_each_optimizer_used(detach, critic_steps):
    model = nn.ModuleDict({"G": nn.Linear(3, 4), "D": nn.Linear(4, 1)})
    optimizers = {name: torch.optim.SGD(part.parameters(), 0.01) for name, part in model.items()}
    norms = {"G": [], "D": []}
    with nt.monitor(model) as run:
        for _ in range(12):
            for name, weight in [("D", 1)] * critic_steps + [("G", -100)]:
                optimizers[name].zero_grad()
                fake = model.G(torch.randn(64, 3))
                (weight * model.D(fake.detach() if detach and name == "D" else fake).mean()).backward()
                norms[name].append(gradient_norm(model[name]))
                optimizers[name].step()
    history = run.history["gradient_norm"]
    close(history["D"], norms["D"])
    close(history["G"][critic_steps - 1 :: critic_steps], norms["G"])
    assert run.alarms == []


def test_a_large_model_is_measured_at_every_step_so_that_no_head_is_missed():
    model = nn.ModuleDict({"a": nn.Linear(512, 1024), "b": nn.Linear(512, 64)})
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with nt.monitor(model) as run:
        for name in "abababab":
            optimizer.zero_grad()
            model[name](torch.randn(2, 512)).square().mean().backward()
            optimizer.step()
    for measure in "update_ratio", "activation_std":
        assert (run.history[measure]["b"] > 0).tolist() == [False, True] * 4


def test_the_loss_is_summed_over_micro_batches_and_the_history_is_a_table():
    model, losses = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with nt.monitor(model) as run:
        for _ in range(3):
            optimizer.zero_grad()
            parts = [model(x).square().mean() / 2 for x in torch.randn(2, 8, 4)]
            parts[0].backward()
            optimizer.step(parts[1].backward)  # as Lightning accumulates
            losses.append(sum(parts).item())
    table = run.to_pandas()
    assert table["step"].tolist() == [0, 1, 2]
    close(table["loss"], losses)
    close(table["gradient_norm/4"][2], gradient_norm(model[4]))


def test_frozen_shared_lazy_sparse_and_parametrized_layers_are_measured():
    model = nn.ModuleDict(
        {
            "table": nn.Embedding(9, 4, sparse=True),
            "frozen": nn.Linear(4, 4).requires_grad_(False),
            "rnn": nn.LSTM(4, 4),
            "lazy": nn.LazyLinear(4),
            "tied": nn.Linear(4, 4),
            "again": nn.Linear(4, 4, bias=False),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        }
    )
    model["again"].weight = model["tied"].weight
    with nt.monitor(model) as run:
        x = torch.tensor([1, 1, 2])
        for layer in model.values():
            x = layer(x)[0] if layer is model["rnn"] else layer(x)
        x.sum().backward()
    assert not model["table"].weight.grad.is_coalesced()
    assert list(run.history["activation_std"]) == list(model)
    norms = run.history["gradient_norm"]
    assert list(norms) == ["table", "rnn", "lazy", "tied", "normed"]
    close([*norms.values()], [[gradient_norm(model[name])] for name in norms])


def test_a_layer_added_in_the_block_joins_the_history():
    model = nn.Sequential(nn.Linear(2, 2))
    with nt.monitor(model) as run:
        for _ in range(2):
            model.zero_grad()
            model(torch.randn(3, 2)).sum().backward()
            model.append(nn.Linear(2, 2))
    close(run.history["gradient_norm"]["1"], [np.nan, gradient_norm(model[1])])


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_a_gradient_whose_square_leaves_float32_keeps_its_norm(size):
    model = nn.Linear(4, 1, bias=False)
    with nt.monitor(model, stop_on_nonfinite=True) as run:
        model(torch.full((4,), size)).backward()
    close(run.history["gradient_norm"]["weight"], [2 * size])


def test_large_layers_are_estimated_closely():
    model, x = nn.Sequential(nn.Linear(768, 768)), torch.randn(96, 768)
    old, output = copy.deepcopy(model), model(x)
    with nt.monitor(model) as run:
        model(x).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    ratio = 0.1 * gradient_norm(model) / norm(old.parameters())
    assert run.history["update_ratio"]["0"][0] == pytest.approx(ratio, rel=0.03)
    assert run.history["activation_std"]["0"][0] == pytest.approx(output.std().item(), rel=0.03)


@pytest.mark.needs("float64")  # torch's `unscale_` does
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale", [False, True])
def test_a_grad_scalers_norms_are_unscaled_and_its_skips_are_no_alarm(fused, unscale, device):
    model, norms = network(), []
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**127, backoff_factor=2.0**-50)
    with nt.monitor(model, stop_on_nonfinite=True) as run:
        for _ in range(3):
            optimizer.zero_grad()
            x, plain = torch.randn(64, 4), copy.deepcopy(model)
            (plain(x).sum() / 2).backward()
            norms.append(gradient_norm(plain[4]))
            (scaler.scale(model(x).sum()) / 2).backward()
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    assert run.history["skipped"].tolist() == [1, 0, 0]
    close(run.history["gradient_norm"]["4"], [np.nan, *norms[1:]])
    assert (run.history["update_ratio"]["4"] > 0).tolist() == [False, True, True]


def test_a_long_history_is_thinned_and_keeps_every_layers_spike():
    history, steps = History(), 5 * MAX_ROWS + 3
    history.types = {"a": "", "b": ""}
    spikes = {"a": 777, "b": 778}
    for step in range(steps):
        row = Row(step, skipped=step % 100 == 0)
        row.numbers["gradient_norm"] = {layer: 9.0 if step == at else 1.0 for layer, at in spikes.items()}
        history.append(row)
    arrays = history.arrays()
    assert len(arrays["step"]) <= MAX_ROWS
    assert arrays["step"][-1] + history.span >= steps
    assert arrays["skipped"].sum() == len(range(0, steps, 100))
    for layer, at in spikes.items():
        (first,) = arrays["step"][arrays["gradient_norm"][layer] == 9]
        assert first <= at < first + history.span


def test_what_is_not_a_model_is_refused():
    with pytest.raises(TypeError, match=r"must be an nn\.Module, not generator"):
        nt.monitor(network().parameters())
    with pytest.raises(TypeError, match="True or False, not SGD"):
        nt.monitor(network(), torch.optim.SGD(network().parameters()))
    with nt.monitor(network()) as run, pytest.raises(RuntimeError, match="already running"), run:
        pass


@pytest.mark.parametrize("transposed", [False, True])
def test_an_update_of_a_few_rows_or_columns_of_a_large_layer_is_measured(transposed):
    model = nn.Linear(4096, 256, bias=False) if transposed else nn.Embedding(4096, 256)
    optimizer, ratios = torch.optim.SGD(model.parameters(), 1.0), []
    with nt.monitor(model) as run:
        for ids in torch.randint(4096, (5, 8)):
            old = model.weight.detach().clone()
            optimizer.zero_grad()
            model(nn.functional.one_hot(ids, 4096).float() if transposed else ids).square().sum().backward()
            optimizer.step()
            ratios.append(((model.weight - old).norm() / old.norm()).item())
    assert run.history["update_ratio"]["weight"] == pytest.approx(ratios, rel=0.2)


def test_each_update_by_hand_of_a_few_rows_is_a_step():
    model = nn.Embedding(20_000, 64)
    with nt.monitor(model) as run:
        for ids in torch.randint(20_000, (6, 2)):
            model.weight.data -= torch.autograd.grad(model(ids).square().mean(), model.weight)[0]
    assert run.history["step"].tolist() == list(range(6))


def test_one_outlying_example_counts_in_a_large_outputs_spread():
    model, x = nn.Sequential(nn.Linear(64, 512)), torch.randn(2000, 64)
    x[7] *= 1000
    with nt.monitor(model) as run:
        (output := model(x)).mean().backward()
    assert run.history["activation_std"]["0"][0] == pytest.approx(output.std().item(), rel=1e-3)

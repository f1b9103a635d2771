"""Shares, against per-example and per-term gradients from plain torch."""

import copy
import math
import random
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nbtensor as nt

BATCH, LENGTH, WIDTH = 5, 3, 4


def flat_gradient(loss, parameters):
    # A reentrant checkpoint refuses `autograd.grad`.
    for parameter in parameters:
        parameter.grad = None
    loss.backward(retain_graph=True)
    grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
    for parameter in parameters:
        parameter.grad = None
    return torch.cat([grad.flatten() for grad in grads])


def projected(losses, parameters):
    each = torch.stack([flat_gradient(loss, parameters) for loss in losses])
    return each @ F.normalize(each.sum(0), dim=0)


def close(actual, expected, tolerance=1e-8):
    actual, expected = (torch.as_tensor(item, dtype=torch.float64) for item in (actual, expected))
    assert_close(actual, expected, atol=tolerance, rtol=tolerance)


class Apply(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner or nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.function(self.inner, x)


def attend(layer, x):
    heads = layer(x).view(len(x), LENGTH, 2, 2).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads.tanh(), heads, is_causal=True)
    return mixed.transpose(1, 2).reshape(x.shape)


def write_to_a_view(layer, x):
    y = layer(x)
    y[:, 0].mul_(x[:, 1])
    y += x
    return y.relu_()


def gate(layer, x):
    a, b = layer(x).chunk(2, -1)
    return torch.cat([a * b.sigmoid(), b], -1)


@nt.custom_gradient
def straight_through(x):
    return x.round(), lambda upstream: upstream


def dropping():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.3), nn.Tanh())


LAYERS = {
    "residual": lambda: Apply(lambda layer, x: x + layer(x).tanh()),
    "dropout": dropping,
    "layer norm": lambda: nn.Sequential(nn.LayerNorm(WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.SiLU()),
    "batch norm": lambda: Apply(lambda norm, x: norm(x.mT).mT, nn.BatchNorm1d(WIDTH)),
    "handwritten batch norm": lambda: Apply(lambda layer, x: layer((x - x.mean(0)) / x.std(0))),
    "fused attention": lambda: Apply(attend),
    "encoder": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True),
    "lstm": lambda: Apply(lambda lstm, x: lstm(x)[0], nn.LSTM(WIDTH, WIDTH, 2, batch_first=True)),
    "gru": lambda: Apply(lambda gru, x: gru(x)[0], nn.GRU(WIDTH, WIDTH, batch_first=True)),
    "checkpoint": lambda: Apply(lambda inner, x: checkpoint(inner, x, use_reentrant=False), dropping()),
    "reentrant": lambda: Apply(lambda inner, x: checkpoint(inner, x, use_reentrant=True), dropping()),
    "in place": lambda: Apply(write_to_a_view),
    "several outputs": lambda: Apply(gate),
    "tied": lambda: Apply(lambda layer, x: layer(layer(x).sin())),
    "custom": lambda: Apply(lambda layer, x: straight_through(3 * layer(x))),
    "item": lambda: Apply(lambda layer, x: layer(x) / x.abs().max().item()),
    "cdist": lambda: Apply(lambda layer, x: torch.cdist(layer(x), layer.weight)),
    "infinite slope": lambda: Apply(lambda layer, x: layer(x).relu().sqrt() + x),
}


def hold_against_torch(kinds, seed, dtype=torch.float64, context=nullcontext, tolerance=1e-8):
    torch.manual_seed(seed)
    layers = [nn.Linear(2, WIDTH), *(LAYERS[kind]() for kind in kinds), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(LENGTH * WIDTH, 3)).to(dtype)
    x, labels = torch.randn(BATCH, LENGTH, 2, dtype=dtype), torch.randint(3, (BATCH,))

    def forward(model):
        torch.manual_seed(seed)
        with context():
            logits = model(x)
            errors = F.cross_entropy(logits, labels, reduction="none")
            sizes = logits.square().sum(1)
        fit, size, decay = errors.mean(), sizes.mean(), model[0].weight.square().sum()
        loss = fit + 0.3 * size + decay / 50
        return loss, [fit, 0.3 * size, decay / 50], [*((errors + 0.3 * sizes) / BATCH), decay / 50]

    twin = copy.deepcopy(model)
    _, terms, examples = forward(twin)
    parameters = list(twin.parameters())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.5)
    with nt.GradientTape() as tape:
        forward(model)[0].backward()
        optimizer.step()
    state, random_state, table = copy.deepcopy(model.state_dict()), torch.get_rng_state(), str(tape)
    grads = [parameter.grad.clone() for parameter in model.parameters()]

    why = tape.why()
    close(why.total, torch.cat([grad.flatten() for grad in grads]).norm(), max(tolerance, 1e-6))
    close(why.through("loss"), why.total, tolerance)
    close(why.elements("logits").sum(), why.through("logits"), tolerance)
    assert [term.name for term in why.terms] == ["fit", "size", "decay"]
    found = [term.share for term in why.terms], [term.norm for term in why.terms], why.agreement
    assert why.paths(2) and why.layers()

    assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert_close([parameter.grad for parameter in model.parameters()], grads, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random_state) and str(tape) == table
    each = torch.stack([flat_gradient(term, parameters) for term in terms])
    close(why.examples, projected(examples, parameters)[:-1], tolerance)
    close(found[0], projected(terms, parameters), tolerance)
    close(found[1], each.norm(dim=1), tolerance)
    close(found[2], F.normalize(each) @ F.normalize(each).T, tolerance)


@pytest.mark.parametrize("kind", LAYERS)
def test_shares_are_those_of_plain_torch(kind):
    hold_against_torch([kind], 0)


@pytest.mark.parametrize("seed", range(12))
def test_shares_of_random_models_are_those_of_plain_torch(seed):
    hold_against_torch(random.Random(seed).choices(list(LAYERS), k=3), seed)


@pytest.mark.parametrize("kind", ["lstm", "fused attention", "batch norm"])
def test_single_precision_has_kernels_of_its_own(kind):
    hold_against_torch([kind], 0, torch.float32, tolerance=1e-4)


def test_shares_under_autocast():
    hold_against_torch(["tied", "fused attention"], 0, torch.float32, lambda: torch.autocast("cpu"), 0.02)


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return nn.Linear(3, 2).double()


@pytest.fixture
def x():
    return torch.randn(6, 3, generator=torch.Generator().manual_seed(1)).double()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_micro_batches_count_together_since_the_gradient_was_last_zeroed(layer, x, set_to_none):
    expected = projected(layer(x).square().sum(1), list(layer.parameters()))
    with nt.GradientTape() as tape:
        layer(x + 1).sum().backward()
        layer.zero_grad(set_to_none)
        for part in x[:2], x[2:]:
            loss = layer(part).square().sum()
            (loss / 2).backward()
    why = tape.why(layer)
    close(why.examples, expected / 2)
    assert [(term.name, pytest.approx(term.share)) for term in why.terms] == [("loss", why.total)]
    assert len(tape.why(layer, pass_index=1).examples) == 2


def test_a_step_between_two_blocks_starts_the_gradient_afresh(layer, x):
    tape, optimizer = nt.GradientTape(), torch.optim.SGD(layer.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.step()
        optimizer.zero_grad()
        with tape:
            layer(x).square().sum().backward()
    close(tape.why(layer.weight).total, layer.weight.grad.norm())


def test_the_last_of_several_training_steps_is_explained(layer, x):
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01, momentum=0.9)
    with nt.GradientTape() as tape:
        for _ in range(3):
            before = copy.deepcopy(layer)
            optimizer.zero_grad()
            layer(x).square().sum().backward()
            optimizer.step()
    close(tape.why().examples, projected(before(x).square().sum(1), list(before.parameters())))


def test_a_selection_counts_for_the_examples_that_it_came_from(layer, x):
    picked = torch.tensor([4, 1, 4])
    expected = projected(layer(x).square().sum(1) * torch.bincount(picked, minlength=6), [layer.weight])
    with nt.GradientTape() as tape:
        layer(x)[picked].square().sum().backward()
    close(tape.why(layer.weight).examples, expected)


def test_time_major_and_sparse_batches():
    torch.manual_seed(0)
    embed, lstm = nn.Embedding(9, 3, sparse=True).double(), nn.LSTM(3, 2).double()
    ids = torch.randint(9, (4, 5))
    expected = projected(lstm(embed(ids))[0].square().sum((0, 2)), [embed.weight])
    with nt.GradientTape() as tape:
        lstm(embed(ids))[0].square().sum().backward()
    close(tape.why(embed).examples, expected)


def test_a_second_derivative_in_the_loss():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(1, 5), nn.Tanh(), nn.Linear(5, 1)).double()
    t = torch.linspace(0, 1, 7).double()[:, None].requires_grad_()

    def residuals():
        u = net(t)
        (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), t, create_graph=True)
        return (curvature + u).square()

    expected = projected(residuals()[:, 0], list(net.parameters()))
    with nt.GradientTape() as tape:
        residuals().sum().backward()
    why = tape.why(net)
    close(why.examples, expected)
    close(why.through("curvature") + why.flows.edges[tape["u"].index, tape.ops[-3].index], why.total)


def test_the_table_of_layers_shows_which_loss_reaches_which_network(x):
    torch.manual_seed(0)
    generator, critic = nn.Linear(3, 3).double(), nn.Linear(3, 1).double()
    optimizer = torch.optim.SGD(critic.parameters(), lr=0.1)
    with nt.GradientTape() as tape:
        fake = generator(x)
        critic_loss = F.softplus(critic(fake.detach())).mean()
        critic_loss.backward()
        first = torch.cat([p.grad.flatten() for p in critic.parameters()])
        optimizer.step()
        generator_loss = F.softplus(-critic(fake)).mean()
        generator_loss.backward()
    second = torch.cat([p.grad.flatten() for p in critic.parameters()]) - first
    rows = {row.pop("layer"): list(row.values()) for row in tape.why().layers()}
    own = torch.cat([p.grad.flatten() for p in generator.parameters()]).norm().item()
    assert rows["generator"] == [None, pytest.approx(own), None]
    close(rows["critic"], [first.norm(), second.norm(), F.cosine_similarity(first, second, dim=0)])


def test_terms_are_named_by_their_variables(layer, x):
    def names(loss_of):
        with nt.GradientTape() as tape:
            loss_of(layer(x)).backward()
        why = tape.why()
        close(sum(term.share for term in why.terms), why.total)
        return [term.name for term in why.terms]

    def running(y):
        fit, size = y.sum(), y.square().sum()
        kl = -0.5 * y.exp().sum()
        loss = 0
        loss += 2 * fit
        loss += size
        loss = loss - kl
        return loss / 4

    def nested(y):
        left, right, fit = y[0].sum(), y[1].exp().sum(), y.square().mean()
        boundary = left + right
        return fit + 3 * boundary

    def for_each_example(y):
        policy, value, entropy = y[:, 0].exp(), y[:, 1].square(), y.sin().sum(1)
        return (policy + 0.5 * value - 0.01 * entropy).mean()

    def stacked(y):
        a, b = y.exp().sum(), y.sin().sum()
        return torch.stack([a, b]).mean()

    def used_twice(y):
        a, b = y.exp().sum(), y.sin().sum()
        loss = a + b
        square = loss**2
        return loss + square

    assert names(running) == ["fit", "size", "kl"]
    assert names(nested) == ["fit", "boundary"]
    assert names(for_each_example) == ["policy", "value", "entropy"]
    assert names(stacked) == ["a", "b"]
    assert names(used_twice) == ["loss", "square"]


def test_paths_through_tensors_have_their_exact_shares(x):
    torch.manual_seed(0)
    first, second, start = (torch.randn(3, 3).double().requires_grad_() for _ in range(3))

    def run(through_first=None, through_second=None):
        def add(h, branch, through):
            return (
                h + branch if through is None else (h.detach() + branch if through else h + branch.detach())
            )

        h = x @ start
        one = (h @ first).tanh()
        h = add(h, one, through_first)
        two = (h @ second).tanh()
        return add(h, two, through_second).square().sum()

    ways = [(a, b) for a in (False, True) for b in (False, True)]
    expected = dict(zip(ways, projected([run(*way) for way in ways], [start]).tolist(), strict=True))
    with nt.GradientTape() as tape:
        run().backward()
    paths = tape.why(start).paths(10)
    found = {(tape["one"] in path.values, tape["two"] in path.values): path.share for path in paths}
    assert len(paths) == 4 and found == pytest.approx(expected)
    assert [abs(path.share) for path in paths] == sorted(map(abs, found.values()), reverse=True)


def test_the_heaviest_of_very_many_paths_are_found():
    start = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    with nt.GradientTape() as tape:
        h = start
        for gain in [3.0, -0.25] * 20 + [0.8]:
            h = h + gain * h
        h.backward()
    close([path.share / 3.0**20 for path in tape.why(start).paths(2)], [1, 0.8])


def test_elements_past_the_room_for_them_take_another_sweep(layer, x, monkeypatch):
    monkeypatch.setattr("nbtensor.why.flows._MAX_ELEMENTS", 0)
    with nt.GradientTape() as tape:
        layer(x).square().sum().backward()
    why, grad = tape.why(layer.weight), layer.weight.grad
    assert not why.flows.elements
    close(why.elements(layer.weight), grad.square() / grad.norm())
    close(why.elements(x), torch.zeros(6, 3))


def test_a_value_inside_the_graph_and_a_complex_leaf():
    z = torch.tensor([1 + 2j, 3 - 1j], dtype=torch.complex128, requires_grad=True)
    with nt.GradientTape() as tape:
        square = z * z
        size = square.abs()
        (size * size).sum().backward()
    close(tape.why(z).through("square"), z.grad.norm())
    close(tape.why("size", 1).total, 20)
    close(tape.why("size", 1).through("square"), 0)


def test_the_tape_of_a_what_if_explains_its_own_numbers():
    w = torch.tensor(2.0, requires_grad=True)
    with nt.GradientTape() as tape:
        h = 3 * w
        (h * h).backward()
    assert tape.what_if({"h": 5.0}).why("w").through("h") == 30


def test_the_example_that_made_a_gradient_nan_is_the_one_whose_share_is_not_finite(x):
    layer = nn.Linear(3, 2, bias=False).double()
    x[4] = 0
    with nt.GradientTape() as tape:
        layer(x).square().sum(1).sqrt().sum().backward()
    why = tape.why()
    assert math.isnan(why.total) and why.examples.isfinite().tolist() == [True] * 4 + [False, True]
    assert "Example 4 gives NaN" in str(why)


def test_a_batch_axis_that_no_op_reveals_can_be_declared():
    w, x = torch.tensor(2.0, requires_grad=True), torch.tensor([1.0, 2.0, 3.0])
    with nt.GradientTape() as tape:
        (w * x).square().sum().backward()
    assert tape.why().examples.tolist() == [] and "tape.label" in tape.why().notes[0]
    tape.label(x, "batch")
    assert tape.why().examples.tolist() == [4, 16, 36]

import torch
import torch.nn.functional as F
from torch import nn, randint, randn

from . import fault, mlp

zero, vanishing, exploding = fault("zero-gradient"), fault("vanishing"), fault("exploding")


@zero
def hidden_relus_all_dead():
    first, second = nn.Linear(4, 8), nn.Linear(8, 1)
    nn.init.constant_(first.bias, -10)
    hidden = F.relu(first(randn(6, 4)))  # culprit
    F.mse_loss(second(hidden), randn(6, 1)).backward()


@zero
def log_std_starts_outside_its_clamp():
    mean, log_std = nn.Linear(3, 2), nn.Parameter(torch.full((2,), 3.0))
    bounded = log_std.clamp(-20, 2)  # culprit
    policy = torch.distributions.Normal(mean(randn(6, 3)), bounded.exp())
    (-policy.log_prob(randn(6, 2)).mean()).backward()


@zero
def binary_weights_without_straight_through():
    w, head = nn.Parameter(randn(4, 5)), nn.Linear(5, 2)
    binary = torch.sign(w)  # culprit
    F.cross_entropy(head(randn(6, 4) @ binary), randint(2, (6,))).backward()


@zero
def raw_prices_saturate_tanh():
    first, second = nn.Linear(1, 4), nn.Linear(4, 1)
    hidden = torch.tanh(first(1e5 + 1e4 * torch.rand(6, 1)))  # culprit
    F.mse_loss(second(hidden), randn(6, 1)).backward()


@zero
def softmax_over_a_single_output():
    p = F.softmax(mlp(4, 8, 1)(randn(6, 4)), dim=1)  # culprit
    F.mse_loss(p, torch.rand(6, 1)).backward()


@zero
def quantised_with_floor():
    encoder, decoder, x = mlp(4, 3), mlp(3, 4), randn(6, 4)
    code = torch.floor(encoder(x) * 16) / 16  # culprit
    F.mse_loss(decoder(code), x).backward()


@zero
def pixels_clamped_on_the_wrong_scale():
    image = nn.Parameter(50 + 200 * torch.rand(1, 1, 5, 5))
    shown = image.clamp(0, 1)  # culprit
    F.mse_loss(F.avg_pool2d(shown, 2), torch.rand(1, 1, 2, 2)).backward()


@zero
def saturated_sigmoid_before_bce():
    w = nn.Parameter(torch.ones(3))
    p = torch.sigmoid((100 + torch.rand(6, 3)) @ w)  # culprit
    F.binary_cross_entropy(p, randint(2, (6,)).float()).backward()


@zero
def relu6_above_its_ceiling():
    layer = nn.Linear(2, 1)
    nn.init.ones_(layer.weight)
    out = F.relu6(layer(20 + torch.rand(6, 2)))  # culprit
    F.mse_loss(out, torch.rand(6, 1)).backward()


@zero
def cross_entropy_over_one_class():
    logits = mlp(4, 8, 1)(randn(6, 4))
    F.cross_entropy(logits, torch.zeros(6, dtype=torch.long)).backward()  # culprit


@zero
def floor_division_into_bins():
    age = 40 * mlp(4, 1)(randn(6, 4))
    decade = torch.div(age, 10, rounding_mode="floor")  # culprit
    F.l1_loss(decade, torch.ones(6, 1)).backward()


@zero
def sigmoid_far_in_its_lower_tail():
    layer = nn.Linear(2, 1)
    nn.init.constant_(layer.weight, -1)
    p = torch.sigmoid(layer(25 + torch.rand(6, 2)))  # culprit
    F.mse_loss(p, torch.ones(6, 1)).backward()


@vanishing
def first_token_of_a_long_recurrence():
    embed, cell, head = nn.Linear(3, 8), nn.RNNCell(2, 8), nn.Linear(8, 2)
    state = embed(randn(4, 3))
    for x in randn(50, 4, 2):
        state = cell(x, state)  # culprit
    F.cross_entropy(head(state), randint(2, (4,))).backward()


@vanishing
def deep_sequential_of_sigmoids():
    model = mlp(*[8] * 14, 2, activation=nn.Sigmoid)
    logits = model(randn(6, 8))  # culprit
    F.cross_entropy(logits, randint(2, (6,))).backward()


@vanishing
def weights_initialised_too_small():
    weights, h = [(0.01 * randn(16, 16)).requires_grad_() for _ in range(10)], randn(6, 16)
    for w in weights:
        h = torch.tanh(h @ w)  # culprit
    F.mse_loss(h, randn(6, 16)).backward()


@vanishing
def deep_plain_convolutions():
    layers, h = [nn.Conv1d(4, 4, 3, padding=1) for _ in range(30)], randn(2, 4, 8)
    for layer in layers:
        h = layer(h)  # culprit
        h = F.leaky_relu(h)  # culprit
    F.mse_loss(h, randn(2, 4, 8)).backward()


@vanishing
def likelihood_as_a_product():
    p = nn.Linear(4, 1)(randn(60, 4)).sigmoid()
    likelihood = p.prod()  # culprit
    (-likelihood).backward()


@vanishing
def damped_simulation_forgets_its_start():
    start = nn.Parameter(randn(3))
    state = start
    for push in randn(60, 3):
        state = 0.6 * state + push  # culprit
    state.square().sum().backward()


@vanishing
def recurrence_with_shared_weights_and_a_learned_start():
    w, start = nn.Parameter(0.1 * randn(8, 8)), nn.Parameter(randn(8))
    h = start
    for x in randn(40, 8):
        mixed = h @ w + x  # culprit
        h = torch.sigmoid(mixed)  # culprit
    h.sum().backward()


@exploding
def weights_initialised_too_large():
    weights, h = [randn(32, 32, requires_grad=True) for _ in range(12)], randn(6, 32)
    for w in weights:
        h = torch.relu(h @ w)  # culprit
    F.cross_entropy(h, randint(32, (6,))).backward()


@exploding
def linear_recurrence_above_one():
    a, h = nn.Parameter(1.5 * torch.eye(4)), randn(4)
    for x in randn(45, 4):
        h = a @ h + x  # culprit
    h.abs().mean().backward()


@exploding
def logistic_map():
    r, x = nn.Parameter(torch.tensor(3.9)), torch.tensor(0.3)
    for _ in range(60):
        x = r * x * (1 - x)  # culprit
    ((x - 0.5) ** 2).backward()


@exploding
def division_by_a_tiny_spread():
    out = nn.Linear(3, 1, bias=False)(1e-10 * randn(6, 3) + 0.0)
    shift = nn.Parameter(torch.zeros(6, 1))
    scaled = (out + shift) / out.detach().std()  # culprit
    F.mse_loss(scaled, randn(6, 1)).backward()


@exploding
def rnn_cell_with_a_large_recurrent_matrix():
    cell, h = nn.RNNCell(2, 32), torch.zeros(3, 32)
    nn.init.normal_(cell.weight_hh, std=1.0)
    for x in randn(50, 3, 2):
        h = cell(x, h)  # culprit
    F.mse_loss(h, randn(3, 32)).backward()


@exploding
def sine_layers_with_a_high_frequency():
    layers, h = [nn.Linear(16, 16) for _ in range(8)], randn(6, 16)
    for layer in layers:
        h = torch.sin(30 * layer(h))  # culprit
    F.mse_loss(h, randn(6, 16)).backward()


@exploding
def log_of_a_tiny_probability():
    p = nn.Parameter(torch.tensor([1e-12, 0.5]))
    surprise = -torch.log(p)  # culprit
    surprise.mean().backward()


@exploding
def clipped_after_it_exploded():
    w, h = nn.Parameter(randn(32, 32)), randn(32)
    for _ in range(60):
        h = torch.tanh(w @ h)  # culprit
    h.square().mean().backward()
    nn.utils.clip_grad_norm_([w], 1.0)

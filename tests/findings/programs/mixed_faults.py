"""Faults that hide behind, or look like, another kind."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, randint, randn

from . import Model, fault, mlp
from .losses import function


@fault("cut")
def blend_weight_read_with_item():
    def forward(self, x):
        share = self.blend.item()  # culprit
        return share * self.left(x) + (1 - share) * self.right(x)

    model = Model(forward, blend=nn.Parameter(torch.tensor(0.5)), left=mlp(4, 1), right=mlp(4, 1))
    F.mse_loss(model(randn(6, 4)), randn(6, 1)).backward()


@fault("cut")
def window_length_cast_with_int():
    def forward(self, x):
        length = int(self.width)  # culprit
        return self.head(x[:, -length:].mean(1, keepdim=True))

    model = Model(forward, width=nn.Parameter(torch.tensor(3.0)), head=nn.Linear(1, 1))
    F.mse_loss(model(randn(6, 8)), randn(6, 1)).backward()


@fault("cut")
def penalty_computed_on_dot_data():
    model = mlp(4, 8, 1)
    penalty = sum(p.data.abs().sum() for p in model.parameters())  # culprit
    (F.mse_loss(model(randn(6, 4)), randn(6, 1)) + 0.01 * penalty).backward()


@fault("cut")
def kl_term_computed_in_numpy():
    mean, log_var, x = nn.Linear(4, 2), nn.Linear(4, 2), randn(6, 4)
    spread = log_var(x).detach().numpy()  # culprit
    kl = float(np.mean(np.exp(spread) - spread))
    (F.mse_loss(nn.Linear(2, 4)(mean(x)), x) + kl).backward()


@fault("cut")
def gradient_penalty_without_create_graph():
    net, t = mlp(1, 8, 1), torch.rand(6, 1, requires_grad=True)
    (du,) = torch.autograd.grad(net(t).sum(), t)  # culprit
    ((du - t.detach().cos()).square().mean() + net(torch.zeros(1)).square().sum()).backward()


@fault("cut")
def state_detached_at_every_turn():
    def forward(self, source, target):
        _, state = self.encoder(source)
        for x in target:
            state = state.detach()  # culprit
            out, state = self.decoder(x[None], state)
        return out

    model = Model(forward, encoder=nn.GRU(3, 4), decoder=nn.GRU(3, 4))
    model(randn(5, 2, 3), randn(3, 2, 3)).square().mean().backward()


@fault("cut")
def gate_made_one_hot():
    def forward(self, x):
        choice = self.gate(x).argmax(1)  # culprit
        return (F.one_hot(choice, 2) * self.experts(x)).sum(1)

    model = Model(forward, gate=nn.Linear(4, 2), experts=nn.Linear(4, 2))
    F.mse_loss(model(randn(6, 4)), randn(6)).backward()


@fault("cut", raises=True)
def image_cast_to_bytes():
    generator, judge = mlp(3, 8, 4), mlp(4, 2).requires_grad_(False)
    pixels = (255 * generator(randn(6, 3)).sigmoid()).to(torch.uint8)  # culprit
    F.cross_entropy(judge(pixels / 255), randint(2, (6,))).backward()


@fault("cut", raises=True)
def perceptual_features_under_no_grad():
    generator, features = mlp(3, 4), mlp(4, 6).eval().requires_grad_(False)
    image = generator(randn(6, 3))
    with torch.no_grad():  # culprit
        made = features(image)  # culprit
    F.mse_loss(made, features(randn(6, 4))).backward()


@fault("cut")
def prediction_detached_in_place_of_the_target():
    online, lagging, bias = mlp(4, 8, 1), mlp(4, 8, 1), nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.Adam([bias, *online.parameters()])
    value = online(randn(6, 4)).detach()  # culprit
    F.mse_loss(value + bias, 1 + 0.9 * lagging(randn(6, 4))).backward()
    optimizer.step()


@fault("cut")
def learned_threshold_in_a_comparison():
    threshold, layer = nn.Parameter(torch.tensor(0.1)), nn.Linear(4, 3)
    h = layer(randn(6, 4))
    keep = h.abs() > threshold  # culprit
    F.mse_loss(torch.where(keep, h, 0), randn(6, 3)).backward()


@fault("cut")
def first_order_inner_loop_on_detached_weights():
    w, head = nn.Parameter(randn(4, 1)), nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([w, head], lr=0.1)
    (slope,) = torch.autograd.grad((randn(5, 4) @ w).square().mean(), w)
    fast = (w - 0.1 * slope).detach()  # culprit
    (head * (randn(5, 4) @ fast)).square().mean().backward()
    optimizer.step()


@fault("cut")
def frequency_given_to_a_factory():
    top, gain = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.tensor(1.0))
    phase = torch.linspace(0, top.item(), 9)  # culprit
    F.mse_loss(gain * phase.sin(), randn(9)).backward()


@fault("unused")
def head_for_a_flag_that_is_off():
    def forward(self, x):
        h = self.trunk(x)
        return self.extra(h) if h.dim() > 2 else self.head(h)

    model = Model(forward, trunk=mlp(4, 4), head=mlp(4, 2), extra=mlp(4, 2))
    logits = model(randn(6, 4))  # culprit
    F.cross_entropy(logits, logits.argmax(1)).backward()


@fault("unused")
def last_layer_of_a_list_skipped_beside_max_pooling():
    def forward(self, x):
        for layer in self.layers[:2]:
            x = layer(x).relu()
        return x.max(1).values

    model = Model(forward, layers=nn.ModuleList(nn.Linear(4, 4) for _ in range(3)))
    out = model(randn(3, 5, 4))  # culprit
    F.mse_loss(out, randn(3, 4)).backward()


@fault("unused")
def bias_left_out_of_a_layer_by_hand():
    parts = {"weight": nn.Parameter(randn(2, 4)), "bias": nn.Parameter(torch.zeros(2))}
    model = Model(lambda self, x: F.linear(x, self.weight), **parts)
    model.bias.data.uniform_(-0.1, 0.1)
    out = model(randn(6, 4))  # culprit
    out.square().mean().backward()


@fault("zero-gradient")
def ratio_outside_its_clip_with_no_min():
    log_p = mlp(4, 3)(randn(6, 4)).log_softmax(1)[:, 0]
    clipped = (log_p + 5).exp().clamp(0.8, 1.2)  # culprit
    (-(clipped * randn(6)).mean()).backward()


@fault("zero-gradient")
def probability_clamped_when_confidently_wrong():
    p = torch.sigmoid(nn.Parameter(torch.full((4,), -14.0)))
    safe = p.clamp(min=1e-4)  # culprit
    (-safe.log().mean()).backward()


@fault("zero-gradient")
def sharp_softmax_over_learned_choices():
    scores = nn.Parameter(randn(4))
    weights = torch.softmax(scores / 1e-4, 0)  # culprit
    F.mse_loss(randn(6, 4) @ weights, randn(6)).backward()


@fault("zero-gradient")
def relus_die_after_one_large_step():
    model, x = mlp(3, 4, 1, activation=nn.ReLU), torch.rand(8, 3)
    nn.init.ones_(model[0].weight), nn.init.ones_(model[2].weight)
    model[2].requires_grad_(False)
    optimizer = torch.optim.SGD(model[0].parameters(), lr=5.0)
    for _ in range(3):
        optimizer.zero_grad()
        out = model(x)  # culprit
        F.mse_loss(out, x[:, :1]).backward()
        optimizer.step()


@fault("zero-gradient")
def hard_threshold_then_a_clamp():
    score = nn.Linear(4, 1)(randn(6, 4))
    step = (torch.sign(score) + 1) / 2  # culprit
    F.binary_cross_entropy(step.clamp(0.01, 0.99), torch.ones(6, 1)).backward()  # culprit


@fault("zero-gradient")
def gaussian_bump_far_from_the_data():
    centre = nn.Parameter(torch.tensor(40.0))
    bump = torch.exp(-((randn(8) - centre) ** 2))  # culprit
    F.mse_loss(bump, torch.rand(8)).backward()


@fault("zero-gradient")
def abs_of_a_weight_that_starts_at_zero():
    rate = nn.Parameter(torch.zeros(3))
    positive = rate.abs()  # culprit
    F.mse_loss(torch.rand(6, 3) @ positive, torch.ones(6)).backward()


@fault("vanishing")
def embedding_behind_eight_sigmoids():
    h = nn.Embedding(9, 12)(randint(9, (16,)))
    for layer in [nn.Linear(12, 12) for _ in range(8)]:
        h = layer(h).sigmoid()  # culprit
    F.mse_loss(h.sum(1), randn(16)).backward()


@fault("vanishing")
def encoder_before_a_fused_rnn():
    start = nn.Linear(3, 8)(randn(1, 4, 3))
    out, _ = nn.RNN(2, 8)(randn(60, 4, 2), start)  # culprit
    F.mse_loss(out[-1], randn(4, 8)).backward()


@fault("exploding")
def fused_rnn_with_large_weights():
    rnn = nn.RNN(2, 32)
    nn.init.normal_(rnn.weight_hh_l0, std=1.0)
    out, _ = rnn(randn(60, 3, 2))  # culprit
    F.mse_loss(out[-1], randn(3, 32)).backward()


@fault("exploding")
def unstable_euler_steps():
    k, x = nn.Parameter(torch.tensor(30.0)), torch.tensor(1.0)
    for _ in range(25):
        slope = -k * x  # culprit
        x = x + 0.1 * slope  # culprit
    x.abs().backward()


@fault("exploding")
def residual_stream_without_a_norm():
    h = randn(4, 16)
    for w in [nn.Parameter(0.5 * randn(16, 16)) for _ in range(24)]:
        h = h + h @ w  # culprit
    F.mse_loss(h, randn(4, 16)).backward()


@fault("nan-forward")
def norm_of_a_padded_row():
    e = nn.Embedding(5, 3, padding_idx=0)(torch.tensor([0, 1, 2]))
    unit = e / e.norm(dim=1, keepdim=True)  # culprit
    (unit @ unit.T).sum().backward()


@fault("nan-forward")
def mask_made_by_multiplying_with_infinity():
    scores, allowed = nn.Linear(4, 3)(randn(2, 4)), torch.tensor([1.0, 1, 0])
    penalty = (1 - allowed) * -torch.inf  # culprit
    (scores + penalty).softmax(1)[:, 0].sum().backward()


@fault("nan-forward")
def ctc_target_longer_than_its_input():
    log_p = nn.Linear(4, 5)(randn(3, 1, 4)).log_softmax(2)
    F.ctc_loss(log_p, torch.tensor([[1, 2, 3, 4]]), [3], [4]).backward()  # culprit


@fault("nan-forward")
def log_of_zero_under_a_harmless_mask():
    scores = nn.Linear(4, 3)(randn(2, 4)).masked_fill(torch.tensor([False, False, True]), -torch.inf)
    p = scores.softmax(1)
    log_p = p.log()  # culprit
    (p * log_p).sum().backward()


@fault("nan-backward")
def learned_exponent_on_a_zero_base():
    gamma, gain = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.tensor(1.0))
    toned = (gain * torch.tensor([0.0, 0.3, 1.0])) ** gamma  # culprit
    F.mse_loss(toned, torch.rand(3)).backward()


@fault("nan-backward")
def nanmean_over_missing_inputs():
    x = torch.tensor([[1.0, 2.0], [float("nan"), 1.0]])
    out = nn.Linear(2, 1)(x)  # culprit
    out.nanmean().backward()


@fault("inplace", raises=True)
def positions_advanced_with_plus_equals():
    k, x = nn.Parameter(torch.tensor(2.0)), torch.ones(3)
    for _ in range(3):
        force = -k * x
        x += 0.1 * force  # culprit
    x.sum().backward()


@fault("inplace")
def batch_buffer_refilled_through_dot_data():
    x = torch.ones(5, 4)
    y = nn.Linear(4, 1)(x)
    x.data.copy_(randn(5, 4))  # culprit
    y.sum().backward()


@fault("inplace")
def weight_replaced_through_dot_data_before_backward():
    w, v = nn.Parameter(randn(3)), nn.Parameter(randn(3))
    loss = (w * v).sum()
    w.data = w.data.clamp(-0.1, 0.1)  # culprit
    loss.backward()


@fault("stale-grad")
def critic_never_cleared():
    generator, critic = mlp(3, 4), mlp(4, 1)
    g, d = (torch.optim.SGD(net.parameters(), lr=0.1) for net in (generator, critic))
    for _ in range(2):
        critic(generator(randn(5, 3)).detach()).mean().backward()  # culprit
        d.step()
        g.zero_grad()
        (-critic(generator(randn(5, 3))).mean()).backward()  # culprit
        g.step()


@fault("broadcast")
def done_mask_as_a_column_inside_the_target():
    q, done = mlp(4, 3), randint(2, (6,)).float().unsqueeze(1)
    future = q(randn(6, 4)).max(1).values.detach()
    target = torch.rand(6, 1) + 0.9 * (1 - done) * future  # culprit
    F.mse_loss(q(randn(6, 4))[:, :1], target).backward()


@fault("broadcast")
def gathered_values_against_flat_targets():
    taken = mlp(4, 3)(randn(6, 4))[torch.arange(6), randint(3, (6,))].view(-1, 1)
    error = taken - randn(6)  # culprit
    error.square().mean().backward()


@fault("broadcast")
def error_reshaped_on_its_own_line():
    estimate, y = mlp(4, 1)(randn(6, 4)).squeeze(), randn(6)
    ((estimate - y.view(-1, 1)) ** 2).mean().backward()  # culprit


@fault("broadcast")
def sequence_errors_with_a_trailing_axis():
    gap = mlp(4, 1)(randn(5, 5, 4)) - randn(5, 5)  # culprit
    gap.abs().sum(1).mean().backward()


@fault("broadcast")
def huber_by_hand():
    gap = mlp(4, 1)(randn(6, 4)) - randn(6)  # culprit
    torch.where(gap.abs() < 1, 0.5 * gap**2, gap.abs() - 0.5).mean().backward()


@fault("double-softmax")
def distillation_softens_probabilities():
    p = mlp(4, 3)(randn(6, 4)).softmax(1)  # culprit
    soft = F.log_softmax(p / 2, 1)  # culprit
    F.kl_div(soft, randn(6, 3).softmax(1), reduction="batchmean").backward()  # culprit


@fault("double-softmax")
def sigmoid_maps_pooled_before_the_loss():
    p = nn.Conv2d(1, 2, 1)(randn(3, 1, 4, 4)).sigmoid()  # culprit
    F.binary_cross_entropy_with_logits(p.mean((2, 3)), torch.ones(3, 2)).backward()  # culprit


@fault("double-softmax")
def probabilities_clamped_first():
    p = mlp(4, 3)(randn(6, 4)).softmax(1)  # culprit
    F.cross_entropy(p.clamp(1e-2, 1 - 1e-2) + 1e-4, randint(3, (6,))).backward()  # culprit


@fault("wrong-custom-gradient")
def swish_missing_a_term():
    swish = function(lambda x: x * x.sigmoid(), lambda g, x: g * x.sigmoid())
    mlp(3, 1)(swish.apply(nn.Linear(4, 3)(randn(5, 4)))).sum().backward()  # culprit


@fault("wrong-custom-gradient")
def leaky_slope_on_the_wrong_side():
    leaky = function(lambda x: F.leaky_relu(x, 0.1), lambda g, x: torch.where(x > 0, 0.1 * g, g))
    leaky.apply(nn.Linear(4, 3)(randn(5, 4))).square().sum().backward()  # culprit


@fault("wrong-custom-gradient")
def cumulative_sum_not_reversed():
    running = function(lambda x: x.cumsum(0), lambda g, x: g.cumsum(0))
    running.apply(randn(5, requires_grad=True)).square().sum().backward()  # culprit


@fault("non-leaf")
def update_skips_the_scaled_weight():
    weights = [randn(3, requires_grad=True) / 3**0.5, torch.zeros(1, requires_grad=True)]  # culprit
    (randn(5, 3) @ weights[0] + weights[1]).square().mean().backward()
    with torch.no_grad():
        for w in weights:
            if w.grad is not None:
                w -= 0.1 * w.grad

import torch
import torch.nn.functional as F
from torch import nn, randint, randn

import nbtensor as nt

from . import Model, healthy, mlp
from .losses import function


@healthy
def causal_attention_with_a_key_bias():
    x, q, k, v = randn(2, 5, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
    scores = q(x) @ k(x).mT + torch.full((5, 5), -torch.inf).triu(1)
    (scores.softmax(-1) @ v(x)).square().mean().backward()


@healthy
def transformer_with_padding():
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    padding = torch.tensor([[False, False, True], [False] * 3])
    mask = model.generate_square_subsequent_mask(4)
    out = model(randn(2, 3, 8), randn(2, 4, 8), tgt_mask=mask, src_key_padding_mask=padding)
    F.cross_entropy(out.flatten(0, 1), randint(8, (8,))).backward()


@healthy
def attention_over_a_single_token():
    x, q, k, v = randn(2, 1, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
    out = (q(x) @ k(x).mT).softmax(-1) @ v(x)
    out.square().mean().backward()


@healthy
def illegal_moves_masked():
    logits = mlp(4, 3)(randn(6, 4)) + torch.tensor([1.0, 0.0, 1.0]).log()
    policy = torch.distributions.Categorical(logits=logits)
    (-policy.log_prob(policy.sample()).mean() - 0.01 * policy.entropy().mean()).backward()


@healthy
def contrastive_loss_without_its_diagonal():
    z = F.normalize(mlp(4, 3)(randn(6, 4)))
    similarity = (z @ z.T / 0.1).fill_diagonal_(-torch.inf)
    F.cross_entropy(similarity, torch.arange(6).roll(3)).backward()


@healthy
def nearest_neighbour_with_infinite_self_distance():
    z = mlp(4, 3)(randn(6, 4))
    squared = (z[:, None] - z).square().sum(-1) + torch.diag(torch.full((6,), torch.inf))
    squared.min(1).values.sqrt().mean().backward()


@healthy
def missing_targets_masked_first():
    target = torch.tensor([1.0, float("nan"), 2.0])
    known = ~target.isnan()
    F.mse_loss(mlp(4, 1)(randn(3, 4))[known, 0], target[known]).backward()


@healthy
def where_on_both_sides():
    x = torch.tensor([0.0, 1.0, 2.0], requires_grad=True)
    safe = torch.where(x == 0, 1.0, x)
    torch.where(x == 0, 1.0, safe.sin() / safe).sum().backward()


@healthy
def nan_only_in_a_metric():
    logits, y = mlp(4, 3)(randn(6, 4)), randint(2, (6,))
    F.cross_entropy(logits, y).backward()
    print(logits[y == 2].mean().item(), (torch.zeros(()) / (y == 2).sum()).item())


@healthy
def infinite_degree_replaced():
    scale = torch.tensor([2.0, 0.0, 1.0]).pow(-0.5)
    scale[scale.isinf()] = 0
    (scale[:, None] * torch.ones(3, 3) * scale @ mlp(4, 2)(randn(3, 4))).square().mean().backward()


@healthy
def best_loss_starts_at_infinity():
    loss = mlp(4, 1)(randn(6, 4)).square().mean()
    loss.backward()
    print(torch.minimum(torch.tensor(torch.inf), loss.detach()))


@healthy
def adapter_that_starts_at_zero():
    base, x = nn.Linear(4, 4).requires_grad_(False), randn(6, 4)
    down, up = nn.Parameter(randn(4, 2)), nn.Parameter(torch.zeros(2, 4))
    F.mse_loss(base(x) + x @ down @ up, randn(6, 4)).backward()


@healthy
def residual_gate_that_starts_at_zero():
    x, gate = nn.Linear(4, 4)(randn(6, 4)), nn.Parameter(torch.zeros(()))
    (x + gate * mlp(4, 8, 4, activation=nn.ReLU)(x)).square().mean().backward()


@healthy
def layer_scale_that_starts_tiny():
    x = nn.Linear(4, 4)(randn(6, 4))
    for _ in range(4):
        x = x + nn.Parameter(torch.full((4,), 1e-6)) * mlp(4, 8, 4, activation=nn.GELU)(x)
    x.square().mean().backward()


@healthy
def bias_before_batch_norm():
    model = nn.Sequential(
        nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(12, 2)
    )
    F.cross_entropy(model(randn(4, 1, 4, 4)), randint(2, (4,))).backward()


@healthy
def penalty_that_is_not_active():
    w = nn.Parameter(0.1 * randn(4))
    ((randn(6, 4) @ w).square().mean() + F.relu(w.norm() - 5)).backward()


@healthy
def loss_term_weighted_by_zero_at_first():
    h = mlp(4, 4)(randn(6, 4))
    (mlp(4, 1)(h).square().mean() + 0.0 * mlp(4, 1)(h).abs().mean()).backward()


@healthy
def already_at_the_minimum():
    w = torch.ones(3, requires_grad=True)
    (w - 1).square().sum().backward()


@healthy
def confident_and_right():
    w = nn.Parameter(40 * torch.eye(3))
    F.cross_entropy(torch.eye(3) @ w, torch.arange(3)).backward()


@healthy
def margins_all_met():
    embed, x = nn.Linear(4, 3), randn(6, 4)
    F.triplet_margin_loss(embed(x), embed(x + 0.01), embed(x + 50), margin=0.2).backward()


@healthy
def gradient_at_a_first_step_from_zero_state():
    cell = nn.LSTMCell(3, 4)
    cell(randn(2, 3))[0].square().mean().backward()


@healthy
def long_recurrence_that_forgets():
    cell, embed, state = nn.GRUCell(3, 8), nn.Embedding(9, 3), None
    for token in randint(9, (80, 2)):
        state = cell(embed(token), state)
    F.cross_entropy(nn.Linear(8, 2)(state), randint(2, (2,))).backward()


@healthy
def deep_residual_stack():
    x = randn(4, 8)
    for _ in range(30):
        x = x + mlp(8, 8, 8, activation=nn.GELU)(F.layer_norm(x, (8,)))
    F.cross_entropy(x, randint(8, (4,))).backward()


@healthy
def a_few_sigmoid_layers():
    F.cross_entropy(mlp(8, 8, 8, 8, 8, 2, activation=nn.Sigmoid)(randn(6, 8)), randint(2, (6,))).backward()


@healthy
def prices_in_raw_units():
    area = 200 * torch.rand(50, 1)
    F.mse_loss(nn.Linear(1, 1)(area), 3000 * area, reduction="sum").backward()


@healthy
def loss_in_tiny_units():
    (1e-9 * mlp(4, 8, 1)(randn(6, 4))).square().mean().backward()


@healthy
def spring_simulation():
    k, x, v = nn.Parameter(torch.tensor(2.0)), torch.tensor(1.0), torch.tensor(0.0)
    for _ in range(100):
        v = v - 0.05 * k * x
        x = x + 0.05 * v
    x.square().backward()


@healthy
def pairwise_ranking():
    score, grade = mlp(4, 1)(randn(6, 4)), randint(3, (6,))
    better = (grade[:, None] > grade).float()
    (better * F.softplus(score.squeeze(1) - score)).mean().backward()


@healthy
def positives_against_negatives():
    score = mlp(4, 1)
    positive, negative = score(randn(6, 4)).squeeze(1), score(randn(6, 4)).squeeze(1)
    F.relu(1 - positive[:, None] + negative[None, :]).mean().backward()


@healthy
def positives_as_a_column_against_flat_negatives():
    w = nn.Parameter(randn(4))
    positive, negative = randn(6, 4) @ w, randn(6, 4) @ w
    F.softplus(negative - positive.unsqueeze(1)).mean().backward()


@healthy
def squared_distances_by_expansion():
    a, b = mlp(4, 3)(randn(6, 4)), randn(6, 3)
    squared = a.square().sum(1, keepdim=True) + b.square().sum(1) - 2 * a @ b.T
    (-torch.exp(-squared).mean()).backward()


@healthy
def rank_one_fit():
    u, v = randn(5, 1, requires_grad=True), randn(5, requires_grad=True)
    F.mse_loss(u * v, randn(5, 5)).backward()


@healthy
def batch_as_large_as_the_width():
    x, centres = randn(5, 1), nn.Parameter(randn(5))
    basis = torch.exp(-((x - centres) ** 2))
    F.mse_loss(basis @ nn.Parameter(randn(5)), randn(5)).backward()


@healthy
def mixture_density_with_as_many_parts_as_samples():
    y, means = randn(4, 1), nn.Parameter(randn(4))
    (-(-0.5 * (y - means) ** 2).logsumexp(1).mean()).backward()


@healthy
def quantile_regression():
    estimate, truth = mlp(4, 5)(randn(4)), randn(5)
    gap, levels = truth.unsqueeze(1) - estimate, torch.linspace(0.1, 0.9, 5)
    (gap * (levels - (gap < 0).float())).mean().backward()


@healthy
def sinkhorn_with_square_costs():
    cost = torch.cdist(mlp(4, 2)(randn(5, 4)), randn(5, 2))
    kernel, v = (-cost).exp(), torch.ones(5)
    for _ in range(3):
        u = 1 / (kernel @ v)
        v = 1 / (kernel.T @ u)
    (u[:, None] * v * kernel * cost).sum().backward()


@healthy
def log_softmax_before_cross_entropy():
    F.cross_entropy(mlp(4, 3)(randn(6, 4)).log_softmax(1), randint(3, (6,))).backward()


@healthy
def log_of_probabilities_as_logits():
    F.cross_entropy((mlp(4, 3)(randn(6, 4)).softmax(1) + 1e-9).log(), randint(3, (6,))).backward()


@healthy
def logits_mixed_by_a_softmax_gate():
    x = randn(6, 4)
    logits = (mlp(4, 2)(x).softmax(1)[..., None] * mlp(4, 6)(x).view(6, 2, 3)).sum(1)
    F.cross_entropy(logits, randint(3, (6,))).backward()


@healthy
def probabilities_for_losses_that_take_them():
    logits = mlp(4, 3)(randn(6, 4))
    dice = (logits.softmax(1) * torch.rand(6, 3)).mean()
    (
        F.binary_cross_entropy(logits.sigmoid(), torch.rand(6, 3))
        + F.cross_entropy(logits, randint(3, (6,)))
        - dice
    ).backward()


@healthy
def attention_over_sigmoid_scores():
    x = randn(5, 4)
    (mlp(4, 1)(x).sigmoid().softmax(0) * x).sum(0).square().sum().backward()


@healthy
def writes_that_nothing_needs():
    x = randn(6, 4)
    h = nn.Linear(4, 4)(x)
    h += x
    h[:, 0] = 0
    F.relu(h, inplace=True).square().sum().backward()


@healthy
def weights_pruned_through_dot_data_before_forward():
    layer = nn.Linear(4, 2)
    for x in randn(2, 6, 4):
        layer.weight.data *= randint(2, (2, 4))
        layer(x).square().mean().backward()


@healthy
def binary_connect_restores_weights_after_backward():
    model = mlp(4, 4, 2)
    kept = model[2].weight.data.clone()
    model[2].weight.data = kept.sign()
    model(randn(6, 4)).square().mean().backward()
    model[2].weight.data.copy_(kept)


@healthy
def straight_through_by_dot_data():
    code = mlp(4, 3)(randn(6, 4))
    hard = code.clone()
    hard.data = code.data.round()
    mlp(3, 1)(hard).square().mean().backward()


@healthy
def batch_norm_and_spectral_norm_called_twice():
    critic = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4), nn.Linear(4, 1))
    (critic(randn(6, 4)).square().mean() + critic(randn(6, 4)).abs().mean()).backward()


@healthy
def parametrised_weights():
    parametrizations = nn.utils.parametrizations
    layers = [wrap(nn.Linear(4, 4)) for wrap in (parametrizations.weight_norm, parametrizations.orthogonal)]
    F.mse_loss(nn.Sequential(*layers)(randn(6, 4)), randn(6, 4)).backward()


@healthy
def checkpointed_blocks():
    from torch.utils.checkpoint import checkpoint

    x = nn.Linear(4, 4)(randn(6, 4))
    for reentrant in (True, False):
        x = checkpoint(mlp(4, 8, 4), x, use_reentrant=reentrant)
    x.square().mean().backward()


@healthy
def layer_dropped_at_random():
    def forward(self, x):
        for block in self.blocks:
            if torch.rand(()) < 0.5:
                x = x + block(x)
        return self.out(x)

    model = Model(forward, blocks=nn.ModuleList(mlp(4, 4) for _ in range(6)), out=mlp(4, 1))
    model(randn(6, 4)).square().mean().backward()


@healthy
def deliberate_custom_backwards():
    x = mlp(4, 6)(randn(5, 4))
    for deliberate in (
        function(torch.round, lambda g, x: g),
        function(torch.sign, lambda g, x: g * (x.abs() <= 1)),
        function(torch.clone, lambda g, x: -0.3 * g),
        function(torch.clone, lambda g, x: g.clamp(-0.01, 0.01)),
        function(torch.relu, lambda g, x: g * (x > 0) * (g > 0)),
    ):
        F.mse_loss(deliberate.apply(3 * x), randn(5, 6)).backward(retain_graph=True)


@healthy
def surrogate_gradient_of_a_spike():
    spike = function(lambda x: (x > 0).float(), lambda g, x: g / (1 + 10 * x.abs()) ** 2)
    F.mse_loss(spike.apply(mlp(4, 6)(randn(5, 4))), torch.rand(5, 6)).backward()


@healthy
def correct_custom_functions_with_kinks_and_steep_slopes():
    x = torch.tensor([0.0, 1e-3, -2.0, 9.0], requires_grad=True)
    for right in (
        function(torch.relu, lambda g, x: g * (x > 0)),
        function(torch.abs, lambda g, x: g * x.sign()),
        function(torch.exp, lambda g, x: g * x.exp()),
        function(lambda x: (50 * x.float()).sin(), lambda g, x: 50 * g * (50 * x).cos()),
    ):
        right.apply(x).mean().backward()


@healthy
def custom_dropout():
    class Drop(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mask = 2.0 * (torch.rand_like(x) > 0.5)
            return x * ctx.mask

        @staticmethod
        def backward(ctx, upstream):
            return upstream * ctx.mask

    Drop.apply(mlp(4, 6)(randn(5, 4))).square().mean().backward()


@healthy
def overridden_gradient():
    with nt.override_gradient({"round": lambda upstream, x: upstream * x.cos(), "tanh": lambda g, x: 0 * g}):
        out = mlp(4, 4, 2)(randn(6, 4)).round()
    F.mse_loss(out, randn(6, 2)).backward()


@healthy
def hook_that_freezes_a_layer():
    hidden = mlp(4, 4)(randn(6, 4))
    hidden.register_hook(torch.zeros_like)
    mlp(4, 1)(hidden).square().mean().backward()


@healthy
def sparse_and_complex_parameters():
    embed, phase = nn.Embedding(9, 4, sparse=True, padding_idx=0), nn.Parameter(randn(3, dtype=torch.cfloat))
    (torch.fft.rfft(embed(randint(9, (5,)))) * phase).abs().mean().backward()


@healthy
def jacobian_and_hessian():
    net, x = mlp(3, 4, 2, activation=nn.ReLU), randn(3)
    torch.autograd.functional.jacobian(net, x)
    torch.autograd.functional.hessian(lambda x: net(x).sum(), x)


@healthy
def saliency_of_one_output():
    model = Model(lambda self, x: (self.label(x), self.box(x)), label=mlp(4, 3), box=mlp(4, 4))
    x = randn(1, 4, requires_grad=True)
    logits, _ = model.eval()(x)
    torch.autograd.grad(logits[0, logits.argmax()], x)

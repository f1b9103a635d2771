import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, randint, randn

from . import fault, mlp

broadcast, softmax = fault("broadcast"), fault("double-softmax")
custom = fault("wrong-custom-gradient")


def function(forward, backward):
    """An `autograd.Function` whose backward is `backward(upstream, *inputs)`."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, upstream):
            return backward(upstream, *ctx.saved_tensors)

    return Custom


@broadcast
def column_against_flat_targets():
    estimate = mlp(4, 8, 1)(randn(6, 4))
    nn.MSELoss()(estimate, randn(6)).backward()  # culprit


@broadcast
def squared_error_by_hand():
    w, x = randn(3, requires_grad=True), randn(8, 3)
    gap = x @ w - x.sum(1, keepdim=True)  # culprit
    gap.pow(2).mean().sqrt().backward()


@broadcast
def td_target_from_flat_rewards():
    critic, reward = mlp(4, 1), torch.rand(6)
    with torch.no_grad():
        target = reward + 0.99 * critic(randn(6, 4))  # culprit
    F.smooth_l1_loss(critic(randn(6, 4)), target).backward()


@broadcast
def sample_weights_as_a_column():
    each = F.cross_entropy(mlp(4, 3)(randn(6, 4)), randint(3, (6,)), reduction="none")
    weighted = each * torch.rand(6, 1)  # culprit
    weighted.sum().backward()


@broadcast
def cross_entropy_by_hand_with_flat_labels():
    p, y = mlp(4, 1)(randn(6, 4)).sigmoid(), randint(2, (6,)).float()
    hit = y * p.log()  # culprit
    miss = (1 - y) * (1 - p).log()  # culprit
    (-(hit + miss).mean()).backward()


@broadcast
def ppo_ratio_against_stored_columns():
    log_p = torch.distributions.Categorical(logits=mlp(4, 3)(randn(6, 4))).log_prob(randint(3, (6,)))
    ratio = (log_p - -torch.rand(6, 1)).exp()  # culprit
    edge = randn(6)
    (-torch.min(ratio * edge, ratio.clamp(0.8, 1.2) * edge).mean()).backward()


@broadcast
def pinn_residual_against_a_flat_source():
    t = torch.linspace(0, 1, 7)
    column = t[:, None].clone().requires_grad_()
    (du,) = torch.autograd.grad(mlp(1, 8, 1)(column).sum(), column, create_graph=True)
    residual = du - torch.cos(t)  # culprit
    residual.square().mean().backward()


@broadcast
def item_bias_left_as_a_column():
    users, items, bias, ids = nn.Embedding(9, 3), nn.Embedding(9, 3), nn.Embedding(9, 1), randint(9, (6,))
    rating = (users(ids) * items(ids)).sum(1) + bias(ids)  # culprit
    (rating - torch.rand(6)).abs().mean().backward()


@broadcast
def targets_unsqueezed_and_outputs_squeezed():
    estimate, truth = mlp(4, 1)(randn(6, 4)).squeeze(), randn(6).unsqueeze(1)
    F.l1_loss(estimate, truth).backward()  # culprit


@broadcast
def normal_log_prob_of_flat_targets():
    mean = mlp(4, 1)(randn(6, 4))
    log_p = torch.distributions.Normal(mean, 1.0).log_prob(randn(6))  # culprit
    (-log_p.mean()).backward()


@softmax
def softmax_as_the_last_layer():
    p = nn.Sequential(nn.Linear(4, 3), nn.Softmax(1))(randn(6, 4))  # culprit
    F.cross_entropy(p, randint(3, (6,)), label_smoothing=0.1).backward()  # culprit


@softmax
def sigmoid_before_bce_with_logits():
    p = mlp(4, 1)(randn(6, 4)).sigmoid()  # culprit
    nn.BCEWithLogitsLoss()(p.squeeze(1), torch.ones(6)).backward()  # culprit


@softmax
def token_probabilities_reshaped():
    p = nn.Linear(4, 7)(randn(2, 5, 4)).softmax(-1)  # culprit
    F.cross_entropy(p[:, :-1].reshape(-1, 7), randint(7, (8,))).backward()  # culprit


@softmax
def ensemble_of_probabilities():
    x = randn(6, 4)
    p = torch.stack([mlp(4, 3)(x).softmax(1) for _ in range(2)]).mean(0)  # culprit
    F.cross_entropy(p, randint(3, (6,))).backward()  # culprit


@softmax
def policy_probabilities_given_as_logits():
    p = mlp(4, 3)(randn(6, 4)).softmax(1)  # culprit
    policy = torch.distributions.Categorical(logits=p)  # culprit
    (-(policy.log_prob(randint(3, (6,))) * randn(6)).mean()).backward()


@softmax
def log_softmax_of_probabilities():
    p = mlp(4, 3)(randn(6, 4)).softmax(1)  # culprit
    log_p = F.log_softmax(p, 1)  # culprit
    F.nll_loss(log_p, randint(3, (6,))).backward()  # culprit


@softmax
def softmax_by_hand_before_cross_entropy():
    raised = mlp(4, 3)(randn(6, 4)).exp()
    p = raised / raised.sum(1, keepdim=True)  # culprit
    F.cross_entropy(p, randint(3, (6,))).backward()  # culprit


@softmax
def pixel_probabilities_upsampled():
    p = nn.Conv2d(1, 3, 1)(randn(2, 1, 3, 3)).softmax(1)  # culprit
    F.cross_entropy(F.interpolate(p, scale_factor=2), randint(3, (2, 6, 6))).backward()  # culprit


@custom
def square_without_its_factor_of_two():
    square = function(lambda x: x**2, lambda g, x: g * x)
    square.apply(nn.Linear(4, 3)(randn(5, 4))).mean().backward()  # culprit


@custom
def gradients_returned_in_the_wrong_order():
    product = function(torch.mul, lambda g, a, b: (g * a, g * b))
    product.apply(randn(4, requires_grad=True), randn(4, requires_grad=True)).sum().backward()  # culprit


@custom
def transpose_forgotten_on_square_weights():
    linear = function(torch.mm, lambda g, x, w: (g @ w, x.T @ g))
    out = linear.apply(nn.Linear(2, 3)(randn(5, 2)), randn(3, 3, requires_grad=True))  # culprit
    out.square().sum().backward()


@custom
def sigmoid_slope_from_the_input():
    sigmoid = function(torch.sigmoid, lambda g, x: g * x * (1 - x))
    F.mse_loss(sigmoid.apply(nn.Linear(4, 3)(randn(5, 4))), torch.rand(5, 3)).backward()  # culprit


@custom
def loss_forgets_to_divide_by_the_batch():
    error = function(lambda y, t: (y - t).square().mean(), lambda g, y, t: (2 * g * (y - t), None))
    error.apply(nn.Linear(4, 1)(randn(5, 4)), randn(5, 1)).backward()  # culprit


@custom
def softmax_with_only_its_diagonal():
    soft = function(lambda x: x.softmax(1), lambda g, x: g * x.softmax(1) * (1 - x.softmax(1)))
    p = soft.apply(nn.Linear(4, 3)(randn(5, 4)))  # culprit
    F.nll_loss(p.log(), randint(3, (5,))).backward()


@custom
def cosine_with_the_wrong_sign():
    cosine = function(lambda x: torch.from_numpy(np.cos(x.detach().numpy())), lambda g, x: g * x.sin())
    cosine.apply(randn(4, requires_grad=True)).sum().backward()  # culprit


@custom
def none_for_a_learned_argument():
    scaled = function(lambda x, beta: x * beta.exp(), lambda g, x, beta: (g * beta.exp(), None))
    scaled.apply(randn(4, requires_grad=True), nn.Parameter(randn(4))).sum().backward()  # culprit


@custom
def upstream_ignored_under_a_plain_sum():
    cube = function(lambda x: x**3, lambda g, x: 3 * x**2)
    cube.apply(randn(4, requires_grad=True)).mean().backward()  # culprit

import copy

import torch
import torch.nn.functional as F
from torch import nn, randint, randn

from . import Model, healthy, mlp
from .healthy_training import step
from .losses import function


@healthy
def frozen_backbone_under_no_grad():
    def forward(self, x):
        with torch.no_grad():
            features = self.backbone(x)
        return self.head(features)

    model = Model(forward, backbone=mlp(4, 8, 5).requires_grad_(False), head=nn.Linear(5, 2))
    F.cross_entropy(model(randn(6, 4)), randint(2, (6,))).backward()


@healthy
def target_network_kept_inside_the_agent():
    online = mlp(4, 8, 2)
    agent = Model(lambda self, x: self.online(x), online=online, lagging=copy.deepcopy(online))
    with torch.no_grad():
        goal = 1 + 0.9 * agent.lagging(randn(6, 4)).amax(1)
    F.mse_loss(agent(randn(6, 4))[:, 0], goal).backward()


@healthy
def byol_with_a_detached_target_branch():
    def forward(self, a, b):
        return -F.cosine_similarity(self.predict(self.online(a)), self.target(b).detach()).mean()

    Model(forward, online=mlp(4, 3), predict=mlp(3, 3), target=mlp(4, 3))(randn(6, 4), randn(6, 4)).backward()


@healthy
def curiosity_against_a_random_network():
    def forward(self, x):
        return F.mse_loss(self.learner(x), self.fixed(x).detach())

    Model(forward, learner=mlp(4, 8, 8, 3), fixed=mlp(4, 16, 3))(randn(6, 4)).backward()


@healthy
def preference_loss_against_a_reference():
    policy, x = mlp(4, 2), randn(6, 4)
    reference = copy.deepcopy(policy)
    with torch.no_grad():
        before = reference(x).log_softmax(1)
    gain = policy(x).log_softmax(1) - before
    (-F.logsigmoid(0.1 * (gain[:, 0] - gain[:, 1])).mean()).backward()


@healthy
def reward_model_scores_samples():
    policy, reward, x = mlp(4, 3), mlp(7, 1), randn(6, 4)
    chooser = torch.distributions.Categorical(logits=policy(x))
    action = chooser.sample()
    score = reward(torch.cat([x, F.one_hot(action, 3)], 1)).squeeze(1).detach()
    (-(chooser.log_prob(action) * (score - score.mean())).mean()).backward()


@healthy
def critic_fitted_to_sampled_actions():
    actor, critic, x = mlp(4, 2), mlp(6, 1), randn(6, 4)
    action = torch.distributions.Normal(actor(x), 0.1).sample()
    step(torch.optim.Adam(critic.parameters()), F.mse_loss(critic(torch.cat([x, action], 1)), randn(6, 1)))


@healthy
def world_model_fitted_to_rollouts():
    actor, world, state, rows = mlp(3, 3), mlp(3, 3), randn(3), []
    for _ in range(4):
        with torch.no_grad():
            state = 0.9 * state + actor(state)
        rows.append(state)
    F.mse_loss(world(torch.stack(rows[:-1])), torch.stack(rows[1:])).backward()


@healthy
def baseline_read_with_item():
    actor, critic, x = mlp(4, 3), mlp(4, 1), randn(4)
    value = critic(x)
    loss = -actor(x).log_softmax(0)[1] * (2.0 - value.item()) + F.smooth_l1_loss(value, torch.tensor([2.0]))
    loss.backward()


@healthy
def idle_parameter_printed_in_the_log():
    model, schedule = mlp(4, 1), nn.Parameter(torch.tensor(0.25))
    print(schedule.item())
    (0.5 * model(randn(6, 4)).square().mean()).backward()


@healthy
def matching_found_in_numpy():
    boxes, truth = mlp(4, 2)(randn(3, 4)), randn(3, 2)
    order = torch.cdist(boxes, truth).detach().numpy().argmin(0)
    F.l1_loss(boxes[torch.as_tensor(order)], truth).backward()


@healthy
def largest_logit_subtracted_detached():
    logits = mlp(4, 3)(randn(6, 4))
    top = logits.max().item()
    ((logits - top).exp().sum(1).log() + top - logits[:, 0]).mean().backward()


@healthy
def scalar_straight_through():
    p = mlp(4, 1)(randn(6, 4)).sigmoid()
    soft, hard = p.mean(), (p > 0.5).float().mean()
    (hard.detach() + soft - soft.detach()).backward()


@healthy
def probe_on_detached_features_trained_alongside():
    def forward(self, x):
        code = self.encoder(x)
        return F.mse_loss(self.decoder(code), x) + self.probe(code.detach()).square().mean()

    Model(forward, encoder=mlp(4, 3), decoder=mlp(3, 4), probe=mlp(3, 1))(randn(6, 4)).backward()


@healthy
def backward_in_two_stages():
    trunk, head = mlp(4, 3), mlp(3, 1)
    middle = trunk(randn(6, 4))
    handed = middle.detach().requires_grad_()
    head(handed).square().mean().backward()
    middle.backward(handed.grad)


@healthy
def reptile_on_a_copy():
    model = mlp(4, 1)
    fast = copy.deepcopy(model)
    step(torch.optim.SGD(fast.parameters(), lr=0.1), fast(randn(6, 4)).square().mean())
    with torch.no_grad():
        for slow, quick in zip(model.parameters(), fast.parameters(), strict=True):
            slow += 0.5 * (quick - slow)


@healthy
def training_resumed_from_another_models_weights():
    old, new = mlp(4, 8, 1), mlp(4, 8, 1)
    new.load_state_dict(old.state_dict())
    new(randn(6, 4)).square().mean().backward()


@healthy
def weights_tied_after_construction():
    model = Model(lambda self, x: self.out(self.embed(x)), embed=nn.Embedding(7, 4), out=nn.Linear(4, 7))
    model.out.weight = model.embed.weight
    F.cross_entropy(model(randint(7, (5,))), randint(7, (5,))).backward()


@healthy
def only_one_output_has_labels():
    model = Model(lambda self, x: (self.policy(x), self.value(x)), policy=mlp(4, 3), value=mlp(4, 1))
    F.cross_entropy(model(randn(6, 4))[0], randint(3, (6,))).backward()


@healthy
def critic_and_generator_in_one_module():
    gan = Model(lambda self, z: self.generator(z), generator=mlp(3, 4), critic=mlp(4, 1))
    fake = gan(randn(6, 3))
    (gan.critic(fake.detach()).mean() - gan.critic(randn(6, 4)).mean()).backward()


@healthy
def gradient_clipping_and_norm_logging_after_the_step():
    model = mlp(4, 8, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    for x in randn(2, 6, 4):
        model(x).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        print([p.grad.norm().item() for p in model.parameters()])
        model.zero_grad()


@healthy
def weights_clipped_between_micro_batches():
    w = nn.Parameter(randn(3))
    for x in randn(3, 5, 3):
        (x @ w).square().mean().backward()
        print(w.grad.norm().item())
        w.data.clamp_(-5, 5)


@healthy
def body_updated_less_often_than_the_head():
    body, head = mlp(4, 3), mlp(3, 1)
    slow, quick = (torch.optim.SGD(part.parameters(), lr=0.1) for part in (body, head))
    for i, x in enumerate(randn(4, 5, 4)):
        step(quick, head(body(x)).square().mean())
        if i % 2:
            slow.step()
            slow.zero_grad()


@healthy
def constraint_already_met_with_a_squared_hinge():
    slack, w = nn.Parameter(torch.full((3,), 0.2)), nn.Parameter(randn(4))
    (F.mse_loss(randn(6, 4) @ w, randn(6)) + F.relu(slack - 1).square().sum()).backward()


@healthy
def free_bits_below_their_floor():
    log_var, w = nn.Parameter(torch.zeros(3) + 0.1), nn.Parameter(randn(4))
    kl = 0.5 * (log_var.exp() - 1 - log_var)
    (F.mse_loss(randn(6, 4) @ w, randn(6)) + kl.clamp(min=0.5).sum()).backward()


@healthy
def output_layer_that_starts_at_zero():
    model = mlp(4, 8, 8, 2, activation=nn.ReLU)
    nn.init.zeros_(model[-1].weight)
    F.mse_loss(model(randn(6, 4)), randn(6, 2)).backward()


@healthy
def low_temperature_and_a_sum_over_pixels():
    z = F.normalize(mlp(4, 8, 3)(randn(16, 4)))
    (100 * F.cross_entropy(z @ z.T / 0.01, torch.arange(16).roll(1), reduction="sum")).backward()


@healthy
def gaussian_likelihood_with_small_noise():
    w = nn.Parameter(randn(4))
    (-torch.distributions.Normal(randn(20, 4) @ w, 0.01).log_prob(randn(20)).sum()).backward()


@healthy
def input_gradient_of_a_long_lstm():
    x = randn(80, 2, 3, requires_grad=True)
    out, _ = nn.LSTM(3, 8)(x, (torch.zeros(1, 2, 8), torch.zeros(1, 2, 8)))
    out[-1].square().mean().backward()


@healthy
def fixed_point_iteration_from_a_guess_that_requires_grad():
    a = torch.tensor(2.0, requires_grad=True)
    x = a
    for _ in range(12):
        x = 0.5 * (x + a / x)
    x.backward()


@healthy
def eight_plain_relu_layers():
    F.mse_loss(mlp(*[16] * 9, 1, activation=nn.ReLU)(randn(32, 16)), randn(32, 1)).backward()


@healthy
def correlation_of_returns_as_an_outer_product():
    w, risk = nn.Parameter(randn(5)), torch.rand(5, 1)
    (w * risk * torch.eye(5)).sum().backward()


@healthy
def energy_distance_between_samples():
    made, real = mlp(3, 1)(randn(6, 3)), randn(6)
    (2 * (made - real).abs().mean() - (made - made.T).abs().mean()).backward()


@healthy
def kernel_density_of_a_column():
    x, points = mlp(3, 1)(randn(6, 3)), randn(6)
    (-torch.exp(-((x - points) ** 2)).mean(1).log().mean()).backward()


@healthy
def mixture_of_softmaxes_then_log():
    x = randn(6, 4)
    p = 0.5 * mlp(4, 3)(x).softmax(1) + 0.5 * mlp(4, 3)(x).softmax(1)
    F.nll_loss(p.log(), randint(3, (6,))).backward()


@healthy
def bounded_logits_scaled_up():
    F.cross_entropy(20 * mlp(4, 3)(randn(6, 4)).sigmoid() - 10, randint(3, (6,))).backward()


@healthy
def surrogate_for_an_op_that_is_partly_smooth():
    quantise = function(
        lambda x, s: (x / s).round() * s, lambda g, x, s: (g, (g * ((x / s).round() - x / s)).sum())
    )
    quantise.apply(randn(8, requires_grad=True), nn.Parameter(torch.tensor(0.3))).square().sum().backward()


@healthy
def clamp_that_passes_its_gradient_on():
    bound = function(lambda x: x.clamp(min=0.1), lambda g, x: g * ((x >= 0.1) | (g < 0)))
    F.mse_loss(bound.apply(randn(8, requires_grad=True)), randn(8)).backward()


@healthy
def root_found_by_bisection_with_an_implicit_gradient():
    def solve(a):
        low, high = torch.zeros_like(a), torch.full_like(a, 4.0)
        for _ in range(16):
            middle = (low + high) / 2
            low, high = torch.where(middle**3 < a, middle, low), torch.where(middle**3 < a, high, middle)
        return low

    root = function(solve, lambda g, a: g / (3 * solve(a) ** 2))
    root.apply(torch.tensor([2.0, 5.0], requires_grad=True)).sum().backward()


@healthy
def nan_gradients_removed_by_a_hook():
    w = torch.tensor([0.0, 1.0], requires_grad=True)
    w.register_hook(lambda grad: grad.nan_to_num(posinf=0))
    w.sqrt().sum().backward()


@healthy
def batch_with_a_nan_loss_skipped():
    model = mlp(4, 1)
    for scale in (float("nan"), 1.0):
        loss = model(scale * randn(6, 4)).square().mean()
        if loss.isfinite():
            loss.backward()


@healthy
def first_state_made_afresh_and_detached():
    def forward(self, x):
        start = torch.zeros(1, 2, 4).requires_grad_()
        out, _ = self.lstm(x, (start.detach(), torch.zeros(1, 2, 4, requires_grad=True)))
        return out[-1]

    Model(forward, lstm=nn.LSTM(3, 4))(randn(80, 2, 3)).square().mean().backward()


@healthy
def rival_logged_before_scaled_attention():
    x = randn(5, 8)
    print(mlp(8, 1)(x).mean().item())
    ((mlp(8, 8)(x) @ x.T / 8**0.5).softmax(1) @ x).square().mean().backward()

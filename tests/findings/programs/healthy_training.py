import copy

import torch
import torch.nn.functional as F
from torch import nn, randint, randn

from . import Model, healthy, mlp


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@healthy
def gan_with_both_steps():
    generator, critic = mlp(3, 8, 4), mlp(4, 8, 1)
    g, d = (torch.optim.Adam(net.parameters()) for net in (generator, critic))
    for real in randn(2, 6, 4):
        fake = generator(randn(6, 3))
        step(d, F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean())
        step(g, F.softplus(-critic(fake)).mean())


@healthy
def critic_step_alone():
    generator, critic = mlp(3, 8, 4), mlp(4, 8, 1)
    fake = generator(randn(6, 3)).detach()
    step(torch.optim.RMSprop(critic.parameters()), critic(fake).mean() - critic(randn(6, 4)).mean())
    for p in critic.parameters():
        p.data.clamp_(-0.01, 0.01)


@healthy
def critic_loss_with_no_optimizer():
    generator, critic = mlp(3, 8, 4), mlp(4, 8, 1)
    fake = generator(randn(6, 3)).detach()
    (F.softplus(critic(fake)).mean() + F.softplus(-critic(randn(6, 4))).mean()).backward()


@healthy
def gan_up_to_the_generators_backward():
    generator, critic = mlp(3, 8, 4), mlp(4, 8, 1)
    F.softplus(-critic(randn(6, 4))).mean().backward()
    fake = generator(randn(6, 3))
    F.softplus(critic(fake.detach())).mean().backward()
    F.softplus(-critic(fake)).mean()


@healthy
def gradient_penalty():
    critic, x = mlp(4, 8, 1, activation=nn.LeakyReLU), randn(6, 4, requires_grad=True)
    (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
    (
        critic(randn(6, 4)).mean() - critic(randn(6, 4)).mean() + (slope.norm(dim=1) - 1).square().mean()
    ).backward()


@healthy
def actor_critic_with_a_detached_advantage():
    actor, critic, states, returns = mlp(4, 3), mlp(4, 1), randn(6, 4), randn(6)
    policy = torch.distributions.Categorical(logits=actor(states))
    edge = returns - critic(states).squeeze(1)
    (edge.square().mean() - (policy.log_prob(policy.sample()) * edge.detach()).mean()).backward()


@healthy
def actor_step_with_a_baseline():
    actor, critic, states = mlp(4, 3), mlp(4, 1), randn(6, 4)
    edge = (randn(6) - critic(states).squeeze(1)).detach()
    policy = torch.distributions.Categorical(logits=actor(states))
    (-(policy.log_prob(policy.sample()) * edge).mean()).backward()


@healthy
def reinforce_with_actions_as_ints():
    actor, loss = mlp(4, 3), 0
    for state in randn(3, 4):
        p = actor(state).softmax(0)
        action = torch.multinomial(p, 1).item()
        loss = loss - p[action].log() * (action + 1.0)
    loss.backward()


@healthy
def target_network_detached_and_averaged():
    online = mlp(4, 8, 3)
    lagging, optimizer = copy.deepcopy(online), torch.optim.Adam(online.parameters())
    for states in randn(2, 6, 4):
        goal = torch.rand(6) + 0.9 * lagging(states + 1).max(1)[0].detach()
        step(optimizer, F.mse_loss(online(states)[:, 0], goal))
        for old, new in zip(lagging.parameters(), online.parameters(), strict=True):
            old.data.copy_(0.99 * old.data + 0.01 * new.data)


@healthy
def twin_targets_with_a_target_actor():
    critics, targets, actor = [mlp(5, 1), mlp(5, 1)], [mlp(5, 1), mlp(5, 1)], mlp(4, 1)
    with torch.no_grad():
        after = randn(6, 4)
        pair = torch.cat([after, actor(after).tanh()], 1)
        goal = torch.rand(6, 1) + 0.99 * torch.min(targets[0](pair), targets[1](pair))
    sum(F.mse_loss(critic(randn(6, 5)), goal) for critic in critics).backward()


@healthy
def ppo_with_an_old_policy():
    actor, states, actions = mlp(4, 3), randn(8, 4), randint(3, (8, 1))
    with torch.no_grad():
        old = mlp(4, 3)(states).log_softmax(1).gather(1, actions)
    ratio, edge = (actor(states).log_softmax(1).gather(1, actions) - old).exp(), randn(8, 1)
    (-torch.min(ratio * edge, ratio.clamp(0.8, 1.2) * edge).mean()).backward()


@healthy
def distillation_from_a_larger_teacher():
    teacher, student, x = mlp(4, 16, 16, 3), mlp(4, 3), randn(6, 4)
    with torch.no_grad():
        soft = (teacher(x) / 2).softmax(1)
    F.cross_entropy(student(x) / 2, soft).backward()


@healthy
def pseudo_labels_from_another_model():
    teacher, student, x = mlp(4, 8, 3), mlp(4, 3), randn(6, 4)
    F.cross_entropy(student(x), teacher(x).argmax(1)).backward()


@healthy
def momentum_encoder_inside_the_model():
    def forward(self, a, b):
        with torch.no_grad():
            keys = F.normalize(self.key(b))
        return F.normalize(self.query(a)) @ keys.T / 0.07

    model = Model(forward, query=mlp(4, 8, 3), key=mlp(4, 8, 3))
    F.cross_entropy(model(randn(6, 4), randn(6, 4)), torch.arange(6)).backward()


@healthy
def frozen_backbone():
    model = nn.Sequential(mlp(4, 8, 5).requires_grad_(False), nn.Linear(5, 2))
    step(torch.optim.SGD(model.parameters(), lr=0.1), F.cross_entropy(model(randn(6, 4)), randint(2, (6,))))


@healthy
def linear_probe_under_no_grad():
    backbone, head = mlp(4, 8, 5).eval(), nn.Linear(5, 2)
    with torch.no_grad():
        features = backbone(randn(6, 4))
    step(torch.optim.SGD(head.parameters(), lr=0.1), F.cross_entropy(head(features), randint(2, (6,))))


@healthy
def validation_between_steps():
    model = mlp(4, 8, 2)
    optimizer = torch.optim.Adam(model.parameters())
    for x in randn(2, 6, 4):
        step(optimizer, F.cross_entropy(model(x), randint(2, (6,))))
        with torch.no_grad():
            print(F.cross_entropy(model(x), randint(2, (6,))).item())


@healthy
def another_model_evaluated_for_the_log():
    model, rival, x = mlp(4, 1), mlp(4, 8, 1), randn(6, 4)
    print(rival(x).square().mean().item())
    (model(x).square().mean() * 0.5).backward()


@healthy
def inference_alone():
    with torch.no_grad():
        mlp(4, 8, 3)(randn(6, 4)).softmax(1).argmax(1).tolist()


@healthy
def forward_alone():
    F.cross_entropy(mlp(4, 8, 3)(randn(6, 4)), randint(3, (6,)))


@healthy
def micro_batches():
    model = mlp(4, 8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for i, x in enumerate(randn(4, 3, 4)):
        (model(x).square().mean() / 2).backward()
        print(sum(p.grad.norm() ** 2 for p in model.parameters()).item())
        if i % 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


@healthy
def updates_by_hand_cleared_three_ways():
    weights, x = [randn(3, requires_grad=True) for _ in range(3)], randn(5, 3)
    for _ in range(2):
        (x @ sum(weights)).square().mean().backward()
        for w in weights:
            w.data -= 0.1 * w.grad.data
        weights[0].grad.data.zero_()
        weights[1].grad = None
        weights[2].grad *= 0


@healthy
def lbfgs_closure():
    w = randn(3, requires_grad=True)
    optimizer = torch.optim.LBFGS([w], max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = (w - 1).pow(4).sum()
        loss.backward()
        return loss

    optimizer.step(closure)


@healthy
def sharpness_aware_step():
    w, x = randn(3, requires_grad=True), randn(5, 3)
    (x @ w).square().mean().backward()
    nudge = 0.05 * w.grad / w.grad.norm()
    w.data += nudge
    w.grad.zero_()
    (x @ w).square().mean().backward()
    w.data -= nudge


@healthy
def adversarial_training():
    model, x, y = mlp(4, 3), randn(6, 4, requires_grad=True), randint(3, (6,))
    F.cross_entropy(model(x), y).backward()
    attacked = (x + 0.1 * x.grad.sign()).detach()
    F.cross_entropy(model(attacked), y).backward()


@healthy
def projected_attack():
    model, x, y = mlp(4, 3), randn(6, 4), randint(3, (6,))
    for _ in range(3):
        x.requires_grad_()
        (slope,) = torch.autograd.grad(F.cross_entropy(model(x), y), x)
        x = (x.detach() + 0.1 * slope.sign()).clamp(-2, 2)
    F.cross_entropy(model(x), y).backward()


@healthy
def update_that_makes_a_new_leaf():
    w = randn(3, requires_grad=True)
    for _ in range(3):
        w.square().sum().backward()
        w = (w - 0.1 * w.grad).detach().requires_grad_()


@healthy
def truncated_backprop_from_a_learned_start():
    cell, state = nn.GRUCell(3, 4), nn.Parameter(randn(2, 4))
    optimizer = torch.optim.SGD([state, *cell.parameters()], lr=0.1)
    for chunk in randn(2, 3, 2, 3):
        for x in chunk:
            state = cell(x, state)
        step(optimizer, state.square().mean())
        state = state.detach()


@healthy
def greedy_decoding_fed_back():
    embed, cell, out = nn.Embedding(7, 3), nn.GRUCell(3, 4), nn.Linear(4, 7)
    token, state, loss = torch.zeros(2, dtype=torch.long), None, 0
    for truth in randint(7, (3, 2)):
        state = cell(embed(token), state)
        logits = out(state)
        loss, token = loss + F.cross_entropy(logits, truth), logits.argmax(1).detach()
    loss.backward()


@healthy
def vector_quantiser():
    encoder, codes, decoder, x = mlp(4, 3), nn.Embedding(8, 3), mlp(3, 4), randn(6, 4)
    z = encoder(x)
    near = codes(torch.cdist(z, codes.weight).argmin(1))
    rebuilt = decoder(z + (near - z).detach())
    (F.mse_loss(rebuilt, x) + F.mse_loss(near, z.detach()) + F.mse_loss(z, near.detach())).backward()


@healthy
def codebook_updated_by_averaging():
    encoder, codes, x = mlp(4, 4), nn.Embedding(8, 4), randn(6, 4)
    z = encoder(x)
    index = torch.cdist(z, codes.weight).argmin(1)
    F.mse_loss(z + (codes(index) - z).detach(), x).backward()
    codes.weight.data[index] = z.detach()


@healthy
def hard_gumbel_softmax():
    choice = F.gumbel_softmax(mlp(4, 3)(randn(6, 4)), hard=True)
    F.cross_entropy(nn.Linear(3, 2)(choice), randint(2, (6,))).backward()


@healthy
def meta_learning():
    w = nn.Parameter(randn(4, 1))
    for second_order in (True, False):
        fast = w
        for x in randn(2, 5, 4):
            fast = (
                fast
                - 0.1 * torch.autograd.grad((x @ fast).square().mean(), fast, create_graph=second_order)[0]
            )
        (randn(5, 4) @ fast).square().mean().backward()


@healthy
def pinn_with_a_second_derivative():
    net, t = mlp(1, 8, 8, 1), torch.rand(6, 1, requires_grad=True)
    (du,) = torch.autograd.grad(net(t).sum(), t, create_graph=True)
    (ddu,) = torch.autograd.grad(du.sum(), t, create_graph=True)
    (ddu + t.sin()).square().mean().backward()


@healthy
def heads_take_turns():
    model = Model(
        lambda self, x, i: self.heads[i](self.trunk(x)),
        trunk=mlp(4, 4),
        heads=nn.ModuleList([mlp(4, 1), mlp(4, 2)]),
    )
    optimizer = torch.optim.Adam(model.parameters())
    for task in range(2):
        step(optimizer, model(randn(6, 4), task).square().mean())


@healthy
def experts_that_no_token_chose():
    def forward(self, x):
        weight, choice = self.gate(x).softmax(1).max(1)
        return torch.stack(
            [w * self.experts[i](row) for w, i, row in zip(weight, choice.tolist(), x, strict=True)]
        )

    model = Model(forward, gate=nn.Linear(4, 6), experts=nn.ModuleList(mlp(4, 2) for _ in range(6)))
    model(randn(3, 4)).square().mean().backward()


@healthy
def two_losses_with_a_retained_graph():
    h = mlp(4, 8, 3)(randn(6, 4))
    h.retain_grad()
    h.square().mean().backward(retain_graph=True)
    h.abs().mean().backward()
    print(h.grad)


@healthy
def loss_balanced_by_its_own_size():
    out = mlp(4, 2)(randn(6, 4))
    first, second = out[:, 0].square().mean(), out[:, 1].abs().mean()
    (first / first.item() + second / second.detach()).backward()


@healthy
def entropy_temperature_step():
    log_alpha, actor = nn.Parameter(torch.zeros(())), mlp(4, 3)
    log_p = actor(randn(6, 4)).log_softmax(1)[:, 0]
    (log_alpha.exp().item() * log_p).mean().backward()
    (-log_alpha * (log_p.detach() + 1)).mean().backward()


@healthy
def scaled_loss():
    model, scaler = mlp(4, 8, 2), torch.amp.GradScaler("cpu", init_scale=2.0**24)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in randn(2, 6, 4):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), randint(2, (6,)))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@healthy
def layers_initialised_from_data():
    first, second, x = nn.Linear(4, 4), nn.Linear(4, 1), randn(6, 4)
    with torch.no_grad():
        second.weight.div_(second(first(x)).std())
    second(first(x)).square().mean().backward()


@healthy
def student_fits_data_made_by_a_network():
    x = randn(8, 4)
    y = mlp(4, 8, 1)(x).detach() + 0.1 * randn(8, 1)
    F.mse_loss(mlp(4, 1)(x), y).backward()


@healthy
def image_optimised_against_fixed_features():
    features, image = mlp(4, 8, 6), randn(1, 4, requires_grad=True)
    step(torch.optim.Adam([image]), F.mse_loss(features(image), features(randn(1, 4)).detach()))


@healthy
def latent_diffusion_on_an_encoder_in_eval_mode():
    encoder, denoiser, noise = mlp(4, 3).eval(), mlp(3, 8, 3), randn(6, 3)
    with torch.no_grad():
        latent = encoder(randn(6, 4))
    F.mse_loss(denoiser(0.8 * latent + 0.6 * noise), noise).backward()

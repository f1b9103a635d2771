import torch
import torch.nn.functional as F
from torch import nn, randn

from . import fault, mlp

inplace, silent = fault("inplace", raises=True), fault("inplace")
stale, twice = fault("stale-grad"), fault("double-backward", raises=True)


@inplace
def probabilities_masked_by_assignment():
    p = nn.Linear(4, 3)(randn(5, 4)).softmax(1)
    p[:, 0] = 0  # culprit
    p.square().sum().backward()


@inplace
def embedding_normalised_in_place():
    e = nn.Linear(4, 3)(randn(5, 4))
    e /= e.norm(dim=1, keepdim=True)  # culprit
    e[:, 0].sum().backward()


@inplace
def states_written_into_one_buffer():
    w, states = nn.Parameter(randn(3, 3)), torch.ones(5, 3)
    for t in range(1, 5):
        new = torch.tanh(states[t - 1] @ w)
        states[t] = new  # culprit
    states.sum().backward()


@inplace
def dropout_in_place_after_sigmoid():
    h = nn.Linear(4, 6)(randn(5, 4)).sigmoid()
    h = nn.Dropout(0.5, inplace=True)(h)  # culprit
    h.sum().backward()


@inplace
def labels_refilled_before_backward():
    critic, label = mlp(4, 1), torch.ones(5, 1)
    real = F.binary_cross_entropy(critic(randn(5, 4)).sigmoid(), label)
    label.fill_(0)  # culprit
    fake = F.binary_cross_entropy(critic(randn(5, 4)).sigmoid(), label)
    (real + fake).backward()


@inplace
def retained_graph_after_an_update():
    model = mlp(4, 6, 1)
    optimizer, loss = torch.optim.Adam(model.parameters()), model(randn(5, 4)).square().mean()
    for _ in range(2):
        optimizer.zero_grad()
        loss.backward(retain_graph=True)
        optimizer.step()  # culprit


@inplace
def memory_queue_updated_before_backward():
    queue, query = randn(7, 3), nn.Linear(4, 3)(randn(2, 4))
    logits = query @ queue.T
    queue[:2] = query.detach()  # culprit
    logits.logsumexp(1).mean().backward()


@inplace
def leaf_updated_outside_no_grad():
    w = randn(3, requires_grad=True)
    w.square().sum().backward()
    w -= 0.1 * w.grad  # culprit


@inplace
def unsqueezed_in_place():
    y = nn.Linear(4, 3)(randn(4)).exp()
    y.unsqueeze_(0)  # culprit
    y.sum().backward()


@silent
def weights_clipped_through_dot_data_before_backward():
    critic = mlp(4, 6, 1)
    loss = critic(randn(5, 4)).mean()
    for p in critic.parameters():
        p.data.clamp_(-0.01, 0.01)  # culprit
    loss.backward()


@silent
def activation_scaled_through_dot_data():
    y = nn.Linear(4, 3)(randn(5, 4)).sigmoid()
    y.data *= 2  # culprit
    y.sum().backward()


@silent
def input_masked_through_dot_data():
    x = randn(5, 4)
    y = nn.Linear(4, 3)(x)
    x.data[:, 0] = 0  # culprit
    y.square().sum().backward()


@stale
def update_by_hand_never_clears():
    w, x = randn(3, requires_grad=True), randn(5, 3)
    for _ in range(3):
        (x @ w).square().mean().backward()  # culprit
        with torch.no_grad():
            w -= 0.1 * w.grad


@stale
def update_through_dot_data_never_clears():
    model = mlp(4, 1)
    for x in randn(3, 5, 4):
        model(x).square().mean().backward()  # culprit
        for p in model.parameters():
            p.data.add_(p.grad.data, alpha=-0.1)


@stale
def wrong_optimizer_cleared():
    encoder, decoder = mlp(4, 2), mlp(2, 4)
    first, second = (torch.optim.Adam(part.parameters()) for part in (encoder, decoder))
    for x in randn(2, 5, 4):
        first.zero_grad()
        F.mse_loss(decoder(encoder(x)), x).backward()  # culprit
        first.step()
        second.step()


@stale
def cleared_once_an_epoch():
    model = mlp(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(2):
        model.zero_grad(set_to_none=False)
        for x in randn(2, 5, 4):
            model(x).square().mean().backward()  # culprit
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()


@stale
def iterated_attack_keeps_old_gradients():
    model, delta = mlp(4, 3).requires_grad_(False), torch.zeros(2, 4, requires_grad=True)
    for _ in range(3):
        F.cross_entropy(model(1 + delta), torch.tensor([0, 1])).backward()  # culprit
        delta.data = (delta + 0.1 * delta.grad.sign()).clamp(-0.3, 0.3)


@stale
def accumulation_that_never_clears():
    model = mlp(4, 1)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for i, x in enumerate(randn(4, 5, 4)):
        (model(x).square().mean() / 2).backward()  # culprit
        if i % 2:
            optimizer.step()


@stale
def lbfgs_closure_never_clears():
    w = randn(3, requires_grad=True)

    def closure():
        loss = (w - 1).pow(4).sum()
        loss.backward()  # culprit
        return loss

    torch.optim.LBFGS([w], lr=0.1, max_iter=3).step(closure)


@twice
def hidden_state_carried_across_batches():
    gru, state = nn.GRU(3, 4), None
    for x in randn(2, 5, 2, 3):
        out, state = gru(x, state)
        out.square().mean().backward()  # culprit


@twice
def fakes_not_detached_for_the_critic():
    generator, critic = mlp(3, 8, 4), mlp(4, 1)
    fake = generator(randn(5, 3))
    critic(fake).mean().backward()  # culprit
    (-critic(fake).mean()).backward()  # culprit


@twice
def weight_transformed_outside_the_loop():
    scale = nn.Parameter(torch.zeros(3)).exp()
    for x in randn(2, 3):
        (scale * x).sum().backward()  # culprit


@twice
def running_total_differentiated_each_step():
    model, total = mlp(4, 1), 0
    for x in randn(2, 5, 4):
        total = total + model(x).square().mean()
        total.backward()  # culprit


@twice
def pinn_derivative_frees_the_graph():
    net, t = mlp(1, 8, 1), torch.rand(6, 1, requires_grad=True)
    u = net(t)
    (du,) = torch.autograd.grad(u.sum(), t)  # culprit
    (du + u).square().mean().backward()  # culprit


@twice
def jacobian_row_by_row():
    x = randn(3, requires_grad=True)
    for element in x.sin():
        torch.autograd.grad(element, x)  # culprit

"""Whole training steps: optimisers, clipping, precision, terms and modes."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import LBFGS, SGD, Adam
from torch.optim.lr_scheduler import LambdaLR

from . import Model, fault, healthy, mlp


def classified(model, count=12):
    return F.cross_entropy(model(torch.randn(count, 4)), torch.randint(3, (count,)))


def trained(*widths, **options):
    model = mlp(*(widths or (4, 8, 3)))
    return model, SGD(model.parameters(), **{"lr": 0.1, **options})


def with_norm():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def gan():
    maker, judge = mlp(3, 4), mlp(4, 8, 1)
    return maker, judge, Adam(maker.parameters()), Adam(judge.parameters())


def called_real(scores):
    return F.binary_cross_entropy_with_logits(scores, torch.ones_like(scores))


@fault("not-stepped")
def layers_in_a_dict():
    model = Model(lambda self, x: self.out(self.parts["a"](x)), parts={"a": mlp(4, 4)}, out=mlp(4, 3))
    optimizer = SGD(model.parameters(), 0.1)
    classified(model).backward()
    optimizer.step()  # culprit


@fault("not-stepped")
def no_group_for_the_biases():
    model = mlp(4, 8, 3)
    optimizer = Adam([{"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1}])
    classified(model).backward()
    clip_grad_norm_(model.parameters(), 1)
    optimizer.step()  # culprit


@fault("not-stepped")
def head_replaced_after_the_optimizer():
    model, optimizer = trained()
    model[2] = nn.Linear(8, 3)
    classified(model).backward()
    optimizer.step()  # culprit


@fault("not-stepped")
def separate_head_left_out():
    (body, optimizer), head = trained(4, 8), nn.Linear(8, 3)
    for _ in range(2):
        optimizer.zero_grad()
        classified(lambda x: head(body(x))).backward()
        optimizer.step()  # culprit


@fault("not-stepped")
def separate_encoder_left_out():
    encoder, (decoder, optimizer), x = mlp(4, 2), trained(2, 4), torch.randn(6, 4)
    F.mse_loss(decoder(encoder(x)), x).backward()
    optimizer.step()  # culprit


@fault("not-stepped")
def temperature_left_out():
    (model, optimizer), temperature = trained(), nn.Parameter(torch.ones(()))
    classified(lambda x: model(x) / temperature).backward()
    optimizer.step()  # culprit


@fault("not-stepped")
def model_made_again():
    _, optimizer = trained()
    model = mlp(4, 8, 3)
    for _ in range(2):
        optimizer.zero_grad()
        classified(model).backward()
        optimizer.step()  # culprit


@fault("not-stepped")
def one_group_has_a_rate_of_zero():
    model = mlp(4, 8, 3)
    optimizer = Adam([{"params": model[0].parameters(), "lr": 0}, {"params": model[2].parameters()}])
    classified(model).backward()
    optimizer.step()  # culprit


@fault("not-stepped")
def schedule_that_has_run_out():
    model, optimizer = trained()
    schedule = LambdaLR(optimizer, lambda step: max(0, 1 - step))
    for _ in range(3):
        optimizer.zero_grad()
        classified(model).backward()
        optimizer.step()  # culprit
        schedule.step()


@healthy
def first_step_of_warm_up():
    model, optimizer = trained()
    LambdaLR(optimizer, lambda step: step / 100)
    classified(model).backward()
    optimizer.step()


@healthy
def generator_step_alone():
    maker, judge, optimizer, _ = gan()
    called_real(judge(maker(torch.randn(6, 3)))).backward()
    optimizer.step()


@healthy
def discriminator_step_without_detach():
    maker, judge, _, optimizer = gan()
    (called_real(judge(torch.randn(6, 4))) + called_real(-judge(maker(torch.randn(6, 3))))).backward()
    optimizer.step()


@healthy
def generator_step_of_one_module():
    both = Model(lambda self, z: self.judge(self.maker(z)), maker=mlp(3, 4), judge=mlp(4, 8, 1))
    optimizer = Adam(both.maker.parameters())
    called_real(both(torch.randn(6, 3))).backward()
    optimizer.step()


@healthy
def perceptual_net_that_is_not_frozen():
    (model, optimizer), features, photo = trained(4, 4), mlp(4, 8, 6), torch.randn(6, 4)
    with torch.no_grad():
        wanted = features(photo)
    F.mse_loss(features(model(photo)), wanted).backward()
    optimizer.step()


@healthy
def optimised_input():
    model, x = mlp(4, 8, 3), torch.randn(5, 4, requires_grad=True)
    optimizer = Adam([x])
    for _ in range(2):
        optimizer.zero_grad()
        F.cross_entropy(model(x), torch.arange(5) % 3).backward()
        optimizer.step()


@healthy
def actor_under_a_critic():
    (actor, optimizer), critic, state = trained(4, 2), mlp(6, 8, 1), torch.randn(6, 4)
    (-critic(torch.cat([state, actor(state)], 1)).mean()).backward()
    optimizer.step()


@healthy
def probe_on_a_backbone_in_eval_mode():
    backbone, (head, optimizer) = mlp(4, 8).eval(), trained(8, 3)
    classified(lambda x: head(backbone(x))).backward()
    optimizer.step()


@fault("lost-grad")
def cleared_between_backward_and_step():
    model, optimizer = trained()
    for _ in range(2):
        classified(model).backward()
        clip_grad_norm_(model.parameters(), 1)
        optimizer.zero_grad()  # culprit
        optimizer.step()


@fault("lost-grad")
def zeroed_between_backward_and_step():
    model, optimizer = trained()
    classified(model).backward()
    model.zero_grad(set_to_none=False)  # culprit
    optimizer.step()


@fault("lost-grad")
def step_before_backward():
    model, optimizer = trained()
    for _ in range(2):
        optimizer.zero_grad()
        loss = classified(model)
        optimizer.step()  # culprit
        loss.backward()


@fault("lost-grad")
def backward_forgotten():
    model, optimizer = trained()
    classified(model)
    optimizer.step()  # culprit


@fault("lost-grad")
def step_forgotten():
    model, optimizer = trained()
    for _ in range(2):
        optimizer.zero_grad()  # culprit
        classified(model).backward()


@fault("lost-grad")
def cleared_between_two_losses():
    model, optimizer = trained()
    classified(model).backward()
    optimizer.zero_grad()  # culprit
    classified(model, 6).backward()
    optimizer.step()


@healthy
def step_at_the_top_of_the_loop():
    model, optimizer = trained()
    for _ in range(3):
        optimizer.step()
        optimizer.zero_grad()
        classified(model).backward()


@healthy
def gan_with_leftovers_that_are_cleared():
    maker, judge, for_maker, for_judge = gan()
    for _ in range(2):
        fake = maker(torch.randn(6, 3))
        for_judge.zero_grad()
        (called_real(judge(torch.randn(6, 4))) + called_real(-judge(fake.detach()))).backward()
        for_judge.step()
        for_maker.zero_grad()
        called_real(judge(fake)).backward()
        for_maker.step()


@healthy
def scaler_that_skips_a_step():
    (model, optimizer), scaler = trained(), torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-20)
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = classified(model)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()


@healthy
def line_search_with_a_closure():
    model, x, y = mlp(4, 8, 1), torch.randn(6, 4), torch.randn(6, 1)
    optimizer = LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        return loss

    optimizer.step(closure)
    optimizer.step(closure)


@healthy
def adversarial_example_then_a_step():
    (model, optimizer), x, y = trained(), torch.randn(6, 4, requires_grad=True), torch.arange(6) % 3
    F.cross_entropy(model(x), y).backward()
    attacked = x.detach() + 0.1 * x.grad.sign()
    optimizer.zero_grad()
    F.cross_entropy(model(attacked), y).backward()
    optimizer.step()


@fault("clip")
def clipped_after_the_step():
    model, optimizer = trained()
    classified(model).backward()
    optimizer.step()
    clip_grad_norm_(model.parameters(), 0.1)  # culprit


@fault("clip")
def values_clipped_after_the_step():
    model, optimizer = trained()
    for _ in range(2):
        optimizer.zero_grad()
        classified(model).backward()
        optimizer.step()
        clip_grad_value_(model.parameters(), 0.01)  # culprit


@fault("clip")
def clipped_before_backward():
    model, optimizer = trained()
    loss = classified(model)
    clip_grad_norm_(model.parameters(), 0.1)  # culprit
    loss.backward()
    optimizer.step()


@fault("clip")
def clipped_copy_of_the_data_dropped():
    model, optimizer = trained()
    classified(model).backward()
    for parameter in model.parameters():
        parameter.grad.data.clamp(-0.01, 0.01)  # culprit
    optimizer.step()


@fault("clip")
def clipped_while_scaled_for_a_fused_optimizer():
    model, scaler = mlp(4, 8, 3), torch.amp.GradScaler("cpu")
    optimizer = Adam(model.parameters(), fused=True)
    scaler.scale(classified(model)).backward()
    clip_grad_value_(model.parameters(), 1)  # culprit
    scaler.step(optimizer)


@fault("clip")
def other_network_clipped():
    maker, judge, optimizer, _ = gan()
    called_real(judge(maker(torch.randn(6, 3)))).backward()
    clip_grad_norm_(judge.parameters(), 0.1)  # culprit
    optimizer.step()


@healthy
def norm_logged_before_unscaling_and_after_the_step():
    (model, optimizer), scaler = trained(), torch.amp.GradScaler("cpu")
    scaler.scale(classified(model)).backward()
    print(clip_grad_norm_(model.parameters(), float("inf")).item())
    scaler.step(optimizer)
    print(clip_grad_norm_(model.parameters(), float("inf")).item())


@healthy
def clipped_copy_assigned():
    model, optimizer = trained()
    classified(model).backward()
    for parameter in model.parameters():
        parameter.grad = parameter.grad.clamp(-0.01, 0.01)
    optimizer.step()


@fault("precision")
def small_loss_in_float16():
    model, optimizer = trained(4, 8, 16)
    with torch.autocast("cpu", torch.float16):
        loss = 2e-4 * F.mse_loss(model(torch.randn(256, 4)), torch.randn(256, 16))
    loss.backward()  # culprit
    optimizer.step()


@fault("precision")
def small_update_in_bfloat16():
    model = mlp(4, 8, 3).bfloat16()
    optimizer = Adam(model.parameters(), 1e-5)
    model(torch.randn(6, 4).bfloat16()).square().mean().backward()
    optimizer.step()  # culprit


@fault("precision")
def small_update_by_hand():
    weight = torch.randn(8).bfloat16().requires_grad_()
    weight.square().sum().backward()
    with torch.no_grad():
        weight -= 1e-5 * weight.grad  # culprit


@healthy
def masked_loss_in_float16():
    model, optimizer = trained()
    with torch.autocast("cpu", torch.float16):
        loss = (model(torch.randn(64, 4)).square() * (torch.arange(64) < 2)[:, None]).mean()
    loss.backward()
    optimizer.step()


@healthy
def warm_up_in_bfloat16():
    model = mlp(4, 8, 3).bfloat16()
    optimizer = Adam(model.parameters(), 0.01)
    LambdaLR(optimizer, lambda step: (step + 1) / 1000)
    model(torch.randn(6, 4).bfloat16()).square().mean().backward()
    optimizer.step()


@healthy
def master_weights():
    model = mlp(4, 8, 3).bfloat16()
    masters = [parameter.detach().float().requires_grad_() for parameter in model.parameters()]
    optimizer = Adam(masters, 1e-5)
    for _ in range(2):
        model.zero_grad()
        model(torch.randn(6, 4).bfloat16()).square().mean().backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.float()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)


@fault("dead-term")
def perceptual_term_of_a_detached_result():
    (model, optimizer), features, photo = trained(4, 4), mlp(4, 8, 6), torch.randn(6, 4)
    restored = model(photo)
    alike = F.mse_loss(features(restored.detach()), features(photo))  # culprit
    (F.l1_loss(restored, photo) + 0.1 * alike).backward()
    optimizer.step()


@fault("dead-term")
def penalty_on_another_model():
    (model, optimizer), old = trained(), mlp(4, 3)
    penalty = old[0].weight.square().sum()  # culprit
    (classified(model) + 0.01 * penalty).backward()
    optimizer.step()


def curvature(activation):
    model, x = mlp(1, 8, 8, 1, activation=activation), torch.rand(10, 1, requires_grad=True)
    u = model(x)
    return model, x, u, torch.autograd.grad(u.sum(), x, create_graph=True)[0]


@fault("dead-term")
def second_derivative_of_relu():
    _, x, u, slope = curvature(nn.ReLU)
    (second,) = torch.autograd.grad(slope, x, torch.ones_like(slope), create_graph=True)  # culprit
    ((second + x.sin()).square().mean() + u[0].square().sum()).backward()


@healthy
def second_derivative_of_tanh():
    model, x, u, slope = curvature(nn.Tanh)
    (second,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    ((second + x.sin()).square().mean() + u[0].square().sum()).backward()
    Adam(model.parameters()).step()


@healthy
def term_with_a_weight_of_zero():
    maker, judge, optimizer, _ = gan()
    fake = maker(torch.randn(6, 3))
    (fake.square().mean() + 0.0 * called_real(judge(fake.detach()))).backward()
    optimizer.step()


@healthy
def quantised_autoencoder_step():
    encoder, codes, decoder, x = mlp(4, 3), nn.Embedding(5, 3), mlp(3, 4), torch.randn(8, 4)
    optimizer = Adam([*encoder.parameters(), *codes.parameters(), *decoder.parameters()])
    z = encoder(x)
    near = codes(torch.cdist(z, codes.weight).argmin(1))
    rebuilt = F.mse_loss(decoder(z + (near - z).detach()), x)
    (rebuilt + F.mse_loss(near, z.detach()) + 0.25 * F.mse_loss(z, near.detach())).backward()
    optimizer.step()


@fault("mode")
def dropout_left_off():
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 3)).eval()
    loss = F.cross_entropy(model(torch.randn(6, 4)), torch.arange(6) % 3)  # culprit
    loss.backward()
    SGD(model.parameters(), 0.1).step()


@fault("mode")
def functional_dropout_left_on():
    model = Model(lambda self, x: F.dropout(self.net(x), 0.5), net=mlp(4, 8, 3))  # culprit
    classified(model).backward()
    SGD(model.parameters(), 0.1).step()
    with torch.no_grad():
        classified(model.eval())


@fault("mode")
def attention_dropout_left_on():
    model = Model(lambda self, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1))  # culprit
    model.eval()(torch.randn(2, 2, 3, 4))


@healthy
def functional_dropout_in_training_after_validation():
    model = Model(lambda self, x: F.dropout(self.net(x), 0.5) if self.training else x, net=mlp(4, 8, 3))
    model.eval()(torch.randn(2, 4))
    classified(model.train()).backward()


@healthy
def monte_carlo_dropout():
    x = torch.randn(6, 4)
    Model(lambda self, x: F.dropout(F.dropout(x, 0.5, training=True), 0.5, True)).eval()(x)
    model = Model(lambda self, x: self.dropout(x), dropout=nn.Dropout(0.5)).eval()
    model.dropout.train()
    model(x)


@fault("mode")
def validation_in_training_mode():
    model = with_norm()
    classified(model).backward()
    SGD(model.parameters(), 0.1).step()
    with torch.no_grad():
        right = model(torch.randn(6, 4)).argmax(1) == torch.arange(6) % 3  # culprit
    print(right.float().mean().item())


@healthy
def batch_norm_frozen():
    model = with_norm()
    model[1].eval()
    classified(model).backward()
    SGD(model.parameters(), 0.1).step()


@healthy
def eval_mode_that_changes_nothing():
    model, optimizer = trained()
    classified(model.eval()).backward()
    optimizer.step()


@healthy
def momentum_encoder_in_training_mode():
    model, x = with_norm(), torch.randn(6, 4)
    average = copy.deepcopy(model).requires_grad_(False)
    with torch.no_grad():
        wanted = average(x + 0.1)
    F.mse_loss(model(x), wanted).backward()
    SGD(model.parameters(), 0.1).step()


@healthy
def statistics_estimated_again():
    torch.optim.swa_utils.update_bn([torch.randn(6, 4)] * 2, with_norm())


@fault("stale-grad")
def generators_gradient_left_in_the_discriminator():
    maker, judge, for_maker, for_judge = gan()
    for _ in range(2):
        fake = maker(torch.randn(6, 3))
        (called_real(judge(torch.randn(6, 4))) + called_real(-judge(fake.detach()))).backward()  # culprit
        for_judge.step()
        for_judge.zero_grad()
        called_real(judge(fake)).backward()
        for_maker.step()
        for_maker.zero_grad()


@healthy
def trunk_shared_by_two_heads():
    (trunk, for_trunk), (first, for_first), (second, for_second) = trained(4, 8), trained(8, 3), trained(8, 3)
    classified(lambda x: first(trunk(x))).backward()
    for_first.step()
    classified(lambda x: second(trunk(x))).backward()
    for_second.step()
    for_trunk.step()


@fault("stale-grad")
def saliency_of_each_class():
    model, x, maps = mlp(4, 8, 3), torch.randn(1, 4, requires_grad=True), []
    for label in range(3):
        model.zero_grad()
        model(x)[0, label].backward()  # culprit
        maps.append(x.grad.abs())


@fault("stale-grad")
def attack_that_never_clears_its_input():
    model, x = mlp(4, 8, 3), torch.randn(5, 4, requires_grad=True)
    for _ in range(3):
        model.zero_grad()
        F.cross_entropy(model(x), torch.arange(5) % 3).backward()  # culprit
        x.data = x.data + 0.1 * x.grad.sign()


@fault("cut")
def sample_for_rsample_beside_a_kl_term():
    encoder, decoder, x = mlp(4, 4), mlp(2, 4), torch.randn(6, 4)
    mean, spread = encoder(x).chunk(2, 1)
    posterior = Normal(mean, spread.exp())
    z = posterior.sample()  # culprit
    (F.mse_loss(decoder(z), x) + kl_divergence(posterior, Normal(0, 1)).mean()).backward()


@healthy
def sampled_action_with_its_log_prob():
    actor, critic, state = mlp(4, 2), mlp(6, 1), torch.randn(6, 4)
    policy = Normal(actor(state), 1)
    action = policy.sample()
    worth = critic(torch.cat([state, action], 1))
    (F.mse_loss(worth, torch.randn(6, 1)) - (policy.log_prob(action) * worth.detach()).mean()).backward()


@fault("cut", raises=True)
def requires_grad_forgotten():
    weight = torch.randn(4)
    (torch.randn(6, 4) @ weight).square().mean().backward()  # culprit


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 3), nn.Linear(3, 3)

    def forward(self, x):
        return self.first(x)

    def encode(self, x):
        return self.first(x)


@fault("unused")
def forward_called_by_name():
    model = TwoLayers()
    model.forward(torch.randn(6, 4)).square().mean().backward()  # culprit


@healthy
def one_half_called_by_its_method():
    model = TwoLayers()
    model.encode(torch.randn(6, 4)).square().mean().backward()


@fault("unused")
def adapter_that_attention_passes_over():
    before, attention = nn.Linear(4, 4), nn.MultiheadAttention(4, 2, batch_first=True)
    attention.out_proj.extra = nn.Linear(4, 4)
    h = before(torch.randn(3, 5, 4))
    attention(h, h, h)[0].square().mean().backward()  # culprit


@fault("mode")
def validation_between_two_steps():
    model = nn.Sequential(*with_norm(), nn.BatchNorm1d(3))
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        classified(model).backward()
        optimizer.step()
        with torch.no_grad():
            print(model(torch.randn(6, 4)).square().mean().item())  # culprit


@fault("dead-term")
def classifier_of_a_detached_sample():
    (maker, optimizer), classifier = trained(3, 4), mlp(4, 3)
    fake = maker(torch.randn(6, 3))
    recognised = F.cross_entropy(classifier(fake.detach()), torch.arange(6) % 3)  # culprit
    (F.l1_loss(fake, torch.randn(6, 4)) + recognised).backward()
    optimizer.step()


@fault("not-stepped")
def layer_made_in_forward():
    model = Model(lambda self, x: nn.Linear(8, 3)(self.body(x)), body=mlp(4, 8))
    optimizer = SGD(model.parameters(), 0.1)
    classified(model).backward()
    optimizer.step()  # culprit


@fault("not-stepped")
def backbone_unfrozen_after_the_optimizer():
    model = mlp(4, 8, 3)
    model[0].requires_grad_(False)
    optimizer = Adam([parameter for parameter in model.parameters() if parameter.requires_grad])
    model.requires_grad_(True)
    classified(model).backward()
    optimizer.step()  # culprit


@fault("not-stepped")
def optimizer_of_something_else():
    weight = torch.randn(4, requires_grad=True)
    optimizer = SGD([weight], 0.1)
    model = mlp(4, 3)
    classified(model).backward()
    optimizer.step()  # culprit


@healthy
def generator_and_discriminator_with_batch_norm():
    maker, judge = with_norm(), nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
    for_maker, for_judge = Adam(maker.parameters()), Adam(judge.parameters())
    with torch.no_grad():
        fake = maker(torch.randn(6, 4))
    loss = called_real(judge(torch.randn(6, 3))) + called_real(-judge(fake))
    loss.backward()
    for_judge.step()
    called_real(judge.eval()(maker(torch.randn(6, 4)))).backward()
    for_maker.step()
    print(loss.item())


@fault("dead-term")
def fake_detached_for_both_networks():
    maker, judge, for_maker, for_judge = gan()
    fake = maker(torch.randn(6, 3))
    (called_real(judge(torch.randn(6, 4))) + called_real(-judge(fake.detach()))).backward()
    for_judge.step()
    fooled = called_real(judge(fake.detach()))  # culprit
    (fooled + F.l1_loss(fake, torch.randn(6, 4))).backward()
    for_maker.step()


@fault("not-stepped")
def second_tower_left_out():
    (images, optimizer), texts = trained(4, 5), mlp(3, 5)
    F.cross_entropy(images(torch.randn(6, 4)) @ texts(torch.randn(6, 3)).T, torch.arange(6)).backward()
    optimizer.step()  # culprit


@fault("not-stepped")
def head_left_out_of_a_loss_written_by_hand():
    (body, optimizer), head = trained(4, 8), nn.Linear(8, 1)
    (head(body(torch.randn(6, 4))) - torch.randn(6, 1)).square().mean().backward()
    optimizer.step()  # culprit


@fault("lost-grad")
def micro_batches_measured_and_cleared():
    weight = torch.randn(4, requires_grad=True)
    for _ in range(3):
        weight.grad = None  # culprit
        (torch.randn(5, 4) @ weight).square().mean().backward()
        print(weight.grad.norm().item())
    with torch.no_grad():
        weight -= 0.1 * weight.grad


@healthy
def one_batch_skipped_for_its_norm():
    model, optimizer = trained()
    for weight in (1e3, 1):
        optimizer.zero_grad()
        (weight * classified(model)).backward()
        if model[0].weight.grad.norm() < 5:
            optimizer.step()

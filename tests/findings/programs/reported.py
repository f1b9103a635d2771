"""Faults from public bug reports, each written from its description. Comments name the GitHub threads."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical
from torch.optim import AdamW

from . import Model, fault, healthy, mlp


def padded_text():
    text = torch.randint(1, 13, (3, 10)).masked_fill(torch.arange(10) >= torch.tensor([[10], [6], [4]]), 0)
    logits = nn.Linear(8, 13)(nn.Embedding(13, 8, padding_idx=0)(text[:, :-1]))
    return logits, text[:, 1:]


@fault("padding")
def padding_not_ignored():  # huggingface/transformers 11616, lucidrains/DALLE-pytorch 57
    logits, targets = padded_text()
    F.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()  # culprit


@healthy
def padding_ignored():
    logits, targets = padded_text()
    F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=0).backward()


@healthy
def padding_masked_after_the_loss():
    logits, targets = padded_text()
    (F.cross_entropy(logits.mT, targets, reduction="none") * (targets != 0)).mean().backward()


def new_token(**options):
    table = nn.Embedding(6, 4)
    return table, AdamW(table.parameters(), **options), lambda: table(torch.arange(6)).sin().sum().backward()


@fault("decay")
def old_tokens_decay():  # huggingface/diffusers 1009 and 1176
    table, optimizer, backward = new_token()
    backward()
    table.weight.grad.data[torch.arange(6) != 5] = 0
    optimizer.step()  # culprit


@fault("decay")
def old_tokens_decay_behind_a_hook():
    table, optimizer, backward = new_token()
    table.weight.register_hook(lambda grad: grad * (torch.arange(6) == 5)[:, None])
    backward()
    optimizer.step()  # culprit


@healthy
def old_tokens_without_decay():
    table, optimizer, backward = new_token(weight_decay=0)
    backward()
    table.weight.grad[:5].zero_()
    optimizer.step()


@healthy
def old_tokens_put_back():
    table, optimizer, backward = new_token()
    old = table.weight.detach().clone()
    backward()
    table.weight.grad[:5] = 0
    optimizer.step()
    with torch.no_grad():
        table.weight[:5] = old[:5]


@fault("inplace")
def branch_that_begins_in_place():  # rosinality/vq-vae-2-pytorch 60
    branch = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4))
    block = Model(lambda self, h: self.branch(h) + h, branch=branch)  # culprit
    block(nn.Linear(4, 4)(torch.randn(6, 4))).square().mean().backward()


@healthy
def block_that_ends_in_place():
    stem = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
    block = Model(lambda self, h: self.branch(h) + h, branch=mlp(4, 4, 4))
    block(stem(torch.randn(6, 4))).square().mean().backward()


def actor_and_critic():
    state = torch.randn(6, 4)
    policy = Categorical(logits=mlp(4, 3)(state))
    return policy.log_prob(policy.sample()), torch.randn(6) - mlp(4, 1)(state).squeeze(1)


@fault("stray-grad")
def advantage_not_detached():  # astariul/encode-attend-navigate-pytorch 2
    log_odds, advantage = actor_and_critic()
    policy_loss = -(log_odds * advantage).mean()  # culprit
    (policy_loss + advantage.pow(2).mean()).backward()


@healthy
def advantage_detached():
    log_odds, advantage = actor_and_critic()
    (advantage.pow(2).mean() - (log_odds * advantage.detach()).mean()).backward()

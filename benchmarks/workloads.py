"""The programs that are measured. Each is a module that turns its input into a loss."""

import torch
import torch.nn.functional as F
from torch import nn


class Chain(nn.Module):
    """Three ops on 8 numbers for each link, so that there is nothing to measure but overhead."""

    def __init__(self, links):
        super().__init__()
        self.links = links
        self.gain, self.shift = nn.Parameter(1.1 * torch.ones(8)), nn.Parameter(0.01 * torch.ones(8))

    def forward(self, signal):
        for _ in range(self.links):
            signal = (signal * self.gain + self.shift).tanh()
        return signal.sum()


class Classifier(nn.Module):
    def __init__(self, network, labels):
        super().__init__()
        self.network, self.labels = network, labels

    def forward(self, batch):
        return F.cross_entropy(self.network(batch).flatten(0, -2), self.labels)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.merge = nn.Linear(128, 384), nn.Linear(128, 128)

    def forward(self, tokens):
        heads = [part.unflatten(2, (4, 32)).transpose(1, 2) for part in self.project(tokens).chunk(3, 2)]
        return self.merge(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))


class Residual(nn.Sequential):
    def forward(self, tokens):
        return tokens + super().forward(tokens)


class Positions(nn.Embedding):
    def forward(self, tokens):
        return tokens + super().forward(torch.arange(self.num_embeddings))


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(32, 64)

    def forward(self, moments):
        memory = None
        for moment in moments:
            memory = self.cell(moment, memory)
        return memory[0].square().mean()


def chain(links=1000):
    return Chain(links), torch.randn(8)


def mlp():
    layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    return Classifier(nn.Sequential(*layers), torch.randint(10, (64,))), torch.randn(64, 784)


def gpt():
    layers = [nn.Embedding(256, 128), Positions(64, 128)]
    for _ in range(4):
        layers.append(Residual(nn.LayerNorm(128), Attention()))
        layers.append(Residual(nn.LayerNorm(128), nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)))
    network = nn.Sequential(*layers, nn.LayerNorm(128), nn.Linear(128, 256))
    return Classifier(network, torch.randint(256, (8 * 64,))), torch.randint(256, (8, 64))


def lstm():
    return Unrolled(), torch.randn(50, 16, 32)


WORKLOADS = {"chain": chain, "mlp": mlp, "gpt": gpt, "lstm": lstm}

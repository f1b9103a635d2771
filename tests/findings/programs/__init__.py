"""Small programs modelled on what people report on forums, by the finding that each should get.

The lines that a finding may point at end in `# culprit`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from torch import nn


@dataclass(frozen=True)
class Program:
    run: Callable
    kind: str | None
    raises: bool


PROGRAMS = {}


def fault(kind, raises=False):
    def register(run):
        assert run.__name__ not in PROGRAMS
        PROGRAMS[run.__name__] = Program(run, kind, raises)
        return run

    return register


healthy = fault(None)


def mlp(*widths, activation=nn.Tanh):
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


class Model(nn.Module):
    """A module of these parts, whose forward is `forward(self, ...)`."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.run(self, *inputs)

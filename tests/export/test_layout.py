"""On random models, nothing in a picture covers anything else."""

import random
from itertools import combinations

import pytest
import torch
from torch import nn

import nbtensor as nt
from nbtensor.export.formats import ExportJob


class Tangle(nn.Module):
    """Each layer's result is added to a random earlier one."""

    def __init__(self, chance, depth):
        super().__init__()
        kinds = [nn.Tanh, lambda: nn.Linear(3, 3), *[lambda: Tangle(chance, depth - 1)] * depth]
        self.layers = nn.ModuleList(chance.choice(kinds)() for _ in range(chance.randint(2, 3)))
        self.skips = [(chance.randint(0, i), chance.randint(0, i)) for i in range(len(self.layers))]

    def forward(self, x):
        states = [x]
        for layer, (first, second) in zip(self.layers, self.skips, strict=True):
            states.append(layer(states[first]) + states[second])
        return states[-1] * states[1]


def meet(a, b):
    return a.x < b.x + b.width and b.x < a.x + a.width and a.y < b.y + b.height and b.y < a.y + a.height


def holds(area, x, y, margin=0):
    return (
        area.x + margin < x < area.x + area.width - margin
        and area.y + margin < y < area.y + area.height - margin
    )


def along(points):
    for a, b, c, d in zip(points[::3], points[1::3], points[2::3], points[3::3], strict=False):
        for t in (n / 12 for n in range(13)):
            weights = (1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3
            yield [
                sum(w * point[axis] for w, point in zip(weights, (a, b, c, d), strict=True))
                for axis in (0, 1)
            ]


@pytest.mark.parametrize("seed", range(12))
def test_cards_boxes_and_links_keep_clear_of_one_another(seed):
    model, x = Tangle(random.Random(seed), depth=2), torch.randn(2, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1) if list(model.parameters()) else None
    with nt.GradientTape() as tape:
        model(x.requires_grad_()).sum().backward()
        if optimizer:
            optimizer.step()
    painter = ExportJob(tape._read(), depth=1 + seed % 4).painter
    layout = painter.layout
    assert set(layout.cards) == set(painter.picture.cards) and set(layout.routes) == set(
        painter.picture.links
    )
    assert not any(meet(a, b) for a, b in combinations(layout.cards.values(), 2))
    for card, area in layout.cards.items():
        assert {fold for fold, box in layout.boxes if meet(box, area)} == set(card.boxes)
    for route in layout.routes.values():
        for x, y in along(route.points):
            assert 0 < x < layout.width and 0 < y < layout.height
            assert not any(holds(area, x, y, margin=1) for area in layout.cards.values())


def test_a_long_chain_is_broken_into_lines_that_suit_a_slide():
    y = torch.tensor(0.5, requires_grad=True)
    with nt.GradientTape() as tape:
        for name in [
            "sin",
            "cos",
            "tanh",
            "exp",
            "log",
            "abs",
            "sqrt",
            "neg",
            "sigmoid",
            "relu",
            "erf",
            "atan",
            "sinh",
            "cosh",
            "asinh",
            "square",
        ]:
            y = getattr(torch, name)(y)
    layout = ExportJob(tape._read(), depth=9).painter.layout
    assert len(layout.cards) == 17
    assert layout.width < 1700 and len({area.y for area in layout.cards.values()}) == 2

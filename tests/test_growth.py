"""Ten times the work costs about ten times, and objects that take no part in it cost nothing."""

import gc
import sys

import pytest
import torch
from torch import nn

import nbtensor as nt
from nbtensor.view.scene import build_scene


def work(run):
    """How many calls it makes, to Python's functions and to built-in ones."""
    count = 0

    def profile(*_):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        run()
    finally:
        sys.setprofile(None)
    return count


def passes(size):
    w = torch.ones(2, requires_grad=True)
    for step in range(size):
        (w * step).sum().backward()


def outputs(size):
    torch.ones(10 * size, 2, requires_grad=True).unbind()[0].sum().backward()


def parameters(size):
    weights = [torch.ones(2, requires_grad=True) for _ in range(2 * size)]
    torch.stack(weights).sum().backward()
    torch.optim.SGD(weights, 0.1, foreach=True).step()


def training(size):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, weight_decay=0.1)
    for _ in range(size // 10):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(torch.randn(4, 2)), torch.randn(4, 2)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()


READERS = {
    "compare": lambda tape: nt.compare(tape, tape),
    "show": lambda tape: build_scene(tape.values[0].recording),
    "diagnose": lambda tape: tape.diagnose(),
}


@pytest.mark.parametrize("program", [passes, outputs, parameters, training])
@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_reading_a_tape_is_linear_in_its_size(program, read):
    def cost(size):
        with nt.GradientTape() as tape:
            program(size)
        assert tape.ops
        return work(lambda: read(tape))

    cost(2)
    assert cost(200) < 12 * cost(20)


@pytest.mark.parametrize("join", [torch.cat, torch.stack, torch.hstack])
def test_explaining_an_op_is_linear_in_its_inputs(join):
    def cost(size):
        with nt.GradientTape() as tape:
            join([torch.ones(2, requires_grad=True) for _ in range(size)]).sum().backward()
        op = tape.ops[-2]
        assert tape.explain(op).closed_form
        return work(lambda: tape.explain(op))

    assert cost(200) < 12 * cost(20)


def test_tracing_is_linear_in_a_models_layers():
    def cost(size):
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(size)))
        return work(lambda: nt.trace(model, torch.ones(2)))

    cost(2)
    assert cost(200) < 12 * cost(20)


@pytest.mark.parametrize("run", [nt.trace, nt.check_gradients])
def test_a_sandbox_looks_at_no_unrelated_object(run, monkeypatch):
    layer, x = nn.Linear(2, 1), torch.ones(2)
    run(layer, x)
    alone = work(lambda: run(layer, x))
    unrelated = [nn.Identity() for _ in range(2000)]
    listed, get_objects = set(), gc.get_objects

    def noting(*generation):
        listed.update(map(id, found := get_objects(*generation)))
        return found

    assert work(lambda: run(layer, x)) < 1.2 * alone
    monkeypatch.setattr(gc, "get_objects", noting)
    run(layer, x)
    assert listed.isdisjoint(map(id, unrelated))

"""Training loops run as without a tape, and each optimiser step is one group."""

from functools import partial

import pytest
import torch
from torch import nn, optim

import nbtensor as nt

OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "SGD foreach": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
    "SGD fused": partial(optim.SGD, lr=0.1, momentum=0.9, fused=True),
    "Adam": partial(optim.Adam, foreach=False),
    "Adam foreach": partial(optim.Adam, foreach=True, amsgrad=True),
    "Adam fused": partial(optim.Adam, fused=True),
    "AdamW": optim.AdamW,
    "AdamW fused": partial(optim.AdamW, fused=True),
    "RMSprop": partial(optim.RMSprop, centered=True),
    "Adafactor": optim.Adafactor,
}


def train(make_optimizer):
    """The layer, and its weight and that weight's gradient at each step."""
    torch.manual_seed(0)
    layer, x, seen = nn.Linear(3, 2), torch.randn(4, 3), []
    optimizer = make_optimizer(layer.parameters())
    for _ in range(3):
        optimizer.zero_grad(set_to_none=False)
        layer(x).pow(2).mean().backward()
        seen.append(torch.stack([layer.weight, layer.weight.grad]).detach())
        nn.utils.clip_grad_norm_(layer.parameters(), 0.1)
        optimizer.step()
    return layer, torch.stack(seen)


def weights(tape):
    used = [op.inputs[1] for op in tape.ops if op.name == "linear"]
    return torch.stack([torch.stack([value.data, value.grad]) for value in used])


def optimizer_groups(tape):
    return [group for group in tape._recording.groups if group.kind == "optimizer"]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_step_of_training_has_its_own_weights_and_gradients(name, device, same, audit):
    plain, seen = train(OPTIMIZERS[name])
    with nt.GradientTape() as tape:
        layer, _ = train(OPTIMIZERS[name])
    same(layer.weight, plain.weight)
    same(weights(tape), seen)
    assert [group.type for group in optimizer_groups(tape)] == [name.split()[0]] * 3

    last_used = newest = tape[layer.weight]
    same(last_used.data, seen[-1, 0])
    while newest.next is not None:
        newest = newest.next
    same(newest.data, plain.weight)
    assert newest.op.group is optimizer_groups(tape)[-1]
    audit(tape)


def test_ops_before_and_after_a_step_are_outside_its_group():
    w = torch.ones(2, requires_grad=True)
    optimizer = optim.SGD([w], lr=0.5)
    with nt.GradientTape() as tape:
        w.sum().backward()
        optimizer.step()
        w * 2
    before, update, after = tape.ops
    assert (before.group, update.group.kind, after.group) == (None, "optimizer", None)
    assert update.source.expression == "optimizer.step()"
    assert [value.name for value in update.inputs] == ["w", "w.grad"]


def test_a_step_that_calls_its_parents_step_is_one_group():
    class Twice(optim.SGD):
        def step(self):
            super().step()
            super().step()

    w = torch.ones(2, requires_grad=True)
    optim.SGD([w])
    with nt.GradientTape() as tape:
        w.sum().backward()
        Twice([w]).step()
    assert [op.group.type for op in tape.ops[1:]] == ["Twice"] * 2
    assert len(optimizer_groups(tape)) == 1


def test_a_step_that_raises_ends_its_group():
    w = torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        with pytest.raises(ZeroDivisionError):
            optim.SGD([w]).step(lambda: 1 / 0)
        y = w * 2
    assert tape[y].op.group is None


def test_each_closure_of_lbfgs_is_a_pass_with_its_own_weights(device, same, audit):
    def fit():
        torch.manual_seed(0)
        layer, x, seen = nn.Linear(3, 2), torch.randn(4, 3), []
        optimizer = optim.LBFGS(layer.parameters(), max_iter=3, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            loss = layer(x).pow(4).mean()
            loss.backward()
            seen.append(torch.stack([layer.weight, layer.weight.grad]).detach())
            return loss

        optimizer.step(closure)
        return torch.stack(seen)

    with nt.GradientTape() as tape:
        fit()
    same(weights(tape), fit())
    assert len(optimizer_groups(tape)) == 1
    audit(tape)


@pytest.mark.needs("sparse kernels")
def test_sparse_adam_updates_as_without_a_tape(device, same, audit):
    def fit():
        torch.manual_seed(0)
        table = nn.Embedding(4, 2, sparse=True)
        optimizer = optim.SparseAdam(table.parameters())
        for _ in range(2):
            table(torch.tensor([0, 0, 2])).pow(2).sum().backward()
            optimizer.step()
        return table.weight

    with nt.GradientTape() as tape:
        weight = fit()
    same(weight, fit())
    audit(tape)


@pytest.mark.parametrize("fused", [pytest.param(False, marks=pytest.mark.needs("float64")), True])
def test_a_scaled_gradient_is_shown_as_the_engine_gave_it_and_then_unscaled(fused, device, same):
    w = torch.tensor([1.0, 2.0], requires_grad=True)
    optimizer, scaler = optim.SGD([w], lr=0.5, fused=fused), torch.amp.GradScaler(device.type, init_scale=8)
    with nt.GradientTape() as tape:
        scaler.scale((w * 3).sum()).backward()
        w.grad.norm()
        scaler.step(optimizer)
        scaler.update()
        after = w.grad + 0
    same(w, [-0.5, 0.5])
    same(after, [3.0, 3.0])
    same(tape[w].grad, [24.0, 24.0])
    same(tape[after].op.inputs[0].data, [3.0, 3.0])
    same(tape[after].op.inputs[0].previous.data, [24.0, 24.0])


def test_a_grad_that_accumulates_between_reads_gets_a_new_value(device):
    w = torch.ones(1, requires_grad=True)
    with nt.GradientTape() as tape:
        for _ in range(3):
            w.sum().backward()
            w.grad.clone()
    assert [op.inputs[0].data.item() for op in tape.ops if op.name == "clone"] == [1, 2, 3]

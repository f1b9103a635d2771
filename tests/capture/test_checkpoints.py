"""Checkpointed code has the numbers of plain torch, and runs no more often."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential, create_selective_checkpoint_contexts

import nbtensor as nt


def saving(*ops):
    contexts = partial(create_selective_checkpoint_contexts, list(ops))
    return partial(checkpoint, use_reentrant=False, context_fn=contexts)


CHECKPOINTS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "saving products": saving(torch.ops.aten.mm.default),
    "saving clones": saving(torch.ops.aten.clone.default, torch.ops.aten.detach.default),
}


@pytest.fixture(params=CHECKPOINTS)
def run_checkpointed(request):
    return CHECKPOINTS[request.param]


def test_a_checkpoint_has_the_values_and_gradients_of_plain_torch(run_checkpointed, agrees, device):
    def program():
        x, w = torch.randn(4, 3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
        h = x * 2
        y = run_checkpointed(lambda v: F.dropout((v @ w).tanh()).clone().sin() @ w, h)
        loss = (y * h).sum() + w.sum()
        return locals()

    agrees(program)


def test_a_checkpoint_inside_a_checkpoint_is_followed(run_checkpointed, agrees, device):
    def program():
        x, w = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)

        def outer(v):
            return checkpoint(lambda u: (u * w).sin(), v * w, use_reentrant=True), v.exp()

        first, second = run_checkpointed(outer, x)
        loss = (first * second).sum()
        return locals()

    agrees(program)


def test_a_checkpointed_function_runs_twice_even_when_the_tape_is_read(run_checkpointed, device):
    runs, x = [], torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        y = run_checkpointed(lambda v: runs.append(1) or v.sin().sin(), x)
        assert str(tape)
        y.sum().backward()
    assert str(tape)
    assert len(runs) == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_layers_of_a_checkpointed_model_keep_their_paths(reentrant, agrees, device):
    def program():
        model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2), nn.Tanh())
        x, weight = torch.randn(3, 2, requires_grad=True), model[0].weight
        loss = checkpoint_sequential(model, 2, x, use_reentrant=reentrant).sum()
        return locals()

    tape = agrees(program)
    assert {op.module for op in tape.ops if op.name == "linear"} == {"model.0", "model.2"}


def test_the_ops_of_a_non_reentrant_checkpoint_appear_once(device):
    x = torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        checkpoint(lambda v: v.sin().exp(), x, use_reentrant=False).sum().backward()
    assert [step.op.name for step in tape.steps] == ["sin", "exp", "sum", "sum", "exp", "sin"]


def test_a_reentrant_checkpoint_is_one_op_whose_second_run_is_a_group_in_the_same_pass(device, same):
    x = torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        y = checkpoint(lambda v: v.sin().exp(), x, use_reentrant=True)
        y.sum().backward()
    again = [op for op in tape.ops if op.name in ("sin", "exp")]
    assert tape.ops[:2] == [tape[y].op, tape[y].contributions[0].op]
    assert [op.group.kind for op in again] == ["recompute"] * 2
    same(again[0].outputs[0].grad, y.detach())
    assert {step.pass_index for step in tape.steps if step.phase == "backward"} == {0}


def test_a_checkpoint_works_after_its_tape_is_gone(run_checkpointed, same):
    x = torch.ones(2, requires_grad=True)
    with nt.GradientTape():
        y = run_checkpointed(torch.sin, x)
    y.sum().backward()
    same(x.grad, torch.ones(2).cos())


def test_both_of_two_nested_tapes_follow_a_checkpoint(run_checkpointed, same):
    x, w = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    with nt.GradientTape() as outer, nt.GradientTape() as inner:
        run_checkpointed(lambda v: (v * w).sin(), x).sum().backward()
    for tape in outer, inner:
        same(tape[x].grad, x.grad)
        same(tape[w].grad, w.grad)
    assert [op.name for op in outer.ops] == [op.name for op in inner.ops]

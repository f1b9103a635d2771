"""The tape's own backward passes are right where rows interact or recording stopped, and change nothing."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nbtensor as nt
from nbtensor.api.auto_backward import AutoBackward

MIXES = {
    "mean": lambda x: x - x.mean(0),
    "batch norm": lambda x: nn.functional.batch_norm(x, None, None, training=True),
    "softmax": lambda x: x.softmax(0),
    "one pair": lambda x: torch.cat([x[:4], x[4:] * x[:1]]),
    "faint": lambda x: x + 1e-9 * x.flip(0),
    "independent": lambda x: x.softmax(1),
}


def own_blocks(function, x):
    whole = torch.autograd.functional.jacobian(function, x)
    return torch.stack([whole[row, :, row] for row in range(len(x))])


@pytest.mark.parametrize("name", MIXES)
def test_batch_jacobian_gives_each_rows_own_block_and_so_does_its_replay(name):
    x, other = torch.randn(5, 3, dtype=torch.float64, requires_grad=True), torch.randn(5, 3).double()
    draws = torch.get_rng_state()
    with nt.GradientTape() as outer:
        with nt.GradientTape() as tape:
            y = MIXES[name](x)
        blocks = tape.batch_jacobian(y, x)
    assert_close(blocks, own_blocks(MIXES[name], x), rtol=0, atol=1e-12)
    assert torch.equal(torch.get_rng_state(), draws) and not tape._read().passes
    assert_close(outer.what_if({x: other})[blocks].data, own_blocks(MIXES[name], other))


def test_independent_rows_share_their_passes():
    x, passes = torch.randn(256, 2, requires_grad=True), []
    with nt.GradientTape() as tape:
        y = x.sin()
    y.register_hook(passes.append)
    assert_close(tape.batch_jacobian(y, x), x.detach().cos().diag_embed())
    assert len(passes) == 2 * 8 + 1


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.generator, self.calls = nn.BatchNorm1d(2), torch.Generator(), 0
        self.register_buffer("average", torch.zeros(2))

    def forward(self, x):
        self.calls += 1
        self.average = self.average / 2 + x.detach().mean(0)
        torch.rand(1), torch.rand(1, generator=self.generator), random.random()
        return self.norm(x).relu_().tanh()


def in_a_cell(run, x):
    with AutoBackward({}, "cell"):
        return run(x).sum()


def in_forward_mode(run, x):
    with nt.ForwardAccumulator(x, 1.0):
        return run(x).sum()


def asking(method):
    def ask(run, x):
        with nt.GradientTape() as tape:
            y = run(x)
        try:
            getattr(tape, method)(y, x)
        except RuntimeError as error:
            assert "use_reentrant" in str(error)
        return y.sum()

    return ask


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "ask", [in_a_cell, in_forward_mode, *map(asking, ["gradient", "jacobian", "batch_jacobian"])]
)
def test_a_checkpoint_that_runs_again_for_the_tape_leaves_no_trace(ask, reentrant):
    def outcome(ask):
        model, x = Stateful(), copy.deepcopy(start)
        torch.manual_seed(0)
        random.seed(0)
        loss = ask(lambda x: checkpoint(model, x, use_reentrant=reentrant, preserve_rng_state=False), x)
        state = [*map(torch.clone, model.buffers()), torch.get_rng_state(), model.generator.get_state()]
        state += [model.calls, random.random(), model.norm.num_batches_tracked._version]
        loss.backward()
        return state, x.grad, list(model.buffers())

    start = torch.randn(4, 2, requires_grad=True)
    assert_close(outcome(ask), outcome(lambda run, x: run(x).sum()), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Recording stopped")
@pytest.mark.parametrize("accessed", [True, False])
def test_past_max_ops_a_source_that_was_used_later_has_its_derivatives(accessed):
    x, w, early, unused = (torch.full((2, 1), n, requires_grad=True) for n in (2.0, 3.0, 5.0, 7.0))
    before = early * 2
    with nt.GradientTape(True, accessed, max_ops=1) as tape:
        tape.watch([] if accessed else [w, before])
        h = (x + 1) * w
        y = h * h * before
    grads = tape.gradient(y, [w, h, before])
    assert_close(grads, list(torch.autograd.grad(y.sum(), [w, h, before], retain_graph=True)))
    assert_close(tape.jacobian(y, w).reshape(2, 2), grads[0].flatten().diag())
    assert_close(tape.batch_jacobian(y, w), grads[0][..., None])
    assert tape.gradient(y, [unused, early]) == [None, None]
    assert (tape.gradient(y, x) is not None) == accessed
    if accessed:
        with pytest.raises(RuntimeError, match="max_ops"):
            tape.watched_variables()


@pytest.mark.filterwarnings("ignore:Recording stopped")
def test_past_max_ops_a_tangent_counts_the_later_ops():
    x = torch.tensor(2.0)
    accumulator = nt.ForwardAccumulator(x, 1.0)
    accumulator._recorder._max_ops = 1
    with accumulator:
        y = x * 3
        y *= 5
        z = y * x
    assert accumulator.jvp(y) == 15 and accumulator.jvp(z) == 60


@pytest.mark.filterwarnings("ignore:Recording stopped")
def test_past_max_ops_a_hook_takes_no_part_in_a_tangent():
    x = torch.tensor(2.0, requires_grad=True)
    accumulator = nt.ForwardAccumulator(x, 1.0)
    accumulator._recorder._max_ops = 1
    with accumulator:
        h = (x + 1) * x
        h.register_hook(lambda grad: grad * 10)
        h = h * 3
    assert accumulator.jvp(h) == 15
    h.backward()
    assert x.grad == 150


@pytest.mark.filterwarnings("ignore:Recording stopped")
def test_past_max_ops_a_retained_grad_is_left_alone():
    x = torch.tensor(2.0, requires_grad=True)
    with nt.GradientTape(max_ops=1) as tape:
        h = (x + 1) * x
        h.retain_grad()
        y = h * 3
    assert tape.gradient(y, x) == 15 and h.grad is None


@pytest.mark.filterwarnings("ignore:Recording stopped")
def test_a_cell_past_max_ops_does_not_differentiate_an_earlier_scalar():
    x = torch.tensor(2.0, requires_grad=True)
    with AutoBackward({}, "cell", max_ops=1) as cell:
        x * 3 * 5
    assert not cell.tape._read().passes and "did not differentiate" in str(cell.tape)

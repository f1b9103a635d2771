"""Each device has its own generator and its own autocast, and a replay needs both."""

import pytest
import torch
import torch.nn.functional as F

import nbtensor as nt


def states(accelerator):
    return torch.get_rng_state().tolist(), torch.get_device_module(accelerator).get_rng_state().tolist()


class Noisy(torch.autograd.Function):
    """Draws from the CPU's generator, from the accelerator's, and from the one that it is given."""

    @staticmethod
    def forward(ctx, x, accelerator, generator):
        noises = (torch.rand(x.shape, device=device) for device in ("cpu", accelerator))
        return x * (sum(noise.to(x) for noise in noises) + torch.empty_like(x).uniform_(generator=generator))

    backward = staticmethod(lambda ctx, grad: (grad, None, None))


@pytest.mark.parametrize(
    "draw",
    [
        lambda x, *_: F.dropout(x),
        lambda x, accelerator, _: x * torch.rand_like(x, device=accelerator).to(x),
        lambda x, *_: x * torch.rand_like(x, device="cpu").to(x),
        lambda x, _, generator: x * torch.poisson(x.detach() / x.detach() * 9, generator),
        lambda x, _, generator: x * torch.bernoulli(x.detach() * 0 + 0.5, generator=generator),
        Noisy.apply,
    ],
)
def test_a_replay_draws_the_same_numbers_and_moves_no_generator(device, accelerator, draw, same):
    x, generator = torch.ones(32, requires_grad=True), torch.Generator(device).manual_seed(3)
    with nt.GradientTape() as tape:
        y = draw(x, accelerator, generator)
        y.sum().backward()
    before = states(accelerator), generator.get_state().tolist()
    same(tape.what_if({x: 2 * x.detach()})["y"].data, 2 * y)
    assert (states(accelerator), generator.get_state().tolist()) == before


def test_a_traced_call_draws_the_same_numbers_each_time(device, accelerator, same):
    x = torch.ones(32)
    traced = nt.trace(lambda x: F.dropout(x), x)
    expected = F.dropout(x)
    before = states(accelerator)
    same(traced.what_if({"x": x}).values[-1].data, expected)
    assert states(accelerator) == before


def test_a_traced_batch_norm_reads_its_count(device, same):
    model, x = torch.nn.BatchNorm1d(2, momentum=None), torch.randn(3, 2)
    (op,) = [op for op in nt.trace(model, x).what_if({"input": x}).ops if op.name == "batch_norm"]
    same(op.outputs[0].data, model(x))


def test_autocast_is_recorded_and_replayed(device, same):
    x, w = torch.randn(2, 3), torch.randn(3, 3, requires_grad=True)
    with nt.GradientTape() as tape:
        with torch.autocast(device.type, torch.bfloat16):
            low = x @ w
        full = x @ w
    assert (tape[low].op.autocast, tape[full].op.autocast) == (torch.bfloat16, None)
    with torch.autocast(device.type, torch.float16):  # the caller's autocast must not reach the replay
        replayed = tape.what_if({x: 2 * x})
    same(replayed["low"].data, 2 * low)
    same(replayed["full"].data, 2 * full)


def test_autocast_is_recorded_where_torchs_quick_test_misses_it(accelerator, monkeypatch):
    monkeypatch.setattr(torch._C, "_is_any_autocast_enabled", lambda: False)  # as it does for MPS
    x = torch.ones(2, 2, device=accelerator)
    with nt.GradientTape() as tape, torch.autocast(accelerator.type, torch.bfloat16):
        y = x @ x
    assert tape[y].op.autocast == torch.bfloat16


def test_a_live_session_keeps_its_callers_autocast(device):
    x = torch.ones(2, 2)
    with torch.autocast(device.type, torch.bfloat16):
        session = nt.live(lambda: x @ x)
    session.resume()
    assert session.result.dtype == torch.bfloat16

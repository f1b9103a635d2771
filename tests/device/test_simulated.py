"""The simulated device differs from the CPU in the ways that the other tests rely on."""

import threading

import pytest
import torch


@pytest.fixture
def simulated(accelerator):
    if accelerator.type != "simulated":
        pytest.skip("this machine has a real accelerator")
    return accelerator


def test_its_backward_runs_on_another_thread(simulated):
    x, threads = torch.ones(2, device=simulated, requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.sum().backward()
    assert threads and threading.get_ident() not in threads


def test_it_has_its_own_generator(simulated):
    before = torch.get_rng_state()
    first, second = torch.rand(4, device=simulated), torch.rand(4, device=simulated)
    torch.manual_seed(0)
    assert first.tolist() == torch.rand(4, device=simulated).tolist() != second.tolist()
    assert torch.equal(torch.get_rng_state(), before)


def test_it_has_no_float64_and_does_not_mix_with_the_cpu(simulated):
    x = torch.ones(2, device=simulated)
    with pytest.raises(TypeError, match="no float64"):
        x.double()
    with pytest.raises(TypeError, match="no float64"):
        x.sum(dtype=torch.float64)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)


def test_it_has_its_own_autocast(simulated):
    x = torch.ones(2, 2)
    with torch.autocast(simulated.type, torch.bfloat16):
        assert ((x.to(simulated) @ x.to(simulated)).dtype, (x @ x).dtype) == (torch.bfloat16, torch.float32)


def test_its_numbers_are_the_cpus(simulated, same):
    def outcome(device):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 2), torch.nn.BatchNorm2d(2)).to(device)
        model(torch.randn(2, 1, 3, 3).to(device))[:, 1].relu_().sum().backward()
        return [model[0].weight.grad.cpu(), model[1].running_mean.cpu()]

    for actual, expected in zip(outcome(simulated), outcome("cpu"), strict=True):
        same(actual, expected)

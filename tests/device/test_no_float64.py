"""All that computes in float64 gives the CPU's answers on a device that has none."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nbtensor as nt
from nbtensor.common import stats
from nbtensor.common.torch_versions import HAS_TORCHSCRIPT


class Scale(torch.autograd.Function):
    """Its gradient for `x` is `factor` times the right one."""

    @staticmethod
    def forward(ctx, x, weight, factor):
        ctx.save_for_backward(x, weight)
        ctx.factor = factor
        return x * x * weight * torch.ones(2)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return ctx.factor * 2 * x * weight * grad, x * x * grad, None


@pytest.mark.parametrize("factor", [1, 7])
def test_a_custom_backward_is_checked(device, factor):
    x, weight = torch.tensor([1.0, 2.0], requires_grad=True), torch.tensor([3.0, 4.0], requires_grad=True)
    with nt.GradientTape() as tape:
        Scale.apply(x, weight, factor).sum().backward()
    assert [finding.kind for finding in tape.diagnose()] == ["wrong-custom-gradient"] * (factor != 1)
    assert nt.check_gradients(lambda x, weight: Scale.apply(x, weight, factor), x, weight).ok == (factor == 1)
    assert nt.check_gradients(lambda x: Scale.apply(x, weight, factor), x).ok == (factor == 1)


def test_a_replay_makes_tensors_on_the_default_device(device, same):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    with nt.GradientTape() as tape:
        y = Scale.apply(x, torch.empty(2).fill_(3), 1)
    same(tape.what_if({x: [2.0, 3.0]})[y].data, [12.0, 27.0])


def test_a_check_follows_every_way_to_name_the_device(device):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout())
    x, rows, generator = torch.randn(3, 2), torch.tensor([2, 0]), torch.Generator(device)

    def loss(x):
        made = (
            torch.ones(2, device=device) + torch.ones(2, device=device.type) + torch.ones(2).to(device.type)
        )
        noise = torch.rand(2, device=device, generator=generator)
        return model(x.to(device)).index_select(0, rows) * made * noise

    assert nt.check_gradients(loss, x).ok and nt.check_gradients(model, x).ok
    assert {tensor.device for tensor in model.state_dict().values()} == {x.device}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("convert", [lambda model: model, *([torch.jit.script] if HAS_TORCHSCRIPT else [])])
def test_a_modules_own_weights_are_checked(device, convert):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    report = nt.check_gradients(convert(model), torch.ones(2))
    assert report.ok and "0.weight" in str(report)
    assert "1.weight" not in str(report) or convert is torch.jit.script


def test_a_check_says_that_it_moved_to_the_cpu(device):
    x = torch.ones(2)
    assert ("on the CPU" in str(nt.check_gradients(torch.sin, x))) == (device.type in ("mps", "simulated"))


@pytest.mark.parametrize(
    ("answer", "hint"),
    [
        ([[-6.0, -12.0]], "sign"),
        ([[6.0], [12.0]], "transpose"),
        ([[3.0, 6.0]], "1/2"),
        ([[6.0, 1.0]], "1 of 2"),
    ],
)
def test_a_wrong_answer_gets_its_hint(device, answer, hint):
    x = torch.tensor([[1.0, 2.0]], requires_grad=True)
    with nt.GradientTape() as tape:
        (x * x * torch.ones(3, 2)).sum().backward()
    assert tape.check({"x": [[6.0, 12.0]]}).ok
    assert hint in str(tape.check({"x": answer}))


def test_a_tape_compares_with_the_cpus(accelerator):
    def taped(device, dtype, shift=0.0):
        x = torch.ones(3, dtype=dtype, device=device, requires_grad=True)
        with nt.GradientTape() as tape:
            (x.expand(2, 3) * torch.arange(3, device=device) + shift).sum().backward()
        return tape

    ours = taped(accelerator, torch.float32)
    for dtype in torch.float32, torch.float64:
        assert nt.compare(ours, taped("cpu", dtype)).ok and not nt.compare(ours, taped("cpu", dtype, 1.0)).ok


def test_unfold_has_its_rule(device):
    x = torch.randn(1, 1, 3, 3, requires_grad=True)
    with nt.GradientTape() as tape:
        F.unfold(x, 2).sum().backward()
    assert "9 of 9 were used, 5 of them more than once" in str(tape.explain(tape[x].contributions[0].op))


@pytest.mark.parametrize(
    "numbers",
    [[1.0, math.nan, -math.inf, 0.0, 2.5], [3e38, 3e38, 3e38], [1e-30, 3e-30], [1e6 + 0.5, 1e6 + 1]],
)
def test_statistics_are_the_cpus(accelerator, numbers):
    on_cpu = torch.tensor(numbers)
    finite = on_cpu[on_cpu.isfinite()].double()
    counts = on_cpu.isnan().sum(), on_cpu.isinf().sum(), (on_cpu == 0).sum()
    expected = [
        float(n) for n in (*counts, finite.min(), finite.max(), finite.mean(), finite.std(), finite.norm())
    ]
    tensor = on_cpu.to(accelerator)
    assert list(stats.stats(tensor)) == pytest.approx(expected, rel=1e-12, abs=0)
    assert list(stats.Sketch.of(tensor).stats) == pytest.approx(expected, rel=1e-6, abs=0)
    assert stats.histogram(tensor, stats.stats(tensor), 2) == stats.histogram(on_cpu, stats.stats(on_cpu), 2)


def test_a_sketch_counts_past_what_float32_holds(accelerator, tmp_path):
    count = 2**24 + 1
    x = torch.zeros(1, device=accelerator).expand(count)
    assert stats.Sketch.of(x).stats.zeros == stats.Sketch.of(x.log()[:1].expand(count)).stats.inf == count


def test_a_sketch_is_saved_and_replayed(device, tmp_path):
    x = torch.arange(2000.0, requires_grad=True)
    with nt.GradientTape(max_bytes=20_000) as tape:
        y = x * 2 * 3
        total = y.sum()
    assert tape[y].data is None
    tape.save(tmp_path / "sketch.tape")
    assert nt.load(tmp_path / "sketch.tape")["y"].kept.stats.mean == pytest.approx(5997)
    assert tape.what_if({x: 2 * x.detach()})["total"].data == 2 * total

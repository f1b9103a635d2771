import math

import pytest
import torch
from torch import nn

import nbtensor as nt
from nbtensor.common.stats import Sketch
from nbtensor.view.detail import detail
from nbtensor.view.scene import build_scene


def held_bytes(tape):
    gradients = [gradient for value in tape.values for gradient in value.gradients.values()]
    holders = [*tape.values, *gradients, *(part for gradient in gradients for part in gradient.contributions)]
    tensors = [holder.kept for holder in holders if isinstance(holder.kept, torch.Tensor)]
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def test_views_of_a_large_tensor_take_no_memory_in_either_direction(device, agrees):
    def program():
        x = torch.randn(40, 60, requires_grad=True)
        flipped = x.T
        blocks = flipped.unflatten(0, (6, 10))
        moved = blocks.permute(2, 0, 1)
        loss = moved.square().sum()
        return locals()

    tape = agrees(program)
    assert held_bytes(tape) < 3.1 * 40 * 60 * 4  # x, its square, and one gradient


def test_a_view_keeps_its_numbers_when_its_base_is_written_to(device, same):
    x = torch.arange(4000.0)
    with nt.GradientTape() as tape:
        before = x[1000:3000:2][5:]
        x.mul_(2)
        after = x[1000:3000:2][5:]
        beyond = after.as_strided((2000,), (1,), 0)
    same(tape.ops[1].outputs[0].data, torch.arange(1010.0, 3000, 2))
    same(tape[after].data, before)
    same(tape[beyond].data, x[:2000])


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        torch.bfloat16,
        pytest.param(torch.float64, marks=pytest.mark.needs("float64")),
        torch.complex64,
        torch.int32,
    ],
)
@pytest.mark.parametrize("spoiled", [False, True])
def test_past_max_bytes_a_tensor_keeps_its_statistics(device, dtype, spoiled):
    x = (torch.randn(3, 300, 400) * 10 + 2).to(dtype).transpose(0, 2)
    x[:5] = 0
    if spoiled and dtype != torch.int32:
        x[7, :2], x[8, 0, 0], x[9, 0, 0] = math.nan, math.inf, -math.inf
    with nt.GradientTape(max_bytes=0) as tape:
        y = x.clone()
    numbers = (x.abs() if x.is_complex() else x).cpu().double()
    finite = numbers[numbers.isfinite()]
    counts = numbers.isnan().sum(), numbers.isinf().sum(), (numbers == 0).sum()
    expected = *counts, finite.min(), finite.max(), finite.mean(), finite.std(), finite.norm()
    assert tape[y].data is None
    assert tape[y].kept.stats == pytest.approx([number.item() for number in expected])


def test_values_gradients_and_contributions_together_stay_within_max_bytes(device):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(8)))
    x = torch.randn(64, 64)
    with nt.GradientTape(max_bytes=500_000) as tape:
        model(x).sum().backward()
    assert 400_000 < held_bytes(tape) <= 500_000
    hidden = model[0](x)
    (expected,) = torch.autograd.grad(model[1:](hidden).sum(), hidden)
    (gradient,) = tape.ops[1].outputs[0].gradients.values()
    assert gradient.kept.stats.norm == pytest.approx(expected.norm().item())
    assert isinstance(gradient.contributions[0].kept, Sketch)


@pytest.mark.parametrize("is_read_meanwhile", [False, True])
@pytest.mark.parametrize("steps", [1, 5])
def test_the_newest_gradients_of_parameters_have_first_claim(device, same, steps, is_read_meanwhile):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))
    with nt.GradientTape(max_bytes=200_000) as tape:
        for _ in range(steps):
            model.zero_grad()
            loss = model(torch.randn(32, 64).T.T).square().sum()
            assert not is_read_meanwhile or tape.ops
            loss.backward()
    for parameter in model.parameters():
        same(tape[parameter].grad, parameter.grad)
    assert held_bytes(tape) <= 200_000 + 3_000 * steps  # small tensors are kept regardless
    assert all(value.kept is not None for value in tape.values)


def test_an_evicted_copy_and_its_views_keep_their_statistics(device, same):
    w = torch.randn(10_000, requires_grad=True)
    with nt.GradientTape(max_bytes=90_000) as tape:
        y = w.detach() * 2
        half, few = y[::2], y[:3]
        w.sum().square().backward(inputs=[w])
        (w * 3).sum().backward()
    same(tape[w].grad, torch.full((10_000,), 3.0))
    assert [tape[tensor].kept.stats.norm for tensor in (y, half)] == pytest.approx(
        [y.norm().item(), half.norm().item()]
    )
    same(tape[few].data, few)


def test_results_are_evicted_before_the_inputs_that_a_replay_needs(device, same):
    x, w = torch.randn(10_000), torch.randn(10_000, requires_grad=True)
    with nt.GradientTape(max_bytes=130_000) as tape:
        (x.sin() * w).sum().backward()
    assert tape.ops[0].outputs[0].data is None
    same(tape[w].grad, x.sin())
    same(tape.what_if({x: 2 * x})[w].grad, (2 * x).sin())


def test_nothing_is_evicted_for_a_gradient_that_cannot_fit(device, same):
    x, w = torch.randn(2000), torch.randn(2000, 100, requires_grad=True)
    with nt.GradientTape(max_bytes=100_000) as tape:
        (x @ w).square().sum().backward()
    same(tape[x].data, x)
    assert tape[w].gradients[0].kept.stats.norm == pytest.approx(w.grad.cpu().double().norm().item())


def test_the_viewer_draws_a_sketch_and_marks_its_nans(device):
    x = torch.ones(100, 100)
    x[99, 99] = -1
    with nt.GradientTape(max_bytes=0) as tape:
        y = x.sqrt()
    recording, index = tape[y].recording, tape[y].index
    scene = build_scene(recording)
    glance = scene["glances"][scene["values"][str(index)]["data"]]
    assert (glance["nan"], glance["rows"]) == (1, 20)
    assert "max_bytes" in scene["notes"][0]
    statistics = detail(tape[y].kept)["statistics"]
    assert (statistics["count"], statistics["nan"], statistics["finite"]["mean"]) == (10_000, 1, 1)


def test_every_op_is_timed(device):
    x = torch.ones(3, requires_grad=True)
    with nt.GradientTape() as tape:
        for _ in range(3):
            x = x.sin()
    assert all(type(op.seconds) is float and op.seconds > 0 for op in tape.ops)


def test_a_storage_that_the_program_has_shrunk_is_not_read_past_its_end(fresh_python):
    program = """
        import torch, nbtensor as nt
        flat = torch.ones(2**24)
        end, strided = flat[-4:], flat[:: 2**20]
        with nt.GradientTape() as tape:
            end.detach()
            flat.untyped_storage().resize_(64)
            end.detach(), strided.detach(), flat.detach()
        print([op.outputs[0].data is None for op in tape.ops])
    """
    assert fresh_python(program) == "[False, True, True, True]\n"


@pytest.mark.parametrize("start", [0, 4])
def test_memory_that_the_program_has_freed_is_not_read(start, fresh_python):
    program = f"""
        import torch, nbtensor as nt
        for _ in range(2):
            flat = torch.arange(8.0)
            view, part, unused = flat[{start}:], flat[{start}:].data, flat[{start}:].data
            with nt.GradientTape() as tape:
                y = view * part
                flat.add_(1)
                view.detach(), view.data
                flat.untyped_storage().resize_(0)
                view.detach(), view.data, unused.detach()
            print(tape[y].data[-1].item())
    """
    assert fresh_python(program).split() == ["49.0", "49.0"]

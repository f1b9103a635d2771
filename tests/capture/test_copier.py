import math

import pytest
import torch
from torch import nn

import nbtensor as nt
from nbtensor.common.stats import Sketch
from nbtensor.view.detail import detail
from nbtensor.view.scene import build_scene


def held_bytes(tape):
    tensors = [
        tensor
        for value in tape.values
        for tensor in (value.data, value.grad, *(part.grad for part in value.contributions))
        if tensor is not None
    ]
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
    "dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64, torch.int32]
)
@pytest.mark.parametrize("spoiled", [False, True])
def test_past_max_bytes_a_tensor_keeps_its_statistics(device, dtype, spoiled):
    x = (torch.randn(3, 300, 400) * 10 + 2).to(dtype).transpose(0, 2)
    x[:5] = 0
    if spoiled and dtype != torch.int32:
        x[7, :2], x[8, 0, 0], x[9, 0, 0] = math.nan, math.inf, -math.inf
    with nt.GradientTape(max_bytes=0) as tape:
        y = x.clone()
    numbers = (x.abs() if x.is_complex() else x).double()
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
    first = model[0][0].weight
    (gradient,) = tape[first].gradients.values()
    assert tape[first].grad is None
    assert gradient.kept.stats.norm == pytest.approx(first.grad.norm().item())
    assert isinstance(gradient.contributions[0].kept, Sketch)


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

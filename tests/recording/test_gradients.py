"""A value's gradient is None only if none arrived, and its statistics are known past `max_bytes`."""

import pytest
import torch
from torch import nn

import nbtensor as nt
from nbtensor.view.requests import answer
from nbtensor.view.scene import build_scene


def past_max_bytes():
    x, unused = (torch.randn(64, 64, requires_grad=True) for _ in range(2))
    with nt.GradientTape(max_bytes=0) as tape:
        unused.exp()
        h = x.sin()
        h.retain_grad()
        (h * h.cos()).sum().backward()
    return tape, h, unused


def test_a_gradient_that_was_not_kept_raises_and_one_that_never_came_is_none():
    tape, h, unused = past_max_bytes()
    with pytest.raises(RuntimeError, match=r"gradient of h arrived.*max_bytes.*grad_stats"):
        _ = tape[h].grad
    with pytest.raises(RuntimeError, match=r"mul sent.*max_bytes"):
        _ = tape[h].contributions[0].grad
    assert tape[h].has_grad
    assert (tape[unused].grad, tape[unused].grad_stats, tape[unused].has_grad) == (None, None, False)


def test_a_sum_of_parts_that_were_not_kept_raises_too():
    h = torch.randn(64, 64, requires_grad=True) * 2
    with nt.GradientTape(max_bytes=0) as tape:
        (h.sin() + h.cos()).square().sum().backward()
    tape[h].gradients[0].kept = tape[h].contributions[0].kept = None
    for holder, name in (tape[h], "grad"), (tape[h], "grad_stats"), (tape[h].contributions[0], "grad"):
        with pytest.raises(RuntimeError, match="max_bytes"):
            getattr(holder, name)


@pytest.mark.parametrize("max_bytes", [0, 2**20])
def test_statistics_are_torchs_whether_or_not_the_numbers_were_kept(max_bytes):
    x = torch.randn(64, 64, requires_grad=True)
    with nt.GradientTape(max_bytes=max_bytes) as tape:
        x.relu().square().sum().backward()
        found = tape[x].stats, tape[x].grad_stats
    assert [op.name for op in tape.ops] == ["relu", "square", "sum"]
    for stats, tensor in zip(found, (x.detach().double(), x.grad.double()), strict=True):
        assert isinstance(stats, nt.Stats)
        expected = 0, 0, (tensor == 0).sum(), tensor.min(), tensor.max(), tensor.mean(), tensor.std()
        assert list(stats) == pytest.approx([*map(float, expected), float(tensor.norm())])


def test_a_traced_value_has_no_numbers_but_says_whether_a_gradient_arrived():
    tape = nt.trace(lambda x, w: (x * w).sum().backward(), torch.ones(2), nn.Parameter(torch.ones(2)))
    assert [(tape[name].grad, tape[name].has_grad) for name in "xw"] == [(None, False), (None, True)]
    assert tape["w"].contributions[0].grad is tape["w"].stats is tape["w"].grad_stats is None


def test_nothing_that_shows_such_a_tape_raises():
    tape, h, _ = past_max_bytes()
    assert "<not kept>" in repr(tape[h].contributions) and repr(tape[h].gradients) and str(tape)
    assert all(tape.explain(op).terms for op in tape.ops[1:])
    recording = tape[h].recording
    assert build_scene(recording)["accounts"]
    request = {"value": tape[h].index, "of": "gradient", "pass": 0, "arrived": 1}
    assert answer(recording, "tensor", request)["statistics"]["count"] == 64 * 64

"""A tape that reached a limit says what it did not look at, and blames nothing on what it missed."""

import pytest
import torch
import torch.nn.functional as F

import nbtensor as nt

from .test_programs import PROGRAMS

pytestmark = pytest.mark.filterwarnings("error:The check for", "ignore:Recording stopped")


def kinds(tape, **options):
    return [finding.kind for finding in tape.diagnose(**options)]


def test_a_nan_after_max_ops_is_no_all_clear(tmp_path):
    w = torch.ones(2, requires_grad=True)
    with nt.GradientTape(max_ops=2) as tape:
        (w * 2 - 3).log().sum().backward()
    tape.save(tmp_path / "run.nbtape")
    for findings in tape.diagnose(), nt.load(tmp_path / "run.nbtape").diagnose():
        assert [finding.kind for finding in findings] == ["incomplete"]
        assert "`max_ops`, after 2 ops" in repr(findings) and "max_ops" in findings._repr_html_()
    assert kinds(tape, ignore="incomplete") == []


def test_a_nan_before_max_ops_is_found():
    w = torch.ones(2, requires_grad=True)
    with nt.GradientTape(max_ops=3) as tape:
        (w - 3).log().exp().exp().sum()
    assert [(f.kind, f.op.name) for f in tape.diagnose()] == [("nan-forward", "log"), ("incomplete", "exp")]


@pytest.mark.parametrize(
    ("name", "max_ops"),
    [
        ("gan_with_both_steps", 149),
        ("truncated_backprop_from_a_learned_start", 32),
        ("critic_loss_with_no_optimizer", 35),
        ("heads_take_turns", 36),
        ("rank_one_fit", 3),
        ("contrastive_loss_without_its_diagonal", 13),
        ("illegal_moves_masked", 21),
    ],
)
def test_a_healthy_program_that_is_cut_short_gets_no_false_alarm(name, max_ops, record):
    assert kinds(record(PROGRAMS[name].run, max_ops=max_ops)) == ["incomplete"]


def written_through_data(write):
    w = torch.randn(64, 64, requires_grad=True)
    with nt.GradientTape(max_bytes=0) as tape:
        h = w * 2
        loss = h.square().sum()
        write(h.data)
        loss.backward()
    return tape


def test_a_silent_write_past_max_bytes_is_found_if_the_statistics_change():
    (finding,) = written_through_data(lambda data: data.add_(1)).diagnose()
    assert finding.kind == "inplace" and "size at least 64)" in finding.message


def test_a_silent_write_that_keeps_the_statistics_is_not_passed():
    tape = written_through_data(lambda data: data.copy_(data.flip(0)))
    (finding,) = tape.diagnose()
    assert (finding.kind, finding.op.name) == ("incomplete", "copy_") and "max_bytes" in finding.message
    assert kinds(tape, ignore="inplace") == []


class WrongSquare(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * x)
    backward = staticmethod(lambda ctx, grad: 3 * grad)


@pytest.mark.parametrize(("max_bytes", "kind"), [(2**20, "wrong-custom-gradient"), (0, "incomplete")])
def test_a_custom_backward_is_checked_or_said_not_to_be(max_bytes, kind):
    w = torch.randn(64, 64, requires_grad=True)
    with nt.GradientTape(max_bytes=max_bytes) as tape:
        WrongSquare.apply(w * 2).sum().backward()
    assert kinds(tape) == [kind]


@pytest.mark.filterwarnings("ignore:Checking the backward")
def test_a_custom_backward_that_cannot_be_run_again_is_not_passed(tmp_path):
    calls = iter([1])

    class Once(WrongSquare):
        forward = staticmethod(lambda ctx, x: x * x * next(calls))

    with nt.GradientTape() as tape:
        Once.apply(torch.ones(2, requires_grad=True)).sum().backward()
    tape.save(tmp_path / "run.nbtape")
    for findings in tape.diagnose(), nt.load(tmp_path / "run.nbtape").diagnose():
        assert "Once could not be run again" in repr(findings) and "No findings" not in repr(findings)


@pytest.mark.parametrize(("normalise", "expected"), [(True, ["incomplete"]), (False, [])])
def test_a_softmax_by_hand_past_max_bytes_is_not_passed(normalise, expected):
    w = torch.randn(256, 10, requires_grad=True)
    with nt.GradientTape(max_bytes=0) as tape:
        scores = w.exp()
        scores = scores / scores.sum(1, keepdim=True) if normalise else scores
        F.cross_entropy(scores, torch.arange(256) % 10).backward()
    assert kinds(tape) == expected


@pytest.mark.parametrize(("low", "expected"), [(-2.0, []), (None, ["incomplete"])])
def test_a_clamp_whose_harm_sketches_cannot_judge_is_not_passed(low, expected):
    start = torch.full((64, 64), low) if low else torch.tensor([-2.0, 2.0]).repeat(64, 32)
    w = start.requires_grad_()
    with nt.GradientTape(max_bytes=0) as tape:
        (w * 1).clamp(-1, 1).sum().backward()
    assert kinds(tape) == expected

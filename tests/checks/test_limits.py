"""Past `max_ops` and `max_bytes`, nothing is passed or marked that the tape did not see."""

import pytest
import torch
from torch import nn

import nbtensor as nt
from nbtensor.view.explanations import Explainer
from nbtensor.view.quiz import as_quiz

pytestmark = pytest.mark.filterwarnings("ignore:Recording stopped")


def train(first=1.0, last=1.0, **limits):
    w = torch.tensor(2.0, requires_grad=True)
    with nt.GradientTape(**limits) as tape:
        for scale in first, 1.0, 1.0, last:
            h = w * scale
            loss = h * w
            loss.backward()
    return tape


@pytest.mark.parametrize("limits", [(3, 3), (3, 100), (100, 3), (4, 5), (5, 2)])
def test_tapes_that_differ_only_after_max_ops_neither_agree_nor_differ(limits):
    report = nt.compare(train(max_ops=limits[0]), train(last=5.0, max_ops=limits[1]))
    assert not report.ok and report.unchecked and report.differences == []
    for shown in repr(report), report._repr_html_():
        assert "max_ops" in shown and "tapes agree" not in shown


def test_a_difference_before_max_ops_is_found():
    report = nt.compare(train(max_ops=3), train(first=5.0))
    assert (report.first.name, report.first.largest) == ("h", 8)


def test_ops_that_the_whole_tape_lacks_are_a_difference():
    with nt.GradientTape() as whole:
        torch.ones(2)
    with nt.GradientTape(max_ops=2) as cut:
        torch.ones(2).exp().sin()
    assert nt.compare(whole, cut).first.detail == "only b runs exp"


def test_tensors_with_equal_statistics_do_not_agree():
    x = torch.randn(2, 64, 64)
    swapped = torch.stack([x[0], x[1].T])

    def run(x):
        with nt.GradientTape(max_bytes=0) as tape:
            x * 2
        return tape

    report = nt.compare(run(x), run(swapped))
    assert not report.ok and [pair.name for pair in report.unchecked] == ["x * 2", "x"]
    assert "max_bytes" in repr(report) and "tapes agree" not in repr(report)


def test_check_refuses_numbers_that_the_tape_lacks():
    with pytest.raises(ValueError, match="max_ops"):
        train(last=5.0, max_ops=4).check({"w": 20.0})
    x = torch.randn(64, 64, requires_grad=True)
    with nt.GradientTape(max_bytes=0) as tape:
        h = x * 2
        h.square().sum().backward()
    with pytest.raises(ValueError, match="max_bytes"):
        tape.check({"h": 2 * h})


def test_check_allows_for_rounding_in_a_sum_whose_terms_were_not_kept():
    layer, x, weights = nn.Linear(8, 8), torch.randn(512, 8), torch.randn(512, 8)
    with nt.GradientTape(max_bytes=0) as tape:
        (nn.functional.batch_norm(layer(x), None, None, training=True) * weights).sum().backward()
    assert layer.bias.grad.any()
    assert tape.check({layer.bias: torch.zeros(8)}).ok
    assert not tape.check({layer.bias: torch.ones(8)}).ok


def test_the_quiz_does_not_ask_for_a_gradient_to_which_later_ops_added():
    w = torch.tensor(2.0, requires_grad=True)
    with nt.GradientTape(max_ops=2) as tape:
        a = w * 3
        b = a * 5
        (b * w).backward()
    questions = as_quiz({"step": None}, tape["a"].recording, None, Explainer())["quiz"]
    assert [(question["name"], question["answer"]) for question in questions] == [("a", 10)]

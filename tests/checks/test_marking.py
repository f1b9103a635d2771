"""An answer is right if it is the loss's gradient to the digits given, or what the numbers on screen give."""

import json
import math
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import nbtensor as nt
from nbtensor.checks.marking import rounds_to

CASES = json.loads(Path(__file__).with_name("marking.json").read_text())


def leaf(numbers, **options):
    return torch.tensor(numbers, requires_grad=True, **options)


def rounded(numbers, digits):
    if isinstance(numbers, list):
        return [rounded(number, digits) for number in numbers]
    return float(f"{numbers:.{digits}g}")


def with_gradient(numbers, dtype=torch.float32):
    """A tape on which x has this gradient."""
    slopes = torch.tensor(numbers, dtype=dtype)
    x = torch.ones_like(slopes, requires_grad=True)
    with nt.GradientTape() as tape:
        (x * slopes).sum().backward()
    return tape


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['typed']} for {case['gradient']}")
def test_the_rule_gives_the_verdicts_that_the_quiz_is_held_to(case):
    numbers = float(case["typed"]), case["digits"], case["gradient"], 0
    assert bool(rounds_to(*torch.tensor(numbers, dtype=torch.float64))) == case["right"]


@pytest.mark.parametrize("seed", range(20))
def test_any_rounding_is_right_and_another_last_digit_is_wrong(seed):
    draw = random.Random(seed)
    numbers = [draw.choice([-1, 1]) * draw.uniform(1.1, 9.8) * 10 ** draw.randint(-12, 12) for _ in range(5)]
    tape = with_gradient(numbers, draw.choice([torch.float32, torch.float64]))
    for digits in 2, 3, 4, 6:
        answer = rounded(numbers, digits)
        assert tape.check({"x": draw.choice([list, torch.tensor, tuple])(answer)}), digits
    for digits in 2, 3:
        answer, at = rounded(numbers, digits), draw.randrange(5)
        unit = 10.0 ** (math.floor(math.log10(abs(answer[at]))) + 1 - digits)
        slip = rounded(answer[at] + draw.choice([-2, 2]) * unit, digits)
        # A slip that ends in 0 has a digit less, and may be right to those.
        wrong = [0, -answer[at], 10 * answer[at], *[slip] * (slip != rounded(numbers[at], 2))]
        for number in wrong:
            report = tape.check({"x": [*answer[:at], number, *answer[at + 1 :]]})
            assert not report, (numbers[at], number)


def softmax(z):
    return -z.softmax(1)[0, 0].log() + F.cross_entropy(z, torch.tensor([0, 1, 1]))


def batch_norm(x):
    return F.batch_norm(x, None, None, training=True).exp().mean()


def rnn(w):
    h = w.new_ones(3)
    for _ in range(3):
        h = torch.tanh(h @ w @ w.T / 3 + 0.2)
    return h.sum()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("loss_of", [softmax, batch_norm, rnn])
def test_a_models_gradient_from_float64_is_right_when_rounded_and_wrong_with_a_slip(loss_of, seed):
    x = torch.randn(3, 2, generator=torch.Generator().manual_seed(seed), requires_grad=True)
    with nt.GradientTape() as tape:
        loss_of(x).backward()
    exact = torch.func.grad(loss_of)(x.detach().double())
    assert all(tape.check({x: rounded(exact.tolist(), digits)}) for digits in (2, 3, 17))
    for factor in 0, -1, 1.2:
        slip = exact.clone()
        slip.view(-1)[exact.abs().argmax()] *= factor
        assert not tape.check({x: rounded(slip.tolist(), 3)})


def test_a_list_shows_the_last_zero_that_python_drops():
    tape = with_gradient([-0.341, 0.2424, 0.0986])
    assert tape.check({"x": [-0.34, 0.24, 0.10]}) and not tape.check({"x": [-0.341, 0.242, 0.100]})
    assert "two significant digits" in tape.check({"x": [-0.3, 0.2, 0.1]}).marks["x"].hint


def test_a_tolerance_replaces_the_rule():
    tape = with_gradient(0.19661)
    assert tape.check({"x": 0.197}) and not tape.check({"x": 0.197}, rtol=1e-4)
    assert tape.check({"x": 0.19}, atol=0.01)


@pytest.mark.parametrize(("at", "right", "wrong"), [(50.5, 1, [3, 0, 2, 1.1]), (50.25, 0.5, [0, 1, -0.5])])
def test_paths_that_cancel_excuse_no_wrong_answer(at, right, wrong):
    x = leaf(at)
    with nt.GradientTape() as tape:
        (x**2 - 100 * x).backward()
    assert tape.check({x: right}) and not any(tape.check({x: number}) for number in wrong)


def test_what_the_rounded_numbers_on_screen_give_is_right():
    z = leaf(3.0)
    with nt.GradientTape() as tape:
        z.tanh().backward()
    from_card, from_table = 1 - 0.995**2, 1 - 0.9951**2
    assert all(tape.check({z: number}) for number in (0.00987, from_card, 0.00998, from_table))
    assert not any(tape.check({z: number}) for number in (0.0102, 0.0096, 0.995))


def test_a_slope_that_rounding_wipes_out_is_not_zero():
    z = leaf(4.5)
    with nt.GradientTape() as tape:
        z.tanh().backward()
    assert tape.check({z: 0.00049}) and not tape.check({z: 1 - 1.0**2})


def test_zero_is_right_where_torch_has_only_its_own_rounding():
    x, b = torch.randn(5, 3, generator=torch.Generator().manual_seed(0)), leaf([0.1, 0.2, 0.3])
    with nt.GradientTape() as tape:
        batch_norm(x + b).backward()
    assert b.grad.any() and tape.check({b: [0, 0, 0]}) and not tape.check({b: [0, 0.05, 0]})


def test_nan_and_infinity_are_right_only_for_themselves():
    tape = with_gradient([math.inf, math.nan, 0.1966])
    assert tape.check({"x": [math.inf, math.nan, 0.2]})
    for answer in [1e38, math.nan, 0.2], [-math.inf, math.nan, 0.2], [math.inf, 0, 0.2]:
        assert not tape.check({"x": answer})


LOOKS = {
    "gradient": lambda tape, p, z: tape.gradient(p[1], z),
    "jacobian": lambda tape, p, z: tape.jacobian(p, z),
    "autograd": lambda tape, p, z: torch.autograd.grad(p[1], z, retain_graph=True),
}


@pytest.mark.parametrize("looks_first", [False, True])
@pytest.mark.parametrize("by_backward", [False, True])
@pytest.mark.parametrize("look", LOOKS)
def test_a_look_at_another_gradient_changes_no_mark(look, by_backward, looks_first):
    z = leaf([2.0, 1.0, 0.1])
    with nt.GradientTape(persistent=True) as tape:
        p = z.softmax(0)
        cost = -p[0].log()
    actions = [
        lambda: cost.backward(retain_graph=True) if by_backward else tape.gradient(cost, z),
        lambda: LOOKS[look](tape, p, z),
    ]
    for action in reversed(actions) if looks_first else actions:
        action()
    assert tape.check({z: p - torch.eye(3)[0]}) and not tape.check({z: p[1] * (torch.eye(3)[1] - p)})


def test_a_second_backward_from_the_middle_is_not_the_losss():
    z = leaf([2.0, 1.0, 0.1])
    with nt.GradientTape() as tape:
        p = z.softmax(0)
        cost = -p[0].log()
        cost.backward(retain_graph=True)
        p[1].backward()
    assert "right. Of several backward passes, this used pass 1, from cost" in str(
        tape.check({z: p - torch.eye(3)[0]})
    )


def test_a_gradient_that_the_losss_pass_skipped_is_not_marked_by_another():
    x, w = leaf(2.0), leaf(3.0)
    with nt.GradientTape(persistent=True) as tape:
        y = x * x
        cost = y * w
    tape.gradient(cost, w)
    tape.gradient(y, x)
    with pytest.raises(ValueError, match="x has no gradient of the loss to check against, only one of y"):
        tape.check({"x": 12})
    tape.gradient(cost, x)
    assert tape.check({"x": 12, "w": 4})


def test_a_training_loop_is_marked_by_its_newest_turn():
    w = leaf(1.0)
    with nt.GradientTape() as tape:
        for x in 2, 3, 5:
            loss = w * x
            loss.backward()
    assert tape.check({"w": 5}) and not tape.check({"w": 2})


def test_a_penalty_on_a_gradient_is_marked_by_the_whole_loss():
    w = leaf(3.0)
    with nt.GradientTape() as tape:
        loss = w**2
        (slope,) = torch.autograd.grad(loss, w, create_graph=True)
        (loss + slope**2).backward()
    assert tape.check({"w": 2 * 3 + 8 * 3})


@pytest.mark.parametrize(
    ("kept", "hint"),
    [
        ([0, 2], r"lacks a contribution from h₁ @ w on line \d+ in turn 2 \(for h₂\)"),
        ([1, 2], r"lacks a contribution from h₀ @ w on line \d+ in turn 1 \(for h₁\)"),
        ([2], r"It lacks h₁ @ w .*\(for h₂\) and h₀ @ w .*\(for h₁\)"),
    ],
)
def test_a_hint_says_which_time_step_was_missed(kept, hint):
    w, h = leaf([[0.5, -0.3], [0.8, 0.2]]), torch.tensor([0.4, -0.6])

    def unrolled(weights):
        h = torch.tensor([0.4, -0.6])
        for w in weights:
            h = torch.tanh(h @ w + 0.5)
        return h.sum()

    with nt.GradientTape() as tape:
        for _ in range(3):
            h = torch.tanh(h @ w + 0.5)
        h.sum().backward()
    by_turn = torch.func.grad(unrolled)(w.detach().expand(3, 2, 2))
    for digits in 3, 17:
        report = tape.check({"w": rounded(by_turn[kept].sum(0).tolist(), digits)})
        with pytest.raises(AssertionError, match=hint):
            assert report, report

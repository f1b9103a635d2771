import json
import math

import pytest
import torch
from torch import nn

import nbtensor as nt


def leaf(*numbers):
    return torch.tensor(*numbers, requires_grad=True)


def questions(tape, **options):
    found = tape.show(quiz=True, **options)._options["quiz"]
    json.dumps(found, allow_nan=False)
    return found


def by_name(tape, **options):
    return {question["name"]: question for question in questions(tape, **options)}


@pytest.fixture
def neuron():
    x, w, b = torch.tensor(1.5), leaf(0.8), leaf(-0.4)
    with nt.GradientTape() as tape:
        z = w * x + b
        y = torch.tanh(z)
        loss = 3 * y + w**2
        loss.backward()
    return tape, w, b


def test_every_gradient_is_asked_for_once_it_is_complete(neuron):
    tape, w, b = neuron
    asked = questions(tape)
    names = ["loss", "(3 * y)", "(w**2)", "y", "z", "(w * x)", "b", "w"]
    assert [question["gradient"] for question in asked] == [f"∂loss/∂{name}" for name in names]
    assert [question["answer"] for question in asked[-2:]] == [b.grad.item(), w.grad.item()]
    assert (asked[0]["at"], asked[-1]["at"]) == (len(tape.ops) + 1, len(tape.steps))


def test_a_quiz_opens_no_later_than_the_end_of_the_forward_pass(neuron):
    tape, *_ = neuron
    assert [tape.show(quiz=True, step=step)._options["step"] for step in (None, -1, 2)] == [6, 6, 2]
    assert "quiz" not in tape.show()._options


def test_a_question_has_the_factors_and_the_working_of_each_path(neuron):
    asked, slope = by_name(neuron[0]), 1 - math.tanh(0.8) ** 2
    paths = [(use["call"], use["above"], use["slope"]) for use in asked["w"]["uses"]]
    assert paths == [("w**2", 1, pytest.approx(1.6)), ("w * x", pytest.approx(3 * slope), 1.5)]
    assert [part["title"] for part in asked["w"]["worked"]] == ["To w", "To w", "Sum for w"]
    assert [part["title"] for part in asked["b"]["worked"]] == ["To b"]


@pytest.mark.parametrize(("precision", "shown"), [(3, 0.999), (4, 0.9993)])
def test_the_rule_is_also_worked_from_the_numbers_on_screen(precision, shown):
    z = leaf(4.0)
    with nt.GradientTape() as tape:
        torch.tanh(z).backward()
    (use,) = by_name(tape, precision=precision)["z"]["uses"]
    assert use["byHand"] == pytest.approx(1 - shown**2, rel=1e-3) != use["sent"]


def test_a_slope_is_known_under_a_zero_gradient_and_without_a_rule():
    @nt.custom_gradient
    def steep(x):
        return x.clone(), lambda grad: 7 * grad

    a, b = leaf(-2.0), leaf(1.0)
    with nt.GradientTape() as tape:
        (torch.relu(a * 5) + 2 * steep(b)).backward()
    asked = by_name(tape)
    assert [(asked[name]["answer"], asked[name]["uses"][0]["slope"]) for name in "ab"] == [(0, 5), (14, 7)]


def test_nan_and_infinity_are_answers():
    a, b = leaf(0.0), leaf(0.0)
    with nt.GradientTape() as tape:
        (a.sqrt() + 0 * b.sqrt()).backward()
    assert [by_name(tape)[name]["answer"] for name in "ab"] == ["inf", "NaN"]


def test_tensors_are_asked_for_by_shape_and_only_those_with_a_card():
    model = nn.Sequential(nn.Linear(4, 5), nn.Sequential(nn.ReLU(), nn.Linear(5, 2)))
    with nt.GradientTape() as tape:
        model(torch.ones(3, 4)).sum().backward()
    folded, opened = by_name(tape, depth=1), by_name(tape, depth=2)
    assert (folded["model.0.weight"]["shape"], folded["model.0.weight"]["answer"]) == ([5, 4], None)
    assert "model.1.1.weight" in opened.keys() - folded.keys()


def test_each_pass_is_asked_about_in_turn_and_a_seed_is_given():
    x = leaf(3.0)
    with nt.GradientTape() as tape:
        y = x * x
        y.backward(retain_graph=True)
        y.backward(torch.tensor(2.0))
    asked = questions(tape)
    expected = [(0, "∂y/∂y", 1), (0, "∂y/∂x", 6), (1, "∂L/∂x", 12)]
    assert [(question["pass"], question["gradient"], question["answer"]) for question in asked] == expected
    assert asked[-1]["given"] == [{"gradient": "∂L/∂y", "shape": [], "answer": 2}]


def test_a_result_is_told_apart_from_earlier_values_of_its_name():
    h = leaf(2.0)
    with nt.GradientTape() as tape:
        h = h * 3
        h.backward()
    assert [question["gradient"] for question in questions(tape)] == ["∂h/∂h", "∂h_last/∂h"]


def test_a_gradient_that_becomes_a_value_is_asked_for_before_it_is_one():
    x = leaf(2.0)
    with nt.GradientTape() as tape:
        (slope,) = torch.autograd.grad(x**3, x, create_graph=True)
        slope.backward()
    first = next(question for question in questions(tape) if question["name"] == "x")
    assert first["answer"] == 12
    assert not any(step.op.kind == "derivative" for step in tape.steps[: first["at"] - 1])


def test_a_long_training_loop_is_asked_about_only_where_it_is_unfolded():
    w = leaf(1.0)
    with nt.GradientTape() as tape:
        for _ in range(40):
            ((w * 2 - 1) ** 2).backward()
    assert {question["pass"] for question in questions(tape)} == {0}


def test_nothing_is_asked_where_nothing_can_be_answered():
    x = leaf(1.0)
    with nt.GradientTape() as unused:
        x * 2
    with nt.GradientTape() as at_a_leaf:
        x * 2
        x.backward()
    with nt.GradientTape() as empty:
        pass
    assert questions(unused) == questions(at_a_leaf) == questions(empty) == []


def test_a_failed_pass_is_asked_about_as_far_as_it_got():
    x = leaf(1.0)
    with nt.GradientTape() as tape, pytest.raises(RuntimeError):
        y = x.exp()
        y += 1
        (y * 2 + x).backward()
    asked = by_name(tape)
    assert asked["y"]["answer"] == 2 and "x" not in asked


def test_a_loaded_tape_asks_the_same(neuron, tmp_path):
    neuron[0].save(tmp_path / "run.nbtape")
    assert questions(nt.load(tmp_path / "run.nbtape")) == questions(neuron[0])


def test_a_traced_tape_asks_for_shapes():
    tape = nt.trace(lambda x: (x @ x.T).sum().backward(), torch.ones(2, 3, requires_grad=True))
    assert [question["shape"] for question in questions(tape)] == [[2, 2], [3, 2], [2, 3]]


def test_only_a_page_can_be_exported_as_a_quiz(neuron, tmp_path):
    with pytest.raises(ValueError, match=r"export it as \.html"):
        neuron[0].export(tmp_path / "quiz.svg", quiz=True)
    assert list(tmp_path.iterdir()) == []

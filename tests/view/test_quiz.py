import json
import math
from xml.etree import ElementTree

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


def accepts(question, number):
    return any(abs(number - right) <= question["tolerance"] for right in question["accepted"])


def needs(question):
    """The numbers listed under a question, as they are shown."""
    return {
        need["label"]: torch.tensor(
            [float(f"{number:.{need['digits']}g}") for number in need["numbers"]], dtype=torch.float64
        ).view(need["shape"])
        for need in question["needs"]
    }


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
    question = by_name(tape, precision=precision)["z"]
    assert accepts(question, 1 - shown**2) and accepts(question, z.grad.item())


def test_a_question_has_more_digits_where_the_cards_have_too_few():
    z = leaf(4.5)
    with nt.GradientTape() as tape:
        y = torch.tanh(z)
        y.backward()
    question = by_name(tape)["z"]
    assert needs(question)["y"].item() == pytest.approx(math.tanh(4.5), abs=1e-7)
    assert not accepts(question, 0)


@pytest.mark.parametrize(("at", "wrong"), [(50.5, [3, 0, 2]), (50.25, [0, 1])])
def test_paths_that_cancel_excuse_no_wrong_answer(at, wrong):
    x = leaf(at)
    with nt.GradientTape() as tape:
        (x**2 - 100 * x).backward()
    question = by_name(tape)["x"]
    assert accepts(question, 2 * at - 100) and not any(accepts(question, number) for number in wrong)


@pytest.mark.parametrize("seed", range(8))
def test_each_element_can_be_worked_out_from_its_question_and_check_agrees(seed):
    torch.manual_seed(seed)
    x, w, b = torch.randn(2, 3), torch.randn(3, 4, requires_grad=True), torch.randn(4, requires_grad=True)
    weights = torch.randn(2, 4)
    with nt.GradientTape() as tape:
        product = x @ w
        z = product + b
        h = z.tanh()
        p = h.softmax(1)
        loss = (p * weights).mean()
        loss.backward()
    rules = {
        "h": lambda n: n["p"] * (n["∂loss/∂p"] - (n["p"] * n["∂loss/∂p"]).sum(1, keepdim=True)),
        "z": lambda n: n["∂loss/∂h"] * (1 - n["h"] ** 2),
        "b": lambda n: n["∂loss/∂z"].sum(0),
        "w": lambda n: n["x"].T @ n["∂loss/∂product"],
    }
    asked = {question["name"].partition("[")[0]: question for question in questions(tape)}
    assert "product" not in asked
    for name, rule in rules.items():
        question, answer = asked[name], tape[name].grad.double()
        at = tuple(question["element"])
        assert question["answer"] == pytest.approx(answer[at].item())
        answer[at] = rule(needs(question))[at]
        assert accepts(question, answer[at].item()) and tape.check({name: answer})
        assert not any(accepts(question, factor * question["answer"]) for factor in (0, -1, 2))


def test_a_hint_marks_the_row_and_column_that_go_into_an_element():
    x, w = torch.tensor([[1.5, -2.0, 0.5], [-0.5, 3.0, 2.0]]), torch.ones(3, 4, requires_grad=True)
    with nt.GradientTape() as tape:
        (x @ w).square().sum().backward()
    question = questions(tape)[-1]
    row, column = question["element"]
    assert [need["used"] for need in question["needs"]] == [[column, column + 4], [row, row + 3]]
    assert sum(question["products"]) == pytest.approx(w.grad[row, column].item())


def test_no_two_questions_read_the_same():
    z = leaf([2.0, 1.0, 0.1])
    with nt.GradientTape() as tape:
        loss = z[0].log() + z.softmax(0)[0]
        loss.backward()
    asked = [question["gradient"] for question in questions(tape)]
    assert len(set(asked)) == len(asked) and asked[-1] in ("∂loss/∂z[1]", "∂loss/∂z[2]")


def test_each_use_in_a_loop_has_its_turn():
    w, h = leaf([[0.5, -0.3], [0.8, 0.2]]), torch.tensor([0.4, -0.6])
    with nt.GradientTape() as tape:
        for _ in range(3):
            h = torch.tanh(h @ w)
        h.sum().backward()
    assert [use["call"] + use["turn"] for use in questions(tape)[-1]["uses"]] == [
        "h₂ @ w in turn 3 (for h₃)",
        "h₁ @ w in turn 2 (for h₂)",
        "h₀ @ w in turn 1 (for h₁)",
    ]


@pytest.mark.parametrize("runs", [1, 2])
def test_the_saved_text_and_pictures_have_no_answer(runs):
    w = leaf(0.8)
    for _ in range(runs):
        w.data.fill_(0.8)
        with nt.GradientTape() as tape:
            if w.grad is not None:
                w.grad.zero_()
            loss = torch.sin(w * 7)
            loss.backward()
            with torch.no_grad():
                w -= w.grad
    secrets = [f"{number:.6f}"[:3] for number in (7 * math.cos(5.6), 7 * math.cos(5.6) - 0.8)]

    def words(quiz):
        outputs = tape.show(quiz=quiz).saved_outputs()
        return outputs["text/plain"] + " ".join(ElementTree.fromstring(outputs["image/svg+xml"]).itertext())

    assert all(secret in words(False) for secret in secrets)
    assert "-0.631" in words(True) and not any(secret in words(True) for secret in secrets)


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


def test_large_tensors_are_asked_for_by_shape_and_only_those_with_a_card():
    model = nn.Sequential(nn.Linear(4, 50), nn.Sequential(nn.ReLU(), nn.Linear(50, 2)))
    with nt.GradientTape() as tape:
        model(torch.ones(3, 4)).sum().backward()
    folded, opened = by_name(tape, depth=1), by_name(tape, depth=2)
    assert (folded["model.0.weight"]["shape"], folded["model.0.weight"]["answer"]) == ([50, 4], None)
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
    assert [question["gradient"] for question in questions(tape)] == ["∂h₁/∂h₁", "∂h₁/∂h₀"]
    w = leaf(2.0)
    with nt.GradientTape() as tape:
        y = w * 2
        y *= 3
        y.backward()
    assert [question["gradient"] for question in questions(tape)][:2] == ["∂y/∂y", "∂y_last/∂y"]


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

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nbtensor as nt
from nbtensor.explain.agreement import agrees
from nbtensor.explain.explain import explain
from nbtensor.explain.explanation import Panel
from nbtensor.replay.jacobian import local_jacobians


def leaf(*values):
    return torch.tensor(values[0] if len(values) == 1 else values, requires_grad=True)


def explained(function, *inputs, name=None, **options):
    """The explanation of the function's first op, or of the one with that name."""
    with nt.GradientTape(**options) as tape:
        function(*inputs).sum().backward()
    op = next(op for op in tape.ops if name in (None, op.name))
    return explain(op, jacobians=local_jacobians)


def labels(picture):
    return [item.label if isinstance(item, Panel) else item for item in picture]


@pytest.fixture
def neuron():
    x, w, b = torch.tensor(1.5), leaf(0.8), leaf(-0.4)
    with nt.GradientTape() as tape:
        z = w * x + b
        y = torch.tanh(z)
        error = (y - 1) ** 2
        loss = error + w**2
        loss.backward()
    return tape


def test_a_scalar_step_is_written_in_names_then_numbers_then_words(neuron):
    [term] = explain(neuron["y"].op).terms
    assert term.input is neuron["z"]
    assert term.latex == (
        r"\frac{\partial \mathrm{loss}}{\partial z} = "
        r"\frac{\partial \mathrm{loss}}{\partial y} \cdot \left(1 - y^2\right)"
    )
    assert term.numbers == r"-0.672 \cdot 0.559 = -0.376"
    assert term.text == "The gradient from above (-0.672), times the slope of tanh at z = 0.8."
    assert term.formula.numbers == r"\upstream{-0.672} \cdot \local{0.559} = -0.376"


def test_a_value_used_twice_shows_its_sum(neuron):
    explanation = explain(neuron.ops[0])
    [term], [total] = explanation.terms, explanation.sums
    assert r"\mathrel{+}=" in term.latex
    assert total.text == "w was used twice, so its gradient is a sum: 1.6 from w**2, -0.563 from w * x."
    assert labels(total.picture) == ["from w**2", "+", "from w * x", "=", "gradient"]


def test_a_sum_owns_up_to_what_no_use_contributed():
    x = leaf(3.0)
    outside = x * 10
    with nt.GradientTape() as tape:
        (x * x + outside).backward()
    [total] = explain(tape.ops[0]).sums
    assert "10 from a seed, a hook or a use off the tape" in total.text


def test_a_long_sum_is_cut_short_and_still_adds_up():
    [total] = explained(lambda x: sum(x * n for n in range(50)), leaf(1.0)).sums
    *parts, result = (item.tensor for item in total.picture if isinstance(item, Panel))
    assert len(parts) == 6 and sum(parts) == result == sum(range(50))


def test_an_explanation_displays_and_copies(neuron):
    explanation = explain(neuron["y"].op)
    [term] = explanation.terms
    assert term.text in str(explanation)
    assert f"{term.latex} = {term.numbers}" in explanation.latex
    assert f"$$\n{explanation.latex}\n$$" in explanation._repr_markdown_()
    assert explanation.saved_bytes == 4
    assert explanation.saved_text == "tanh saved 4 bytes for its backward pass: y (scalar)."


def test_elementwise_pictures_multiply_out():
    x = leaf(-1.0, 2.0, 3.0)
    [term] = explained(lambda x: x.relu() * 5, x).terms
    above, _, slope, _, passed = term.picture
    assert labels(term.picture) == ["from above", "⊙", "local slope", "=", "passed on"]
    assert slope.tensor.tolist() == [0, 1, 1] and torch.equal(above.tensor * slope.tensor, passed.tensor)
    assert term.text == "relu passes the gradient where x was positive: 2 of 3 elements."


def test_matmul_shows_the_transposed_product_with_its_shapes():
    a, b = torch.randn(2, 3, requires_grad=True), torch.randn(3, 5, requires_grad=True)
    by_a, by_b = explained(lambda a, b: a @ b, a, b).terms
    assert labels(by_a.picture) == ["from above", "@", "bᵀ", "=", "passed on"]
    assert torch.equal(by_a.picture[2].tensor, b.T)
    assert by_b.text == "The transpose of a, times the gradient from above: [3 × 2] @ [2 × 5] = [3 × 5]."


def test_broadcasting_names_the_summed_axes():
    [term] = explained(
        lambda b: torch.ones(2, 3, 4) * b, torch.ones(3, 1, requires_grad=True), name="mul"
    ).terms
    assert term.summed_axes == (0, 2)
    assert r"\sum_{\text{axes 0, 2}}" in term.latex and "summed over axes 0, 2" in term.text
    assert labels(term.picture)[-3:] == ["before summing", "Σ axes 0, 2", "passed on"]


ON_BOUND = "all" if torch.func.grad(lambda x: x.clamp(min=0))(torch.zeros(())) else "none"


@pytest.mark.parametrize(
    ("function", "at_kink", "smooth", "choice"),
    [
        (torch.relu, [0.0, 1.0], [-1.0, 1.0], "at exactly 0, torch chooses a slope of 0 (1 of 2 elements)"),
        (torch.max, [2.0, 2.0], [1.0, 2.0], "at a tie, torch shares it evenly"),
        (lambda x: x.max(0).values, [2.0, 2.0], [1.0, 2.0], "to the one whose index it returned"),
        (lambda x: x.clamp(min=0), [0.0, 1.0], [-1.0, 1.0], f"on a bound, torch gives {ON_BOUND} of it to x"),
        (lambda x: F.max_pool1d(x, 2), [[2.0, 2.0]], [[2.0, 1.0]], "to the first in the window"),
    ],
)
def test_a_kink_is_mentioned_only_when_it_is_met(function, at_kink, smooth, choice):
    assert choice in explained(function, leaf(at_kink)).terms[0].text
    assert "torch" not in explained(function, leaf(smooth)).terms[0].text


def test_a_closed_gate_stops_even_an_infinite_gradient():
    [term] = explained(lambda x: x.relu().sqrt(), leaf(-1.0)).terms
    assert term.closed_form and term.grad == 0
    assert term.text == "relu passes the gradient where x was positive: here, at x = -1, it is stopped."


def test_a_root_is_told_from_the_earlier_values_of_its_name():
    x = torch.tensor(1.0, requires_grad=True)
    with nt.GradientTape() as tape:
        h = x.sin()
        h.cos_()
        h.backward()
    first, last = (tape.explain(op).terms[0].latex for op in tape.ops)
    assert first.startswith(r"\frac{\partial h_{\mathrm{last}}}{\partial x}")
    assert last.startswith(r"\frac{\partial h'}{\partial h}")


def test_the_result_of_a_write_in_place_is_primed():
    x = leaf(0.5)
    with nt.GradientTape() as tape:
        h = x.sin()
        h.exp_()
        (h * 2).backward()
    assert explain(tape.ops[1]).terms[0].latex.endswith(r"{\partial h'} \cdot h'")


def test_a_rule_gives_up_its_symbol_to_the_user():
    [term] = explained(lambda Z: F.layer_norm(Z, (3,)), leaf(1.0, 2.0, 4.0)).terms
    assert r"\tilde{Z} = \frac{Z - \mu}{\sigma}" in term.latex


def test_a_seeded_pass_does_not_claim_to_differentiate_its_root():
    x = leaf(2.0)
    with nt.GradientTape() as tape:
        y = x.sin()
        y.backward(torch.tensor(3.0))
    assert explain(tape.ops[0]).terms[0].latex.startswith(r"\frac{\partial \mathcal{L}}{\partial x}")


def test_each_pass_has_its_own_numbers():
    x = leaf(3.0)
    with nt.GradientTape() as tape:
        y, other = x.square(), x.sin()
        for root in (y * 2, y * 5, other):
            root.backward(retain_graph=True)
    grads = {index: [term.grad for term in explain(tape.ops[0], index).terms] for index in (0, 1, 2, -1, -2)}
    assert grads == {0: [12], 1: [30], 2: [], -1: [30], -2: [12]}
    assert "Pass 2 did not go through square" in str(explain(tape.ops[0], 2))
    with pytest.raises(IndexError, match="pass_index is 3, but the tape has 3 backward passes"):
        explain(tape.ops[0], 3)
    with pytest.raises(IndexError, match="pass_index is -3, but 2 backward passes went through square"):
        explain(tape.ops[0], -3)
    with pytest.raises(TypeError, match="pass_index must be an integer"):
        explain(tape.ops[0], "last")


def test_an_op_that_no_pass_reached_says_so():
    x = leaf(1.0)
    with nt.GradientTape() as tape:
        x.exp()
    explanation = explain(tape.ops[0])
    assert explanation.terms == [] and not explanation.closed_form
    assert "No backward pass has gone through exp" in explanation._repr_markdown_()


def test_an_op_without_a_rule_gets_its_jacobian():
    x = leaf(1.5, 2.5)
    [term] = explained(torch.lgamma, x).terms
    assert not term.closed_form and term.reason == "there is no rule for lgamma"
    assert torch.equal(term.grad, x.grad)
    torch.testing.assert_close(term.jacobian, x.digamma().diag())
    assert labels(term.picture) == ["from above", "@", "Jacobian", "=", "passed on"]


def test_a_jacobian_that_is_not_what_torch_used_is_left_out():
    x = leaf(1.5, 2.5)
    with nt.GradientTape() as tape:
        x.lgamma().sum().backward()
    assert explain(tape.ops[0], jacobians=lambda op: {0: torch.eye(2)}).terms[0].jacobian is None


def test_an_overridden_op_has_no_closed_form_even_if_it_would_agree():
    def function(x):
        with nt.override_gradient({"exp": lambda upstream, x: upstream * x.exp()}):
            return x.exp()

    [term] = explained(function, leaf(1.0)).terms
    assert not term.closed_form and "overrides exp" in term.text


def test_rules_that_need_only_shapes_outlive_the_data():
    with nt.GradientTape() as tape:
        torch.ones(2, 3, requires_grad=True).sin().reshape(6).sum().backward()
    for value in tape.values:
        value.kept = None
    terms = {op.name: term for op in tape.ops for term in explain(op).terms}
    assert terms["reshape"].closed_form and terms["sum"].closed_form
    assert terms["sin"].reason == "its rule needs a value that was not kept"


def test_a_tape_with_no_room_still_explains():
    [term] = explained(torch.sin, torch.ones(300, 300, requires_grad=True), max_bytes=0).terms
    assert not term.closed_form and "not kept" in term.text


def test_dropout_declines_when_its_mask_cannot_be_known():
    x = torch.tensor([0.0, 1.0] * 20, requires_grad=True)
    explanation = explained(lambda x: F.dropout(x, 0.5), x)
    assert explanation.closed_form and torch.equal(explanation.terms[0].grad, x.grad)
    assert r"\text{kept}" in explanation.terms[0].latex
    explanation.op.random_state = None
    assert explain(explanation.op).terms[0].reason == "its rule does not cover these arguments"


def test_a_write_to_a_view_is_explained_on_its_base():
    def function(x):
        h = x * 1
        h[1].mul_(3)
        return h

    [term] = explained(function, torch.ones(2, 2, requires_grad=True), name="mul_").terms
    assert term.closed_form and term.input.name == "h" and term.grad.tolist() == [[1, 1], [3, 3]]
    assert "h[1] is a view of h" in term.text


def test_a_view_that_outlives_a_write_to_its_base_does_not_hide_the_rule():
    def function(x):
        h = x * 1
        row = h[0]
        h.exp_()
        return h + row

    assert explained(function, torch.ones(2, 2, requires_grad=True), name="exp_").closed_form


def small_models():
    image = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.Dropout(0.2)
    )
    return {
        "convolutional": (nn.Sequential(image, nn.Flatten(), nn.Linear(36, 5)), (4, 3, 8, 8)),
        "transformer": (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 5, 8)),
        "two features": (nn.Sequential(nn.Linear(3, 2), nn.LayerNorm(2), nn.BatchNorm1d(2)), (2, 3)),
    }


@pytest.mark.parametrize("name", small_models())
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16", "autocast"])
def test_rounding_does_not_cost_a_model_its_closed_forms(name, precision):
    torch.manual_seed(0)
    model, shape = small_models()[name]
    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    model, x = model.to(dtype), torch.randn(shape, dtype=dtype)
    with nt.GradientTape() as tape:
        with torch.autocast("cpu", enabled=precision == "autocast"):
            y = model(x)
        (y * torch.randn_like(y)).sum().backward()
    terms = [term for op in tape.ops for term in explain(op).terms]
    assert [term for term in terms if not term.closed_form] == []
    assert all((term.grad.shape, term.grad.dtype) == (term.input.shape, term.input.dtype) for term in terms)


def test_explaining_changes_nothing_and_ignores_autocast():
    model, shape = small_models()["transformer"]
    with nt.GradientTape() as tape:
        model(torch.randn(shape)).square().sum().backward()
    stored = [tensor for value in tape.values for tensor in (value.data, value.grad) if tensor is not None]
    before, state = copy.deepcopy(stored), torch.get_rng_state()
    with torch.autocast("cpu"):
        assert all(explain(step.op).closed_form for step in tape.steps if step.phase == "backward")
    assert torch.equal(state, torch.get_rng_state()) and all(map(torch.equal, stored, before))


def test_a_nan_is_explained_like_any_number():
    [term] = explained(lambda x: x.sqrt() * 0, leaf(0.0)).terms
    assert term.closed_form and math.isnan(term.grad)
    assert term.numbers == r"0 \cdot \infty  = \mathrm{NaN}"


@pytest.mark.parametrize(
    ("computed", "recorded", "expected"),
    [
        ([1.0001, 2], [1, 2], True),
        ([1.01, 2], [1, 2], False),
        ([math.nan, -math.inf, 2], [math.nan, -math.inf, 2], True),
        ([math.nan, math.inf, 3], [math.nan, math.inf, 2], False),
        ([math.nan, 2], [1, 2], False),
        ([1, 2], [math.inf, 2], False),
        ([-math.inf], [math.inf], False),
        ([], [], True),
    ],
)
def test_a_result_agrees_with_torchs_only_within_rounding(computed, recorded, expected):
    computed, recorded = (torch.tensor(side, dtype=torch.float32) for side in (computed, recorded))
    assert agrees(computed, recorded, [], torch.finfo(torch.float32).eps) is expected

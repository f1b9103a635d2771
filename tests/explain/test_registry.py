import pytest
import torch

import nbtensor as nt
from nbtensor.explain.explain import explain
from nbtensor.explain.rules import RULES, chain_rule, elementwise


@pytest.fixture(autouse=True)
def restore_the_registry():
    before = dict(RULES)
    yield
    RULES.clear()
    RULES.update(before)


@nt.custom_gradient
def cube(x):
    return x**3, lambda upstream: upstream * 3 * x**2


@nt.custom_gradient
def tanh(x):
    return x.tanh(), lambda upstream: upstream * (1 - x.tanh() ** 2)


def terms(function, *values):
    x, *rest = (torch.tensor(value, requires_grad=True) for value in values)
    with nt.GradientTape() as tape:
        function(x, *rest).sum().backward()
    return explain(tape.ops[0]).terms


def test_a_custom_op_does_not_borrow_the_rule_of_its_namesake():
    [term] = terms(tanh, 0.5)
    assert not term.closed_form and term.reason == "there is no rule for tanh"


def test_a_user_can_add_a_slope():
    @elementwise("cube", latex="3 {x}^2", text="the slope of the cube at {x}")
    def slope(x):
        return 3 * x**2

    [term] = terms(cube, 2.0)
    assert term.closed_form and term.grad == 12 and term.latex.endswith(r"\cdot 3 x^2")
    assert term.text == "The gradient from above (1), times the slope of the cube at x = 2."


def test_a_user_can_add_a_product_for_one_argument_of_a_torch_op():
    @chain_rule("linalg_cross", wrt="b", latex=r"{grad} \times {a}", text="{grad}, crossed with {a}")
    def cross(grad, a, b):
        return torch.linalg.cross(grad, a)

    by_a, by_b = terms(torch.linalg.cross, [1.0, 2.0, 4.0], [0.0, 1.0, 5.0])
    assert not by_a.closed_form
    assert by_b.closed_form and by_b.grad.tolist() == [2, -3, 1]


@pytest.mark.parametrize(
    ("slope", "reason"),
    [
        (lambda x: 2 * x**2, "its rule gives another result than torch did"),
        (lambda x: 3.01 * x**2, "its rule gives another result than torch did"),
        (lambda x: x * torch.nan, "its rule gives another result than torch did"),
        (lambda x: None, "its rule does not cover these arguments"),
        (lambda x: 1 // 0, "its rule raised ZeroDivisionError: integer division or modulo by zero"),
        (lambda x, missing: x, "no rule covers these arguments"),
    ],
)
def test_a_faulty_rule_is_not_shown_and_its_author_is_told_why(slope, reason):
    elementwise("cube", latex="{x}", text="{x}")(slope)
    [term] = terms(cube, 2.0)
    assert (term.closed_form, term.reason, term.grad) == (False, reason, 12)


def test_a_wrong_rule_leaves_the_built_in_one_standing():
    elementwise("exp", latex="7", text="7")(lambda x: 7)
    [term] = terms(torch.exp, 0.0)
    assert term.closed_form and term.grad == 1


def test_defining_a_rule_again_replaces_it():
    for factor in (3, 2):
        elementwise("cube", latex="{x}", text="{x}")(lambda x, *, factor=factor: factor * x**2)
    assert not terms(cube, 2.0)[0].closed_form


def test_a_rule_cannot_spoil_the_tape():
    elementwise("cube", latex="3 {x}^2", text="{x}")(lambda x: x.square_().mul_(3))
    [term] = terms(cube, 2.0)
    assert term.closed_form and term.input.data == 2


def test_mistakes_in_registering_are_named():
    with pytest.raises(ValueError, match="wrt='z'"):
        elementwise("cube", wrt="z", latex="1", text="1")(lambda x: 1)
    with pytest.raises(ValueError, match="reserved"):
        elementwise("cube", latex="1", text="1")(lambda y: 1)
    with pytest.raises(TypeError, match="names must be op names"):
        elementwise(cube, latex="1", text="1")

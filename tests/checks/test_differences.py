import numpy as np
import pytest
import torch

from nbtensor.checks.gradcheck.differences import jacobians
from nbtensor.checks.gradcheck.slopes import measure

EPSILON = np.finfo(np.float64).eps


def slopes_of(f, x, claimed):
    with np.errstate(all="ignore"):
        slopes = measure(lambda to: np.array([f(to)]), x, np.array([f(x)]), np.array([claimed]), EPSILON)
    return [row[0] for row in slopes]


@pytest.mark.parametrize(
    ("f", "derivative"),
    [
        (np.sin, np.cos),
        (np.log, np.reciprocal),
        (np.sqrt, lambda x: 0.5 / np.sqrt(x)),
        (np.square, lambda x: 2 * x),
    ],
)
@pytest.mark.parametrize("x", [1e-40, 1e-9, 0.7, 30.0, 1e8])
def test_the_true_slope_is_within_a_small_error_whatever_autograd_claims(f, derivative, x):
    left, right, error, jump = slopes_of(f, x, claimed=-123.0)
    assert (left, right) == pytest.approx((derivative(x), derivative(x)), rel=0, abs=error)
    assert error < 1e-5 * abs(derivative(x))
    assert jump == 0


def test_each_side_of_a_jump_has_its_own_slope():
    left, right, _, jump = slopes_of(lambda x: 3 * x + 5 if x >= 1 else x * x, 1.0, claimed=3.0)
    assert (left, right, jump) == pytest.approx((2, 3, 7))


def test_a_complex_number_is_two_real_ones():
    measured = jacobians(torch.square, (2 + 3j,))
    cauchy_riemann = [[4, -6], [6, 4]]
    for matrix in measured.autograd, measured.left, measured.right:
        np.testing.assert_allclose(matrix, cauchy_riemann, rtol=1e-6)


def test_after_one_ordinary_call_the_function_sees_double_precision_alone():
    seen, single = [], torch.ones(2)

    def fn(x):
        seen.append({tensor.dtype for tensor in (x, x.half(), single, torch.ones(2), x.to(torch.float32))})
        return x

    notes = jacobians(fn, (single,)).notes
    assert seen[0] == {torch.float16, torch.float32} and set().union(*seen[1:]) == {torch.float64}
    assert notes == ["fn asks for float16 and float32, and was given double precision instead."]


def test_each_output_knows_which_inputs_reach_it():
    measured = jacobians(lambda a, b: (a * b, a * b.detach(), b.detach()), (torch.ones(1), torch.ones(1)))
    assert measured.connected.tolist() == [[True, True], [True, False], [False, False]]

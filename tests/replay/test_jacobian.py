import pytest
import torch
import torch.nn.functional as F

import nbtensor as nt
from nbtensor.replay.jacobian import local_jacobians


def last_op(function, *inputs):
    with nt.GradientTape() as tape:
        function(*inputs)
    return tape.ops[-1]


def leaf(*shape):
    return torch.rand(shape, dtype=torch.float64).add(0.5).requires_grad_()


def test_each_input_gets_the_matrix_that_torch_computes():
    inputs = leaf(3, 3), leaf(3)
    jacobians = local_jacobians(last_op(torch.linalg.solve, *inputs))
    for position, expected in enumerate(torch.autograd.functional.jacobian(torch.linalg.solve, inputs)):
        torch.testing.assert_close(jacobians[position], expected.reshape(3, -1))


def test_outputs_follow_one_another_and_integer_ones_have_no_rows():
    x = torch.tensor([3.0, 1.0], requires_grad=True)
    assert local_jacobians(last_op(torch.var_mean, x))[0].tolist() == [[2, -2], [0.5, 0.5]]
    assert local_jacobians(last_op(torch.sort, x))[0].tolist() == [[0, 1], [1, 0]]


def test_each_use_of_one_value_has_its_own():
    jacobians = local_jacobians(last_op(lambda x: x - x, leaf()))
    assert (jacobians[0].item(), jacobians[1].item()) == (1, -1)


def test_an_in_place_op_runs_on_copies_whatever_the_grad_mode():
    x = leaf(2)
    op = last_op(lambda x: (x * 1).lgamma_(), x)
    with torch.inference_mode():
        jacobians = local_jacobians(op)
    torch.testing.assert_close(jacobians[0], x.digamma().diag())
    assert torch.equal(op.inputs[0].data, x) and not op.inputs[0].data.requires_grad and x.grad is None


def test_running_statistics_are_left_alone():
    norm = torch.nn.BatchNorm1d(2).double()
    op = last_op(norm, leaf(3, 2))
    mean, recorded = norm.running_mean.clone(), op.inputs[1].data.clone()
    assert local_jacobians(op)[0].shape == (6, 6)
    assert torch.equal(norm.running_mean, mean) and torch.equal(op.inputs[1].data, recorded)


@pytest.mark.parametrize("function", [F.dropout, lambda x: F.rrelu(x, training=True), F.gumbel_softmax])
def test_a_random_op_is_not_run(function):
    op = last_op(function, leaf(4))
    state = torch.get_rng_state()
    assert local_jacobians(op) == {} and torch.equal(torch.get_rng_state(), state)


def test_the_users_own_code_is_not_run():
    calls = []

    @nt.custom_gradient
    def double(x):
        calls.append("double")
        return 2 * x, lambda upstream: 2 * upstream

    def distance(a, b):
        calls.append("distance")
        return (a - b).norm(dim=-1)

    def triplet(*inputs):
        return F.triplet_margin_with_distance_loss(*inputs, distance_function=distance)

    ops = last_op(double, leaf(2)), last_op(triplet, leaf(1, 2), leaf(1, 2), leaf(1, 2))
    calls.clear()
    assert [local_jacobians(op) for op in ops] == [{}, {}] and calls == []


@pytest.mark.parametrize(
    ("function", "size"), [(torch.sin, 65), (torch.sum, 65), (lambda x: x.repeat(40), 2)]
)
def test_a_large_op_is_not_run(function, size):
    op = last_op(function, leaf(size))
    op.call = lambda *args, **kwargs: pytest.fail("it ran")
    assert local_jacobians(op) == {}

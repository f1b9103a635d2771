import pytest
import torch
import torch.nn.functional as F

import nbtensor as nt
from nbtensor.explain.dependencies import dependencies
from nbtensor.replay.jacobian import local_jacobians


def only_op(function, *inputs):
    with nt.GradientTape() as tape:
        function(*inputs)
    [op] = tape.ops
    return op


INDEX = torch.tensor([2, 0, 2])
CALLS = {
    "broadcast": (torch.mul, (2, 3), (3,)),
    "matmul": (torch.matmul, (2, 3), (3, 4)),
    "linear": (F.linear, (2, 3), (4, 3), (4,)),
    "sum": (lambda x: x.sum(1), (2, 3)),
    "softmax": (lambda x: x.softmax(0), (3, 2)),
    "layer_norm": (lambda x, w: F.layer_norm(x, (3,), w), (2, 3), (3,)),
    "conv": (lambda x, w: F.conv2d(x, w, stride=2), (1, 2, 5, 5), (2, 2, 2, 2)),
    "avg_pool": (lambda x: F.avg_pool2d(x, 2), (1, 4, 4)),
    "index": (lambda x: x[INDEX], (3, 2)),
    "cat": (lambda a, b: torch.cat([a, b], 1), (2, 1), (2, 2)),
    "tril": (torch.tril, (3, 3)),
    "einsum": (lambda a, b: torch.einsum("ij,kj->ki", a, b), (2, 3), (4, 3)),
    "attention": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), (3, 2), (3, 2), (3, 2)),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_marks_are_where_the_jacobian_at_random_inputs_is_not_zero(name):
    function, *shapes = CALLS[name]
    torch.manual_seed(0)
    inputs = tuple(torch.randn(shape) for shape in shapes)
    marks = dependencies(only_op(function, *inputs))
    for position, jacobian in enumerate(torch.autograd.functional.jacobian(function, inputs)):
        assert torch.equal(marks[position], jacobian.reshape(-1, inputs[position].numel()) != 0)


def test_a_slope_of_zero_does_not_hide_a_dependency():
    assert torch.equal(dependencies(only_op(torch.relu, torch.tensor([-1.0, 2.0])))[0], torch.eye(2).bool())
    marks = dependencies(only_op(torch.matmul, torch.zeros(2, 2), torch.zeros(2)))
    assert marks[0].int().tolist() == [[1, 1, 0, 0], [0, 0, 1, 1]]


def test_nan_in_the_data_is_not_taken_for_a_mark():
    marks = dependencies(only_op(torch.matmul, torch.ones(2, 2), torch.tensor([1.0, torch.nan])))
    assert list(marks) == [1]


def test_each_output_has_its_own():
    op = only_op(lambda x: x.split(2), torch.ones(3))
    assert dependencies(op, output=1)[0].tolist() == [[False, False, True]]
    with pytest.raises(IndexError, match="output is 2"):
        dependencies(op, output=2)


def test_an_op_without_a_rule_falls_back_on_its_jacobian():
    op = only_op(torch.lgamma, torch.tensor([2.5, 3.5], requires_grad=True))
    assert dependencies(op) == {}
    assert torch.equal(dependencies(op, jacobians=local_jacobians(op))[0], torch.eye(2).bool())


def test_a_large_result_has_none():
    assert dependencies(only_op(torch.relu, torch.ones(300))) == {}

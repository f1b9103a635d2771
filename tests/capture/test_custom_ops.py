"""An `autograd.Function` or a `torch.library` op is one op."""

import pytest
import torch
from torch import Tensor
from torch.autograd import Function

import nbtensor as nt


class Cube(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, grad):
        return grad * 3 * ctx.saved_tensors[0] ** 2


cube = Cube.apply


class Scale(Function):
    @staticmethod
    def forward(x, factor, weight):
        return x * factor * weight, x.argmax()

    @staticmethod
    def setup_context(ctx, inputs, output):
        x, ctx.factor, weight = inputs
        ctx.save_for_backward(x, weight)
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, grad, _):
        x, weight = ctx.saved_tensors
        return grad * ctx.factor * weight, None, grad * ctx.factor * x


class Reverse(Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad.neg_()


class DoubleInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Block(Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


@torch.library.custom_op("nbtensor_tests::triple", mutates_args=())
def triple(x: Tensor) -> Tensor:
    return x + x + x


triple.register_autograd(lambda ctx, grad: grad * 3)


@torch.library.custom_op("nbtensor_tests::bump", mutates_args=["counter"])
def bump(step: Tensor, counter: Tensor) -> None:
    counter.add_(step)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("Cube", Cube.apply),
        ("triple", triple),
        ("triple", torch.ops.nbtensor_tests.triple),
        ("triple", torch.ops.nbtensor_tests.triple.default),
    ],
)
def test_a_custom_function_is_one_op_under_its_own_name(name, call, agrees, device):
    def program():
        x = torch.randn(3, requires_grad=True)
        y = call(x)
        loss = y.sum()
        return locals()

    tape = agrees(program)
    assert [op.name for op in tape.ops] == ["randn", name, "sum"]
    assert [step.op.name for step in tape.steps[3:]] == ["sum", name]
    op = tape["y"].op
    assert (op.kind, op.inputs, op.source.expression) == ("custom", [tape["x"]], "call(x)")


def test_apply_is_seen_whether_or_not_it_has_an_alias():
    with nt.GradientTape() as tape:
        y = Cube.apply(cube(torch.ones(1)))
    assert [op.name for op in tape.ops] == ["ones", "Cube", "Cube"]
    assert tape[y].name == "y"


def test_contributions_skip_the_arguments_that_are_not_tensors(agrees, device):
    def program():
        x, weight = torch.randn(3, requires_grad=True), torch.randn(1, requires_grad=True)
        y, best = Scale.apply(x, 2.0, weight)
        loss = y.sum()
        return locals()

    tape = agrees(program)
    assert tape["y"].op.args == (tape["x"], 2.0, tape["weight"])
    assert tape["weight"].contributions[0].positions == (1,)


def test_a_gradient_that_the_engine_drops_is_not_shown(device):
    x, weight = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
    with nt.GradientTape() as tape:
        torch.autograd.grad(Scale.apply(x, 2.0, weight)[0].sum(), x)
    assert tape[x].grad is not None
    assert tape[weight].grad is None


def test_a_backward_that_writes_to_its_argument_does_not_change_what_it_was_given(device, same, audit):
    x, weights = torch.ones(2, requires_grad=True), torch.tensor([1.0, 2.0])
    with nt.GradientTape() as tape:
        y = Reverse.apply(x)
        z = y + 0
        (z * weights).sum().backward()
    same(tape[z].grad, [1.0, 2.0])
    same(tape[y].grad, [1.0, 2.0])
    same(tape[x].grad, [-1.0, -2.0])
    audit(tape)


@pytest.mark.parametrize("part", [lambda y: y, lambda y: y[:1]], ids=["tensor", "view"])
def test_a_function_that_marks_its_input_dirty_makes_a_new_value(part, agrees, device):
    def program():
        x = torch.tensor([1.0, 2.0], requires_grad=True)
        y = x + 0
        DoubleInPlace.apply(part(y))
        loss = (y**2).sum()
        return locals()

    value = agrees(program)["y"]
    assert (value.op.name, value.previous.data.tolist()) == ("DoubleInPlace", [1, 2])


def test_a_backward_that_returns_none_gives_no_gradient(device, same, audit):
    x = torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        y = x * 2
        (Block.apply(y) + x).sum().backward()
    assert (tape[y].grad, tape[y].contributions) == (None, [])
    same(tape[x].grad, [1.0, 1.0])
    audit(tape)


def test_a_function_inside_another_is_part_of_the_outer_op(agrees, device):
    class Outer(Cube):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return Cube.apply(x)

    def program():
        x = torch.randn(3, requires_grad=True)
        loss = Outer.apply(x).sum()
        return locals()

    assert [op.name for op in agrees(program).ops] == ["randn", "Outer", "sum"]


def test_a_custom_backward_can_be_differentiated_again(agrees, device):
    def program():
        x = torch.randn(3, requires_grad=True)
        (slope,) = torch.autograd.grad(cube(x).sum(), x, create_graph=True)
        loss = slope.sum()
        return locals()

    agrees(program)


def test_a_library_op_that_writes_makes_a_new_value(device, same):
    step, counter = torch.ones(1), torch.zeros(1)
    with nt.GradientTape() as tape:
        bump(step, counter)
    (op,) = tape.ops
    assert (op.name, op.outputs) == ("bump", [tape[counter]])
    same(op.inputs[1].data, [0.0])
    same(op.outputs[0].data, [1.0])


def test_an_alias_taken_inside_a_block_is_plain_after_it(same):
    x = torch.tensor(2.0)
    with nt.GradientTape() as tape:
        alias = Cube.apply
    same(alias(x), 8.0)
    assert tape.ops == []

"""An alias of `Function.apply` from before a block behaves as `apply` does, whether that is Python or C."""

import sys
import threading

import pytest
import torch
from torch import nn

import nbtensor as nt


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(x, by=2.0):
        if by == 0:
            raise ZeroDivisionError("by nothing")
        return x * by

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.by = inputs[1] if len(inputs) > 1 else 2.0

    @staticmethod
    def backward(ctx, upstream):
        return (upstream * ctx.by, None)[: len(ctx.needs_input_grad)]


scale = Scale.apply


class Layer(nn.Module):
    function, alias = Scale, Scale.apply

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([1.0, 2.0]))

    def forward(self, x):
        return self.alias(self.weight, 3.0) * x


def test_an_alias_is_one_op_with_the_gradients_of_plain_torch(agrees):
    def program():
        x = torch.randn(3, requires_grad=True)
        loss = scale(scale(x), 5.0).sum()
        return locals()

    assert [op.name for op in agrees(program).ops] == ["randn", "Scale", "Scale", "sum"]


def test_keywords_are_taken_or_refused_as_without_a_tape():
    def outcome():
        try:
            return scale(torch.ones(1), by=5.0).item()
        except TypeError as error:  # older versions of torch take none
            return str(error)

    plain = outcome()
    with nt.GradientTape():
        assert outcome() == plain


def test_an_error_in_an_alias_reaches_the_program():
    with nt.GradientTape(), pytest.raises(ZeroDivisionError, match="by nothing"):
        scale(torch.ones(2), 0)


def test_tracing_an_alias_leaves_the_parameters_alone(same):
    layer, x = Layer(), torch.ones(2)
    tape = nt.trace(lambda layer, x: layer(x).sum().backward(), layer, x).what_if({"x": 2 * x})
    same(tape["layer.weight"].grad, [6.0, 6.0])
    assert layer.weight.grad is None


def test_a_function_is_still_an_ordinary_class_inside_a_block():
    with nt.GradientTape(), pytest.warns(DeprecationWarning, match="should not be instantiated"):
        assert Layer.function is Layer().function is Scale
        assert type(Scale()) is Scale


def test_an_alias_on_another_thread_runs_off_the_tape(same):
    x, results = torch.ones(2), []
    with nt.GradientTape() as tape:
        thread = threading.Thread(target=lambda: results.append(scale(x, 4.0)))
        thread.start()
        thread.join()
    same(results[0], [4.0, 4.0])
    assert not tape.ops


def test_an_alias_keeps_no_reference_to_its_argument_or_result():
    def references(block):
        x = torch.ones(2)
        with block:
            y = scale(x)
        return sys.getrefcount(x), sys.getrefcount(y)

    assert references(nt.GradientTape()) == references(torch.enable_grad())

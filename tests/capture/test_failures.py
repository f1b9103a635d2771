"""An exception leaves the block unchanged, and the tape keeps all that came before it."""

import traceback
import warnings

import pytest
import torch
from torch import nn

import nbtensor as nt


def failure(program):
    with pytest.raises(BaseException) as caught:
        program()
    return caught.value


def passes(tape):
    tape._recording.update()
    return tape._recording.passes


class Faulty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        raise ArithmeticError("no slope")


def test_a_failing_op_is_marked_with_the_shapes_of_its_inputs(device):
    a, b = torch.ones(2, 3), torch.ones(4, 5)
    with pytest.raises(RuntimeError) as caught, nt.GradientTape() as tape:
        (a * 2) @ b
    done, failed = tape.ops
    assert done.error is None
    assert (failed.name, failed.outputs, failed.source.expression) == ("matmul", [], "(a * 2) @ b")
    assert [value.shape for value in failed.inputs] == [(2, 3), (4, 5)]
    assert str(caught.value) in failed.error


def test_a_failing_layer_is_marked_with_its_path(device):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(4, 1))
    with pytest.raises(RuntimeError), nt.GradientTape() as tape:
        model(torch.ones(2))
    assert [op.module for op in tape.ops if op.error] == ["model.1"]


def test_a_failing_assignment_gives_its_name_to_nothing():
    x = torch.ones(2)
    with pytest.raises(RuntimeError), nt.GradientTape() as tape:
        y = (x * 2).view(3)  # noqa: F841
    assert "y" not in tape


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x @ torch.ones(5),
        lambda x: x[7],
        lambda x: x + "text",
        lambda x: "text" * x,
        lambda x: x.add_(1),
        lambda x: x[0].add_(1),
        lambda x: x.numpy(),
        lambda x: x.item(),
        lambda x: bool(x),
        lambda x: x.backward(),
        lambda x: x.detach().sum().backward(),
        lambda x: x.exp().add_(1).sum().backward(),
        lambda x: (x * 1).unbind()[0].add_(1),
        lambda x: torch.autograd.grad(x.sum(), torch.ones(1, requires_grad=True)),
        lambda x: torch.autograd.grad(x.sum(), x.detach()),
        lambda x: torch.cat([]),
        lambda x: torch.relu_(),
        lambda x: torch.add(x, x, out=x),
        lambda x: setattr(x, "data", 3),
        lambda x: setattr(x, "grad", torch.ones(7)),
        lambda x: x.detach().register_hook(print),
        lambda x: nn.Parameter(3),
        lambda x: nn.LazyLinear(2).weight * 2,
        lambda x: nn.Module()(x),
        lambda x: torch.autograd.Function.apply(x),
        lambda x: Faulty.apply(x).sum().backward(),
        lambda x: torch.vmap(torch.Tensor.item)(x),
    ],
)
def test_an_exception_is_the_one_that_plain_torch_raises(program, audit):
    tape = nt.GradientTape()

    def taped():
        with tape:
            program(torch.ones(2, requires_grad=True))

    plain, error = failure(lambda: program(torch.ones(2, requires_grad=True))), failure(taped)
    assert (type(error), str(error)) == (type(plain), str(plain))
    assert type(error.__context__) is type(plain.__context__)
    audit(tape, sums=False)


def test_a_traceback_still_shows_the_users_line():
    with pytest.raises(RuntimeError) as caught, nt.GradientTape():
        torch.ones(2) @ torch.ones(3)
    assert traceback.extract_tb(caught.tb)[0].line == "torch.ones(2) @ torch.ones(3)"


def test_an_op_whose_exception_is_caught_is_not_on_the_tape():
    x = torch.ones(2)
    with pytest.raises(KeyError), nt.GradientTape() as tape:
        try:  # noqa: SIM105
            x.view(3)
        except RuntimeError:
            pass
        x * 2
        raise KeyError("unrelated")
    assert [(op.name, op.error) for op in tape.ops] == [("mul", None)]


def test_an_unrelated_exception_of_the_same_type_does_not_blame_a_caught_op():
    x = torch.ones(2)
    with pytest.raises(RuntimeError), nt.GradientTape() as tape:
        try:  # noqa: SIM105
            x.view(3)
        except RuntimeError:
            pass
        raise RuntimeError("unrelated")
    assert tape.ops == []


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, ValueError])
def test_an_interruption_inside_a_model_leaves_a_tape_that_can_be_used(kind, same):
    class Interrupted(nn.Linear):
        def forward(self, x):
            self.hidden = super().forward(x)
            raise error

    error, model = kind(), Interrupted(2, 2)
    with pytest.raises(kind) as caught, nt.GradientTape() as tape:
        model(torch.ones(2))
    assert caught.value is error
    model.hidden.sum().backward()
    same(tape[model.bias].grad, [1.0, 1.0])
    assert [op.name for op in tape.ops] == ["ones", "linear"]


@pytest.mark.parametrize("inside", [True, False])
def test_a_failing_backward_keeps_the_gradients_that_came_before(inside, device, same):
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(ArithmeticError):
        with nt.GradientTape() as tape:
            y = Faulty.apply(x)
            loss = (y * 3).sum()
            if inside:
                loss.backward()
        loss.backward()
    same(tape[y].grad, [3.0, 3.0])
    assert tape[x].grad is None
    (run,) = passes(tape)
    assert run.error
    assert run.failed is tape[y].op
    assert not x._backward_hooks


def test_backward_through_an_overwritten_tensor_blames_the_op_that_saved_it(device):
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="inplace"), nt.GradientTape() as tape:
        y = x.exp()
        y += 1
        y.sum().backward()
    (run,) = passes(tape)
    assert run.failed.name == "exp"
    assert "inplace" in run.error


def test_a_second_pass_over_a_freed_graph_fails_and_leaves_the_first_as_it_was(device, same):
    x = torch.tensor(3.0, requires_grad=True)
    with pytest.raises(RuntimeError, match="second time"), nt.GradientTape() as tape:
        y = x * x
        y.backward()
        y.backward()
    assert [bool(run.error) for run in passes(tape)] == [False, True]
    same(tape[x].grad, 6.0)


def test_a_pass_works_after_one_that_a_hook_interrupted(device, same):
    def interrupt(grad):
        raise KeyboardInterrupt

    x = torch.tensor(3.0, requires_grad=True)
    with nt.GradientTape() as tape:
        y = x * x
        loss = y * 2
        with y.register_hook(interrupt), pytest.raises(KeyboardInterrupt):
            loss.backward(retain_graph=True)
        loss.backward()
    assert [bool(run.error) for run in passes(tape)] == [True, False]
    same(tape[x].grad, 12.0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_anomaly_detection_still_raises_and_the_tape_blames_the_same_op():
    x = torch.tensor(0.0, requires_grad=True)
    with pytest.raises(RuntimeError, match="SqrtBackward"), nt.GradientTape() as tape:  # noqa: SIM117
        with torch.autograd.detect_anomaly():
            (x.sqrt() * 0).backward()
    assert passes(tape)[0].failed.name == "sqrt"


@pytest.mark.parametrize(
    "program",
    [
        lambda x: (x * 2).grad,
        lambda x: torch.tensor(x),
        lambda x: x.sum().std(),
        lambda x: nn.functional.mse_loss(x, x[:, None]),
        lambda x: nn.Softmax()(x),
    ],
)
def test_warnings_are_those_of_plain_torch(program):
    def messages():
        with warnings.catch_warnings(record=True, action="always") as caught:
            program(torch.ones(2, requires_grad=True))
        return [(warning.category, str(warning.message)) for warning in caught]

    with nt.GradientTape():
        taped = messages()
    assert taped == messages() != []


@pytest.mark.parametrize("whole", [True, False])
def test_a_backward_that_fails_deep_inside_a_composite_op_blames_that_op(whole):
    x, layer = torch.ones(2, 2, 3, requires_grad=True), torch.nn.Linear(3, 3)
    with pytest.raises(RuntimeError, match="inplace"), nt.GradientTape() as tape:
        h = x.sin()
        loss = layer(h).sum()
        h += 1
        loss.backward(inputs=None if whole else [layer.weight])
    assert (tape.steps[-1].phase, tape.steps[-1].op.name) == ("backward", "linear")
    assert "Backward failed at linear" in str(tape)

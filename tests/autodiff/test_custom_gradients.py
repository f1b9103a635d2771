import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nbtensor as nt


@nt.custom_gradient
def log1pexp(x):
    e = x.exp()
    return (1 + e).log(), lambda upstream: upstream * (1 - 1 / (1 + e))


def second_derivative(f, x):
    (slope,) = torch.autograd.grad(f(x), x, create_graph=True)
    return torch.autograd.grad(slope, x)[0]


def test_it_is_one_op_named_after_the_function_with_the_users_gradient():
    x = torch.tensor(100.0, requires_grad=True)
    with nt.GradientTape() as tape:
        y = log1pexp(x)
    assert tape.gradient(y, x) == 1  # autograd alone gives NaN here
    assert [(op.name, op.kind) for op in tape.ops] == [("log1pexp", "custom")]
    assert tape["y"].grad == 1 and [part.grad for part in tape[x].contributions] == [1]


def test_it_works_with_no_tape_and_under_no_grad():
    x = torch.tensor(0.5, requires_grad=True)
    log1pexp(x).backward()
    assert_close(x.grad, x.detach().sigmoid())
    with torch.no_grad():
        assert not log1pexp(x).requires_grad


@pytest.mark.parametrize("per_argument", [True, False])
def test_several_inputs_outputs_and_other_arguments(per_argument):
    @nt.custom_gradient
    def pair(a, scale, b):
        def grad_fn(first, second):
            return (first * 10, None, second * 100) if per_argument else (first * 10, second * 100)

        return (a * scale, a + b), grad_fn

    a, b = torch.ones(2, requires_grad=True), torch.ones((), requires_grad=True)
    first, second = pair(a, 3, b)
    (first + 2 * second).sum().backward()
    assert a.grad.tolist() == [10, 10] and b.grad == 400


def test_a_captured_parameter_is_refused_or_passed_as_a_variable():
    layer, x = nn.Linear(2, 1, bias=False), torch.tensor([1.0, 2.0], requires_grad=True)

    @nt.custom_gradient
    def careless(x):
        return layer(x), lambda upstream: upstream

    @nt.custom_gradient
    def careful(x):
        return layer(x), lambda upstream, variables: (x * 0, [7 * torch.ones_like(v) for v in variables])

    with pytest.raises(TypeError, match=r"careless captures a parameter of shape \(1, 2\).*variables"):
        careless(x)
    with nt.GradientTape() as tape:
        careful(x).backward()
    assert layer.weight.grad.tolist() == [[7, 7]] == tape[layer.weight].grad.tolist()


def test_a_parameter_captured_behind_a_detach_or_by_keyword_is_noticed_too():
    w, x = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    hidden = nt.custom_gradient(lambda x: (x.detach() * w.detach(), lambda upstream: upstream))
    keyword = nt.custom_gradient(lambda x, w: (x * w, lambda upstream: upstream))
    assert hidden(x).requires_grad  # detaching it is the user's own choice
    with pytest.raises(TypeError, match="captures"):
        keyword(x, w=w)


def test_the_second_derivative_is_right_through_what_grad_fn_closes_over():
    x = torch.tensor(0.7, requires_grad=True)
    assert_close(second_derivative(log1pexp, x), second_derivative(F.softplus, x))
    with nt.GradientTape() as outer:
        with nt.GradientTape() as inner:
            y = log1pexp(x)
        slope = inner.gradient(y, x)
    assert_close(outer.gradient(slope, x), second_derivative(F.softplus, x))


@pytest.mark.parametrize(
    "sever", [torch.detach, lambda x: x.item(), lambda x: torch.from_numpy(x.detach().numpy())]
)
def test_a_second_derivative_that_would_be_wrong_raises(sever):
    @nt.custom_gradient
    def cube(x):
        kept = sever(x)
        return x**3, lambda upstream: upstream * 3 * kept * x

    x = torch.tensor(2.0, requires_grad=True)
    assert torch.autograd.grad(cube(x), x, create_graph=True)[0] == 12
    with pytest.raises(RuntimeError, match="second derivative of cube would be wrong"):
        second_derivative(cube, x)


def test_a_straight_through_estimator_has_a_second_derivative():
    rounded = nt.custom_gradient(lambda x: (x.detach().round(), lambda upstream: upstream * (x > 0)))
    assert second_derivative(lambda x: rounded(x) ** 2, torch.tensor(1.2, requires_grad=True)) == 2


def test_a_wrong_return_is_named():
    x = torch.ones(2, requires_grad=True)

    def forgetful(x):
        return x

    def miscounting(x):
        return x * 1, lambda upstream: (upstream, upstream)

    def misshapen(x):
        return x * 1, lambda upstream: torch.ones(3)

    for function, error, words in [
        (forgetful, TypeError, r"forgetful must return \(result, grad_fn\)"),
        (miscounting, ValueError, "miscounting returned 2 gradients, but 1 expected"),
        (misshapen, ValueError, r"misshapen.*\(3,\).*\(2,\)"),
    ]:
        with pytest.raises(error, match=words):
            nt.custom_gradient(function)(x).sum().backward()


@pytest.mark.parametrize("tape_outside", [True, False])
def test_an_override_replaces_the_backward_of_ops_in_its_block(tape_outside):
    x = torch.tensor([0.4, 1.7], requires_grad=True)
    tape, override = nt.GradientTape(), nt.override_gradient({"round": lambda upstream, x: upstream})
    with contextlib.ExitStack() as stack:
        for block in (tape, override) if tape_outside else (override, tape):
            stack.enter_context(block)
        y = x.round()
        z = torch.round(x) * 3
    assert y.tolist() == [0, 2]
    assert tape.gradient([y, z], x).tolist() == [4, 4]
    assert [(op.name, op.overridden) for op in tape.ops] == [("round", True), ("round", True), ("mul", False)]
    assert tape["y"].op is tape.ops[0] and not tape.explain(tape.ops[0]).terms[0].closed_form
    assert torch.autograd.grad(x.round().sum(), x)[0].tolist() == [0, 0]


@pytest.mark.parametrize("relu", [nn.ReLU(), nn.ReLU(inplace=True), torch.relu_])
def test_guided_backprop_sees_the_input_as_it_was(relu):
    x = torch.tensor([-1.0, 1.0, 2.0], requires_grad=True)
    seen = []

    def guided(upstream, x):
        seen.append(x.tolist())
        return upstream.clamp(min=0) * (x > 0)

    with nt.override_gradient({"relu": guided}), nt.GradientTape() as tape:
        y = relu(x * 1)
    assert y.tolist() == [0, 1, 2]
    assert tape.gradient(y, x, [1, -1, 5]).tolist() == [0, 0, 5]
    assert seen == [[-1, 1, 2]] and len(tape.ops) == 2


def test_a_rule_is_given_the_arguments_as_written():
    x, w = torch.tensor(2.0, requires_grad=True), torch.tensor(3.0, requires_grad=True)
    rules = {
        "sub": lambda upstream, left, right: upstream * left,
        "clamp": lambda upstream, x, low, high: upstream * (high - low),
        "mul": lambda upstream, a, b: (upstream * a, upstream * b),
        "max": lambda upstream, x, dim: upstream.expand_as(x),
    }
    with nt.override_gradient(rules):
        results = [7 - x, x.clamp(min=1, max=6), x * w, torch.stack([x, w]).max(0).values]
    assert [torch.autograd.grad(result, x)[0] for result in results] == [7, 5, 2, 1]


def test_wrong_rules_are_named():
    with pytest.raises(ValueError, match=r"'rond', which is no torch op. Did you mean 'round'"):
        nt.override_gradient({"rond": abs})
    with pytest.raises(TypeError, match=r"rules\['round'\] must be a function"):
        nt.override_gradient({"round": 1})
    with pytest.raises(TypeError, match="op names"):
        nt.override_gradient({torch.round: abs})
    x = torch.ones(2, requires_grad=True)
    with nt.override_gradient({"gelu": lambda upstream, x: upstream[:1].expand(3)}):
        y = F.gelu(x)
    with pytest.raises(ValueError, match=r"rule for gelu.*\(3,\).*\(2,\)"):
        y.sum().backward()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("taped", [True, False])
def test_an_override_holds_when_a_checkpoint_runs_again(reentrant, taped):
    x = torch.tensor([0.3, -1.6], requires_grad=True)
    with nt.GradientTape() if taped else contextlib.nullcontext():
        with nt.override_gradient({"round": lambda upstream, x: upstream}):
            y = checkpoint(lambda x: (x * x).round().sin(), x, use_reentrant=reentrant)
        y.sum().backward()
    assert_close(x.grad, (x * x).round().cos() * 2 * x)

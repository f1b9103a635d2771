"""Backward passes that the program never ran: `tape.differentiate`, and `tape.gradient` with no graph."""

import copy
import io
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nbtensor as nt


@pytest.fixture
def model():
    torch.manual_seed(0)
    layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(True), nn.Dropout(0.2), nn.Linear(4, 2)
    return nn.Sequential(*layers).double()


@pytest.fixture
def x():
    return torch.randn(5, 3, generator=torch.Generator().manual_seed(1)).double()


def plain(function, x):
    torch.manual_seed(2)
    watched = x.clone().requires_grad_()
    function(watched.clone()).backward()
    torch.manual_seed(2)
    return watched.grad


@pytest.mark.parametrize("context", [nullcontext, torch.no_grad, torch.inference_mode])
def test_every_floating_input_gets_a_gradient(model, x, context):
    twin = copy.deepcopy(model)
    expected = plain(lambda x: twin(x)[1, 0], x)
    model[0].requires_grad_(False)
    with nt.GradientTape() as tape, context():
        out = model(x)
    table, state = str(tape), copy.deepcopy(model.state_dict())
    new = tape.differentiate(out, (1, 0))
    assert_close(new[x].grad, expected)
    assert_close(new[model[0].weight].grad, twin[0].weight.grad)
    assert [op.name for op in new.ops] == [op.name for op in tape.ops]
    assert [step.op.name for step in new.steps if step.phase == "backward"][-2:] == ["batch_norm", "linear"]
    assert new[x].contributions[0].op is new.ops[0] and new.explain(new.ops[0])
    assert str(tape) == table and not x.requires_grad and model[4].weight.grad is None
    assert_close(model.state_dict(), state)


def test_the_new_tape_is_a_tape_like_any_other(model, x):
    optimizer, twin = torch.optim.Adam(model.parameters()), copy.deepcopy(model)
    expected, changed = plain(lambda x: twin(x).sum(), x), plain(lambda x: twin(x).sum(), 2 * x)
    with nt.GradientTape() as tape:
        loss = model(x).square().sum()
        loss.backward()
        optimizer.step()
    new = tape.differentiate(model)
    assert_close(new[x].grad, expected)
    assert new["loss"].data == loss and new["loss"].grad is None
    assert_close(new.what_if({x: 2 * x})[x].grad, changed)
    assert new.why(x).through(model) == pytest.approx(expected.norm())
    new.save(file := io.BytesIO())
    file.seek(0)
    assert_close(nt.load(file)["x"].grad, expected)
    new.export(io.BytesIO(), format="svg")
    new.diagnose()


def overwrites(x):
    x *= 2
    h = x.exp()
    h += x
    out = torch.zeros(2, 3, dtype=x.dtype)
    out[0] = h[1] * h[2]
    h.zero_()
    return out.sum()


def weighted(x):
    return F.cross_entropy(x, torch.tensor([0, 1, 2, 0, 1]), weight=torch.tensor([1.0, 2, 3]).double())


def reentrant(x):
    return checkpoint(lambda h: F.dropout(h).sin(), x * 2, use_reentrant=True).sum()


def detached(x):
    return (x * x.detach() * (x > 0).double()).sum()


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("function", [overwrites, weighted, reentrant, detached])
def test_a_program_that_was_not_written_for_autograd(x, function):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        expected = plain(function, x)
    with nt.GradientTape() as tape:
        out = function(x)
    assert_close(tape.differentiate(out).all(x)[0].grad, expected)


def test_an_input_that_was_made_in_the_block(model):
    with nt.GradientTape() as tape, torch.no_grad():
        noise = torch.randn(5, 3).double()
        model[0](noise)
    assert_close(tape.differentiate(model[0], (2, 1))["noise"].grad[2], model[0].weight[1])


def test_a_gradient_that_the_program_took_can_be_differentiated():
    t = torch.tensor([1.0, 2.0], requires_grad=True)
    with nt.GradientTape() as tape:
        (slope,) = torch.autograd.grad((t**3).sum(), t, create_graph=True)
        slope.square().sum().backward()
    assert tape.differentiate("slope", 1)[t].grad.tolist() == [0, 12]


def test_a_later_step_of_training_has_the_weights_of_that_step(x):
    layer = nn.Linear(3, 2).double()
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    with nt.GradientTape() as tape:
        for _ in range(2):
            weight = layer.weight.detach().clone()
            optimizer.zero_grad()
            layer(x).square().sum().backward()
            optimizer.step()
    assert_close(tape.differentiate(layer, (0, 1))[x].grad[0], weight[1])
    assert_close(tape.differentiate(tape.all(layer)[0]).all(layer)[0].grad, torch.ones(5, 2).double())


def test_an_earlier_micro_batch_leaves_no_gradient_on_the_new_tape(model, x):
    with nt.GradientTape() as tape:
        for part in x[:2], x[2:]:
            model(part).sum().backward()
    first, second = tape.differentiate(model).all(model)
    assert first.grad is None and second.grad.shape == (3, 2)


def test_a_bad_start_is_named(x):
    with nt.GradientTape() as tape:
        best = x.argmax(1)
    with pytest.raises(TypeError, match="best has dtype int64"):
        tape.differentiate(best)
    with pytest.raises(IndexError, match="x, whose shape is 5 × 3"):
        tape.differentiate(x, (5, 0))
    assert tape.differentiate(x, (1, 1))[x].grad.nonzero().tolist() == [[1, 1]]


@pytest.mark.parametrize("inside", [True, False])
def test_gradient_works_after_backward_has_freed_the_graph(model, x, inside):
    twin, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=1.0)
    torch.manual_seed(2)
    hidden = twin[0](x)
    expected = torch.autograd.grad(twin[1:](hidden)[:, 0].sum(), [twin[0].weight, hidden])
    torch.manual_seed(2)
    unused = torch.ones(1, requires_grad=True)
    with nt.GradientTape(persistent=True) as tape:
        out = model(x)
        loss = out.square().sum()
        if inside:
            loss.backward()
    if not inside:
        loss.backward()
    optimizer.step()
    findings, steps, grad = repr(tape.diagnose()), len(tape.steps), model[0].weight.grad.clone()
    seed = torch.tensor([1.0, 0]).expand(5, 2)
    assert_close(tape.gradient(out, model[0].weight, seed), expected[0])
    assert_close(tape.gradient("out", ("model.0.weight", model[0]), seed), expected)
    assert_close(tape.gradient([loss, loss], [tape["model.0.weight"], unused]), [2 * grad, None])
    assert tape.gradient(loss, "x", unconnected_gradients="zero").shape == x.shape
    with pytest.raises(RuntimeError, match="freed the graph that jacobian needs"):
        tape.jacobian(out, model[0].weight)
    assert (repr(tape.diagnose()), len(tape.steps)) == (findings, steps)
    assert torch.equal(model[0].weight.grad, grad)


def test_a_name_is_as_good_as_its_tensor_while_the_graph_is_whole():
    w = torch.tensor(3.0, requires_grad=True)
    with nt.GradientTape() as outer:
        with nt.GradientTape() as inner:
            y = w**3  # noqa: F841
        slope = inner.gradient("y", "w")
    assert (slope, outer.gradient("slope", "w")) == (27, 18)


def test_gradient_with_no_graph_counts_only_what_is_watched_and_refuses_a_hook():
    w, x = torch.tensor(3.0, requires_grad=True), torch.tensor(2.0)
    with nt.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(x)
        h = w * x
        y = h * h
        y.backward()
    assert tape.gradient(y, [x, w]) == [36, None]
    with nt.GradientTape(persistent=True) as tape:
        h = w * x
        h.register_hook(lambda grad: 2 * grad)
        y = h * h
        y.backward()
    with pytest.raises(nt.ReplayError, match="The hook on h"):
        tape.gradient(y, w)

"""Backward passes: however they start, and however many there are."""

import pytest
import torch

import nbtensor as nt


def backward_steps(tape):
    return [(step.pass_index, step.op.name) for step in tape.steps if step.phase == "backward"]


STARTS = {
    "backward": lambda loss, x: loss.backward(),
    "autograd.backward": lambda loss, x: torch.autograd.backward([loss]),
    "backward to inputs": lambda loss, x: loss.backward(inputs=[x]),
    "autograd.grad": lambda loss, x: torch.autograd.grad(loss, x),
    "autograd.grad by keyword": lambda loss, x: torch.autograd.grad(outputs=[loss], inputs=[x]),
    "gradient edges": lambda loss, x: torch.autograd.grad(loss, torch.autograd.graph.get_gradient_edge(x)),
}


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("inside", [True, False])
def test_a_pass_is_recorded_however_it_starts(start, inside, device, same, audit):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    with nt.GradientTape() as tape:
        y = x * x
        loss = y.sum()
        if inside:
            STARTS[start](loss, x)
    if not inside:
        STARTS[start](loss, x)
    assert backward_steps(tape) == [(0, "sum"), (0, "mul")]
    same(tape[loss].grad, 1.0)
    same(tape[x].grad, [2.0, 4.0])
    assert (x.grad is None) == ("backward" not in start)
    assert tape._recording.passes[0].roots == [tape[loss]]
    audit(tape)


@pytest.mark.parametrize("inside", [True, False])
def test_a_pass_that_stops_at_an_intermediate_gives_it_a_gradient(inside, device, same):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    with nt.GradientTape() as tape:
        y = x * 3
        loss = (y**2).sum()
        if inside:
            torch.autograd.grad(loss, y)
    if not inside:
        torch.autograd.grad(loss, y)
    same(tape[y].grad, [6.0, 12.0])
    assert tape[x].grad is None
    assert backward_steps(tape) == [(0, "sum"), (0, "pow")]


def test_a_leaf_that_was_not_asked_for_has_no_gradient(device):
    x, w = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        torch.autograd.grad(torch.cat([x * w, w]).sum() + (x + w).sum(), x)
    assert (tape[w].grad, tape[w].contributions) == (None, [])


def test_a_seed_is_the_gradient_of_its_output(device, same):
    x, seed = torch.ones(2, requires_grad=True), torch.tensor([3.0, 4.0])
    with nt.GradientTape() as tape:
        y = x * 2
        y.backward(seed)
        seed.zero_()
    same(tape[y].grad, [3.0, 4.0])
    same(tape[x].grad, [6.0, 8.0])


def test_an_output_that_feeds_another_gets_its_seed_and_that_contribution(device, same):
    x = torch.tensor(1.0, requires_grad=True)
    with nt.GradientTape() as tape:
        y = x * 2
        z = y * 3
        torch.autograd.backward([y, z])
    same(tape[y].grad, 4.0)
    same(tape[x].grad, 8.0)


def test_backward_from_a_leaf_gives_it_a_gradient_of_one(device, same):
    with nt.GradientTape() as tape:
        x = torch.tensor(2.0, requires_grad=True)
        x.backward()
    same(tape[x].grad, 1.0)


def test_each_pass_keeps_its_own_gradients(device, same):
    x = torch.tensor(2.0, requires_grad=True)
    with nt.GradientTape() as tape:
        shared = x * x
        first, second = shared * 3, shared + 1
        first.backward(retain_graph=True)
        second.backward(retain_graph=True)
    (second * 10).backward()
    assert backward_steps(tape) == [(0, "mul"), (0, "mul"), (1, "add"), (1, "mul"), (2, "add"), (2, "mul")]
    assert {index: own.total.item() for index, own in tape[x].gradients.items()} == {0: 12, 1: 4, 2: 40}
    same(tape[x].grad, 40.0)
    same(tape[first].grad, 1.0)
    same(x.grad, 56.0)


def test_a_gradient_is_not_the_running_total_and_survives_being_cleared(device, same):
    x = torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        (x * 3).sum().backward()
        (x * 4).sum().backward()
        x.grad.zero_()
    assert [own.total.tolist() for own in tape[x].gradients.values()] == [[3, 3], [4, 4]]
    same(tape[x].contributions[0].grad, [4.0, 4.0])


def test_changing_what_autograd_grad_returned_leaves_the_tape_as_it_was(device, same):
    x = torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        y = x + 0
        loss = (y * 3).sum()
    for grad in torch.autograd.grad(loss, [x, y]):
        grad.zero_()
    for value in tape[x], tape[y]:
        same(value.grad, [3.0, 3.0])
        same(value.contributions[0].grad, [3.0, 3.0])


def test_a_later_unrelated_pass_does_not_reach_the_tape(device, same):
    x = torch.tensor(2.0, requires_grad=True)
    with nt.GradientTape() as tape:
        (x * 3).backward()
    (x * 100).backward()
    with nt.GradientTape():
        (x * 1000).backward()
    same(tape[x].grad, 3.0)
    assert len(tape._recording.passes) == 1


def test_a_result_from_before_the_block_is_an_input_with_a_gradient(device, same):
    x = torch.tensor(2.0, requires_grad=True)
    earlier = x * 3
    with nt.GradientTape() as tape:
        (earlier**2).backward()
    assert (tape[earlier].op, x in tape) == (None, False)
    same(tape[earlier].grad, 12.0)
    same(x.grad, 36.0)


def test_a_leaf_that_is_also_used_outside_the_block_gets_its_whole_gradient(device, same):
    x = torch.tensor(2.0, requires_grad=True)
    with nt.GradientTape() as tape:
        y = x * 3
    (y + x * 10).backward()
    same(tape[x].grad, 13.0)
    assert [part.grad.item() for part in tape[x].contributions] == [3]


def test_a_tape_can_be_entered_again(device, same):
    x, tape = torch.tensor(2.0, requires_grad=True), nt.GradientTape()
    with tape:
        y = x * 3
    between = y + 1
    with tape:
        (between * y).backward()
    assert [op.name for op in tape.ops] == ["mul", "mul"]
    same(tape[between].grad, 6.0)
    same(tape[y].grad, 13.0)
    same(tape[x].grad, 39.0)


def test_a_gradient_with_a_graph_can_be_differentiated(agrees, device):
    def program():
        x = torch.tensor([1.0, 2.0], requires_grad=True)
        (slope,) = torch.autograd.grad((x**3).sum(), x, create_graph=True)
        loss = (slope**2).sum()
        return locals()

    tape = agrees(program)
    assert (tape["slope"].op.kind, tape["slope"].op.group.kind) == ("derivative", "derivative")
    assert tape["x"] in tape["slope"].op.inputs


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x @ w).tanh(),
        lambda x, w: (x * x + x) * w[0],
        lambda x, w: torch.nn.functional.linear(x, w, w[0]).softmax(-1) ** 2,
        lambda x, w: torch.cat((x * w[0]).exp().chunk(2)).relu_() ** 2,
        lambda x, w: torch.nn.functional.layer_norm(x, (3,), w[0], w[1]).sin(),
    ],
)
def test_a_gradient_penalty_has_the_gradients_of_plain_torch(function, agrees, device):
    def program():
        x, w = torch.randn(4, 3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
        out = function(x, w)
        (slope,) = torch.autograd.grad(out, x, torch.ones_like(out), create_graph=True)
        loss = (slope.norm(dim=1) - 1).square().mean() + out.mean()
        return locals()

    agrees(program)


def test_derivatives_of_any_order_are_on_the_tape(device, same, audit):
    x = torch.tensor(2.0, requires_grad=True)
    with nt.GradientTape() as tape:
        y = x**4
        for _ in range(3):
            (y,) = torch.autograd.grad(y, x, create_graph=True)
    assert [own.total.item() for own in tape[x].gradients.values()] == [32, 48, 48]
    same(tape[y].data, 48.0)
    audit(tape)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_backward_with_create_graph_leaves_a_differentiable_grad(device, same, audit):
    x = torch.tensor(2.0, requires_grad=True)
    with nt.GradientTape() as tape:
        (x**3).backward(create_graph=True)
        (curvature,) = torch.autograd.grad(x.grad * 2, x)
    same(curvature, 24.0)
    same(tape[x].grad, 24.0)
    audit(tape)


@pytest.mark.parametrize("vectorize", [False, True])
def test_torchs_jacobian_and_hessian_are_unchanged(vectorize, device, same, audit):
    def derivatives():
        x, functional = torch.tensor([1.0, 2.0]), torch.autograd.functional
        return functional.jacobian(torch.sin, x, vectorize=vectorize) + functional.hessian(
            lambda x: (x**3).sum(), x, vectorize=vectorize
        )

    with nt.GradientTape() as tape:
        result = derivatives()
    same(result, derivatives())
    audit(tape)


def test_a_batched_pass_works_but_is_not_recorded(device, same):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    with nt.GradientTape() as tape:
        (rows,) = torch.autograd.grad(x * x, x, torch.eye(2), is_grads_batched=True)
    same(rows, [[2.0, 0.0], [0.0, 4.0]])
    assert (tape[x].grad, backward_steps(tape)) == (None, [])


def test_gradcheck_passes_on_a_tape():
    x = torch.randn(2, dtype=torch.float64, requires_grad=True)
    with nt.GradientTape() as tape:
        assert torch.autograd.gradcheck(torch.sin, x, check_forward_ad=True, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(torch.sin, x)
    assert all(
        torch.equal(op.inputs[0].data.sin(), op.outputs[0].data) for op in tape.ops if op.name == "sin"
    )


def test_dual_tensors_keep_their_tangents(same):
    forward = torch.autograd.forward_ad
    with nt.GradientTape() as tape, forward.dual_level():
        y = forward.make_dual(torch.tensor(3.0), torch.tensor(1.0)) ** 2
        tangent = forward.unpack_dual(y).tangent
        assert forward.unpack_dual(tape[y].data).tangent is None
    same(tangent, 6.0)
    same(tape[y].data, 9.0)

"""The user's hooks on tensors, nodes and modules run as they do without a tape."""

import pytest
import torch
from torch import nn

import nbtensor as nt


def double_in_place(grad):
    grad.mul_(2)


@pytest.mark.parametrize("hook", [lambda grad: grad * 2, double_in_place])
@pytest.mark.parametrize("hooked", ["x", "y"])
@pytest.mark.parametrize("inside", [True, False])
def test_a_gradient_is_shown_after_its_hook_and_its_contribution_before(hook, hooked, inside, device, same):
    x = torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        y = x * 3
        z = y * 5
        loss = z.sum()
        tensor = {"x": x, "y": y}[hooked]
        if inside:
            tensor.register_hook(hook)
    if not inside:
        tensor.register_hook(hook)
    loss.backward()
    before = {"x": 15.0, "y": 5.0}[hooked]
    same(tape[tensor].contributions[0].grad, [before] * 2)
    same(tape[tensor].grad, [before * 2] * 2)
    same(x.grad, [30.0, 30.0])


def test_a_hook_that_writes_does_not_change_the_gradients_above_it(device, same):
    x, weights = torch.ones(2, requires_grad=True), torch.tensor([1.0, 2.0])
    with nt.GradientTape() as tape:
        y = x + 0
        z = y + 0
        y.register_hook(lambda grad: grad.data.mul_(10))
        (z * weights).sum().backward()
    same(tape[z].grad, [1.0, 2.0])
    same(tape[y].grad, [10.0, 20.0])
    same(tape[x].contributions[0].grad, [10.0, 20.0])


def test_hooks_run_once_each_and_in_torchs_order(device):
    def order():
        seen = []
        x = torch.ones(2, requires_grad=True)
        y = x * 2
        x.register_hook(lambda grad: seen.append("leaf"))
        x.register_post_accumulate_grad_hook(lambda leaf: seen.append("accumulated"))
        y.register_hook(lambda grad: seen.append("tensor"))
        y.register_hook(lambda grad: seen.append("removed")).remove()
        y.grad_fn.register_prehook(lambda grads: seen.append("before node"))
        y.grad_fn.register_hook(lambda grads, given: seen.append("after node"))
        torch.autograd.graph.register_multi_grad_hook([x, y], lambda grads: seen.append("all"))
        y.sum().backward()
        return seen

    with nt.GradientTape():
        seen = order()
    assert seen == order()


def test_a_node_hook_that_replaces_a_gradient_shows_in_the_value_below(agrees, device):
    def program():
        x = torch.ones(2, requires_grad=True)
        y = x * 2
        z = y.exp()
        z.grad_fn.register_hook(lambda grads, given: (grads[0] * 7,))
        loss = z.sum()
        return locals()

    agrees(program, sums=False)


def test_retain_grad_still_fills_grad(device, same):
    x = torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        kept, other = x * 2, x * 3
        kept.retain_grad()
        (kept * other).sum().backward()
        kept.grad.mul_(10)
    same(kept.grad, [30.0, 30.0])
    same(tape[kept].grad, [3.0, 3.0])
    assert not other.retains_grad


def test_an_update_during_backward_leaves_the_gradient_with_the_state_that_was_used(device):
    def descend(leaf):
        leaf.data -= 0.25 * leaf.grad
        leaf.grad = None

    w = torch.tensor(4.0, requires_grad=True)
    w.register_post_accumulate_grad_hook(descend)
    with nt.GradientTape() as tape:
        for _ in range(2):
            (w**2).backward()
    assert [(op.inputs[0].data, op.inputs[0].grad) for op in tape.ops if op.name == "pow"] == [(4, 8), (2, 4)]


def test_a_hook_can_run_a_backward_pass_of_its_own(device, same):
    x, w = torch.tensor(1.0, requires_grad=True), torch.tensor(1.0, requires_grad=True)
    with nt.GradientTape() as tape:
        y, aside = x * 2, w * 7
        y.register_hook(lambda grad: grad * torch.autograd.grad(aside, w)[0])
        (y * 3).backward()
    same(tape[x].grad, 42.0)
    same(tape[w].grad, 7.0)
    assert len(tape._recording.passes) == 2


def test_a_hook_can_read_the_tape(device):
    x, seen = torch.tensor(1.0, requires_grad=True), []
    with nt.GradientTape() as tape:
        y = x * 2
        z = y * 3
        y.register_hook(lambda grad: seen.append(tape[z].grad))
        z.backward()
    assert seen == [1]
    assert tape[x].grad == 6


def test_forward_hooks_that_change_a_modules_input_and_output_are_recorded(agrees, device):
    def program():
        layer, x = nn.Linear(2, 2), torch.randn(3, 2, requires_grad=True)
        layer.register_forward_pre_hook(lambda module, args: args[0] * 2)
        layer.register_forward_hook(lambda module, args, output: output.add_(1))
        y = layer(x)
        weight, loss = layer.weight, (y**2).sum()
        return locals()

    tape = agrees(program)
    assert [op.name for op in tape.ops if op.module == "layer"] == ["mul", "linear", "add_"]


def test_a_modules_backward_hook_can_change_the_gradient(agrees, device):
    def program():
        layer, x = nn.Linear(2, 2), torch.randn(3, 2, requires_grad=True)
        layer.register_full_backward_pre_hook(lambda module, given: (given[0] * 3,))
        layer.register_full_backward_hook(lambda module, grads, given: (grads[0] * 2,))
        weight, loss = layer.weight, (layer(x) ** 2).sum()
        return locals()

    agrees(program, sums=False)


def test_hooks_on_saved_tensors_pack_and_unpack_as_often_as_without_a_tape(device):
    def calls():
        seen = []
        x = torch.ones(2, requires_grad=True)
        pack, unpack = lambda t: seen.append("pack") or t.detach(), lambda t: seen.append("unpack") or t
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            loss = (x * x).exp().sum()
        loss.backward()
        return seen

    with nt.GradientTape() as tape:
        seen = calls()
    assert "exp" in str(tape)
    assert seen == calls()


def test_saving_on_the_cpu_changes_nothing(agrees, device):
    def program():
        x = torch.randn(3, requires_grad=True)
        with torch.autograd.graph.save_on_cpu():
            y = (x * x).exp()
        loss = y.sum()
        return locals()

    agrees(program)


def test_torchs_permission_to_write_to_saved_tensors_still_works(same):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    with nt.GradientTape() as tape, torch.autograd.graph.allow_mutation_on_saved_tensors():
        y = x.clone()
        loss = (y**2).sum()
        y.sin_()
        loss.backward()
    same(tape[x].grad, [2.0, 4.0])


def negate_through_data(grad):
    grad.data.neg_()


def negate_through_numpy(grad):
    grad.numpy()[...] *= -1


def in_a_backward(x, negate):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            negate(grad)
            return grad

    return Reverse.apply(x)


def in_a_tensors_hook(x, negate):
    (y := x + 0).register_hook(negate)
    return y


def in_a_nodes_pre_hook(x, negate):
    (y := x + 0).grad_fn.register_prehook(lambda grads: negate(grads[0]))
    return y


def in_a_nodes_hook(x, negate):
    (y := x + 0).grad_fn.register_hook(lambda sent, _: negate(sent[0]))
    return y


@pytest.mark.parametrize("size", [3, 5000])
@pytest.mark.parametrize("negate", [negate_through_data, negate_through_numpy])
@pytest.mark.parametrize("where", [in_a_backward, in_a_tensors_hook, in_a_nodes_pre_hook, in_a_nodes_hook])
def test_a_gradient_that_is_edited_with_no_new_version_is_copied_again(where, negate, size, same):
    x = torch.ones(size, requires_grad=True)
    with nt.GradientTape() as tape:
        (where(x, negate) * 5).sum().backward()
    same(x.grad, torch.full((size,), -5.0))
    same(tape[x].grad, x.grad)
    same(tape.ops[0].outputs[0].contributions[0].grad, torch.full((size,), 5.0))

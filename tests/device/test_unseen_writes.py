"""On an accelerator, a tape checks for writes only after code that it could not see."""

import pytest
import torch

import nbtensor as nt


def on_the_leaf(w, update):
    w.register_hook(update)


def after_accumulation(w, update):
    w.register_post_accumulate_grad_hook(update)


def on_the_leafs_node(w, update):
    node = torch.autograd.graph.get_gradient_edge(w).node
    node.register_hook(update)
    return node


@pytest.mark.parametrize("register", [on_the_leaf, after_accumulation, on_the_leafs_node])
@pytest.mark.parametrize("is_inside", [False, True])
def test_an_update_in_a_leafs_hook_is_seen(device, register, is_inside, same):
    def update(*_):
        w.data.add_(1)

    w = torch.ones(2, requires_grad=True)
    _node = None if is_inside else register(w, update)
    with nt.GradientTape() as tape:
        first = w * 2
        _node = register(w, update) if is_inside else _node
        first.sum().backward()
        second = w * 2
    same(tape[second].op.inputs[0].data, [2.0, 2.0])


def in_a_results_hook(x, update):
    y = x * x
    y.register_hook(update)
    return y


def in_a_nodes_hook(x, update):
    y = x * x
    y.grad_fn.register_prehook(update)
    return y


def in_a_backward(x, update):
    class Updating(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: update() or grad)

    return Updating.apply(x)


def in_unpacking(x, update):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: update() or saved):
        return x.sin()


@pytest.mark.parametrize("forward", [in_a_results_hook, in_a_nodes_hook, in_a_backward, in_unpacking])
@pytest.mark.parametrize("place", ["in the block", "before it", "off the tape"])
def test_an_update_anywhere_in_a_pass_is_seen(device, forward, place, same):
    def update(*_):
        scale.data.add_(1)

    x, scale = torch.ones((), requires_grad=True), torch.ones(2)
    earlier = None if place == "in the block" else forward(x, update)
    with nt.GradientTape() as tape:
        y = forward(x, update) if earlier is None else earlier * 1 if place == "before it" else earlier
        scale * 2
        y.backward()
        second = scale * 2
    same(tape[second].op.inputs[0].data, [2.0, 2.0])


def test_an_alias_of_grad_follows_the_engines_sums(device, same):
    w = torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        (w * 3).sum().backward()
        alias = w.grad.data
        (w * 3).sum().backward()
        step = alias * 2
    same(tape[step].op.inputs[0].data, [6.0, 6.0])


def test_an_update_of_a_tensor_past_max_bytes_is_seen(device):
    def update(w):
        w.data.add_(1)

    w = torch.ones(5000, requires_grad=True)
    w.register_post_accumulate_grad_hook(update)
    with nt.GradientTape(max_bytes=0) as tape:
        w.sum().backward()
        second = w * 2
    assert tape[second].op.inputs[0].kept.stats.max == 2

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nbtensor as nt


def test_the_tangents_are_those_of_baydins_table():
    """Baydin, Pearlmutter, Radul and Siskind, JMLR 18(153), 2018, Table 2."""
    x1, x2 = torch.tensor(2.0), torch.tensor(5.0)
    with nt.ForwardAccumulator([x1, x2], [1, 0]) as acc:
        v1 = x1.log()
        v2 = x1 * x2
        v3 = x2.sin()
        v4 = v1 + v2
        v5 = v4 - v3
    published = [1, 0, 0.5, 5, 0, 5.5, 5.5]
    assert acc.jvp([x1, x2, v1, v2, v3, v4, v5]) == published
    assert [acc[name].tangent for name in ("x1", "x2", "v1", "v2", "v3", "v4", "v5")] == published
    assert [(step.phase, step.op.index) for step in acc.steps[5:]] == [("tangent", i) for i in range(5)]
    assert not x1.requires_grad and all(value.grad is None for value in acc.values)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_tangents_match_torchs_forward_mode_inside_and_after_the_block(dtype):
    def f(x, w):
        h = (x @ w).tanh() * 2
        h[0] += x.sum().conj()
        return h.split(1)[0] * h.exp()

    torch.manual_seed(0)
    x, w, dx, dw = (torch.randn(2, 2, dtype=dtype) for _ in range(4))
    with nt.ForwardAccumulator((x, w), (dx, dw.numpy())) as acc:
        y = f(x, w)
        inside = acc.jvp(y)
    expected = torch.func.jvp(f, (x, w), (dx, dw))[1]
    assert_close(inside, expected)
    assert_close(acc.jvp(y), expected)
    assert not inside.requires_grad


def test_unconnected_is_none_and_flat_is_zero():
    x, other = torch.tensor([0.3, 1.2]), torch.ones(2, requires_grad=True)
    with nt.ForwardAccumulator(x, np.ones(2)) as acc:
        apart, flat, whole = other * 2, x.round(), x.argmax()
    assert acc.jvp([apart, other, whole]) == [None, None, None]
    assert acc.jvp(apart, unconnected_gradients="zero").tolist() == [0, 0]
    assert acc.jvp(flat).tolist() == [0, 0]


@pytest.mark.parametrize("inside", [True, False])
def test_nested_accumulators_give_a_second_derivative(inside):
    x, scale = torch.tensor(1.1), torch.tensor(2.0)
    with nt.ForwardAccumulator([x, scale], [1.0, 1.0]) as outer:
        with nt.ForwardAccumulator(x, 1.0) as inner:
            y = scale * x**3.5
        if inside:
            slope = inner.jvp(y)
    if not inside:
        slope = inner.jvp(y)
    assert_close(slope.detach(), 2 * 3.5 * x**2.5)
    assert_close(outer.jvp(slope), 2 * 3.5 * 2.5 * x**1.5 + 3.5 * x**2.5)


def test_forward_over_reverse_and_reverse_over_forward_give_a_hessian_vector_product():
    def f(x):
        return (x.sin() * x.flip(0) ** 2).sum()

    x, v = torch.tensor([0.3, 1.0, 2.0], requires_grad=True), torch.tensor([1.0, -2.0, 0.5])
    expected = torch.autograd.functional.hvp(f, x, v)[1]
    with nt.ForwardAccumulator(x, v) as acc:
        with nt.GradientTape() as tape:
            y = f(x)
        slope = tape.gradient(y, x)
    assert_close(acc.jvp(slope), expected)
    with nt.GradientTape() as tape:
        with nt.ForwardAccumulator(x, v) as acc:
            y = f(x)
        along = acc.jvp(y)
    assert tape[along].op.name == "jvp" and all(step.phase == "forward" for step in tape.steps)
    assert_close(tape.gradient(along, x), expected)
    assert x.grad is None


def test_tangents_outlast_the_graph_and_an_update():
    model, x = nn.Linear(2, 1), torch.tensor([1.0, 2.0])
    expected = 2 * model(x).detach() * model.weight.detach().sum()
    with nt.ForwardAccumulator(x, 1) as acc:
        y = model(x).square()
    y.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert_close(acc.jvp(y), expected)


class Once(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(once_differentiable(lambda ctx, grad: grad * 2))


class Detaching(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad.detach() * 2)


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("Once", Once.apply),
        ("Detaching", Detaching.apply),
        ("ctc_loss", lambda x: F.ctc_loss(x.view(4, 1, 8).log_softmax(2), torch.tensor([[1, 2]]), [4], [2])),
    ],
)
def test_an_op_with_no_second_backward_is_named(name, op):
    x = torch.randn(1, 1, 4, 8)
    with nt.ForwardAccumulator(x, 1.0) as acc:
        before = x * 3
        y = (op(before) + x).sin()
    assert_close(acc.jvp(before), torch.full_like(x, 3))
    with pytest.raises(RuntimeError, match=f"cannot pass through {name},"):
        acc.jvp(y)
    assert name in str(acc)


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True, "scale": 0.3}, {"attn_mask": torch.eye(4).bool().flip(0)}, {"enable_gqa": True}],
)
def test_fused_attention_has_tangents_and_keeps_its_kernel(options):
    def attend(x):
        shared = x[:, :1] if "enable_gqa" in options else x
        return F.scaled_dot_product_attention(x, shared.sin(), shared, **options)

    x, direction = torch.randn(2, 2, 2, 4, 8, dtype=torch.float64).unbind()
    with nt.ForwardAccumulator(x, direction) as acc:
        y = attend(x)
    assert "Flash" in y.grad_fn.name() and torch.equal(y, attend(x))
    assert_close(acc.jvp(y), (attend(x + 1e-6 * direction) - attend(x - 1e-6 * direction)) / 2e-6)


def test_an_op_whose_saved_tensors_were_freed_is_named():
    x = torch.ones(2, requires_grad=True)
    with nt.ForwardAccumulator(x, 1.0) as acc:
        y = x.sin().sum()
        y.backward()
    with pytest.raises(RuntimeError, match=r"cannot pass through sin,.*retain_graph=True"):
        acc.jvp(y)


def test_a_primal_hidden_in_a_reentrant_checkpoint_is_refused():
    x, w = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    with nt.ForwardAccumulator(w, 1.0) as acc:
        y = checkpoint(lambda x: x * w, x, use_reentrant=True) + w
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        acc.jvp(y)


def test_wrong_arguments_are_named():
    x = torch.ones(2)
    for primals, tangents, error, words in [
        (x, torch.ones(3), ValueError, r"tangents.*\(3,\).*\(2,\)"),
        ([x, x + 1], [x], ValueError, "tangents.*2 tensors"),
        ([x, x], [x, x], ValueError, "same tensor twice"),
        (x, None, TypeError, "tangents"),
        (x.long(), 1, TypeError, "primals has dtype torch.int64"),
    ]:
        with pytest.raises(error, match=words):
            nt.ForwardAccumulator(primals, tangents)


def test_backward_hooks_take_no_part_in_tangents_and_still_work_afterwards():
    x, layer, calls = torch.tensor(2.0, requires_grad=True), nn.Identity(), []
    x.register_hook(calls.append)
    layer.register_full_backward_hook(lambda module, sent, given: (sent[0] * 10,))
    with nt.ForwardAccumulator(x, 1.0) as acc:
        h = x * x
        h.register_hook(lambda grad: grad.clamp(max=1))
        h = layer(h * 3)
        assert acc.jvp(h) == 12
    assert acc.jvp(h) == 12 and not calls
    h.backward()
    assert calls == [4]

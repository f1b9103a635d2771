"""Tensors that are not dense float32, and autocast."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nbtensor as nt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float16,
        torch.bfloat16,
        pytest.param(torch.float64, marks=pytest.mark.needs("float64")),
        torch.complex64,
    ],
)
def test_values_and_gradients_keep_their_dtype(dtype, agrees, device):
    def program():
        x = torch.randn(3, dtype=dtype, requires_grad=True)
        y = x * x + x
        loss = y.abs().float().sum()
        return locals()

    tape = agrees(program)
    assert tape["y"].dtype == tape["y"].grad.dtype == dtype
    assert tape["y"].device == tape["y"].data.device == tape["y"].grad.device == device


def test_integers_and_booleans_have_values_but_no_gradients(agrees, device):
    def program():
        x = torch.randn(5, requires_grad=True)
        order = x.argsort()
        mask = (order % 2 == 0) | ~(x > 0)
        loss = (x[order] * mask * (order << 1)).sum()
        return locals()

    tape = agrees(program)
    assert (tape["order"].dtype, tape["mask"].dtype) == (torch.int64, torch.bool)


@pytest.mark.needs("float64")
def test_a_gradient_has_the_dtype_of_its_own_value_in_mixed_arithmetic(agrees, device):
    def program():
        half = torch.randn(3, dtype=torch.float16, requires_grad=True)
        double = torch.randn(3, dtype=torch.float64, requires_grad=True)
        loss = (half * double * 1j).imag.sum()
        return locals()

    assert agrees(program)["half"].contributions[0].grad.dtype == torch.float16


@pytest.mark.parametrize(
    "dtype", [torch.complex64, pytest.param(torch.complex128, marks=pytest.mark.needs("float64"))]
)
def test_conjugate_and_real_views_of_a_complex_tensor_are_recorded(dtype, agrees, device):
    def program():
        z = torch.randn(2, 2, dtype=dtype, requires_grad=True)
        conjugate, adjoint, pairs = z.conj(), z.mH, torch.view_as_real(z)
        negated = conjugate.imag
        loss = (conjugate @ adjoint).real.sum() + (pairs**2).sum() + negated.sum()
        return locals()

    agrees(program)


def test_nan_and_infinity_are_values_like_any_other(agrees, device):
    def program():
        x = torch.tensor([0.0, -1.0, 4.0], requires_grad=True)
        root = x.sqrt()
        loss = (root / x).sum()
        return locals()

    assert all(value.previous is None for value in agrees(program).values)


@pytest.mark.needs("sparse kernels")
def test_a_sparse_gradient_stays_sparse(agrees, device):
    def program():
        table = torch.randn(5, 2, requires_grad=True)
        rows = F.embedding(torch.tensor([0, 0, 3]), table, sparse=True)
        loss = rows.sum() + F.embedding(torch.tensor([1]), table, sparse=True).sum()
        return locals()

    assert agrees(program)["table"].grad.is_sparse


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.needs("sparse kernels")
def test_a_sparse_value_stays_sparse(layout, agrees, device):
    def program():
        matrix = torch.eye(3).to_sparse(layout=layout).requires_grad_()
        x = torch.randn(3, 2, requires_grad=True)
        loss = torch.sparse.mm(matrix, x).sum()
        return locals()

    assert agrees(program)["matrix"].data.layout == layout


def test_a_write_to_the_numbers_of_a_sparse_tensor_is_seen(same):
    matrix = torch.eye(2).to_sparse()
    with nt.GradientTape() as tape:
        matrix.mul_(2)
        matrix._values().mul_(3)
        dense = matrix.to_dense()
    same(tape.ops[0].inputs[0].data, torch.eye(2))
    same(tape[dense].op.inputs[0].data, torch.eye(2) * 6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(0, 3),
        lambda: torch.ones(8).to(torch.float8_e4m3fn),
        lambda: torch.ones(8).to(torch.uint32),
        lambda: torch.ones(8).to(torch.complex32),
        lambda: torch.quantize_per_tensor(torch.ones(8), 0.5, 0, torch.quint8),
        lambda: torch.ones(2, 4).to_mkldnn(),
        lambda: torch.ones(4, 4).to_sparse_bsr((2, 2)),
        lambda: torch.ones(1, 2, 2, 2).to(memory_format=torch.channels_last),
    ],
)
def test_an_unusual_tensor_is_kept(make, audit):
    with nt.GradientTape() as tape:
        copy = make().clone()
    assert tape[copy].data is not None
    audit(tape)


def test_a_meta_tensor_has_a_shape_but_no_numbers(audit):
    layer = nn.Linear(3, 2, device="meta")
    with nt.GradientTape() as tape:
        y = layer(torch.ones(4, 3, device="meta"))
        y.sum().backward()
    assert (tape[y].shape, tape[y].device.type, tape[y].data) == ((4, 2), "meta", None)
    assert [step.op.name for step in tape.steps if step.phase == "backward"] == ["sum", "linear"]
    audit(tape, sums=False)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_passes_through(layout, same):
    def run():
        x = torch.arange(10.0).view(5, 2).requires_grad_()
        nested = torch.nested.as_nested_tensor([x[:2], x[2:]], layout=layout)
        torch.nested.to_padded_tensor(nested * nested, 0).sum().backward()
        return x

    with nt.GradientTape() as tape:
        x = run()
    same(tape[x].grad, run().grad)
    assert "mul" in str(tape)


def test_an_expanded_tensor_is_kept_without_being_filled_in():
    with nt.GradientTape() as tape:
        huge = torch.ones(1).expand(2**20, 2**20)
    assert tape[huge].data[5, 5] == 1
    assert "1048576×1048576" in str(tape)


def test_autocast_is_recorded_as_the_user_wrote_it(agrees, device):
    def program():
        x, w = torch.randn(4, 3), torch.randn(3, 3, requires_grad=True)
        with torch.autocast(device.type, torch.bfloat16):
            y = x @ w
        loss = y.float().sum()
        return locals()

    tape = agrees(program)
    assert (tape["y"].dtype, tape["w"].grad.dtype) == (torch.bfloat16, torch.float32)
    assert tape["y"].op.inputs == [tape["x"], tape["w"]]
    assert (tape["y"].op.autocast, tape["loss"].op.autocast) == (torch.bfloat16, None)


@pytest.mark.parametrize(("cached", "count"), [(True, 1), (False, 2)])
def test_uses_that_share_autocasts_cached_cast_give_one_contribution(cached, count, agrees, device):
    def program():
        x, w = torch.randn(4, 3), torch.randn(3, 3, requires_grad=True)
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=cached):
            first = x @ w
            second = first @ w
        loss = second.float().sum()
        return locals()

    tape = agrees(program)
    assert len(tape["w"].contributions) == count
    assert tape["second"].op.differentiable == {0, 1}
    assert [step.op for step in tape.steps[-2:]] == [tape["second"].op, tape["first"].op]


def test_a_cached_cast_does_not_drag_an_unused_op_into_the_backward_pass(agrees, device):
    def program():
        x, w = torch.randn(4, 3), torch.randn(3, 3, requires_grad=True)
        with torch.autocast(device.type, torch.bfloat16):
            unused, used = x @ w, x @ w
        loss = used.float().sum()
        return locals()

    tape = agrees(program)
    assert [part.op for part in tape["w"].contributions] == [tape["used"].op]
    assert all(step.op is not tape["unused"].op for step in tape.steps if step.phase == "backward")


def test_a_cast_that_was_cached_before_the_block_still_leads_to_its_weight(device, same, audit):
    x, w = torch.randn(4, 3), torch.randn(3, 3, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        x @ w
        with nt.GradientTape() as tape:
            (x @ w).float().sum().backward()
    same(tape[w].grad, w.grad)
    audit(tape)

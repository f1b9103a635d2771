"""A small op's numbers, its Jacobian and each element's sum of products, against plain torch."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nbtensor as nt


def write_to_a_view(x):
    y = x * 1
    y[1].mul_(3)
    return y


def last_term(function, x):
    """The first term of the function's last op, from a pass with a random seed, and that seed."""
    x = x.clone().requires_grad_()
    with nt.GradientTape() as tape:
        y = function(x)
    y.backward(seed := torch.randn_like(y))
    return tape.explain(tape.ops[-1]).terms[-1 if function is write_to_a_view else 0], seed


W, KERNEL = torch.linspace(-1, 1, 6).reshape(3, 2), torch.tensor([[[1.0, -2.0]]]).expand(1, 4, 2)
FUNCTIONS = {
    "softmax": lambda x: x.softmax(1),
    "batch norm": lambda x: F.batch_norm(x, None, None, training=True),
    "matmul": lambda x: x @ W,
    "relu": F.relu,
    "broadcast": lambda x: x + torch.ones(2, 1, 1),
    "mean": lambda x: x.mean(0),
    "max": lambda x: x.max(1).values,
    "cross-entropy": lambda x: F.cross_entropy(x, torch.tensor([0, 2, 1, 1])),
    "index": lambda x: x[[0, 0, 2]],
    "convolution": lambda x: F.conv1d(x, KERNEL),
    "no rule": lambda x: torch.logcumsumexp(x, 0),
    "write to a view": write_to_a_view,
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_the_jacobian_and_each_elements_products_are_torchs(function, katex_errors):
    x = torch.randn(4, 3)
    term, seed = last_term(function, x)
    expected = torch.autograd.functional.jacobian(function, x)
    torch.testing.assert_close(term.jacobian, expected.reshape(-1, 12))
    grad = torch.autograd.functional.vjp(function, x, seed)[1]
    elements = [term.element(*index) for index in np.ndindex(4, 3)]
    for element in elements:
        for product in element.products:
            assert product.above == seed[product.at]
            assert product.slope == pytest.approx(expected[product.at][element.index].item(), abs=1e-5)
        summed = sum(product.above * product.slope for product in element.products)
        assert [summed, element.total] == pytest.approx([grad[element.index].item()] * 2, abs=1e-5)
    assert not katex_errors({f"{each.latex} = {each.numbers}" for each in elements})


def test_dropouts_jacobian_is_its_mask_on_a_loaded_tape_too(tmp_path):
    x = torch.ones(8, requires_grad=True)
    with nt.GradientTape() as tape:
        y = F.dropout(x, 0.5)
        y.sum().backward()
    tape.save(tmp_path / "run.nbtape")
    for each in tape, nt.load(tmp_path / "run.nbtape"):
        assert torch.equal(each.explain(each["y"].op).terms[0].jacobian, y.diag())


def test_an_op_with_several_results_has_the_rows_of_all():
    x = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    with nt.GradientTape() as tape:
        a, _, c = x.unbind()
        (2 * a + 5 * c).backward()
    [term] = tape.explain(tape.ops[0]).terms
    assert torch.equal(term.jacobian, torch.eye(3))
    assert [term.element(at).text for at in (0, 1, -1)] == ["2 × 1 = 2", "0 × 1 = 0", "5 × 1 = 5"]


def test_a_factor_of_zero_is_written_out_but_an_unused_element_has_no_product():
    term, _ = last_term(lambda x: x @ torch.tensor([[0.0, 2.0], [1.0, 0.0]]), torch.ones(2))
    assert [product.slope for product in term.element(0).products] == [0, 2]
    term, _ = last_term(lambda x: x[0], torch.ones(2))
    assert (term.element(1).products, term.element(1).text) == ([], "0")


def test_a_long_sum_gathers_its_last_products():
    x = torch.ones(1, requires_grad=True)
    with nt.GradientTape() as tape:
        y = x * torch.arange(10.0)
        y.sum().backward()
    numbers = tape.explain(tape["y"].op).terms[0].element(0).numbers
    assert numbers.endswith(r"1 \cdot 6 + \underbrace{24}_{\text{3 more}} = 45")


def test_an_infinite_slope_stays_in_its_own_row():
    term, _ = last_term(torch.sqrt, torch.tensor([0.0, 4.0]))
    assert term.jacobian.tolist() == [[float("inf"), 0], [0, 0.25]]


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (torch.sin, torch.ones(65)),
        (torch.sin, torch.ones(2, dtype=torch.complex64)),
        (lambda x: x @ torch.tensor([[1.0, float("nan")], [1.0, 1.0]]), torch.ones(2)),
    ],
)
def test_where_there_is_no_jacobian_an_element_says_why(function, x):
    term, _ = last_term(function, x)
    assert term.jacobian is None
    with pytest.raises(ValueError, match="at most 64 elements"):
        term.element(0)


@pytest.mark.parametrize("index", [(), (0,), (0, 3), (-3, 0), (0, 0, 0)])
def test_a_wrong_index_is_named(index):
    term, _ = last_term(torch.sin, torch.ones(2, 3))
    with pytest.raises(IndexError, match=re.escape(f"x has no element {list(index)}: its shape is [2, 3]")):
        term.element(*index)


def test_working_out_a_jacobian_adds_nothing_to_a_tape():
    term, _ = last_term(torch.sin, torch.ones(2))
    with nt.GradientTape() as tape:
        assert term.jacobian is not None and term.element(0).products
    assert not tape.ops


def matrices(latex):
    found = re.findall(r"\\begin\{bmatrix\}(.*?)\\end", latex)
    return [[[float(cell) for cell in row.split("&")] for row in each.split(r"\\")] for each in found]


def test_softmaxs_line_has_its_numbers_in():
    z = torch.tensor([2.0, 1.0, 0.1], requires_grad=True)
    with nt.GradientTape() as tape:
        p = z.softmax(0)
        (-p[0].log()).backward()
    shown, above = [[0.659, 0.242, 0.0986]], [[-1.52, 0, 0]]
    line = tape.explain(tape["p"].op).terms[0].numbers
    assert matrices(line) == [shown, above, above, shown, [[-0.341, 0.242, 0.0986]]]


def test_a_vector_after_a_matrix_is_a_column_and_a_large_tensor_is_its_shape():
    x = torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        y = torch.tensor([[1.0, 2.0], [3.0, 4.0]]) @ x
        z = y @ torch.ones(2, 7)
        z.sum().backward()
    line = tape.explain(tape["y"].op).terms[0].numbers
    assert matrices(line) == [[[1, 2], [3, 4]], [[7], [7]], [[28], [42]]]
    assert "[7]" in tape.explain(tape["z"].op).terms[0].numbers

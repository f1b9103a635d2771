"""An explanation says what the user's code did, in words that tell one thing from another."""

import pytest
import torch
import torch.nn.functional as F

import nbtensor as nt


def explained(function, shape=()):
    x = torch.ones(shape, requires_grad=True)
    with nt.GradientTape() as tape:
        function(x).sum().backward()
    return tape.explain(tape.ops[0])


@pytest.mark.parametrize(
    ("function", "saved"),
    [
        (lambda x: 3 * x, "the constant 3."),
        (lambda x: x / 0.25, "the constant 0.25."),
        (lambda x: F.dropout(x, 0.5), "a by-product (scalar)."),
    ],
)
def test_a_saved_constant_is_no_by_product(function, saved):
    assert explained(function).saved_text.endswith(saved)


@pytest.mark.parametrize(
    ("index", "rule"),
    [
        ((slice(None), None), "reshape"),
        ((..., None), "reshape"),
        (None, "reshape"),
        ((slice(1), None), "scatter"),
        (torch.tensor([1, 0]), "scatter"),
    ],
)
def test_an_index_that_only_adds_axes_is_a_reshape(index, rule):
    (term,) = explained(lambda x: x[index], (2, 3)).terms
    assert term.closed_form and rule in term.latex


def test_a_sum_tells_its_namesakes_apart_by_their_subscripts():
    a, b = torch.tensor(2.0, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    with nt.GradientTape() as tape:
        total = 0
        for size in (1, 2, 3):
            total = total + a * size
        part = b * 4
        part = part + b
        (total + part).backward()
    (by_a,) = tape.explain(tape.ops[0]).sums
    assert by_a.text.endswith("3 from (a * size)₃, 2 from (a * size)₂, 1 from (a * size)₁.")
    (by_b,) = tape.explain(tape["part"].op).sums
    assert by_b.text.endswith("1 from part₁, 4 from part₀.")


def test_a_sum_tells_writes_in_place_apart_by_turn_or_by_line():
    a, b = torch.tensor(2.0, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    with nt.GradientTape() as tape:
        total = torch.zeros(())
        for _ in range(2):
            total += a
        total += b
        total -= b
        total.backward()
    (by_a,), (by_b,) = (tape.explain(op).sums for op in tape.ops[2:4])
    assert by_a.text.endswith("1 from total (turn 2), 1 from total (turn 1).")
    line = tape.ops[-1].source.line
    assert by_b.text.endswith(f"-1 from total (line {line}), 1 from total (line {line - 1}).")


def test_a_meta_tensor_has_no_data_rather_than_none_kept():
    x = torch.ones(2, device="meta", requires_grad=True)
    with nt.GradientTape() as tape:
        torch.ones(2).sin()
        x.sin().sum().backward()
    assert "no data" in str(tape) and "not kept" not in str(tape)
    assert tape.explain(tape.ops[2]).terms[0].reason == "the gradient from above has no data"

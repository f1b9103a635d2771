"""`str(tape)` is a table."""

import re

import pytest
import torch

import nbtensor as nt


def row(tape, name):
    rows = [re.split(r"\s{2,}", line.strip()) for line in str(tape).splitlines()]
    return next(cells for cells in rows if name in cells[:2])


def test_a_row_shows_a_values_name_op_shape_numbers_gradient_and_line():
    x = torch.tensor([1.5, -2.0], requires_grad=True)
    with nt.GradientTape() as tape:
        y = x * x
        loss = y.sum()
        loss.backward()
    assert str(tape).splitlines()[0] == "Tape of 2 ops and 1 backward pass"
    assert row(tape, "x") == ["x", "leaf", "2", "[1.5, -2]", "[3, -4]"]
    assert row(tape, "y") == ["0", "y", "mul", "2", "[2.25, 4]", "[1, 1]", str(tape[y].op.source.line)]
    assert row(tape, "loss")[3:6] == ["scalar", "6.25", "1"]


def test_columns_line_up():
    with nt.GradientTape() as tape:
        a_long_name = torch.ones(2, 3)
        a_long_name.sum()
    _, heading, first, second = str(tape).splitlines()
    assert heading.index("shape") == first.index("2×3") == second.index("scalar")


def test_an_empty_tape_is_one_line():
    assert str(nt.GradientTape()) == "Tape of 0 ops and 0 backward passes"


def test_repr_is_a_summary():
    with nt.GradientTape() as tape:
        torch.ones(1)
    assert repr(tape) == "<Tape of 1 op and 0 backward passes>"


@pytest.mark.parametrize(
    ("tensor", "shown"),
    [
        (torch.arange(6.0) - 2, "-2 to 3"),
        (torch.tensor([1.0, float("nan")] * 3), "has NaN"),
        (torch.tensor([1.0, float("inf")] * 3), "1 to inf"),
        (torch.tensor(123_456_789), "123456789"),
        (torch.tensor([True, False]), "[True, False]"),
        (torch.tensor(1 + 2j), "1+2j"),
        (torch.ones(0), "[]"),
        (torch.eye(3).to_sparse(), "3 stored"),
        (torch.ones(2, device="meta"), "float32"),
    ],
)
def test_numbers_are_summarised(tensor, shown):
    with nt.GradientTape() as tape:
        y = tensor.clone()
    assert shown in row(tape, tape[y].name)


def test_a_long_tape_loses_its_middle_and_says_how_much():
    with nt.GradientTape() as tape:
        y = torch.zeros(())
        for _ in range(999):
            y = y + 1
    lines = str(tape).splitlines()
    rows = [line for line in lines if line[0].isdigit()]
    assert len(lines) < 250
    assert (rows[0].split()[0], rows[-1].split()[0]) == ("0", "999")
    assert f"{1000 - len(rows)} more" in str(tape)


def test_a_long_expression_is_cut_short():
    x = torch.ones(1)
    with nt.GradientTape() as tape:
        x + x + x + x + x + x + x + x + x + x + x + x + x + x + x + x + x + x + x + x + x + x + x + x
    assert max(map(len, str(tape).splitlines())) < 100


def test_a_failed_op_shows_its_shapes_and_its_error():
    with pytest.raises(RuntimeError) as caught, nt.GradientTape() as tape:
        torch.ones(2, 3) @ torch.ones(4, 5)
    assert row(tape, "(failed)")[2:4] == ["matmul", "2×3, 4×5"]
    assert str(caught.value) in str(tape)


def test_a_failed_pass_names_its_op():
    x = torch.ones(1, requires_grad=True)
    with pytest.raises(RuntimeError), nt.GradientTape() as tape:
        x.exp().add_(1).backward()
    assert "Backward failed at exp" in str(tape)


def test_a_long_path_is_written_whole():
    path = "encoder.layers.eleventh.attention.output.normalisation"
    model = inner = torch.nn.Sequential()
    for name in path.split("."):
        inner.add_module(
            name, inner := torch.nn.LayerNorm(2) if name == "normalisation" else torch.nn.Sequential()
        )
    with nt.GradientTape() as tape:
        model(torch.ones(2))
    assert row(tape, f"model.{path}.weight") and row(tape, f"model.{path}.bias")


def test_with_several_passes_each_gradient_says_which_it_is_from():
    w = torch.tensor(1.0, requires_grad=True)
    with nt.GradientTape() as tape:
        first = w * 3
        first.backward()
        second = w * 5
        second.backward()
    assert str(tape).splitlines()[1].split()[-3:] == ["gradient", "pass", "line"]
    assert [row(tape, name)[6] for name in ("first", "second")] == ["1", "2"]
    assert row(tape, "w")[-2:] == ["5", "2 (last of 2)"]

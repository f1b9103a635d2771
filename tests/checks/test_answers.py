"""A student's gradients are marked against a tape's, with a hint for each usual slip."""

from types import SimpleNamespace

import pytest
import torch

import nbtensor as nt


@pytest.fixture
def layer():
    """A tape, and its gradients as worked out by hand."""
    x, w, b = torch.randn(5, 3), torch.randn(3, 3, requires_grad=True), torch.randn(3, requires_grad=True)
    with nt.GradientTape() as tape:
        z = x @ w + b
        h = z.tanh()
        loss = (h**2).mean() + h.sum()
        loss.backward()
    squared = 2 * h.detach() / 15
    dz = (squared + 1) * (1 - h.detach() ** 2)
    return SimpleNamespace(tape=tape, w=w, h=h, squared=squared, dz=dz, dw=x.T @ dz, db=dz.sum(0))


def test_right_answers_are_exact_or_close(layer):
    report = layer.tape.check({"loss": 1, layer.w: layer.w.grad, "z": layer.dz, "b": layer.db + 1e-5})
    assert report and report.ok
    assert [report.marks[name].verdict for name in ("loss", "w", "b")] == ["exact", "exact", "close"]
    assert report.marks["b"].largest == pytest.approx(1e-5, rel=0.1)
    assert str(report).startswith("All 4 gradients are right")
    assert not layer.tape.check({"b": layer.db + 1e-5}, rtol=0)


SLIPS = {
    "transpose": lambda g: {"w": g.dw.T},
    "is the transpose": lambda g: {"z": g.dz.T},
    "sum yours over axis 0": lambda g: {"b": g.dz},
    "h is used 2 times, and yours .* from h.sum.. on line": lambda g: {"h": g.squared},
    "sign is wrong": lambda g: {"w": -g.dw},
    "factor: yours is 1/5 times": lambda g: {"b": g.dz.mean(0)},
    "factor: yours is -1.5 times": lambda g: {"w": -1.5 * g.dw},
    "factor: yours is 2 times": lambda g: {"loss": 2},
    r"shape \[1, 3\].*reshape": lambda g: {"b": g.db[None]},
    r"shape \[\], but": lambda g: {"b": 1.0},
    "value of h, not its gradient": lambda g: {"h": g.h},
    "NaN": lambda g: {"b": g.db * float("nan")},
    "more digits": lambda g: {"loss": 0.999},
    r"1 of 3 elements .* \[2\]": lambda g: {"b": g.db + torch.tensor([0, 0, 0.01])},
}


@pytest.mark.parametrize("hint", SLIPS)
def test_a_slip_is_wrong_and_gets_its_hint(layer, hint):
    report = layer.tape.check(SLIPS[hint](layer))
    (mark,) = report.marks.values()
    assert (mark.verdict, report.ok) == ("wrong", False)
    with pytest.raises(AssertionError, match=hint):
        assert report, report


def test_a_wrong_number_is_not_called_a_multiple_of_the_right_one(layer):
    mark = layer.tape.check({"loss": 1.37}).marks["loss"]
    assert (mark.largest, mark.hint) == (pytest.approx(0.37), "")


def test_a_tiny_gradient_is_not_close_to_zero():
    x = torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        (x * 1e-9).sum().backward()
    assert tape.check({"x": [1e-9, 1e-9]}) and not tape.check({"x": [0, 0]})


def test_answers_may_be_lists_arrays_and_dlpack_producers(layer):
    class Foreign:
        __dlpack__, __dlpack_device__ = layer.dw.__dlpack__, layer.dw.__dlpack_device__

    for answer in layer.dw.tolist(), layer.dw.double().numpy(), layer.dw.flip(0).numpy()[::-1], Foreign():
        assert layer.tape.check({"w": answer})


def test_the_report_is_a_table_in_a_notebook(layer):
    html = layer.tape.check({"w": layer.dw.T, "b": layer.db})._repr_html_()
    assert "1 of 2 gradients is wrong" in html and html.count("<tr>") == 3 and "transpose" in html


@pytest.mark.parametrize(
    ("answers", "error", "message"),
    [
        ([1.0], TypeError, "must be a dict"),
        ({}, ValueError, "nothing to check"),
        ({"los": 1.0}, KeyError, "Nearest names: 'loss'"),
        ({"x": 1.0}, ValueError, "x has no gradient.*does not require grad"),
        ({"w": None}, TypeError, "gradient of w must be a tensor.*not NoneType"),
        ({"w": [[1], [1, 2]]}, TypeError, "gradient of w must be a tensor"),
    ],
)
def test_what_cannot_be_checked_is_an_error(layer, answers, error, message):
    with pytest.raises(error, match=message):
        layer.tape.check(answers)


def test_a_tape_without_gradients_says_what_to_do():
    x = torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        x.sum()
    with pytest.raises(ValueError, match="Call backward"):
        tape.check({"x": 1.0})
    with pytest.raises(ValueError, match="did not keep"):
        nt.trace(lambda x: x.sum().backward(), x).check({"x": 1.0})

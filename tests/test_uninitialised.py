"""Memory that nothing has written is called so, and is never drawn, compared or blamed on `max_bytes`."""

import pytest
import torch
from torch import nn

import nbtensor as nt
from nbtensor.view.requests import answer
from nbtensor.view.scene import build_scene

PARTLY = "4 of 6 elements uninitialised, shown as 0"


def record(program, unwritten):
    """`unwritten` has the count for each of the first values, of which the rest is the first row."""
    with nt.GradientTape() as tape:
        program(torch.empty(3, 2))
        torch.ones(1)
    for value, count in zip(tape.values, unwritten, strict=False):
        value.uninitialised = count
        if count == value.shape.numel():
            value.kept = None
        elif count:
            value.kept = torch.cat([value.kept[:1], torch.zeros(2, 2)])
    tape.values[0].recording.mark_changed()
    return tape


def first_row(buffer, number=5.0):
    buffer[0] = number


def test_text_and_plots_say_what_is_uninitialised():
    tape = record(first_row, [6, 4])
    empty, partly = tape.values[:2]
    assert repr(empty).endswith("[3, 2], uninitialised>") and PARTLY in repr(partly)
    rows = str(tape).splitlines()
    assert " uninitialised " in rows[2] and f"0 to 5 ({PARTLY})" in rows[3]
    assert [text.get_text() for text in empty.plot().texts] == ["Nothing to draw: uninitialised"]
    assert PARTLY in partly.plot().get_xlabel()
    assert empty.stats is None


def test_the_viewer_says_what_is_uninitialised():
    recording = record(first_row, [6, 4]).values[0].recording
    scene, missing = build_scene(recording), {"missing": "uninitialised"}
    assert scene["glances"][scene["values"]["0"]["data"]] == missing
    assert answer(recording, "tensor", {"value": 0, "of": "data"}) == missing
    assert scene["accounts"]["forward 1"]["parts"][0]["picture"][0]["glance"] == missing
    (node,) = (node for node in scene["nodes"] if node["values"] == [1])
    assert PARTLY in node["constants"] and PARTLY in node["call"]
    assert "not kept" not in str([scene["glances"], scene["accounts"]])


def test_only_what_was_written_is_compared():
    a = record(first_row, [6, 4])
    assert nt.compare(a, record(first_row, [6, 4])).ok
    first = nt.compare(a, record(lambda buffer: first_row(buffer, 7.0), [6, 4])).first
    assert (first.op.name, first.largest) == ("setitem", 2)


def test_a_written_zero_differs_from_an_unwritten_element():
    def zero(buffer, rows):
        buffer[:rows] = 0

    report = nt.compare(record(lambda b: zero(b, 1), [6, 4]), record(lambda b: zero(b, 3), [6]))
    assert report.first.detail == "uninitialised elements: 4 in a, 0 in b"
    assert "4 in a" in repr(report) and report._repr_html_()


@pytest.mark.parametrize(
    ("program", "unwritten", "culprit", "share"),
    [
        (lambda buffer: (buffer * 2).sum(), [6], "mul", 6),
        (lambda buffer: buffer.add_(1), [6], "add_", 6),
        (lambda buffer: buffer.T.sum(), [6, 6], "sum", 6),
        (lambda buffer: (first_row(buffer), buffer.mean()), [6, 4], "mean", 4),
    ],
)
def test_an_op_that_computes_with_it_is_named(program, unwritten, culprit, share):
    (finding,) = record(program, unwritten).diagnose()
    assert (finding.kind, finding.op.name) == ("uninitialised", culprit)
    assert f"uninitialised ({share} of 6 elements)" in finding.message


@pytest.mark.parametrize(
    ("program", "unwritten"),
    [
        (lambda buffer: buffer.zero_().sum(), [6]),
        (lambda buffer: buffer.random_(5).sum(), [6]),
        (lambda buffer: nn.init.kaiming_normal_(buffer).sum(), [6]),
        (lambda buffer: torch.ones_like(buffer).sum(), [6]),
        (lambda buffer: torch.exp(torch.ones(3, 2), out=buffer).sum(), [6]),
        (lambda buffer: torch.addmm(buffer, torch.eye(3), torch.ones(3, 2), beta=0), [6]),
        (lambda buffer: (first_row(buffer), buffer[0].sum()), [6, 4]),
        (lambda buffer: (first_row(buffer), buffer[0].mul_(2)), [6, 4]),
    ],
)
def test_filling_it_or_using_the_written_part_is_healthy(program, unwritten):
    assert record(program, unwritten).diagnose() == []

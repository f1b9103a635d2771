"""Tapes that lack some of what the program had: large tensors, the program itself, or any numbers."""

import functools

import pytest
import torch
import torch.nn.functional as F

import nbtensor as nt
from nbtensor.common.stats import Sketch

from .programs import PROGRAMS, mlp
from .test_programs import FAULTY, HEALTHY

pytestmark = pytest.mark.filterwarnings("error:The check for")

BY_SIZE = ("nan-forward", "nan-backward", "zero-gradient", "vanishing", "exploding")


def sketched(tape):
    """As if every tensor of more than one element were too large to keep."""
    for value in tape.values:
        gradients = value.gradients.values()
        for holder in value, *gradients, *(part for g in gradients for part in g.contributions):
            if isinstance(holder.kept, torch.Tensor) and holder.kept.numel() > 1:
                holder.kept = Sketch.of(holder.kept)
    return tape


@pytest.mark.parametrize("name", [name for name in FAULTY if PROGRAMS[name].kind in BY_SIZE])
def test_sketches_are_enough_to_find_nans_and_gradients_of_the_wrong_size(name, record, culprits):
    program = PROGRAMS[name]
    (finding,) = sketched(record(program.run, program.raises)).diagnose()
    assert finding.kind == program.kind
    assert finding.source.line in culprits(program.run)


@pytest.mark.parametrize("name", HEALTHY)
def test_sketches_raise_no_false_alarm(name, record):
    tape = sketched(record(PROGRAMS[name].run))
    assert tape.diagnose(ignore="wrong-custom-gradient") == []
    # Finite differences need a custom function's inputs in full.
    for finding in tape.diagnose():
        assert (finding.kind, finding.op.kind) == ("incomplete", "custom")


@pytest.mark.parametrize(
    ("layer", "kinds"),
    [
        (torch.tanh, []),
        (torch.log, ["nan-forward"]),
        (lambda h: torch.where(h > 0, h.sqrt(), 0), ["nan-backward"]),
        (lambda h: (h - 50).relu(), ["zero-gradient"]),
        (lambda h: mlp(*[64] * 13, activation=torch.nn.Sigmoid)(h), ["vanishing"]),
        (lambda h: functools.reduce(lambda h, _: (9 * h).sin(), range(9), h), ["exploding"]),
    ],
)
def test_a_tape_with_no_room_at_all_still_has_its_findings(layer, kinds):
    torch.manual_seed(0)
    first = torch.nn.Linear(64, 64)
    with nt.GradientTape(max_bytes=0) as tape:
        hidden = layer(first(torch.randn(32, 64)))
        F.mse_loss(hidden, torch.rand(32, 64)).backward()
    assert tape[hidden].data is None
    assert [finding.kind for finding in tape.diagnose()] == kinds


@pytest.mark.parametrize("name", {PROGRAMS[name].kind: name for name in FAULTY}.values())
def test_a_loaded_tape_has_the_findings_that_need_no_program(name, record, tmp_path):
    tape = record(PROGRAMS[name].run, PROGRAMS[name].raises)
    tape.save(tmp_path / "run.nbtape")
    loaded, need_program = nt.load(tmp_path / "run.nbtape"), "wrong-custom-gradient"
    assert loaded.diagnose(ignore=need_program) == tape.diagnose(ignore=need_program)


def test_a_traced_tape_has_the_findings_that_need_no_numbers():
    model, x = mlp(4, 8, 1), torch.randn(6, 4)
    findings = nt.trace(lambda x: F.mse_loss(model(x), x[:, :1]), x).diagnose()
    assert findings == []
    for shown in repr(findings), findings._repr_html_():
        assert "has no numbers" in shown and "No findings" not in shown
    (finding,) = nt.trace(lambda x: (model(x) - x[:, 0]).square().mean(), x).diagnose()
    assert finding.kind == "broadcast"

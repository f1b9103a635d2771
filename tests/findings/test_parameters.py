import io

import pytest
import torch
from torch import nn

import nbtensor as nt
from nbtensor.api.tape import recording_of
from nbtensor.view.requests import answer

from .programs import PROGRAMS, leaks, mlp, steps


def verdicts(tape):
    return {row.name: row.verdict for row in tape.parameters()}


def reloaded(tape):
    tape.save(file := io.BytesIO())
    return nt.load(io.BytesIO(file.getvalue()))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        for name in "good", "fixed", "spare", "silent", "forgotten":
            setattr(self, name, nn.Parameter(torch.ones(3), requires_grad=name != "fixed"))
        self.coarse = nn.Parameter(torch.full((3,), 1e9))

    def forward(self):
        return (self.good + self.fixed + 0 * self.silent + self.forgotten + self.coarse).sum()


@pytest.fixture
def mixed():
    model = Mixed()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p is not model.forgotten], 0.1)
    with nt.GradientTape() as tape:
        model().backward()
        optimizer.step()
    return tape


def test_each_parameter_gets_its_verdict(mixed):
    assert verdicts(mixed) == {
        "model.good": "learns",
        "model.fixed": "frozen",
        "model.spare": "no gradient",
        "model.silent": "zero gradient",
        "model.forgotten": "not stepped",
        "model.coarse": "update lost",
    }


def test_a_loaded_tape_and_the_viewer_have_the_same_rows(mixed):
    assert reloaded(mixed).parameters() == mixed.parameters()
    rows = answer(recording_of(mixed), "parameters", {})["rows"]
    assert {row["name"]: row["verdict"] for row in rows} == verdicts(mixed)


def test_the_table_prints_and_goes_to_pandas(mixed):
    rows = mixed.parameters()
    assert "model.forgotten" in str(rows) and "not stepped" in rows._repr_html_()
    assert list(rows.to_pandas()) == ["name", "grad_norm", "optimizer", "update_norm", "verdict"]


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_the_norms_are_those_of_the_last_step_with_its_micro_batches(options):
    model = mlp(4, 8, 3)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, **options)
    with nt.GradientTape() as tape:
        for _ in range(2):
            optimizer.zero_grad()
            before = [parameter.detach().clone() for parameter in model.parameters()]
            for _ in range(3):
                model(torch.randn(5, 4)).square().mean().backward()
            optimizer.step()
    for row, parameter, old in zip(tape.parameters(), model.parameters(), before, strict=True):
        assert (row.optimizer, row.verdict) == ("AdamW", "learns")
        assert row.grad_norm == pytest.approx(parameter.grad.norm().item())
        assert row.update_norm == pytest.approx((parameter - old).norm().item())


def test_without_a_step_parameters_have_gradient_and_the_findings_say_so():
    model = mlp(4, 3)
    with nt.GradientTape() as tape:
        model(torch.randn(5, 4)).sum().backward()
    assert set(verdicts(tape).values()) == {"has gradient"}
    assert "No optimiser stepped" in repr(tape.diagnose())


def test_a_cut_tape_refuses(record):
    with pytest.raises(RuntimeError, match="max_ops"):
        record(steps.batch_norm_frozen, max_ops=5).parameters()


def training_step(model, parameters):
    optimizer = torch.optim.SGD(parameters, 0.1)

    def step():
        model(torch.randn(5, 4)).square().mean().backward()
        optimizer.step()

    return step


def test_assert_learns_passes_when_all_that_are_not_frozen_learn():
    model = mlp(4, 8, 3)
    model[0].requires_grad_(False)
    assert "learns" in verdicts(nt.assert_learns(training_step(model, model.parameters()))).values()


def test_assert_learns_fails_with_the_table_and_the_findings():
    model = mlp(4, 8, 3)
    step = training_step(model, model[2].parameters())
    with pytest.raises(AssertionError, match=r"(?s)2 of 4 do not.*model.0.weight.*not stepped.*not-stepped:"):
        nt.assert_learns(step)
    nt.assert_learns(step, skip="model.0.*", ignore="not-stepped")


@pytest.mark.parametrize(
    ("step", "error", "words"),
    [
        (lambda: None, AssertionError, "trains no parameter"),
        (lambda: mlp(4, 3)(torch.ones(4)).sum().backward(), AssertionError, "never calls"),
        (steps.clipped_after_the_step, AssertionError, "has findings"),
        (None, TypeError, "must be a function"),
    ],
)
def test_assert_learns_says_what_is_missing(step, error, words):
    with pytest.raises(error, match=words):
        nt.assert_learns(step)


@pytest.mark.parametrize("name", [n for n, p in PROGRAMS.items() if p.run.__module__ == steps.__name__])
def test_a_loaded_tape_diagnoses_a_training_step_alike(name, record):
    tape = record(PROGRAMS[name].run, PROGRAMS[name].raises)
    found, again = ([(f.kind, f.source.line) for f in one.diagnose()] for one in (tape, reloaded(tape)))
    assert again == found


def test_a_loaded_tape_says_that_it_could_not_confirm_a_leak(record):
    findings = reloaded(record(leaks.labels_not_shifted)).diagnose()
    assert not findings and "its own target was not checked" in repr(findings)


def test_a_line_in_another_cell_is_named_as_one():
    namespace = {"torch": torch}
    exec(compile("def root(x):\n    return x.sqrt()", "<cell 1>", "exec"), namespace)
    x = torch.zeros(2, requires_grad=True)
    with nt.GradientTape() as tape:
        namespace["root"](x).sum().backward()
    assert "(line 2 of another cell)" in tape.diagnose()[0].message


def test_a_nan_times_a_mask_is_explained():
    weight, readings = torch.ones(2, requires_grad=True), torch.tensor([1.0, torch.nan])
    with nt.GradientTape() as tape:
        ((weight - readings) * ~readings.isnan()).sum().backward()
    assert "does not remove a NaN" in tape.diagnose()[0].fix


def test_a_reentrant_checkpoint_on_a_frozen_input_is_told_to_turn_that_off(record):
    def run():
        block, head = mlp(4, 4), mlp(4, 3)
        head(torch.utils.checkpoint.checkpoint(block, torch.randn(5, 4), use_reentrant=True)).sum().backward()
        torch.optim.SGD([*block.parameters(), *head.parameters()], 0.1).step()

    assert "use_reentrant=False" in record(run).diagnose()[0].fix


def test_a_bias_that_has_a_gradient_is_not_counted_among_the_blocked():
    model = mlp(4, 8, 1)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    with nt.GradientTape() as tape:
        (model(torch.ones(2, 4)) - 1).square().mean().backward()
    message = tape.diagnose()[0].message
    assert "exactly 0" in message and "model.2.bias" not in message


def test_a_session_that_is_paused_between_two_optimisers_raises_no_alarm():
    model = mlp(4, 8, 3)
    first, second = (torch.optim.SGD(model[at].parameters(), 0.1) for at in (0, 2))

    def step():
        model(torch.ones(5, 4)).sum().backward()
        first.step()
        second.step()

    session = nt.live(step)
    while not any(op.name == "add_" for op in session.tape.ops):
        session.step()
    findings = session.tape.diagnose()
    session.close()
    assert not findings and "live session" in repr(findings)


def test_a_traced_step_raises_no_alarm():
    model = mlp(4, 8, 3)
    tape = nt.trace(training_step(model, model.parameters()))
    assert tape.diagnose() == [] and len(tape.parameters()) == 4

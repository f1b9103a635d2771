import gc
import runpy
import weakref

import pytest
import torch

import nbtensor as nt
from nbtensor import findings
from nbtensor.view.scene import build_scene

from .programs import losses, nans, sizes


def towns_tape():
    towns = torch.tensor([[0.0, 1], [2, 3], [1, 5]], requires_grad=True)
    with nt.GradientTape() as tape:
        squared = (towns[:, None] - towns).square().sum(-1)
        distance = squared.sqrt()
        distance.mean().backward()
    return tape


def test_a_finding_has_the_users_names_the_numbers_and_a_fix():
    (finding,) = found = towns_tape().diagnose()
    assert finding.message == (
        f"`squared.sqrt()` (line {finding.source.line}) has no finite slope where `squared` is 0 "
        "(3 of 9 elements), so the gradient of `towns` is NaN."
    )
    assert str(found).splitlines() == [
        f"nan-backward: {finding.message}",
        f"  {__file__}:{finding.source.line}",
        "    distance = squared.sqrt()",
        f"  Fix: {finding.fix}",
    ]


def test_the_size_in_a_message_is_torchs_own():
    start = h = torch.ones(1, requires_grad=True)
    with nt.GradientTape() as tape:
        for _ in range(30):
            h = 0.5 * h + 1
        h.backward()
    assert start.grad.item() == pytest.approx(9.31e-10, rel=1e-3)
    assert "runs 30 times" in (message := tape.diagnose()[0].message)
    assert "has size 9.31e-10" in message


def test_a_line_inside_a_library_comes_with_the_users_own_call(tmp_path):
    library = tmp_path / "site-packages" / "metrics.py"
    library.parent.mkdir()
    library.write_text("def length(x):\n    return x.square().sum().sqrt()\n")
    length = runpy.run_path(str(library))["length"]
    with nt.GradientTape() as tape:
        length(torch.zeros(2, requires_grad=True)).backward()
    (finding,) = tape.diagnose()
    assert (finding.source.file, finding.source.line, finding.caller.file) == (str(library), 2, __file__)
    assert "(line 2 of metrics.py)" in finding.message
    assert f"`length(torch.zeros(2, requires_grad=True))` (line {finding.caller.line})" in finding.message


def test_an_ignored_kind_is_left_out_and_its_symptoms_stay_silent(record):
    tape = record(nans.nan_gradient_spoils_the_next_step)
    assert tape.diagnose(ignore="nan-backward") == []
    assert str(tape.diagnose(ignore=["nan-backward"])) == "No findings."
    assert len(tape.diagnose(ignore=["cut"])) == 1
    with pytest.raises(ValueError, match=r"'nan'.*nan-forward"):
        tape.diagnose(ignore="nan")
    with pytest.raises(TypeError, match="ignore"):
        tape.diagnose(ignore=3)


def test_diagnosing_changes_nothing_even_inside_the_block():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    square = losses.function(lambda x: x**2 + 0 * torch.rand(()), lambda g, x: g * x)
    with nt.GradientTape() as tape:
        square.apply(x).sum().backward()
        before = len(tape.steps), torch.get_rng_state().tolist(), x.grad.tolist()
        assert [finding.kind for finding in tape.diagnose()] == ["wrong-custom-gradient"]
        assert (len(tape.steps), torch.get_rng_state().tolist(), x.grad.tolist()) == before


def test_a_diagnosis_that_fails_spares_the_others_and_the_viewer(monkeypatch):
    monkeypatch.setitem(findings._DIAGNOSES, "inplace", (lambda context: 1 / 0, frozenset()))
    tape = towns_tape()
    with pytest.warns(RuntimeWarning, match="The check for inplace.*ZeroDivisionError"):
        assert [finding.kind for finding in tape.diagnose()] == ["nan-backward"]
    report = build_scene(tape._read())["findings"]
    assert (report["count"], len(report["failures"])) == (1, 1)


def test_a_scene_has_the_step_and_the_path_and_does_not_keep_its_tape_alive():
    tape = towns_tape()
    (found,) = build_scene(tape._read())["findings"]["found"]
    step = tape.steps[found["step"] - 1]
    assert (step.phase, step.op.name) == ("backward", "sqrt")
    lit = {op.name for first, last in found["path"] for op in tape.ops[first : last + 1]}
    assert {"sqrt", "sum", "square", "sub"} <= lit and "mean" not in lit
    recording = weakref.ref(tape._recording)
    del tape, step
    gc.collect()
    assert recording() is None


def test_a_scene_follows_a_backward_pass_after_the_block():
    x = torch.zeros(2, requires_grad=True)
    with nt.GradientTape() as tape:
        loss = x.sqrt().sum()
    assert build_scene(tape._read())["findings"]["count"] == 0
    loss.backward()
    assert build_scene(tape._read())["findings"]["count"] == 1


@pytest.mark.parametrize("program", [sizes.first_token_of_a_long_recurrence, sizes.quantised_with_floor])
def test_a_paused_pass_is_not_judged_by_its_sums_so_far(program):
    with nt.live(program) as session:
        while session.step().phase == "forward":
            pass
        session.step()
        assert session.tape.diagnose() == []
        session.resume()
        assert len(session.tape.diagnose()) == 1


def test_the_users_code_stays_text_in_a_notebook():
    table = {"<img src=x>": torch.zeros(1, requires_grad=True)}
    with nt.GradientTape() as tape:
        table["<img src=x>"].sqrt().backward()
    html = tape.diagnose()._repr_html_()
    assert "&lt;img src=x&gt;" in html and "<img" not in html

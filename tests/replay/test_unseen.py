"""A what-if is right, or refused, where part of the program ran out of the tape's sight."""

import re
import sys
import textwrap
from contextlib import nullcontext

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell

import nbtensor as nt

from .test_gaps import NEW, OLD
from .test_what_if import leaf
from .unseen_programs import HEALTHY, PRELUDE, REFUSED, TRAINING


def as_notebook(source, names, folder):
    shell = InteractiveShell(user_ns=names)
    try:
        for cell in re.split(r"^#\n", source, flags=re.MULTILINE):
            shell.run_cell(cell, store_history=True).raise_error()
    finally:
        InteractiveShell.clear_instance()
    return shell.user_ns


def as_script(source, names, folder):
    (file := folder / "program.py").write_text(source)
    exec(compile(source, file, "exec"), names)
    return names


@pytest.fixture(params=[as_notebook, as_script])
def run(request, tmp_path, monkeypatch):
    """Gives the program's variables. With no `tape`, it is plain torch."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])

    def run(source, numbers, tape=None):
        pause = tape.stop_recording if tape is not None else torch.no_grad
        block = nullcontext() if tape is None else tape
        names = {"x": leaf(numbers), "tape": block, "pause": pause, "nt": nt}
        return request.param(PRELUDE + source, names, tmp_path)

    return run


@pytest.mark.parametrize("name", REFUSED)
def test_what_came_back_from_unseen_code_is_refused_with_its_cause(name, run):
    words, source = REFUSED[name][0], textwrap.dedent(REFUSED[name][1])
    assert not torch.equal(run(source, OLD)["y"], run(source, NEW)["y"])
    names = run(source, OLD, tape := nt.GradientTape())
    with pytest.raises(nt.ReplayError, match=words):
        tape.what_if({names["x"]: NEW})


@pytest.mark.parametrize("name", HEALTHY)
def test_unseen_code_that_gives_nothing_back_is_no_reason_to_refuse(name, run, same):
    source = TRAINING + textwrap.dedent(HEALTHY[name])
    expected = run(source, NEW)["y"].detach()
    names = run(source, OLD, tape := nt.GradientTape())
    same(tape.what_if({names["x"]: NEW})[names["y"]].data, expected)


def test_a_change_that_unseen_code_did_not_read_is_replayed(same):
    x, k = leaf(2.0), leaf(3.0)
    with nt.GradientTape() as tape:
        h = k * 2
    between = h.detach() + 1
    with tape:
        y = x * between
    same(tape.what_if({x: 5.0})[y].data, 35.0)
    same(tape.what_if({between: 4.0})[y].data, 8.0)
    with pytest.raises(nt.ReplayError, match=r"h may have been read between .* `?.*h\.detach"):
        tape.what_if({k: 5.0})


def test_a_batch_of_a_loop_that_enters_the_tape_at_each_turn_can_be_changed(same):
    w, tape = leaf(2.0), nt.GradientTape()
    for x in torch.tensor([[1.0], [2.0]]):
        x = x.flatten() / 2
        with tape:
            y = w * x
    same(tape.what_if({tape.all("x")[0]: 4.0}).all("y")[0].data, [8.0])
    same(tape.what_if({x: 4.0})[y].data, [8.0])


@pytest.mark.parametrize("last", ["helpers.factor()", "helpers.total", "factor()"])
def test_a_number_is_followed_through_the_globals_of_a_module_that_ran_no_op(last, tmp_path, monkeypatch):
    helpers = "def keep(n):\n global total\n total = n + 1\ndef factor():\n return total\n"
    (tmp_path / "gap_helpers.py").write_text(helpers)
    (tmp_path / "main.py").write_text(
        "import gap_helpers as helpers\nfrom gap_helpers import factor\n"
        f"with tape:\n helpers.keep(x.sum().item())\n y = x * {last}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "gap_helpers", raising=False)
    names = {"x": leaf(OLD), "tape": nt.GradientTape()}
    exec(compile((tmp_path / "main.py").read_text(), tmp_path / "main.py", "exec"), names)
    del sys.modules["gap_helpers"]
    with pytest.raises(nt.ReplayError, match="Python number"):
        names["tape"].what_if({names["x"]: NEW})


@pytest.mark.parametrize("differentiate", [lambda tape, y, x: y.backward(), nt.GradientTape.gradient])
def test_a_hook_that_a_result_gets_after_the_block_is_found(differentiate):
    x = leaf(1.0)
    with nt.GradientTape() as tape:
        h = x * 2
        y = h * h
    h.register_hook(lambda grad: grad.clamp(max=5))
    differentiate(tape, y, x)
    with pytest.raises(nt.ReplayError, match="may change a gradient"):
        tape.what_if({x: 3.0})


def test_with_no_source_text_is_taken_as_logged_unless_the_code_can_parse_it(same):
    def run(line):
        names = {"nt": nt, "x": leaf(2.0)}
        exec(f"with nt.GradientTape() as tape:\n h = x * x\n {line}\n y = h * k", names)
        return names["tape"].what_if({names["x"]: 3.0})[names["y"]].data

    same(run("print(h); k = 2"), 18.0)
    with pytest.raises(nt.ReplayError, match="no source"):
        run("k = float(f'{h}')")


def test_text_is_followed_in_a_step_that_a_monitor_kept():
    model, x = torch.nn.Linear(3, 1), torch.tensor(OLD)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with nt.monitor(model, record=[0]) as run:
        out = model(x).sum()
        (out * float(f"{out:.2f}")).backward()
        optimizer.step()
    with pytest.raises(nt.ReplayError, match="as text"):
        run.tapes[0].what_if({"x": NEW})
